"""Each step's global batch, and a rank's micro-batches of it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kgdist.config import TrainConfig
from kgdist.data.examples import Examples
from kgdist.data.hashing import scramble
from kgdist.data.streams import Stream
from kgdist.training.batches.augmentation import Augmenter
from kgdist.training.batches.claims import ClaimMaker
from kgdist.training.batches.tasks import draw_tasks


@dataclass(frozen=True)
class BatchSampler:
    streams: list[Stream]
    config: TrainConfig
    seed: int
    rank: int
    ranks: int
    augmenter: Augmenter | ClaimMaker | None = None

    @property
    def passes(self) -> int:
        """The micro-batches of a step, on all ranks."""
        return self.ranks * self.config.accumulation

    def steps(self, done: int) -> Iterator["Step"]:
        draws = draw_tasks([stream.mix for stream in self.streams], self.seed, done)
        for number, (entry, earlier) in enumerate(draws, done + 1):
            yield Step(self, self.streams[entry], earlier, number)


class Step:
    """The global batch that follows `earlier` ones of a stream. Steps count from 1."""

    def __init__(self, sampler: BatchSampler, stream: Stream, earlier: int, number: int) -> None:
        self.sampler, self.number, self.mix = sampler, number, stream.mix
        self._first = earlier * sampler.config.batch_size
        self._selection = stream.select(self._first, sampler.config.batch_size)
        self._augmenter = sampler.augmenter if stream.mix.task == "facts" else None
        self._lengths = self._selection.target_lengths()
        self._whole: Examples | None = None
        if self._augmenter and self._augmenter.rewrites:
            self._whole = self.examples(np.arange(len(self._lengths)))
            self._lengths = self._whole.target.lengths
        self.grounded = self._selection.has_facts()  # whether any of its examples has facts
        self.tokens = int(self._lengths.sum()) + len(self._lengths)  # of its targets, before any becomes DECLINE

    def examples(self, places: np.ndarray) -> Examples:
        if self._whole:
            return self._whole.take(places)
        examples, seeds = self._selection.examples(places), scramble(self._first + places, self.sampler.seed)
        return self._augmenter(examples, seeds) if self._augmenter else examples

    def micro_batches(self) -> list[Examples]:
        """This rank's. Examples go out by target length and in turn, so that no rank waits long for another."""
        sampler, by_length = self.sampler, np.argsort(self._lengths.astype(np.uint16), kind="stable")
        firsts = range(sampler.rank, sampler.passes, sampler.ranks)
        return [self.examples(np.sort(by_length[first :: sampler.passes])) for first in firsts]

    def possible_targets(self) -> np.ndarray:
        """The tokens that its targets may hold on any rank."""
        endings = [
            part.window.endings[part.chosen] for part in self._selection.parts if part.window.endings is not None
        ]
        own = np.concatenate([self._selection.targets().values, *endings])
        return np.append(own, self._augmenter.new_targets) if self._augmenter else own
