"""Examples laid out for the model. All index arithmetic happens here, on the host, before the step."""

from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgdist.data.examples import Examples, Ragged, spans, starts_of
from kgdist.data.tokenizer import BOS, EOS, PAD, SEP

# A memory token's role: its turn counted from the end, or its fact's rank; twice, for a token
# that occurs on the other side (a fact's in the last turn, the context's in a fact) and one that does not.
TURN_ROLES, RANK_ROLES = 6, 10
ROLES = 2 * (TURN_ROLES + RANK_ROLES)


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int64))


@dataclass(frozen=True)
class Packed:
    """Sequences without padding, step by step, longest first: the layout of `PackedSequence`."""

    types: Tensor  # [distinct tokens]; each is looked up once, so table gradients come out by row
    tokens: Tensor  # [tokens], as indices into `types`
    step_sizes: list[int]  # how many sequences are alive at each step
    order: Tensor  # [sequences], longest first
    slots: Tensor  # [tokens]: where each token, in reading order, lies in the packing
    last: Tensor  # [sequences]: where each sequence's last token lies

    @staticmethod
    def of(sequences: Ragged) -> "Packed":
        order = np.argsort(-sequences.lengths, kind="stable")
        places = sequences.places
        sizes = np.bincount(places)
        slots = starts_of(sizes)[places] + np.argsort(order)[sequences.owners]
        types, inverse = np.unique(sequences.values, return_inverse=True)
        tokens = np.empty_like(inverse)
        tokens[slots] = inverse
        last = slots[sequences.starts + sequences.lengths - 1]
        return Packed(_tensor(types), _tensor(tokens), sizes.tolist(), _tensor(order), _tensor(slots), _tensor(last))


@dataclass(frozen=True)
class PrefixTree:
    """Sequences with each shared prefix once, level by level. The hypotheses of an N-best list share most of theirs."""

    tokens: Tensor  # [nodes]
    parents: Tensor  # [nodes], as indices into the level before
    level_sizes: list[int]
    last: Tensor  # [sequences]: the node at which each ends

    @staticmethod
    def of(sequences: Ragged) -> "PrefixTree":
        node, levels = np.zeros(len(sequences), np.int64), []
        for place in range(sequences.lengths.max()):
            alive = sequences.lengths > place
            edges = node[alive] << 32 | sequences.values[sequences.starts[alive] + place]
            level, node[alive] = np.unique(edges, return_inverse=True)
            levels.append(level)
        edges, sizes = np.concatenate(levels), list(map(len, levels))
        last = starts_of(np.array(sizes))[sequences.lengths - 1] + node
        return PrefixTree(_tensor(edges & 0xFFFFFFFF), _tensor(edges >> 32), sizes, _tensor(last))


@dataclass(frozen=True)
class Bags:
    """Facts as bags of words."""

    width: int  # the most facts that an example has
    types: Tensor  # [distinct tokens]
    tokens: Tensor  # [tokens], as indices into `types`
    starts: Tensor  # [facts]
    owners: Tensor  # [facts]: the example of each
    cells: Tensor  # [facts]: its cell in a grid of [examples, width]

    @staticmethod
    def of(examples: Examples) -> "Bags":
        types, tokens = np.unique(examples.facts.values, return_inverse=True)
        numbers, width = examples.fact_numbers, int(examples.fact_counts.max())
        cells = numbers.owners * width + numbers.places
        return Bags(width, *map(_tensor, (types, tokens, examples.facts.starts, numbers.owners, cells)))


@dataclass(frozen=True)
class Copyable:
    """What a copying decoder attends over: for each example, its context's tokens and then its facts'."""

    facts: Packed | None
    fact_of_token: Tensor  # [fact tokens]
    flat_tokens: Tensor  # [all tokens]: every context, then every fact
    roles: Tensor  # [all tokens]
    grid: Tensor  # [examples, memory], as indices into those two
    tokens: Tensor  # [examples, memory], PAD where there is none
    rank: Tensor  # [examples, memory]: 0 in the context, else the fact's rank from 1
    last_turn: Tensor  # [its tokens], as indices into `flat_tokens`
    last_turn_grid: Tensor  # [examples, longest], as indices into that; short turns repeat their last token
    inputs: Tensor  # [examples, steps]: the decoder's inputs, padded
    cells: Tensor  # [target tokens]: the cell of each in that grid

    @staticmethod
    def of(examples: Examples, source: Ragged, inputs: Ragged) -> "Copyable":
        facts, numbers = examples.facts.append(EOS), examples.fact_numbers
        fact_of_token = facts.owners
        owner = np.concatenate([source.owners, numbers.owners[fact_of_token]])
        tokens = np.concatenate([source.values, facts.values])
        rank = np.concatenate([np.zeros(len(source.values), int), numbers.places[fact_of_token] + 1])

        separators = np.cumsum(source.values == SEP)
        turn = separators[source.starts + source.lengths - 1].repeat(source.lengths) - separators
        in_context, in_facts = np.split(owner << 32 | tokens, [len(source.values)])
        shared = np.concatenate([np.isin(in_context, in_facts), np.isin(in_facts, in_context[turn == 0])])
        place = np.concatenate([turn.clip(max=TURN_ROLES - 1), TURN_ROLES - 1 + rank[len(turn) :].clip(max=RANK_ROLES)])

        sizes = np.bincount(owner)
        grid = np.zeros((len(examples), sizes.max()), int)
        real = np.arange(sizes.max()) < sizes[:, None]
        grid[real] = np.argsort(owner, kind="stable")
        padded = np.full((len(examples), inputs.lengths.max()), PAD)
        cells = spans(np.arange(len(examples)) * padded.shape[1], inputs.lengths)
        padded.flat[cells] = inputs.values
        last_turn = np.flatnonzero(turn == 0)
        lengths = np.bincount(owner[last_turn])
        arrays = (
            fact_of_token,
            tokens,
            2 * place + shared,
            grid,
            np.where(real, tokens[grid], PAD),
            rank[grid],
            last_turn,
            starts_of(lengths)[:, None] + np.minimum(np.arange(lengths.max()), lengths[:, None] - 1),
            padded,
            cells,
        )
        return Copyable(Packed.of(facts) if len(facts) else None, *map(_tensor, arrays))


@dataclass(frozen=True)
class Candidates:
    """The part of the vocabulary that a sampled softmax normalises over."""

    ids: Tensor  # [candidates], sorted
    log_weights: Tensor  # [candidates]: how much of the vocabulary each stands for


@dataclass(frozen=True)
class Batch:
    source: Packed | PrefixTree  # the context, then EOS
    inputs: Packed  # BOS, then the target
    targets: Tensor  # [target tokens]: the target, then EOS, in reading order
    owners: Tensor  # [target tokens]: the example of each
    bags: Bags | None = None
    copyable: Copyable | None = None
    candidates: Candidates | None = None
    weights: Tensor | None = None  # [target tokens]: in a padded batch, 0 for the filler

    def __len__(self) -> int:
        return len(self.inputs.order)

    @staticmethod
    def of(examples: Examples, copy: bool, grounded: bool, share_prefixes: bool = False) -> "Batch":
        """`grounded` says whether the step reads facts; this share of it may still have none."""
        examples = examples if grounded else examples.without_facts()
        source, inputs = examples.source.append(EOS), examples.target.prepend(BOS)
        return Batch(
            PrefixTree.of(source) if share_prefixes and not copy else Packed.of(source),
            Packed.of(inputs),
            _tensor(examples.target.append(EOS).values),
            _tensor(inputs.owners),
            Bags.of(examples) if grounded and not copy else None,
            Copyable.of(examples, source, inputs) if copy else None,
        )

    def to(self, device: torch.device) -> "Batch":
        return self if device.type == "cpu" else _moved(self, device)

    def leaves(self) -> list[Any]:
        """Its tensors and sizes, in a fixed order."""
        return _leaves(self)


def _leaves(value: Any) -> list[Any]:
    return (
        [leaf for field in fields(value) for leaf in _leaves(getattr(value, field.name))]
        if is_dataclass(value)
        else [value]
    )


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.pin_memory().to(device, non_blocking=True)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: _moved(getattr(value, field.name), device) for field in fields(value)})
    return value
