"""The words and numbers of many examples at once, as keys that are equal where they recur within an example."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from kgdist.data.examples import Examples, Ragged
from kgdist.data.hashing import among, scramble
from kgdist.data.tokenizer import SEP, Tokenizer
from kgdist.knowledge.retrieval import joined_ranges
from kgdist.knowledge.store import offsets
from kgdist.knowledge.words import key_of, language_of

SOURCE, TARGET, FACTS = range(3)
FEW_DIGITS_SHARE = 0.3  # of new numbers are drawn from three digits, so that they repeat: those are the hard ones
_ALL = slice(None)
_POWERS = np.cumprod(np.full(64, np.uint64(0x9E3779B97F4A7C15)))


class Tokens:
    """All tokens of some examples: the sources', then the targets', then the facts'."""

    def __init__(self, examples: Examples, seeds: np.ndarray) -> None:
        self.sequences, self._seeds = Ragged.join([examples.source, examples.target, examples.facts]), seeds
        self.values, self.sequence, numbers = self.sequences.values, self.sequences.owners, np.arange(len(examples))
        self.example = np.concatenate([numbers, numbers, examples.fact_numbers.owners])  # for each sequence
        self._part = np.arange(3).repeat([len(examples), len(examples), len(examples.facts)])

    def runs(self, places: np.ndarray, breaks: np.ndarray) -> Ragged:
        """The places of some tokens, cut where `breaks` is true and wherever a new sequence begins."""
        firsts = np.flatnonzero(breaks | (np.diff(self.sequence[places], prepend=-1) != 0))
        return Ragged(places, np.diff(firsts, append=len(places)))

    def items(self, runs: Ragged, values: np.ndarray) -> "Items":
        """`values` has a number for each token of the runs. Runs with one sum, in one example, get one key."""
        sequence = self.sequence[runs.values[runs.starts]]
        sums, example = np.add.reduceat(values, runs.starts) if len(runs) else values, self.example[sequence]
        return Items(self, runs, sums, scramble(sums + self._seeds[example]), sequence, example, self._part[sequence])


@dataclass(frozen=True)
class Items:
    """Numbers, words or single tokens."""

    tokens: Tokens
    places: Ragged  # of each one's tokens
    content: np.ndarray
    key: np.ndarray
    sequence: np.ndarray
    example: np.ndarray
    part: np.ndarray

    @functools.cached_property
    def _keys_by_part(self) -> list[np.ndarray]:
        return [np.sort(self.key[self.part == part]) for part in (SOURCE, TARGET, FACTS)]

    def also_in(self, part: int, which: np.ndarray | slice = _ALL) -> np.ndarray:
        return among(self.key[which], self._keys_by_part[part])

    def examples_with(self, chosen: np.ndarray, examples: Examples) -> np.ndarray:
        return np.bincount(self.example[chosen], minlength=len(examples)) > 0

    def facts_with(self, chosen: np.ndarray, examples: Examples) -> np.ndarray:
        return np.bincount(self.sequence[chosen], minlength=len(self.tokens.sequences))[2 * len(examples) :] > 0


def _spelling(text: str) -> tuple[np.uint64, int]:
    letters = np.frombuffer(text.encode()[: len(_POWERS)], np.uint8)
    return (letters * _POWERS[: len(letters)]).sum(dtype=np.uint64), len(letters)


class Lexicon:
    """What each token of a vocabulary is, as part of a word, a name or a number."""

    def __init__(self, tokenizer: Tokenizer, language: str) -> None:
        texts, stop_words = tokenizer.piece_texts, language_of(language).stop_words
        letters = ["".join(filter(str.isalnum, key_of(text))) if text.isprintable() else "" for text in texts]
        self.tokenizer, self.stop_words = tokenizer, stop_words
        self.digit_tokens = np.array(tokenizer.digit_tokens)
        self._digits = np.full(len(texts), -1)
        self._digits[self.digit_tokens.astype(int)] = np.arange(len(self.digit_tokens))
        self._is_digit = self._digits >= 0
        self.has_digit = np.array([any(map(str.isdecimal, text)) for text in letters])
        self._starts_word = tokenizer.starts_word | tokenizer.is_gap | (np.arange(len(texts)) == SEP)
        capitals = np.array([text[:1].isupper() and key not in stop_words for text, key in zip(texts, letters)])
        self.starts_name = tokenizer.starts_word & capitals
        self.name_tokens = np.flatnonzero(self.starts_name)
        # A word's hash is a polynomial in its letters and digits, whatever their case and however they are split.
        hashes, sizes = zip(*map(_spelling, letters))
        self._hashes, self._sizes = np.array(hashes, np.uint64), np.array(sizes)
        self._stop_words = np.sort(np.array([0, *(_spelling(key_of(word))[0] for word in stop_words)], np.uint64))

    def numbers(self, tokens: Tokens) -> Items:
        digits = np.flatnonzero(self._is_digit.take(tokens.values))
        runs = tokens.runs(digits, np.diff(digits, prepend=-2) > 1)
        return tokens.items(runs, scramble(self._digits[tokens.values[digits]] + 10 * runs.places))

    def words(self, examples: Examples, seeds: np.ndarray) -> Items:
        tokens = Tokens(examples, seeds)
        runs = tokens.runs(np.arange(len(tokens.values)), self._starts_word[tokens.values])
        before = offsets(self._sizes[tokens.values])[:-1]  # letters
        shifts = (before - before[runs.starts].repeat(runs.lengths)).clip(max=len(_POWERS))
        return tokens.items(runs, self._hashes[tokens.values] * np.append(np.uint64(1), _POWERS)[shifts])

    def words_with_names_for_facts(self, examples: Examples, seeds: np.ndarray) -> Items:
        lengths = examples.facts.lengths - examples.facts.lengths_after_last(SEP)
        names = Ragged(examples.facts.values[joined_ranges(examples.facts.starts, lengths)], lengths)
        return self.words(replace(examples, facts=names), seeds)

    def shared_with_facts(self, words: Items) -> np.ndarray:
        """The targets' words that their facts have too, stop words aside."""
        found = np.flatnonzero(words.part == TARGET)
        return found[words.also_in(FACTS, found) & ~among(words.content[found], self._stop_words)]

    def taken_from_facts(self, words: Items) -> np.ndarray:
        """Those of them that no turn has."""
        found = self.shared_with_facts(words)
        return found[~words.also_in(SOURCE, found)]
