"""What step t trains on. All of it follows from the seed, the data and t."""

from collections.abc import Iterator, Sequence

import numpy as np

from kgdist.config import CHECKER, Config, Mix, Variant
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
    if (name == CHECKER) != config.model.judges:
        raise KgdistError("the variant checker and model.judges go together; the recipe `checker` sets both")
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
