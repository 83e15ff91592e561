"""The training job: set-up, the step loop, and what happens between steps."""

import contextlib
import math
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kgdist.cluster import stop
from kgdist.cluster.device import deterministic
from kgdist.cluster.group import Group, explained_failures, join
from kgdist.config import Config, Variant
from kgdist.data.dataset import Dataset
from kgdist.errors import KgdistError, Stopped
from kgdist.evaluation.perplexity import exp_or_inf
from kgdist.kernels.forms import without_tf32
from kgdist.models.card import ModelCard
from kgdist.models.sharding import whole_shape
from kgdist.outputs import require_writable
from kgdist.progress import notice
from kgdist.settings import as_tree, updated
from kgdist.training.batches.prefetch import read_ahead
from kgdist.training.batches.sampler import BatchSampler, Step
from kgdist.training.batches.staging import staged_dataset
from kgdist.training.batches.tasks import choose_variant, passes_per_step
from kgdist.training.engines.deepspeed_config import read_deepspeed_file
from kgdist.training.engines.protocol import Engine, Outcome, PendingOutcome
from kgdist.training.engines.schedule import Schedule, planned_steps, with_lengths
from kgdist.training.run.folder import fixed_settings
from kgdist.training.run.monitor import Monitor
from kgdist.training.run.start import model_card, new_engine
from kgdist.training.run.state import RunState
from kgdist.training.validation import Validator


class Trained(msgspec.Struct):
    model: str
    variant: str
    steps: int
    best_step: int
    dev_perplexity: float | None
    seconds: float


@dataclass(frozen=True)
class _Agreed:
    """What ranks must agree on, to take the same turns between steps. It travels with the loss, as a sum."""

    seconds: float = 0.0  # by rank 0's clock
    save_failed: bool = False
    signal: int = 0

    def flags(self) -> list[float]:
        return [self.seconds, self.save_failed, *(self.signal == signum for signum in stop.SIGNALS)]

    @staticmethod
    def of(sums: list[float]) -> "_Agreed":
        seconds, save_failed, *signalled = sums
        return _Agreed(seconds, bool(save_failed), next((s for s, count in zip(stop.SIGNALS, signalled) if count), 0))


@dataclass(frozen=True)
class _Started:
    step: Step
    waited: float  # seconds, for its data
    outcome: PendingOutcome


@dataclass
class Trainer:
    config: Config  # as it really runs
    group: Group
    dataset: Dataset
    variant: Variant
    sampler: BatchSampler
    engine: Engine
    schedule: Schedule
    validator: Validator
    card: ModelCard
    state: RunState
    monitor: Monitor | None  # rank 0's

    def __post_init__(self) -> None:
        self.progress, train = self.state.progress, self.config.train
        self._last_step, self._validate_every = train.steps or 0, train.validate_every or 0

    def _say(self, message: str) -> None:
        if self.group.leader:
            notice(message)

    def _finished(self) -> bool:
        train, progress = self.config.train, self.progress
        return (
            progress.step >= self._last_step
            or 0 < train.patience <= progress.stale_validations
            or 0 < 60 * train.max_minutes <= progress.seconds
        )

    def _checkpoint_due(self, number: int) -> bool:
        train, unsaved = self.config.train, self.progress.seconds - self._saved_at
        return number % train.checkpoint_every == 0 or 0 < 60 * train.checkpoint_minutes <= unsaved

    def run(self) -> Trained:
        progress, engine = self.progress, self.engine
        notice(f"{self.group.me}, {self.group.device.type}, {engine.precision}")
        size = sum(whole_shape(parameter).numel() for parameter in engine.model.parameters())
        verb = "finished at" if self._finished() else "resuming from" if progress.step else "starting at"
        self._say(f"{self.card.variant}, {size / 1e6:.1f}M parameters: {verb} step {progress.step}")
        passes = passes_per_step(self.variant, self.dataset, self.config.train.batch_size).items()
        made = ", ".join(f"{share * self._last_step:.3g} over {stream}" for stream, share in passes)
        self._say(f"{self._last_step:,} steps make these passes: {made}")
        self._say(f"steps take {engine.path_note}")
        with without_tf32(self.group.device) if engine.precision == "fp32" else contextlib.nullcontext():
            self._loop()
        best = None if progress.best_loss is None else exp_or_inf(progress.best_loss)
        export = str(self.state.folder / "model")
        return Trained(export, self.card.variant, progress.step, progress.best_step, best, progress.seconds)

    def _loop(self) -> None:
        engine, leader = self.engine, self.group.leader
        steps = ((step, engine.prepare(step)) for step in self.sampler.steps(self.progress.step))
        self._agreed, self._saved_at, self._read_at = _Agreed(), self.progress.seconds, time.monotonic()
        origin, started = self._read_at - self.progress.seconds, deque[_Started]()
        with read_ahead(steps, self.group.device) as ready:
            while not self._finished():
                began = time.monotonic()
                step, micro_batches = next(ready)
                waited = time.monotonic() - began
                own = _Agreed((began - origin) * leader, self.state.checkpoints.failed, stop.requested())
                outcome = engine.train_on(step.number, self.schedule.rate(step.number), micro_batches, own.flags())
                started.append(_Started(step, waited, outcome))
                if len(started) > engine.steps_in_flight:
                    self._read(started.popleft())
                planned = step.number % self._validate_every == 0 or step.number >= self._last_step
                unplanned = self._agreed.signal or self._agreed.save_failed or self._finished()
                if planned or unplanned or self._checkpoint_due(step.number):
                    while started:
                        self._read(started.popleft())
                    self._pause()

    def _read(self, started: _Started) -> None:
        outcome = started.outcome.read()
        self._agreed = _Agreed.of(outcome.flags)
        self.progress.seconds = self._agreed.seconds
        self._count(started.step, outcome)
        before, self._read_at = self._read_at, time.monotonic()
        if self.monitor:
            self.monitor.step(started.step, outcome, self.progress, self._read_at - before, started.waited)

    def _pause(self) -> None:
        """Validate, save and stop, as far as each is due. Every step so far has been read."""
        progress, signal = self.progress, self._agreed.signal
        if self._agreed.save_failed:
            self.group.on_leader(self.state.checkpoints.wait)
        scheduled = progress.step % self._validate_every == 0
        improved = (scheduled or self._finished()) and self._validate(scheduled)
        last = bool(signal) or self._finished()
        # While steps are being skipped, the last checkpoint is the last state known to be good.
        if improved or last or (self._checkpoint_due(progress.step) and not progress.skipped_in_a_row):
            if self.monitor:
                progress.log_sizes = self.monitor.sizes()
            self.state.save(last)
            self._saved_at = progress.seconds
        if signal and not self._finished():
            raise Stopped(signal, f"step {progress.step} is saved")
        self._read_at = time.monotonic()

    def _count(self, step: Step, outcome: Outcome) -> None:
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
        progress, losses = self.progress, self.validator.losses(self.engine)
        if not all(math.isfinite(result.loss) for result in losses.values()):
            raise self._diverged("the dev loss is not finite")
        figures, samples = self.validator.figures(self.engine, self.card), self.validator.samples(self.engine)
        if self.monitor:
            self.monitor.validation(progress, losses, {self.variant.stop_on: figures}, samples)
        watched, figure = losses.get(self.variant.stop_on), figures.get(self.config.train.best_by)
        if watched and not progress.improves(watched.loss, figure):
            progress.stale_validations += scheduled
            if 0 < self.config.train.patience <= progress.stale_validations:
                self._say(f"stopping early: {self.variant.stop_on} has not improved since step {progress.best_step}")
            return False
        progress.best_step, progress.stale_validations = progress.step, 0
        progress.best_loss, progress.best_figure = watched.loss if watched else None, figure
        return True


def build_trainer(config: Config, group: Group, stack: contextlib.ExitStack) -> Trainer:
    """Whatever can be refused is, before the run's folder is touched. `stack` closes what is opened."""
    require_writable(folder := Path(config.paths.out))
    dataset = staged_dataset(config.paths.data, config.train.stage_to)
    name, variant = choose_variant(config, dataset)
    planned = planned_steps(config.train, variant, dataset)
    config = updated(config, dataset.settings, {"train": as_tree(with_lengths(config.train, planned))})
    deepspeed_file = read_deepspeed_file(config.paths.deepspeed_config, group.me.size)

    validator = Validator(dataset, variant, config, group)
    engine, sampler = new_engine(config, dataset, variant, group, deepspeed_file)
    card = model_card(config, dataset, name, variant, engine.model, sampler.streams)

    data, scheduler = dataset.manifest.fingerprint, deepspeed_file.passed_on.get("scheduler")
    settings = fixed_settings(config, name, variant, data=data, init_from="", scheduler=scheduler)
    state = RunState(config, group, dataset, card, engine)
    progress = state.resume(settings, stack)
    schedule = Schedule.of(config.train, planned, progress.step, progress.decay_end, progress.extension)
    progress.decay_end, progress.extension = schedule.decay_end, schedule.extension
    monitor = None
    if group.leader:
        monitor = stack.enter_context(contextlib.closing(Monitor(folder, config, progress, engine.optimizer)))
    return Trainer(config, group, dataset, variant, sampler, engine, schedule, validator, card, state, monitor)


def train(config: Config) -> Trained:
    """Train `paths.out` on `paths.data`, or continue it. Every rank of the job calls this."""
    with explained_failures(config.train.timeout_seconds), contextlib.ExitStack() as stack:
        if config.train.deterministic:
            stack.enter_context(deterministic())
        return build_trainer(config, join(config.train.timeout_seconds, config.device), stack).run()
