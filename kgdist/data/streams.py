"""A task's endless stream of examples, in an order that depends on the seed and the data only."""

import zlib
from dataclasses import dataclass

import numpy as np

from kgdist.config import Mix, Task
from kgdist.data.dataset import Dataset
from kgdist.data.examples import Examples, Ragged

WINDOW_BLOCKS = 16


@dataclass(frozen=True)
class _Part:
    window: Examples
    chosen: np.ndarray
    target_lengths: np.ndarray


@dataclass(frozen=True)
class Selection:
    """A run of a stream's examples, not yet copied, since a rank needs only its own part of them."""

    parts: list[_Part]
    task: Task
    reverse_target: str

    def target_lengths(self) -> np.ndarray:
        return np.concatenate([part.target_lengths for part in self.parts])

    def has_facts(self) -> bool:
        if self.task != "facts":
            return self.task == "autoencoder"
        return any(part.window.fact_counts[part.chosen].any() for part in self.parts)

    def targets(self) -> Ragged:
        return Ragged.join(
            [part.window.task_targets(self.task, part.chosen, self.reverse_target) for part in self.parts]
        )

    def examples(self, places: np.ndarray | None = None) -> Examples:
        """All of them, or those at these sorted places."""
        pieces, first = [], 0
        for part in self.parts:
            end = first + len(part.chosen)
            chosen = part.chosen if places is None else part.chosen[places[(first <= places) & (places < end)] - first]
            pieces.append(part.window.for_task(self.task, chosen, self.reverse_target))
            first = end
        return pieces[0] if len(pieces) == 1 else Examples.join(pieces)


class Stream:
    """Each pass shuffles the blocks, then the examples within each window of blocks.

    Any position can be found from the index alone, so a resume reads nothing that went before,
    and every rank can take its own slice of a batch however few shards there are.
    """

    def __init__(self, dataset: Dataset, mix: Mix, seed: int, reverse_target: str = "message") -> None:
        self.mix = mix
        self._reverse_target = reverse_target
        self._read_block = dataset.block_reader(mix.corpus)
        self._blocks = dataset.blocks(mix.corpus)
        self._sizes = self._blocks["facts" if mix.task == "autoencoder" else "examples"].astype(np.int64)
        self._seed = (seed, zlib.crc32(mix.stream.encode()))
        self.size = int(self._sizes.sum())
        self._span = range(0)  # the positions of the open window

    def _open_window(self, position: int) -> None:
        epoch, offset = divmod(position, self.size)
        order = np.random.default_rng([*self._seed, epoch]).permutation(len(self._blocks))
        ends = np.add.reduceat(self._sizes[order], np.arange(0, len(order), WINDOW_BLOCKS)).cumsum()
        window = int(ends.searchsorted(offset, side="right"))
        entries = self._blocks[order[window * WINDOW_BLOCKS :][:WINDOW_BLOCKS]]
        self._window = Examples.join(list(map(self._read_block, entries)))
        self._target_lengths = self._window.task_target_lengths(self.mix.task, self._reverse_target)
        size = len(self._target_lengths)
        self._order = np.random.default_rng([*self._seed, epoch, window + 1]).permutation(size)
        end = epoch * self.size + int(ends[window])
        self._span = range(end - size, end)

    def select(self, position: int, count: int) -> Selection:
        """The examples from `position` on, running into the next pass if need be."""
        parts = []
        while count:
            if position not in self._span:
                self._open_window(position)
            chosen = self._order[position - self._span.start :][:count]
            parts.append(_Part(self._window, chosen, self._target_lengths[chosen]))
            position, count = position + len(chosen), count - len(chosen)
        return Selection(parts, self.mix.task, self._reverse_target)

    def read(self, position: int, count: int) -> Examples:
        return self.select(position, count).examples()
