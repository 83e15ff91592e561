"""The training job: set-up, the step loop, and what happens between steps."""

import contextlib
import math
import time
from pathlib import Path

import msgspec

from kgdist import files
from kgdist.cluster import stop
from kgdist.cluster.group import Group, explained_failures, join
from kgdist.config import Config
from kgdist.data.dataset import TOKENIZER, Dataset
from kgdist.errors import KgdistError, Stopped
from kgdist.evaluation.perplexity import exp_or_inf
from kgdist.models.card import WEIGHTS, ModelCard
from kgdist.models.export import Export, load_export, save_export
from kgdist.models.network import ConversationModel
from kgdist.models.storage import load_tensors
from kgdist.progress import notice
from kgdist.training import loader
from kgdist.training.checkpoints import Checkpoints, Progress
from kgdist.training.deepspeed_config import read_deepspeed_file
from kgdist.training.engine import Engine, Outcome
from kgdist.training.monitor import Monitor
from kgdist.training.run_folder import clear_run, fixed_settings, has_results, open_run
from kgdist.training.schedule import choose_variant
from kgdist.training.staging import stage
from kgdist.training.validation import Validator


class Trained(msgspec.Struct):
    model: str
    variant: str
    steps: int
    best_step: int
    dev_perplexity: float | None
    seconds: float


def _warm_start(model: ConversationModel, start: Export, dataset: Dataset) -> list[str]:
    """Copy the weights that both models have; return the parts that start afresh."""
    if start.tokenizer.fingerprint != dataset.tokenizer.fingerprint:
        raise KgdistError(
            f"{start.path} has another tokenizer than {dataset.folder}; prepare the data with --tokenizer {start.path}"
        )
    theirs, ours = start.model.state_dict(), model.state_dict()
    if any(name in theirs and theirs[name].shape != value.shape for name, value in ours.items()):
        sizes = start.card.model
        raise KgdistError(
            f"{start.path} has other sizes: model.hidden_size={sizes.hidden_size}, "
            f"model.embedding_size={sizes.vector_size}, model.layers={sizes.layers}, model.heads={sizes.heads}"
        )
    return sorted({name.partition(".")[0] for name in model.load_state_dict(theirs, strict=False).missing_keys})


class Trainer:
    def __init__(self, config: Config, group: Group, stack: contextlib.ExitStack) -> None:
        self.config, self.group, self.folder = config, group, Path(config.paths.out)
        train, self.dataset = config.train, Dataset(config.paths.data)
        name, self.variant = choose_variant(config, self.dataset)
        if train.batch_size < group.me.size * train.accumulation:
            raise KgdistError(
                f"train.batch_size ({train.batch_size}) is the global batch, and must be at least "
                f"ranks ({group.me.size}) x train.accumulation ({train.accumulation})"
            )
        for mix in self.variant.mix:
            self.dataset.shards(mix.corpus)
        if train.stage_to:
            self.dataset = stage(self.dataset, train.stage_to)
        manifest, tasks = self.dataset.manifest, {mix.task for mix in self.variant.mix}
        self.card = ModelCard(
            variant=name,
            reads_facts=bool(tasks & {"facts", "autoencoder"}),
            reverse="reverse" in tasks,
            model=config.model,
            tokenizer=manifest.tokenizer,
            knowledge=manifest.knowledge,
            tokenizer_checksum=manifest.files[TOKENIZER].checksum,
            length_bonus=config.decode.length_bonus,
            data=manifest.fingerprint,
        )
        self.validator = Validator(self.dataset, self.variant, config, group)
        self.checkpoints = Checkpoints(self.folder / "checkpoints", train.keep_checkpoints)
        users = read_deepspeed_file(config.paths.deepspeed_config, group.me.size)
        model, start = self._first_model()
        settings = fixed_settings(
            config,
            name,
            self.variant,
            data=manifest.fingerprint,
            init_from=start,
            scheduler=users.passed_on.get("scheduler"),
        )
        self.engine = Engine(model, config, group, users)
        self.progress = group.on_leader(lambda: self._open(settings, stack))
        if self.progress.step:
            self.checkpoints.restore(self.engine, self.progress)
        self.monitor = (
            stack.enter_context(contextlib.closing(Monitor(self.folder, config, self.progress)))
            if group.leader
            else None
        )

    def _say(self, message: str) -> None:
        if self.group.leader:
            notice(message)

    def _first_model(self) -> tuple[ConversationModel, str]:
        model = ConversationModel(self.config.model, self.dataset.manifest.vocabulary, self.card.reads_facts)
        counts = (
            loader.target_counts(self.dataset, self.variant, self.config) if self.config.train.unigram_start else None
        )
        model.initialise(self.config.seed, counts)
        if not self.config.paths.init_from:
            return model, ""
        start = load_export(self.config.paths.init_from)
        if start.path.resolve() in (self.folder.resolve(), self.folder.resolve() / "model"):
            raise KgdistError("--init-from names the run itself; to continue a run, repeat its command")
        fresh = _warm_start(model, start, self.dataset)
        self._say(f"warm start from {start.path}" + (f"; new: {', '.join(fresh)}" if fresh else ""))
        return model, start.fingerprint

    def _open(self, settings: dict, stack: contextlib.ExitStack) -> Progress:
        stack.enter_context(files.locked(self.folder))
        open_run(self.folder, settings, self.config)
        progress = self.checkpoints.newest_good()
        if progress is None and has_results(self.folder):
            if not self.config.overwrite:
                raise KgdistError(
                    f"every checkpoint of {self.folder} is damaged or missing; "
                    "restore one, choose another --out, or start again with --overwrite"
                )
            clear_run(self.folder)
        if progress and progress.best_step:
            self._mend_export(progress.best_step)
        return progress or Progress()

    def _mend_export(self, best_step: int) -> None:
        """A job may die between saving its best checkpoint and exporting it. A later export is a better one."""
        with contextlib.suppress(KgdistError):
            if msgspec.json.decode(load_tensors(self.folder / "model" / WEIGHTS)[1])["step"] >= best_step:
                return
        weights = self.checkpoints.weights(best_step)
        save_export(self.folder / "model", self.card, self.dataset.tokenizer, weights, best_step)

    def _finished(self) -> bool:
        train, progress = self.config.train, self.progress
        return (
            progress.step >= train.steps
            or 0 < train.patience <= progress.stale_validations
            or 0 < 60 * train.max_minutes <= progress.seconds
        )

    def run(self) -> Trained:
        train, progress, group = self.config.train, self.progress, self.group
        notice(f"{group.me}, {group.device.type}, {self.engine.precision}")
        size = sum(parameter.numel() for parameter in self.engine.model.parameters())
        verb = "finished at" if self._finished() else "resuming from" if progress.step else "starting at"
        self._say(f"{self.card.variant}, {size / 1e6:.1f}M parameters: {verb} step {progress.step}")
        steps = loader.steps(self.dataset, self.variant, self.config, group, progress.step)
        origin, saved_at = time.monotonic() - progress.seconds, progress.seconds
        with loader.read_ahead(steps, group.device) as ready:
            while not self._finished():
                began = time.monotonic()
                step = next(ready)
                waited = time.monotonic() - began
                # Only rank 0 reads its clock, and the others get the sum: all take the same turns below.
                news = [(began - origin) * group.leader, *(stop.requested() == signum for signum in stop.SIGNALS)]
                outcome = self.engine.train_on(step, news)
                progress.seconds, *signalled = outcome.news
                self._count(step, outcome)
                if self.monitor:
                    self.monitor.step(step, outcome, progress, time.monotonic() - began, waited)

                scheduled = step.number % train.validate_every == 0
                improved = (scheduled or self._finished()) and self._validate(scheduled)
                due = (
                    step.number % train.checkpoint_every == 0
                    or 0 < 60 * train.checkpoint_minutes <= progress.seconds - saved_at
                )
                # While steps are being skipped, the last checkpoint is the last state known to be good.
                if improved or any(signalled) or self._finished() or (due and outcome.applied):
                    group.on_leader(self._save)
                    saved_at = progress.seconds
                if any(signalled) and not self._finished():
                    raise Stopped(
                        next(s for s, count in zip(stop.SIGNALS, signalled) if count), f"step {step.number} is saved"
                    )
        best = None if progress.best_loss is None else exp_or_inf(progress.best_loss)
        return Trained(
            str(self.folder / "model"), self.card.variant, progress.step, progress.best_step, best, progress.seconds
        )

    def _count(self, step: loader.Step, outcome: Outcome) -> None:
        progress = self.progress
        progress.step = step.number
        progress.task_steps[step.mix.stream] = progress.task_steps.get(step.mix.stream, 0) + 1
        progress.skipped_in_a_row = 0 if outcome.applied else progress.skipped_in_a_row + 1
        if not math.isfinite(outcome.loss):
            self._say(f"step {step.number} is skipped: its loss is not finite")
        if progress.skipped_in_a_row >= self.config.train.max_skipped_steps:
            raise self._diverged(f"{progress.skipped_in_a_row} steps in a row had no finite gradient")

    def _diverged(self, sign: str) -> KgdistError:
        return KgdistError(
            f"training has diverged at step {self.progress.step}: {sign}. Earlier checkpoints and the best model are "
            "kept; start a new run with a lower train.learning_rate, or with train.precision=fp32"
        )

    def _validate(self, scheduled: bool) -> bool:
        """Whether this is the best model so far. Without dev rows, the latest always is."""
        progress, losses = self.progress, self.validator.losses(self.engine.model)
        if not all(math.isfinite(result.loss) for result in losses.values()):
            raise self._diverged("the dev loss is not finite")
        if self.monitor:
            self.monitor.validation(progress, losses, self.validator.samples(self.engine.model))
        watched = losses.get(self.variant.stop_on)
        if watched and not progress.improves(watched.loss):
            progress.stale_validations += scheduled
            if 0 < self.config.train.patience <= progress.stale_validations:
                self._say(f"stopping early: {self.variant.stop_on} has not improved since step {progress.best_step}")
            return False
        progress.best_step, progress.best_loss, progress.stale_validations = (
            progress.step,
            watched.loss if watched else None,
            0,
        )
        return True

    def _save(self) -> None:
        assert self.monitor
        self.progress.log_sizes = self.monitor.sizes()
        self.checkpoints.save(self.engine, self.progress)
        if self.progress.best_step == self.progress.step:
            save_export(
                self.folder / "model",
                self.card,
                self.dataset.tokenizer,
                self.engine.model.state_dict(),
                self.progress.step,
            )


def train(config: Config) -> Trained:
    """Train `paths.out` on `paths.data`, or continue it. Every rank of the job calls this."""
    with explained_failures(config.train.timeout_seconds), contextlib.ExitStack() as stack:
        return Trainer(config, join(config.train.timeout_seconds), stack).run()
