"""A task's endless stream of examples, in an order that depends on the seed and the data only."""

import zlib

import numpy as np

from kgdist.config import Mix
from kgdist.data.dataset import Dataset
from kgdist.data.examples import Examples
from kgdist.data.shards import read_block

WINDOW_BLOCKS = 16


class Stream:
    """Each pass shuffles the blocks, then the examples within each window of blocks.

    Any position can be found from the index alone, so a resume reads nothing that went before,
    and every rank can take its own slice of a batch however few shards there are.
    """

    def __init__(self, dataset: Dataset, mix: Mix, seed: int, reverse_target: str = "message") -> None:
        self._task = mix.task
        self._reverse_target = reverse_target
        self._shards = dataset.shards(mix.corpus)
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
        self._window = Examples.join([read_block(self._shards[entry["shard"]], entry) for entry in entries])
        size = self._window.task_size(self._task)
        self._order = np.random.default_rng([*self._seed, epoch, window + 1]).permutation(size)
        end = epoch * self.size + int(ends[window])
        self._span = range(end - size, end)

    def read(self, position: int, count: int) -> Examples:
        """The examples from `position` on, running into the next pass if need be."""
        parts = []
        while count:
            if position not in self._span:
                self._open_window(position)
            chosen = self._order[position - self._span.start :][:count]
            parts.append(self._window.for_task(self._task, chosen, self._reverse_target))
            position, count = position + len(chosen), count - len(chosen)
        return parts[0] if len(parts) == 1 else Examples.join(parts)
