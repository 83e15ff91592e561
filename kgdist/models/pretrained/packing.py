"""Prompts and replies end to end, without padding. Prompts that begin alike hold those tokens once."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from kgdist.data.examples import Ragged
from kgdist.kernels.attention import Spans
from kgdist.knowledge.retrieval import joined_ranges
from kgdist.models.batch import indices


@dataclass(frozen=True)
class Part:
    """Some of a pack's tokens, in runs. Each run is the end of a sequence, and attends to the whole of it."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]: in their sequences
    key_places: Tensor  # [keys]: each run's sequence, as places among the pack's tokens
    spans: Spans


@dataclass(frozen=True)
class Pack:
    heads: Part  # the tokens that are only read. They come first
    tails: Part  # those that predict a token, in the order of the sequences


@dataclass(frozen=True)
class PackedBatch:
    pack: Pack
    labels: Tensor  # [tail tokens], in the backbone's ids


def _part(sequences: Ragged, places: Ragged, run_lengths: np.ndarray) -> Part:
    positions = Ragged(sequences.places, sequences.lengths).tails(run_lengths).values
    tokens, spans = sequences.tails(run_lengths).values, Spans.of(run_lengths, sequences.lengths)
    return Part(indices(tokens), indices(positions), indices(places.values), spans)


def _shared_places(heads: Ragged) -> tuple[Ragged, np.ndarray, np.ndarray]:
    """Each token's place; the sequences that bring new tokens, in their order; and how many each brings.

    In sorted order, a sequence shares no more with any earlier one than with the one just before it.
    """
    order = np.array(sorted(range(len(heads)), key=lambda number: heads[number].tobytes()))
    places, new = Ragged(np.empty(len(heads.values), np.int64), heads.lengths), np.empty(len(heads), np.int64)
    last, last_places, count = heads.values[:0], places.values[:0], 0
    for turn, number in enumerate(order):
        own, both = heads[number], min(len(last), heads.lengths[number])
        shared = int(np.append(own[:both] != last[:both], True).argmax())
        new[turn] = len(own) - shared
        places[number][:] = np.append(last_places[:shared], np.arange(count, count + new[turn]))
        last, last_places, count = own, places[number], count + new[turn]
    return places, order[new > 0], new[new > 0]


def pack(sequences: Ragged, tail_lengths: np.ndarray) -> Pack:
    """The last `tail_lengths` tokens of each sequence predict. Each has at least one of those, and one before them."""
    head_lengths = sequences.lengths - tail_lengths
    in_heads = joined_ranges(sequences.starts, head_lengths)
    heads = Ragged(sequences.values[in_heads], head_lengths)
    head_places, bringing, new = _shared_places(heads)
    places = np.empty(len(sequences.values), np.int64)
    places[in_heads] = head_places.values
    places[joined_ranges(sequences.starts + head_lengths, tail_lengths)] = new.sum() + np.arange(tail_lengths.sum())
    return Pack(
        heads=_part(heads.take(bringing), head_places.take(bringing), new),
        tails=_part(sequences, Ragged(places, sequences.lengths), tail_lengths),
    )
