"""Examples laid out for the copying model. An example's memory is its context's tokens and then its facts'."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from kgdist.data.examples import Examples, Ragged
from kgdist.data.tokenizer import BOS, EOS, SEP
from kgdist.knowledge.retrieval import joined_ranges
from kgdist.models.batch import indices
from kgdist.models.recurrent.batch import Candidates, Sample, Sequences, distinct

# A memory token's role says where it stands: in the last turn (0), the one before (1) and so on, or in the best fact
# (TURN_ROLES), the second best and so on. Each place has two roles. The odd one is for a token that also occurs on the
# other side: a fact's token in the last turn, or a context's token in a fact.
TURN_ROLES, RANK_ROLES = 6, 10
ROLES = 2 * (TURN_ROLES + RANK_ROLES)


@dataclass(frozen=True)
class Side:
    """The contexts of a batch, or its facts. Each sequence ends in EOS."""

    sequences: Sequences
    roles: Tensor  # [tokens]
    owners: Tensor  # [tokens]: the sequence of each


@dataclass(frozen=True)
class CopyingBatch:
    context: Side
    facts: Side | None
    memory: Tensor  # [examples, M], as indices into the context's tokens followed by the facts'
    memory_tokens: Tensor  # [examples, M], PAD where there is none
    last_turn: Tensor  # [its tokens], as indices into the context's
    last_turn_grid: Tensor  # [examples, longest], as indices into `last_turn` counted from 1, and 0 for none
    inputs: Sequences  # BOS, then the target
    steps: Tensor  # [examples, longest], as indices into the inputs' tokens
    owners: Tensor  # [target tokens]: the row of each in that grid
    places: Tensor  # [target tokens]: its column
    targets: Tensor
    candidates: Candidates | None


def _grid(lengths: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Sequences that lie end to end, as rows filled up with zeros."""
    grid = np.zeros((len(lengths), lengths.max()), np.int64)
    grid[np.arange(grid.shape[1]) < lengths[:, None]] = values
    return grid


def _turns_from_the_end(context: Ragged) -> np.ndarray:
    separators_so_far = np.cumsum(context.values == SEP)
    return separators_so_far[context.starts + context.lengths - 1].repeat(context.lengths) - separators_so_far


def _shared_tokens(
    context: Ragged, in_last_turn: np.ndarray, facts: Ragged, vocabulary: int
) -> tuple[np.ndarray, np.ndarray]:
    """Which context tokens occur in their example's facts, and which fact tokens in its last turn.

    `facts` has one sequence for each example: all of its facts.
    """
    types, context_words = distinct(context.values, vocabulary)
    column = np.zeros(vocabulary, np.int64)  # words of no context fall into padding's column
    column[types] = np.arange(len(types))
    context_cells = context.owners * len(types) + context_words
    fact_cells = facts.owners * len(types) + column.take(facts.values)
    in_facts, asked = np.zeros((2, len(context) * len(types)), bool)  # [examples, types], flat
    in_facts[fact_cells] = asked[context_cells[in_last_turn]] = True
    return in_facts[context_cells], asked[fact_cells]


def _memory(context: Ragged, facts: Ragged) -> tuple[np.ndarray, np.ndarray]:
    """`CopyingBatch.memory` and `memory_tokens`. `facts` has one sequence for each example."""
    starts = np.column_stack([context.starts, len(context.values) + facts.starts])
    lengths = np.column_stack([context.lengths, facts.lengths])
    places, sizes = joined_ranges(starts.ravel(), lengths.ravel()), lengths.sum(1)
    return _grid(sizes, places), _grid(sizes, np.concatenate([context.values, facts.values]).take(places))


def _side(sequences: Ragged, roles: np.ndarray, vocabulary: int) -> Side:
    if not len(sequences):  # without facts, it reads one that no memory holds, so all ranks have the same gradients
        sequences, roles = Ragged(np.array([EOS]), np.array([1])), np.array([0])
    return Side(sequences=Sequences.of(sequences, vocabulary), roles=indices(roles), owners=indices(sequences.owners))


def lay_out(examples: Examples, grounded: bool, sample: Sample | None, vocabulary: int) -> CopyingBatch:
    examples = examples if grounded else examples.without_facts()
    context, facts, numbers = examples.source.append(EOS), examples.facts.append(EOS), examples.fact_numbers
    facts_by_example = Ragged(facts.values, np.bincount(numbers.owners, facts.lengths, len(examples)).astype(np.int64))

    turn, rank = _turns_from_the_end(context), numbers.places
    in_facts, in_last_turn = _shared_tokens(context, turn == 0, facts_by_example, vocabulary)
    context_roles = 2 * turn.clip(max=TURN_ROLES - 1) + in_facts
    fact_roles = (2 * (TURN_ROLES + rank.clip(max=RANK_ROLES - 1))).repeat(facts.lengths) + in_last_turn

    memory, memory_tokens = _memory(context, facts_by_example)
    last_turn = np.flatnonzero(turn == 0)
    last_turn_lengths = np.bincount(context.owners[last_turn])
    inputs, targets = examples.target.prepend(BOS), examples.labels.values
    return CopyingBatch(
        context=_side(context, context_roles, vocabulary),
        facts=_side(facts, fact_roles, vocabulary) if grounded else None,
        memory=indices(memory),
        memory_tokens=indices(memory_tokens),
        last_turn=indices(last_turn),
        last_turn_grid=indices(_grid(last_turn_lengths, 1 + np.arange(len(last_turn)))),
        inputs=Sequences.of(inputs, vocabulary),
        steps=indices(_grid(inputs.lengths, np.arange(len(targets)))),
        owners=indices(inputs.owners),
        places=indices(inputs.places),
        targets=indices(targets),
        candidates=Candidates.of(sample, targets),
    )
