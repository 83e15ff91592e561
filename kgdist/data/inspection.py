"""A look into prepared data: what the trainer will actually see."""

import itertools

import msgspec
import numpy as np

from kgdist.config import Mix
from kgdist.data.dataset import Dataset
from kgdist.data.examples import Examples, encode_rows
from kgdist.data.streams import Stream
from kgdist.data.tokenizer import SEP, UNK, Tokenizer
from kgdist.errors import KgdistError
from kgdist.records import Conversation

_MEASURED = 8_000  # the shards are shuffled, so the first examples are a fair sample


class Lengths(msgspec.Struct):
    mean: float
    p95: float
    longest: int


class StreamSummary(msgspec.Struct):
    examples: int
    measured: int
    source_tokens: Lengths
    target_tokens: Lengths
    unknown_rate: float  # per cent of source and target tokens
    link_coverage: float  # per cent of examples with facts
    shown: list[Conversation]


def _lengths(lengths: np.ndarray) -> Lengths:
    return Lengths(float(lengths.mean()), float(np.percentile(lengths, 95)), int(lengths.max()))


def _decoded(examples: Examples, number: int, tokenizer: Tokenizer) -> Conversation:
    runs = itertools.groupby(examples.source[number].tolist(), lambda token: token == SEP)
    return Conversation(
        [tokenizer.decode(list(tokens)) for separator, tokens in runs if not separator],
        tokenizer.decode(examples.target[number].tolist()),
        facts=[tokenizer.decode(examples.facts[fact].tolist()) for fact in examples.fact_numbers[number]],
        system=(tokenizer.decode(examples.system[number].tolist()) or None) if examples.system else None,
    )


def inspect(dataset: Dataset, name: str = "", shown: int = 3, seed: int = 0) -> dict[str, StreamSummary]:
    """Every stream and held-out split, or the one named."""
    sizes = dataset.manifest.streams | dataset.manifest.held_out
    if name and name not in sizes:
        raise KgdistError(f"{dataset.location} has no stream {name}; choose from {', '.join(sizes)}")
    summaries = {}
    for stream in [name] if name else sizes:
        corpus, part = stream.split("/")
        measured = min(sizes[stream], _MEASURED)
        if stream in dataset.manifest.held_out:
            examples = encode_rows(dataset.rows(corpus, part)[:measured], dataset.tokenizer)  # type: ignore[arg-type]
        else:
            examples = Stream(dataset, Mix(corpus, part), seed).read(0, measured)  # type: ignore[arg-type]
        tokens = np.concatenate([examples.source.values, examples.target.values])
        summaries[stream] = StreamSummary(
            sizes[stream],
            measured,
            _lengths(examples.source.lengths),
            _lengths(examples.target.lengths),
            100 * float((tokens == UNK).sum()) / max(len(tokens), 1),
            100 * float((examples.fact_counts > 0).mean()),
            [_decoded(examples, number, dataset.tokenizer) for number in range(min(shown, measured))],
        )
    return summaries
