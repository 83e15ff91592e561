"""FACTS rows changed as they are read, so that a model must follow its facts and cannot get by on remembering.

Each row has a seed, which follows from its place in its stream. So all of this is the same on any rank.
"""

import functools
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from kgdist.config import KnowledgeConfig
from kgdist.data.examples import Examples, Ragged
from kgdist.data.hashing import among, scramble, uniform
from kgdist.data.tokenizer import DECLINE, SEP, Tokenizer
from kgdist.training.batches.rewriting import rewritten
from kgdist.training.batches.words import FACTS, FEW_DIGITS_SHARE, SOURCE, TARGET, Items, Lexicon, Tokens

_LONG_NUMBER = 4  # digits in a row; nobody says so many without grounds
_ONE_TURN_SHARE = 0.3  # of the rows that vary
_ALL_FACTS_SHARE = 0.12  # of the rows that lose their grounds lose every fact
_NAMELESS_SHARE = 0.5  # of the rows that need no name
_MOST_FIRSTS = 3  # the best-retrieved facts that a thinned row keeps in any case


class Draw(IntEnum):
    """The random streams. A run's batches follow from these numbers, so none may change."""

    VARIES, NAMES, DIGITS, HAS_FEW_DIGITS, FEW_DIGITS = range(1, 6)
    GROUNDS, DECLINES, ALL_FACTS, REFILLED = range(6, 10)
    ONE_TURN, NAMELESS, THINNED, FIRSTS = range(10, 14)


@dataclass(frozen=True)
class Original:
    """The rows as they were read, which each transform may consult."""

    examples: Examples
    seeds: np.ndarray
    lexicon: Lexicon

    @functools.cached_property
    def numbers(self) -> Items:
        return self.lexicon.numbers(Tokens(self.examples, self.seeds))

    def drawn(self, stream: Draw, share: float) -> np.ndarray:
        return uniform(self.seeds, stream) < share


def _with_tokens(examples: Examples, places: np.ndarray, tokens: np.ndarray) -> Examples:
    parts = examples.source, examples.target, examples.facts
    values = np.concatenate([part.values for part in parts])
    values[places] = tokens
    first, second = len(examples.source.values), len(values) - len(examples.facts.values)
    cut = values[:first], values[first:second], values[second:]
    source, target, facts = (Ragged(own, part.lengths) for own, part in zip(cut, parts))
    return replace(examples, source=source, target=target, facts=facts)


def vary_numbers(examples: Examples, rows: Original, share: float) -> Examples:
    """The numbers that a target shares with its facts become new ones, everywhere in the row."""
    numbers = rows.numbers
    chosen = rows.drawn(Draw.VARIES, share)[numbers.example] & numbers.also_in(FACTS) & numbers.also_in(TARGET)
    runs = numbers.places.take(np.flatnonzero(chosen))
    keys = numbers.key[chosen].repeat(runs.lengths)
    draws = scramble(keys + runs.places.astype(np.uint64), Draw.DIGITS)
    few = scramble(keys + draws % np.uint64(3), Draw.FEW_DIGITS)
    draws = np.where(uniform(keys, Draw.HAS_FEW_DIGITS) < FEW_DIGITS_SHARE, few, draws)
    return _with_tokens(examples, runs.values, rows.lexicon.digit_tokens[draws % np.uint64(10)])


def vary_names(examples: Examples, rows: Original, share: float) -> Examples:
    """The first token of a capitalised word gives way to another such, which makes a name never seen before."""
    tokens, others = rows.numbers.tokens, rows.lexicon.name_tokens
    varies = rows.drawn(Draw.VARIES, share) & rows.drawn(Draw.NAMES, 0.5)
    places = np.flatnonzero(rows.lexicon.starts_name.take(tokens.values))
    places = places[varies[tokens.example[tokens.sequence[places]]]]
    names = tokens.items(Ragged(places, np.ones(len(places), int)), tokens.values[places].astype(np.uint64))
    within_target = (names.part == TARGET) & (places > tokens.sequences.starts[names.sequence])
    chosen = among(names.key, np.sort(names.key[within_target])) & (names.also_in(FACTS) | names.also_in(SOURCE))
    return _with_tokens(examples, places[chosen], others[names.key[chosen] % np.uint64(len(others))])


def vary_texts(examples: Examples, rows: Original, share: float) -> Examples:
    """Both of those, for a tokenizer that may split a number or a name in one way here and in another there."""
    return rewritten(examples, rows.lexicon, rows.seeds, rows.drawn(Draw.VARIES, share), rows.drawn(Draw.NAMES, 0.5))


def keep_last_turn(examples: Examples, rows: Original, share: float) -> Examples:
    """As when a user asks straight away. A row whose target repeats a number of its context stays whole."""
    numbers, source = rows.numbers, examples.source
    repeats = numbers.examples_with((numbers.part == TARGET) & numbers.also_in(SOURCE), examples)
    chosen = rows.drawn(Draw.VARIES, share) & rows.drawn(Draw.ONE_TURN, _ONE_TURN_SHARE) & ~repeats
    last = source.lengths_after_last(SEP)  # none, if the assistant spoke last
    return replace(examples, source=source.tails(np.where(chosen & (last > 0), last, source.lengths)))


def drop_unsaid_names(examples: Examples, rows: Original, share: float) -> Examples:
    """Facts lose their entity's name if the target does not say it. So a model that is told no name makes none up."""
    facts, words = examples.facts, rows.lexicon.words_with_names_for_facts(examples, rows.seeds)
    loses = rows.drawn(Draw.NAMELESS, share) & ~words.examples_with(rows.lexicon.shared_with_facts(words), examples)
    lengths = np.where(loses[examples.fact_numbers.owners], facts.lengths_after_last(SEP), facts.lengths)
    return replace(examples, facts=facts.tails(lengths))


def thin_facts(examples: Examples, rows: Original, share: float) -> Examples:
    """A row loses the later facts that its target does not use. Or only rows that decline would have few facts."""
    lexicon, facts = rows.lexicon, examples.fact_numbers
    words, named = lexicon.words(examples, rows.seeds), lexicon.words_with_names_for_facts(examples, rows.seeds)
    taken = np.setdiff1d(words.key[lexicon.taken_from_facts(words)], named.key[named.part == FACTS])
    firsts = 1 + uniform(rows.seeds, Draw.FIRSTS) * _MOST_FIRSTS // 1
    firsts = np.where(rows.drawn(Draw.THINNED, share), firsts, facts.lengths)
    kept = np.flatnonzero(words.facts_with(among(words.key, taken), examples) | (facts.places < firsts[facts.owners]))
    counts = np.bincount(facts.owners[kept], minlength=len(examples))
    return replace(examples, facts=examples.facts.take(kept), fact_counts=counts)


def _grounds(examples: Examples, seeds: np.ndarray, lexicon: Lexicon) -> np.ndarray:
    """For each fact, whether it has a word drawn from those that the target can only have from the facts."""
    words = lexicon.words(examples, seeds)
    taken = lexicon.taken_from_facts(words)
    is_number = np.bincount(words.places.owners, lexicon.has_digit[words.tokens.values], len(words.key))[taken] > 0
    draws = uniform(words.key[taken], Draw.GROUNDS) + 0.7 * is_number  # numbers are the likelier to be drawn
    highest, chosen = np.zeros(len(examples)), np.zeros(len(examples), np.uint64)
    np.maximum.at(highest, words.example[taken], draws)
    winners = taken[draws == highest[words.example[taken]]]
    chosen[words.example[winners]] = words.key[winners]
    return words.facts_with(words.key == chosen[words.example], examples)


def remove_grounds(examples: Examples, rows: Original, share: float) -> Examples:
    """A row loses the facts that its target rests on, and is then to decline."""
    # Some rows lack their grounds already. They would teach the model to make numbers up.
    numbers, facts = rows.numbers, examples.fact_numbers
    long = np.flatnonzero((numbers.part == TARGET) & (numbers.places.lengths >= _LONG_NUMBER))
    declines = numbers.examples_with(long[~numbers.also_in(FACTS, long) & ~numbers.also_in(SOURCE, long)], examples)
    chosen, removed = np.flatnonzero(rows.drawn(Draw.DECLINES, share) & ~declines), np.zeros(len(examples.facts), bool)
    removed[facts.take(chosen).values] = _grounds(examples.take(chosen), rows.seeds[chosen], rows.lexicon)
    lost = np.bincount(facts.owners[removed], minlength=len(examples))
    removed |= ((lost > 0) & rows.drawn(Draw.ALL_FACTS, _ALL_FACTS_SHARE))[facts.owners]

    # Retrieval would have filled the places, so half of the rows repeat their last facts: no count gives it away.
    left = Ragged(np.flatnonzero(~removed), np.bincount(facts.owners[~removed], minlength=len(examples)))
    counts = left.lengths + np.minimum(lost, left.lengths) * rows.drawn(Draw.REFILLED, 0.5)
    places = Ragged(np.empty(counts.sum()), counts).places
    places = np.minimum(places, (2 * left.lengths - 1).repeat(counts) - places)
    kept = examples.facts.take(left.values[left.starts.repeat(counts) + places])

    examples = examples.with_target(rows.lexicon.tokenizer.declining, declines | (lost > 0))
    return replace(examples, facts=kept, fact_counts=counts)


class Augmenter:
    def __init__(
        self, tokenizer: Tokenizer, knowledge: KnowledgeConfig, vary: float, decline: float, thin: float = 0.0
    ) -> None:
        self._lexicon = lexicon = Lexicon(tokenizer, knowledge.language)
        self.rewrites = tokenizer.is_verbatim  # whether a target may grow
        varying = (vary_texts,) if self.rewrites else (vary_numbers, vary_names)
        self._shares = {  # in their order, each with the share of the rows that it is for
            **dict.fromkeys((*varying, keep_last_turn), vary),
            drop_unsaid_names: _NAMELESS_SHARE * knowledge.name_facts,
            thin_facts: thin,
            remove_grounds: decline,
        }
        # The tokens that it may bring into a target.
        self.new_targets = np.concatenate([[DECLINE], lexicon.digit_tokens, lexicon.name_tokens]).astype(int)

    def __call__(self, examples: Examples, seeds: np.ndarray) -> Examples:
        rows = Original(examples, seeds, self._lexicon)
        for transform, share in self._shares.items():
            examples = transform(examples, rows, share) if share else examples
        return examples
