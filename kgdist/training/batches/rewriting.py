"""New numbers and names for a row, put into its text, which is then tokenised again."""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import regex

from kgdist.data.examples import Examples, Ragged
from kgdist.data.tokenizer import EOS, SEP, Tokenizer
from kgdist.knowledge.words import key_of
from kgdist.records import Conversation
from kgdist.training.batches.words import FEW_DIGITS_SHARE, Lexicon

_NUMBER = re.compile("[0-9]+")
_NUMBER_OR_WORD = regex.compile(r"[0-9]+|[\p{L}\p{M}]+")
_NAME = regex.compile(r"(?<=[\w,] )\p{Lu}[\p{L}\p{M}]+")  # capitalised within a sentence


def _texts(sequences: Ragged, number: int, tokenizer: Tokenizer) -> list[str]:
    return list(map(tokenizer.decode, sequences.parts(number, SEP)))


def as_text(examples: Examples, tokenizer: Tokenizer) -> Iterator[Conversation]:
    """Each with the last turn of its context, and its facts without their entity's name."""

    @functools.cache
    def text(tokens: tuple[int, ...]) -> str:
        return tokenizer.decode(list(itertools.takewhile(SEP.__ne__, reversed(tokens)))[::-1])

    for number in range(len(examples)):
        facts = map(examples.facts.__getitem__, examples.fact_numbers[number])
        turn, response, *own = (
            text(tuple(part.tolist())) for part in (examples.source[number], examples.target[number], *facts)
        )
        yield Conversation([turn], response, facts=own)


def _new_number(size: int, random: np.random.Generator) -> str:
    digits = random.integers(10, size=3) if random.random() < FEW_DIGITS_SHARE else np.arange(10)
    return "".join(map(str, random.choice(digits, size)))


def _changes(examples: Examples, number: int, lexicon: Lexicon, seed: int, names: bool) -> dict[str, str]:
    """For the numbers that a target shares with its facts, and the names that it shares with them or its context."""
    tokenizer, random = lexicon.tokenizer, np.random.default_rng(seed)
    target = tokenizer.decode(examples.target[number].tolist())
    facts = " ".join(text for fact in examples.fact_numbers[number] for text in _texts(examples.facts, fact, tokenizer))
    shared = set(_NUMBER.findall(target)) & set(_NUMBER.findall(facts))
    changes = {old: _new_number(len(old), random) for old in sorted(shared)}
    if names and len(lexicon.name_tokens):
        told = _NUMBER_OR_WORD.findall(" ".join([facts, *_texts(examples.source, number, tokenizer)]))
        for old in sorted(set(_NAME.findall(target)).intersection(told)):
            if key_of(old) not in lexicon.stop_words:
                start = tokenizer.decode([random.choice(lexicon.name_tokens)]).strip("\ufffd")
                changes[old] = start + old[len(start) :]
    return changes


def _changed(sequences: Ragged, owners: np.ndarray, changes: dict[int, dict[str, str]], tokenizer: Tokenizer) -> Ragged:
    separator = np.array(SEP, tokenizer.dtype).tobytes()

    def packed(number: int, own: dict[str, str] | None) -> bytes:
        if not own:
            return sequences[number].astype(tokenizer.dtype).tobytes()
        texts = _texts(sequences, number, tokenizer)
        texts = [_NUMBER_OR_WORD.sub(lambda found: own.get(found[0], found[0]), text) for text in texts]
        return separator.join(map(tokenizer.pack, texts))

    return Ragged.unpack(list(itertools.starmap(packed, enumerate(map(changes.get, owners.tolist())))), tokenizer.dtype)


def rewritten(
    examples: Examples, lexicon: Lexicon, seeds: np.ndarray, varies: np.ndarray, names: np.ndarray
) -> Examples:
    """`varies` flags the rows to change, and `names` those whose names may change too. A cut target stays."""
    chosen = np.flatnonzero(varies if examples.endings is None else varies & (examples.endings == EOS)).tolist()
    changes = {number: _changes(examples, number, lexicon, int(seeds[number]), names[number]) for number in chosen}
    each, tokenizer = np.arange(len(examples)), lexicon.tokenizer
    return replace(
        examples,
        source=_changed(examples.source, each, changes, tokenizer),
        target=_changed(examples.target, each, changes, tokenizer),
        facts=_changed(examples.facts, examples.fact_numbers.owners, changes, tokenizer),
        system=examples.system and _changed(examples.system, each, changes, tokenizer),
    )
