"""An experiment's systems, and where each keeps its files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kgdist.cluster.identity import identify
from kgdist.config import Config, read_recipe, updated
from kgdist.data.dataset import Dataset
from kgdist.errors import KgdistError
from kgdist.models.card import WEIGHTS
from kgdist.models.storage import recorded_checksum
from kgdist.progress import notice
from kgdist.training.deepspeed_config import read_deepspeed_file
from kgdist.training.schedule import missing_streams

Layers = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class System:
    name: str
    config: Config  # what it is trained with

    @property
    def run(self) -> Path:
        return Path(self.config.paths.out)

    @property
    def fingerprint(self) -> str:
        return recorded_checksum(self.run / "model" / WEIGHTS)

    @property
    def title(self) -> str:
        return self.name.upper()


@dataclass(frozen=True)
class Plan:
    config: Config
    dataset: Dataset
    systems: list[System]
    reverse: System

    @property
    def out(self) -> Path:
        return Path(self.config.paths.out)

    @property
    def main(self) -> System | None:
        """The system that also answers with wrong facts."""
        return next((system for system in self.systems if system.name in ("mtask-r", "facts")), None)

    def nbest(self, system: System, split: str, control: str = "none") -> Path:
        return self.out / "nbest" / f"{system.name}.{split if control == 'none' else control}.jsonl"

    def decodes(self) -> list[tuple[System, str, str]]:
        """Every (system, split, control) that needs N-best lists."""
        wanted = [(system, split, "none") for system in self.systems for split in ("dev", "test")]
        return wanted + ([(self.main, "test", "wrong-facts")] if self.main else [])


def make_plan(config: Config, overrides: Layers = ()) -> Plan:
    """`overrides` win over the systems' own recipes, as `--set` wins over a file."""
    dataset, out = Dataset(config.paths.data), Path(config.paths.out)
    for split in ("dev", "test"):
        dataset.rows(dataset.main_corpus(config.corpus), split)
    from_deepspeed = read_deepspeed_file(config.paths.deepspeed_config, identify().size).settings

    def system(name: str) -> System:
        recipe = read_recipe(config.experiment.recipes[name]) if name in config.experiment.recipes else {}
        variant = recipe.get("variant", "" if name == "copy" else name)
        if (
            "/" in name
            or name.startswith(".")
            or (variant and variant not in config.variants | recipe.get("variants", {}))
        ):
            raise KgdistError(
                f"experiment.systems: {name} is not a variant, and no recipe in experiment.recipes gives it one"
            )
        own = {"variant": variant, "paths.out": str(out / "runs" / name), "overwrite": False}
        if name in ("copy", "reverse"):
            own["model.copy"] = name == "copy"
        return System(name, updated(config, recipe, from_deepspeed, *overrides, own))

    systems = []
    for name in dict.fromkeys(config.experiment.systems):
        if name == "mtask-r" and "general" not in dataset.manifest.shards:
            name = "facts"
        chosen = system(name)
        if chosen.config.variant and (
            absent := missing_streams(chosen.config.variants[chosen.config.variant], dataset)
        ):
            notice(f"leaving out {name}: the data has no stream {absent[0]}")
        elif name != "reverse":
            systems.append(chosen)
    if not systems:
        raise KgdistError(f"none of experiment.systems can be trained on {dataset.folder}")
    return Plan(config, dataset, systems, system("reverse"))
