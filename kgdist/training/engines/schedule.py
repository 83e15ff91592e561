"""How long a run is, and the learning rate of each step."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from kgdist.config import TrainConfig, Variant
from kgdist.data.dataset import Dataset
from kgdist.training.batches.tasks import passes_per_step


def planned_steps(config: TrainConfig, variant: Variant, dataset: Dataset) -> int:
    """The steps of `train.epochs` passes over the stream that the variant stops on; 0 without epochs."""
    passes = passes_per_step(variant, dataset, config.batch_size)[variant.stop_on]
    return max(config.min_steps, math.ceil(config.epochs / passes - 1e-6)) if config.epochs else 0


def with_lengths(config: TrainConfig, planned: int) -> TrainConfig:
    """With what was left to the data filled in."""
    validate_every = min(max(planned // 10, 20), 5_000) if planned else 500
    steps = config.steps or planned or TrainConfig().steps
    return replace(config, steps=steps, validate_every=config.validate_every or validate_every)


@dataclass(frozen=True)
class Schedule:
    """The rate warms up, and falls to 2% at `decay_end`. That is fixed when a run begins.

    Steps past that are an extension, which does the same again from half the rate.
    """

    config: TrainConfig
    decay_end: int  # 0 keeps the rate constant
    extension: tuple[int, int]  # the step before its first, and its last

    @staticmethod
    def of(config: TrainConfig, planned: int, done: int, decay_end: int, extension: tuple[int, int]) -> "Schedule":
        """The last three arguments are a checkpoint's, or zero. A run that had finished begins a new extension."""
        if planned and not done:  # a new run decays over its own length, also where `train.steps` has set that
            planned = config.steps or planned
        decay_end = (decay_end or planned) if config.decay_steps is None else config.decay_steps
        start = extension[0] if done < extension[1] else max(decay_end, done)
        return Schedule(config, decay_end, (start, config.steps or 0))

    def rate(self, step: int) -> float:
        """Steps count from 1."""
        rate, warmup, length = self.config.learning_rate, self.config.warmup_steps, self.decay_end
        if 0 < self.decay_end < step:
            start, end = self.extension
            rate, warmup, length, step = rate / 2, min(warmup, (end - start) // 10), end - start + 1, step - start
        return rate * min(1.0, step / max(warmup, 1)) * (0.02 + 0.98 * max(0.0, 1 - step / length) if length else 1)
