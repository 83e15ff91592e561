"""FACTS rows changed as they are read, so that a model must follow its facts and cannot get by on remembering.

- The numbers and names that a target shares with its facts are replaced, everywhere in the row.
- A row keeps only its last turn, as when a user asks straight away.
- Where all facts carry their entity's name, a row whose target does not say it may lose it. So a model that is told
  no name makes none up.
- A row loses the facts that its target rests on, and is then to decline. Its target becomes the token DECLINE.
- A row loses facts that its target does not use. Or only rows that decline would have few facts.

Each row has a lot, a random key that follows from its place in its stream. So all of this is the same on any rank.
"""

from dataclasses import dataclass, replace

import numpy as np

from kgdist.config import KnowledgeConfig
from kgdist.data.examples import Examples, Ragged, spans, starts_of
from kgdist.data.hashing import among, scramble, uniform
from kgdist.data.tokenizer import DECLINE, SEP, Tokenizer
from kgdist.knowledge.words import key_of, language_of

SOURCE, TARGET, FACTS = range(3)
_LONG_NUMBER = 4  # digits in a row; nobody says so many without grounds
_FEW_DIGITS_SHARE = 0.3  # of new numbers are drawn from three digits, so that they repeat: those are the hard ones
_ONE_TURN_SHARE = 0.3  # of the rows that vary
_ALL_FACTS_SHARE = 0.12  # of the rows that lose their grounds lose every fact
_NAMELESS_SHARE = 0.5  # of the rows that need no name
_MOST_FIRSTS = 3  # the best-retrieved facts that a thinned row keeps in any case
_ALL = slice(None)
_BASE = np.uint64(0x9E3779B97F4A7C15)
_POWERS = np.cumprod(np.full(64, _BASE))


@dataclass(frozen=True)
class _Tokens:
    """All tokens of some examples: the sources', then the targets', then the facts'."""

    sequences: Ragged
    sequence: np.ndarray  # for each token
    example: np.ndarray  # for each sequence
    part: np.ndarray  # for each sequence

    @staticmethod
    def of(examples: Examples) -> "_Tokens":
        sequences, numbers = Ragged.join([examples.source, examples.target, examples.facts]), np.arange(len(examples))
        example = np.concatenate([numbers, numbers, examples.fact_numbers.owners])
        part = np.arange(3).repeat([len(examples), len(examples), len(examples.facts)])
        return _Tokens(sequences, sequences.owners, example, part)

    def runs(self, places: np.ndarray, breaks: np.ndarray) -> Ragged:
        """The places of some tokens, cut where `breaks` is true and wherever a new sequence begins."""
        firsts = np.flatnonzero(breaks | (np.diff(self.sequence[places], prepend=-1) != 0))
        return Ragged(places, np.diff(firsts, append=len(places)))

    def items(self, runs: Ragged, values: np.ndarray, lots: np.ndarray) -> "_Items":
        """`values` has a number for each token of the runs. Runs with one sum, in one example, get one key."""
        sequence = self.sequence[runs.values[runs.starts]]
        sums = np.add.reduceat(values, runs.starts) if len(runs) else values
        return _Items(
            sums, scramble(sums + lots[self.example[sequence]]), sequence, self.example[sequence], self.part[sequence]
        )


@dataclass(frozen=True)
class _Items:
    """Numbers, words or single tokens."""

    content: np.ndarray
    key: np.ndarray
    sequence: np.ndarray
    example: np.ndarray
    part: np.ndarray

    def also_in(self, part: int, which: np.ndarray | slice = _ALL) -> np.ndarray:
        return among(self.key[which], np.sort(self.key[self.part == part]))


def _spelling(text: str) -> tuple[np.uint64, int]:
    letters = np.frombuffer(text.encode()[: len(_POWERS)], np.uint8)
    return (letters * _POWERS[: len(letters)]).sum(dtype=np.uint64), len(letters)


def _with_last_turn_only(examples: Examples, chosen: np.ndarray) -> Examples:
    source = examples.source
    lengths = np.where(chosen, source.lengths_after_last(SEP), source.lengths)
    return replace(examples, source=source.tails(lengths))


class Augmenter:
    def __init__(
        self,
        tokenizer: Tokenizer,
        knowledge: KnowledgeConfig,
        vary_share: float,
        decline_share: float,
        thin_share: float = 0.0,
    ) -> None:
        self._vary_share, self._decline_share = vary_share, decline_share
        self._thin_share, self._names_facts = thin_share, knowledge.name_facts
        texts, stop_words = tokenizer.piece_texts, language_of(knowledge.language).stop_words
        letters = ["".join(filter(str.isalnum, key_of(text))) if text.isprintable() else "" for text in texts]
        self._digit_tokens = np.array(tokenizer.digit_tokens)
        self._digits = np.full(len(texts), -1)
        self._digits[self._digit_tokens.astype(int)] = np.arange(len(self._digit_tokens))
        self._is_digit = self._digits >= 0
        self._has_digit = np.array([any(map(str.isdecimal, text)) for text in letters])
        self._starts_word = tokenizer.starts_word | (np.arange(len(texts)) == SEP)
        capitals = np.array([text[:1].isupper() and key not in stop_words for text, key in zip(texts, letters)])
        self._starts_name = tokenizer.starts_word & capitals
        self._name_tokens = np.flatnonzero(self._starts_name)
        # A word's hash is a polynomial in its letters and digits, whatever their case and however they are split.
        hashes, sizes = zip(*map(_spelling, letters))
        self._hashes, self._sizes = np.array(hashes, np.uint64), np.array(sizes)
        self._stop_words = np.sort(np.array([0, *(_spelling(key_of(word))[0] for word in stop_words)], np.uint64))

    @property
    def new_targets(self) -> np.ndarray:
        """The tokens that it may bring into a target."""
        return np.concatenate([[DECLINE], self._digit_tokens, self._name_tokens]).astype(int)

    def __call__(self, examples: Examples, lots: np.ndarray) -> Examples:
        tokens = _Tokens.of(examples)
        digits = np.flatnonzero(self._is_digit.take(tokens.sequences.values))
        runs = tokens.runs(digits, np.diff(digits, prepend=-2) > 1)
        numbers = tokens.items(runs, scramble(self._digits[tokens.sequences.values[digits]] + 10 * runs.places), lots)
        in_facts = numbers.also_in(FACTS)

        values, varies = tokens.sequences.values.copy(), uniform(lots, 1) < self._vary_share
        self._vary_numbers(values, runs, numbers.key, varies[numbers.example] & in_facts & numbers.also_in(TARGET))
        self._vary_names(values, tokens, lots, varies & (uniform(lots, 2) < 0.5))
        source, target, facts = np.split(values, np.cumsum([len(examples.source.values), len(examples.target.values)]))
        examples = Examples(
            Ragged(source, examples.source.lengths),
            Ragged(target, examples.target.lengths),
            Ragged(facts, examples.facts.lengths),
            examples.fact_counts,
        )
        repeats_context = np.bincount(
            numbers.example[(numbers.part == TARGET) & numbers.also_in(SOURCE)], minlength=len(lots)
        )
        examples = _with_last_turn_only(
            examples, varies & (repeats_context == 0) & (uniform(lots, 10) < _ONE_TURN_SHARE)
        )
        if self._names_facts:
            examples = self._without_unsaid_names(examples, lots)
        if self._thin_share:
            examples = self._thinned(examples, lots)
        # Some rows lack their grounds already. They would teach the model to make numbers up.
        made_up = (numbers.part == TARGET) & (runs.lengths >= _LONG_NUMBER) & ~in_facts & ~numbers.also_in(SOURCE)
        declines = np.bincount(numbers.example[made_up], minlength=len(examples)) > 0
        return self._decline(examples, lots, declines) if self._decline_share else examples

    def _vary_numbers(self, values: np.ndarray, runs: Ragged, keys: np.ndarray, chosen: np.ndarray) -> None:
        runs = runs.take(np.flatnonzero(chosen))
        keys = keys[chosen].repeat(runs.lengths)
        draws = scramble(keys + runs.places.astype(np.uint64), 3)
        draws = np.where(uniform(keys, 4) < _FEW_DIGITS_SHARE, scramble(keys + draws % np.uint64(3), 5), draws)
        values[runs.values] = self._digit_tokens[draws % np.uint64(10)]

    def _vary_names(self, values: np.ndarray, tokens: _Tokens, lots: np.ndarray, varies: np.ndarray) -> None:
        """The first token of a capitalised word gives way to another such, which makes a name never seen before."""
        places = np.flatnonzero(self._starts_name.take(values))
        places = places[varies[tokens.example[tokens.sequence[places]]]]
        names = tokens.items(Ragged(places, np.ones(len(places), int)), values[places].astype(np.uint64), lots)
        within_target = (names.part == TARGET) & (places > tokens.sequences.starts[names.sequence])
        chosen = among(names.key, np.sort(names.key[within_target])) & (names.also_in(FACTS) | names.also_in(SOURCE))
        if chosen.any():
            values[places[chosen]] = self._name_tokens[names.key[chosen] % np.uint64(len(self._name_tokens))]

    def _words(self, tokens: _Tokens, lots: np.ndarray) -> tuple[Ragged, _Items]:
        values = tokens.sequences.values
        runs, sizes = tokens.runs(np.arange(len(values)), self._starts_word[values]), self._sizes[values]
        letters_before = starts_of(sizes) - starts_of(sizes)[runs.starts].repeat(runs.lengths)
        shifts = np.append(np.uint64(1), _POWERS)[letters_before.clip(max=len(_POWERS))]
        return runs, tokens.items(runs, self._hashes[values] * shifts, lots)

    def _words_with_names_for_facts(self, examples: Examples, lots: np.ndarray) -> _Items:
        lengths = examples.facts.lengths - examples.facts.lengths_after_last(SEP)
        names = Ragged(examples.facts.values[spans(examples.facts.starts, lengths)], lengths)
        return self._words(_Tokens.of(replace(examples, facts=names)), lots)[1]

    def _thinned(self, examples: Examples, lots: np.ndarray) -> Examples:
        """A fact stays if it is among the first few, or has a word of the target that no turn and no name has."""
        tokens, facts = _Tokens.of(examples), examples.fact_numbers
        words, named = self._words(tokens, lots)[1], self._words_with_names_for_facts(examples, lots)
        taken = words.also_in(TARGET) & ~words.also_in(SOURCE) & ~among(words.content, self._stop_words)
        taken &= ~among(words.key, np.sort(named.key[named.part == FACTS]))
        is_used = np.bincount(words.sequence[taken], minlength=len(tokens.sequences))[2 * len(examples) :] > 0
        firsts = np.where(
            uniform(lots, 12) < self._thin_share, 1 + uniform(lots, 13) * _MOST_FIRSTS // 1, facts.lengths
        )
        kept = np.flatnonzero(is_used | (facts.places < firsts[facts.owners]))
        counts = np.bincount(facts.owners[kept], minlength=len(lots))
        return replace(examples, facts=examples.facts.take(kept), fact_counts=counts)

    def _without_unsaid_names(self, examples: Examples, lots: np.ndarray) -> Examples:
        facts, texts = examples.facts, examples.facts.lengths_after_last(SEP)
        words = self._words_with_names_for_facts(examples, lots)
        said = (words.part == TARGET) & words.also_in(FACTS) & ~among(words.content, self._stop_words)
        keeps = (np.bincount(words.example[said], minlength=len(lots)) > 0) | (uniform(lots, 11) >= _NAMELESS_SHARE)
        return replace(examples, facts=facts.tails(np.where(keeps[examples.fact_numbers.owners], facts.lengths, texts)))

    def _grounds(self, examples: Examples, lots: np.ndarray) -> np.ndarray:
        """For each fact, whether it has a word drawn from those that the target can only have from the facts."""
        tokens = _Tokens.of(examples)
        values, (runs, words) = tokens.sequences.values, self._words(tokens, lots)
        taken = np.flatnonzero(words.part == TARGET)
        taken = taken[words.also_in(FACTS, taken) & ~words.also_in(SOURCE, taken)]
        taken = taken[~among(words.content[taken], self._stop_words)]
        is_number = np.bincount(runs.owners, self._has_digit[values], len(runs))[taken] > 0
        draws = uniform(words.key[taken], 6) + 0.7 * is_number  # numbers are the likelier to be drawn
        highest, chosen = np.zeros(len(examples)), np.zeros(len(examples), np.uint64)
        np.maximum.at(highest, words.example[taken], draws)
        winners = taken[draws == highest[words.example[taken]]]
        chosen[words.example[winners]] = words.key[winners]
        drawn = words.key == chosen[words.example]
        return np.bincount(words.sequence[drawn], minlength=len(tokens.sequences))[2 * len(examples) :] > 0

    def _decline(self, examples: Examples, lots: np.ndarray, declines: np.ndarray) -> Examples:
        chosen, facts = np.flatnonzero((uniform(lots, 7) < self._decline_share) & ~declines), examples.fact_numbers
        removed = np.zeros(len(examples.facts), bool)
        removed[facts.take(chosen).values] = self._grounds(examples.take(chosen), lots[chosen])
        lost = np.bincount(facts.owners[removed], minlength=len(examples))
        removed |= ((lost > 0) & (uniform(lots, 8) < _ALL_FACTS_SHARE))[facts.owners]

        # Retrieval would have filled the places, so half of the rows repeat their last facts: no count gives it away.
        left = Ragged(np.flatnonzero(~removed), np.bincount(facts.owners[~removed], minlength=len(examples)))
        counts = left.lengths + np.minimum(lost, left.lengths) * (uniform(lots, 9) < 0.5)
        places = Ragged(np.empty(counts.sum()), counts).places
        places = np.minimum(places, (2 * left.lengths - 1).repeat(counts) - places)
        kept = examples.facts.take(left.values[left.starts.repeat(counts) + places])

        decline = Ragged(np.array([DECLINE], examples.target.values.dtype), np.array([1], np.int32))
        targets = np.where(declines | (lost > 0), len(examples), np.arange(len(examples)))
        return replace(
            examples, target=Ragged.join([examples.target, decline]).take(targets), facts=kept, fact_counts=counts
        )
