"""An experiment's systems, and where each keeps its files."""

from dataclasses import dataclass, replace
from pathlib import Path

from kgdist.cluster.identity import identify
from kgdist.config import CHECKER, Config
from kgdist.data.dataset import Dataset
from kgdist.errors import KgdistError
from kgdist.evaluation.controls import apply_control
from kgdist.models.card import WEIGHTS
from kgdist.models.families import FAMILY_SYSTEMS, PAPERS, family_name, family_settings, needs_recipe, untrained_name
from kgdist.models.storage import recorded_checksum
from kgdist.progress import notice
from kgdist.records import Conversation
from kgdist.settings import Choices, continued, flatten, merged, read_recipe, updated
from kgdist.training.batches.tasks import choose_variant, missing_streams, passes_per_step
from kgdist.training.engines.deepspeed_config import read_deepspeed_file
from kgdist.training.engines.schedule import planned_steps
from kgdist.training.run.folder import stored_settings


@dataclass(frozen=True)
class System:
    name: str
    config: Config  # what it is trained with
    dataset: Dataset
    typed: set[str]  # the keys that the user chose for it
    untrained: str = ""  # the pretrained model, for a system that only prompts it

    @property
    def run(self) -> Path:
        return Path(self.untrained or self.config.paths.out)

    @property
    def fingerprint(self) -> str:
        return recorded_checksum(self.run / "model" / WEIGHTS)

    @property
    def title(self) -> str:
        """A variant's name alone means the paper's model."""
        if self.untrained:
            return self.name.upper().replace("-PROMPTED", ", only prompted")
        family = family_name(self.config.model)
        return self.name.upper() + ("" if family == PAPERS or self.name not in self.config.variants else f" ({family})")


@dataclass(frozen=True)
class Plan:
    """The experiment under one seed."""

    config: Config
    dataset: Dataset
    systems: list[System]
    reverse: System
    controls: list[str]  # those that the test rows allow
    checker: System | None = None  # if it is trained, it checks every system that has a check

    @property
    def out(self) -> Path:
        return Path(self.config.paths.out)

    @property
    def main(self) -> System | None:
        """The system that also answers with wrong facts."""
        return next((system for system in self.systems if system.name in ("mtask-r", "facts")), None)

    @property
    def trained(self) -> list[System]:
        return [system for system in self.systems if not system.untrained]

    @property
    def runs(self) -> list[System]:
        return [*self.trained, self.reverse, *filter(None, [self.checker])]

    def nbest(self, system: System, split: str, control: str = "none") -> Path:
        return self.out / "nbest" / f"{system.name}.{split if control == 'none' else control}.jsonl"

    def decodes(self) -> list[tuple[System, str, str]]:
        """Every (system, split, control) that needs N-best lists."""
        wanted = [(system, split, "none") for system in self.systems for split in ("dev", "test")]
        reader = next((system for name in FAMILY_SYSTEMS for system in self.systems if system.name == name), None)
        for control in self.controls:  # wrong facts test the paper's claim, and the others the better reader of facts
            if system := (self.main or reader) if control == "wrong-facts" else reader or self.main:
                wanted.append((system, "test", control))
        return wanted


def _as_long_as_the_main_system(config: Config, dataset: Dataset) -> Config:
    """The systems read streams of very different sizes, and are compared at equal numbers of steps."""
    if not config.train.epochs or missing_streams(config.variants[config.variant], dataset):
        return config
    (_, main), (_, own) = choose_variant(updated(config, {"variant": ""}), dataset), choose_variant(config, dataset)
    steps = planned_steps(config.train, main, dataset)
    epochs = steps * passes_per_step(own, dataset, config.train.batch_size)[own.stop_on]
    return updated(config, {"train.epochs": epochs, "train.steps": config.train.steps})


def _controls(test: list[Conversation], config: Config) -> list[str]:
    possible = []
    for control in ("wrong-facts", "changed-facts", "missing-facts", "gold-facts"):
        try:
            if apply_control(test, control, config.seed, config.knowledge.language) != test and any(
                row.facts for row in test
            ):
                possible.append(control)
        except KgdistError as error:
            if control != "gold-facts":
                notice(f"leaving out a control: {error}")
    return possible


def _own_data(name: str, config: Config, main: Dataset) -> Dataset:
    """A system may need data that was prepared otherwise, but it must answer the same rows."""
    if name not in config.experiment.data:
        return main
    own, corpus = Dataset(config.experiment.data[name]), main.main_corpus(config.corpus)
    for split in ("dev", "test"):
        ours, theirs = (
            [(row.id, row.context, row.all_references) for row in one.rows(corpus, split)] for one in (own, main)
        )
        if ours != theirs:
            raise KgdistError(f"experiment.data.{name}: {own.location} has other {split} rows than {main.location}")
    return own


def _make_plan(choices: Choices) -> Plan:
    config, overrides = choices.config, choices.overrides
    dataset, out = Dataset(config.paths.data), Path(config.paths.out)
    dev, test = (dataset.rows(dataset.main_corpus(config.corpus), split) for split in ("dev", "test"))
    if not any(row.all_references for row in dev):
        raise KgdistError(f"no dev row of {dataset.location} has a response, so the reranker could not be tuned")
    if family_name(config.model) != PAPERS and set(config.experiment.systems) - {*FAMILY_SYSTEMS, CHECKER}:
        notice("the paper's systems keep the paper's model; only COPY and PRETRAINED are of other families")

    def system(name: str) -> System:
        recipe_name = config.experiment.recipes.get(name, name if needs_recipe(name, config.model) else "")
        recipe, data = read_recipe(recipe_name) if recipe_name else {}, _own_data(name, config, dataset)
        is_configs_own = family_name(config.model) == name
        variant = recipe.get("variant", config.variant if is_configs_own else "" if name in FAMILY_SYSTEMS else name)
        if (
            "/" in name
            or name.startswith(".")
            or (variant and variant not in config.variants | recipe.get("variants", {}))
        ):
            raise KgdistError(
                f"experiment.systems: {name} is not a variant, and no recipe in experiment.recipes gives it one"
            )
        own = {
            "variant": variant,
            "paths.out": str(out / "runs" / name),
            "paths.data": data.location,
            "overwrite": False,
        }
        family = family_settings(name, merged({}, recipe).get("model", {}))
        file = updated(config, recipe, *overrides).paths.deepspeed_config
        from_file = read_deepspeed_file(file, identify().size).settings
        new = updated(config, recipe, from_file, *overrides, own | family)
        if not recipe and name not in FAMILY_SYSTEMS:
            new = _as_long_as_the_main_system(new, data)
        typed = replace(choices, recipes=[*choices.recipes, *filter(None, [recipe_name])]).typed(from_file)
        typed -= set(dict(flatten(family)))
        return System(name, continued(new, stored_settings(out / "runs" / name), typed), data, typed)

    def checker() -> System:
        """The other systems' backbone, length and rate are not for it, so only a recipe of its own changes them."""
        run = out / "runs" / CHECKER
        own = {"seed": config.seed, "device": config.device, "paths": {"out": str(run), "data": dataset.location}}
        chosen = Choices([config.experiment.recipes.get(CHECKER, CHECKER)], [own]).under(CHECKER)
        return System(CHECKER, continued(chosen.config, stored_settings(run), chosen.typed()), dataset, chosen.typed())

    systems = []
    for name in dict.fromkeys(config.experiment.systems):
        if name == "mtask-r" and "general" not in dataset.manifest.shards:
            name = "facts"
        chosen = checker() if name == CHECKER else system(name)
        if chosen.config.variant and (
            absent := missing_streams(chosen.config.variants[chosen.config.variant], chosen.dataset)
        ):
            notice(f"leaving out {name}: the data has no stream {absent[0]}")
        elif name != "reverse":
            systems.append(chosen)
    judge = next((one for one in systems if one.name == CHECKER), None)
    if not (systems := [one for one in systems if one is not judge]):
        raise KgdistError(f"none of experiment.systems can be trained on {dataset.location}")
    by_backbone = {untrained_name(one.config.model): one for one in systems[::-1]}
    systems += [
        replace(one, name=f"{one.name}-prompted", untrained=backbone)
        for backbone, one in by_backbone.items()
        if backbone
    ]
    return Plan(config, dataset, systems, system("reverse"), _controls(test, config), judge)


def seeds_of(config: Config) -> list[int]:
    asked = config.experiment.seeds
    seeds = range(config.seed, config.seed + asked) if isinstance(asked, int) else dict.fromkeys(asked)
    return list(seeds) or [config.seed]


def training_jobs(config: Config) -> int:
    """One for all runs of a single seed, or else one for each run. The data may leave some of them nothing to do."""
    seeds = len(seeds_of(config))
    return 1 if seeds == 1 else seeds * len({*config.experiment.systems, "reverse"})


def make_plans(choices: Choices) -> list[Plan]:
    """One for each seed. The overrides win over the systems' own recipes, as `--set` wins over a file.

    The config's own seed works in `paths.out` itself, so that an experiment can be given more seeds later.
    """
    config, plans = choices.config, []
    for seed in seeds_of(config):
        own = {} if seed == config.seed else {"seed": seed, "paths.out": str(Path(config.paths.out) / f"seed-{seed}")}
        plans.append(_make_plan(replace(choices, overrides=[*choices.overrides, own])))
    return plans
