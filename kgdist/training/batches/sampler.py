"""A rank's share of each step's global batch, laid out on the host."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from kgdist.config import Mix, TrainConfig
from kgdist.data.examples import Examples, Ragged
from kgdist.data.hashing import scramble
from kgdist.data.streams import Stream
from kgdist.data.tokenizer import EOS
from kgdist.models.batch import Sample, indices
from kgdist.models.protocol import Batch, Model, Rows
from kgdist.training.batches.augmentation import Augmenter
from kgdist.training.batches.tasks import draw_tasks, sample_vocabulary

# A global batch with more examples than one for so many words names much of the vocabulary. Finding out which
# words would cost a rank more time than reducing the tables whole.
_WORDS_PER_EXAMPLE = 16
_COUNTED_EXAMPLES = 16_000


@dataclass(frozen=True)
class MicroBatch:
    """What one forward and backward pass needs.

    When a batch has several shares, a table's gradient is laid out by the rows of the global batch, or by all of its
    rows. It then has the same shape for each share on every rank, and they can be added as they lie.
    """

    batch: Batch
    global_tokens: Tensor  # []: the target tokens of the global batch
    global_rows: Rows = field(default_factory=dict)  # their ids, unless a table goes whole
    places: Rows = field(default_factory=dict)  # where each of this share's rows lies among those


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    mix: Mix
    grounded: bool  # whether any example of the global batch has facts
    tokens: int  # target tokens of the global batch; a row that is taught to decline counts with its own
    shares: list[MicroBatch]  # this rank's, one for each accumulation


def first_targets(stream: Stream) -> Ragged:
    """The shards are shuffled, so these are a fair sample."""
    return stream.select(0, min(stream.size, _COUNTED_EXAMPLES)).targets()


def target_counts(streams: list[Stream], vocabulary: int) -> np.ndarray:
    """How often each token is a target, in the first examples of each stream."""
    return np.bincount(Ragged.join(list(map(first_targets, streams))).append(EOS).values, minlength=vocabulary)


@dataclass(frozen=True)
class BatchSampler:
    """Deals each global batch out, by target length and in turn, so that no rank waits long for another."""

    model: Model
    streams: list[Stream]
    config: TrainConfig
    seed: int
    rank: int
    ranks: int
    augmenter: Augmenter | None = None

    def steps(self, done: int, longest_first: bool) -> Iterator[Step]:
        draws = draw_tasks([stream.mix for stream in self.streams], self.seed, done)
        for number, (entry, earlier) in enumerate(draws, done + 1):
            yield self.step(self.streams[entry], earlier, number, longest_first)

    def step(self, stream: Stream, earlier: int, number: int, longest_first: bool) -> Step:
        """The batch that follows `earlier` ones of a stream. The Triton GRU likes its sources `longest_first`."""
        model, config, passes = self.model, self.config, self.ranks * self.config.accumulation
        selection = stream.select(earlier * config.batch_size, config.batch_size)
        lengths, grounded = selection.target_lengths(), selection.has_facts()
        tokens = int(lengths.sum()) + len(lengths)
        augmenter, sample = self.augmenter if stream.mix.task == "facts" else None, None

        def read(places: np.ndarray) -> Examples:
            examples = selection.examples(places)
            return (
                augmenter(examples, scramble(earlier * config.batch_size + places, self.seed))
                if augmenter
                else examples
            )

        if 0 < config.softmax_samples < model.vocabulary:
            needed = np.concatenate(
                [selection.targets().values, [EOS], *([augmenter.new_targets] if augmenter else [])]
            )
            sample = Sample(*sample_vocabulary(needed, model.vocabulary, config.softmax_samples, self.seed, number))

        by_length, batches = np.argsort(lengths.astype(np.uint16), kind="stable"), []
        for first in range(self.rank, passes, self.ranks):
            examples = read(np.sort(by_length[first::passes]))
            if longest_first:
                examples = examples.take(np.argsort(-examples.source.lengths, kind="stable"))
            batches.append(model.lay_out(examples, grounded, sample))

        global_rows: Rows = {}
        if passes > 1 and model.table_rows(batches[0]) and config.batch_size * _WORDS_PER_EXAMPLE <= model.vocabulary:
            global_rows = model.table_rows(model.lay_out(read(np.arange(len(lengths))), grounded, sample))
        shares = [
            MicroBatch(batch, torch.tensor(tokens), global_rows, self._places(batch, global_rows) if passes > 1 else {})
            for batch in batches
        ]
        return Step(number, stream.mix, grounded, tokens, shares)

    def _places(self, batch: Batch, global_rows: Rows) -> Rows:
        return {
            name: indices(global_rows[name].numpy().searchsorted(ids.numpy())) if global_rows else ids
            for name, ids in self.model.table_rows(batch).items()
        }
