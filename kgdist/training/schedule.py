"""What step t trains on, and at which rate. All of it follows from the seed, the data and t."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from kgdist.config import Config, Mix, TrainConfig, Variant
from kgdist.data.dataset import Dataset
from kgdist.errors import KgdistError

_DRAWS_AT_ONCE = 4096


def missing_streams(variant: Variant, dataset: Dataset) -> list[str]:
    """Those that keep the variant from being trained on this data."""
    absent = [mix for mix in variant.mix if mix.stream not in dataset.manifest.streams]
    return [mix.stream for mix in absent if not mix.optional or len(absent) == len(variant.mix)]


def choose_variant(config: Config, dataset: Dataset) -> tuple[str, Variant]:
    """The variant asked for, or else the nearest to MTASK-R that the data allows; without its absent optional parts."""
    streams = dataset.manifest.streams
    possible = [name for name, variant in config.variants.items() if not missing_streams(variant, dataset)]
    defaults = (name for name in ("mtask-r", "facts", "mtask", "seq2seq-s", "seq2seq") if name in possible)
    name = config.variant or next(defaults, "mtask-r")
    name = name if name in config.variants else name.lower()
    if name not in config.variants:
        raise KgdistError(f"unknown variant {name}; choose from {', '.join(config.variants)}")
    variant = config.variants[name]
    if absent := missing_streams(variant, dataset):
        flag = "--general" if absent[0].startswith("general") else "--train and --facts"
        raise KgdistError(
            f"the variant {name} needs the stream {absent[0]}, which {dataset.location} lacks; "
            f"prepare the data with {flag}, or choose from {', '.join(possible)}"
        )
    mix = tuple(entry for entry in variant.mix if entry.stream in streams)
    return name, Variant(mix, variant.stop_on if variant.stop_on in streams else mix[-1].stream)


def draw_tasks(mix: Sequence[Mix], seed: int, done: int = 0) -> Iterator[tuple[int, int]]:
    """For each step after `done`: its entry of the mix, and how many earlier steps had that entry.

    Entry i is drawn with probability alpha_i / sum(alpha).
    """
    random, alphas = np.random.default_rng(seed), np.array([entry.ratio for entry in mix])
    counts = np.zeros(len(mix), np.int64)
    while True:
        draws = random.choice(len(mix), _DRAWS_AT_ONCE, p=alphas / alphas.sum())
        counts += np.bincount(draws[:done], minlength=len(mix))
        for entry in draws[done:].tolist():
            yield entry, int(counts[entry])
            counts[entry] += 1
        done = max(0, done - _DRAWS_AT_ONCE)


def passes_per_step(variant: Variant, dataset: Dataset, batch_size: int) -> dict[str, float]:
    """How much of each stream a step reads, on average."""
    total = sum(mix.ratio for mix in variant.mix)
    return {mix.stream: batch_size * mix.ratio / total / dataset.manifest.streams[mix.stream] for mix in variant.mix}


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
    """The rate warms up, and falls to 2% at `decay_end`. Up to there it never depends on `train.steps`.

    Steps past that are an extension, which does the same again from half the rate.
    """

    config: TrainConfig
    decay_end: int  # 0 keeps the rate constant
    extension: tuple[int, int]  # the step before its first, and its last

    @staticmethod
    def of(config: TrainConfig, planned: int, done: int, decay_end: int, extension: tuple[int, int]) -> "Schedule":
        """The last three arguments are a checkpoint's, or zero. A run that had finished begins a new extension."""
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


def sample_vocabulary(
    needed: np.ndarray, size: int, samples: int, seed: int, step: int
) -> tuple[np.ndarray, np.ndarray]:
    """Ids for a sampled softmax, and how many words each stands for.

    The step's own words are all there. Of the others, word i is drawn with a chance proportional to 1 / i,
    as ids are roughly in order of frequency, and is weighted by the inverse, so the normaliser stays unbiased.
    """
    certain = samples / (1 + math.log(max(size / samples, 1)))
    for _ in range(8):  # solve certain * (1 + log(size / certain)) = samples
        certain = samples / (1 + math.log(max(size / certain, 1)))
    chance = np.minimum(1.0, certain / np.arange(1, size + 1))
    chance[needed] = 1.0
    ids = np.flatnonzero(np.random.default_rng([seed, step, 1]).random(size) < chance)
    return ids, 1 / chance[ids]
