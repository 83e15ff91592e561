"""Generated corpora with Zipf(1.1) words: the paper-size training workload, and corpora of any size."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kgdist.files import json_lines
from kgdist.records import Conversation, Fact

_SYLLABLES = [consonant + vowel for consonant in "bcdfghklmnprstvwz" for vowel in ("a", "e", "i", "o", "u", "an", "er")]
_ROWS_AT_ONCE = 50_000


class Language:
    def __init__(self, types: int, seed: int = 0) -> None:
        spellings = itertools.chain.from_iterable(itertools.product(_SYLLABLES, repeat=n) for n in (1, 2, 3))
        self.words = np.array(["".join(parts) for parts in itertools.islice(spellings, types)], object)
        self.random = np.random.default_rng(seed)
        weights = np.arange(1, types + 1) ** -1.1
        self._quantiles = self.words[np.cumsum(weights / weights.sum()).searchsorted(np.arange(1 << 24) / (1 << 24))]

    def texts(self, count: int, mean_words: float) -> list[str]:
        """Lengths are spread as those of short messages are: a gamma distribution, cut at three times the mean."""
        lengths = self.random.gamma(4, mean_words / 4, count).round().clip(2, 3 * mean_words).astype(int)
        words = self._quantiles[self.random.integers(1 << 24, size=lengths.sum())].tolist()
        ends = lengths.cumsum().tolist()
        return [" ".join(words[start:end]) for start, end in zip([0, *ends], ends)]


def _write(path: Path, batches: Iterator[list]) -> list[str]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for batch in batches:
            file.write(json_lines(batch))
    return [str(path)]


def _sizes(total: int) -> list[int]:
    return [min(_ROWS_AT_ONCE, total - start) for start in range(0, total, _ROWS_AT_ONCE)]


def write_corpus(
    folder: Path, language: Language, general: int, grounded: int, facts: int, words: tuple[float, float] = (15, 15)
) -> dict[str, list[str]]:
    """Three-turn general rows, and two-turn grounded rows that name an entity by handle.

    `words` are the mean lengths of a context turn and of a response. One entity in 2,000 has 10,000 facts and the
    others 10 to 30; an entity is talked about in proportion to its facts.
    """
    counts = language.random.integers(10, 31, facts // 10)
    counts[1000::2000] = 10_000
    owners = np.arange(len(counts)).repeat(counts)[:facts]

    def general_rows() -> Iterator[list]:
        for size in _sizes(general):
            turns = zip(language.texts(size, words[0]), language.texts(size, words[0]), language.texts(size, words[1]))
            yield [Conversation([first, second], response) for first, second, response in turns]

    def grounded_rows() -> Iterator[list]:
        for size in _sizes(grounded):
            turns = zip(
                language.random.choice(owners, size), language.texts(size, words[0]), language.texts(size, words[1])
            )
            yield [Conversation([f"@venue{entity} {message}"], response) for entity, message, response in turns]

    def fact_rows() -> Iterator[list]:
        for own in np.array_split(owners, len(_sizes(facts))):
            yield [Fact(f"venue{entity}", text) for entity, text in zip(own, language.texts(len(own), 15))]

    makers = {"general": (general, general_rows), "train": (grounded, grounded_rows), "facts": (facts, fact_rows)}
    return {name: _write(folder / f"{name}.jsonl", rows()) for name, (count, rows) in makers.items() if count}
