"""Rows with their facts tampered with, which show whether a model really uses them."""

import random
import re
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from kgdist.errors import KgdistError
from kgdist.knowledge.words import language_of
from kgdist.records import Conversation
from kgdist.text import numbers

_DIGITS = re.compile("[0-9]+")
# Under these, a list keeps the row's true facts, so that its replies are scored against those.
KEEP_TRUE_FACTS = ("no-facts", "wrong-facts")


def _with_facts(row: Conversation, facts: list[str] | None, owners: list[str] | None = None) -> Conversation:
    return replace(row, facts=facts, fact_entities=owners)


def with_wrong_facts(rows: Sequence[Conversation], seed: int) -> list[Conversation]:
    """Give each row that has facts those of a random row about other entities."""
    donors = [row for row in rows if row.facts]
    order = np.random.default_rng(seed).permutation(len(donors)).tolist()
    swapped = []
    for number, row in enumerate(rows):
        if row.facts:
            own = set(row.entities or ())
            others = (donors[order[(number + step) % len(order)]] for step in range(len(order)))
            fitting = (d for d in others if own.isdisjoint(d.entities or ()) and set(d.facts or ()) != set(row.facts))
            if (donor := next(fitting, None)) is None:
                raise KgdistError(f"wrong facts need rows about another entity, and row {row.id} has no such partner")
            row = _with_facts(row, donor.facts, donor.fact_entities)
        swapped.append(row)
    return swapped


def with_changed_numbers(row: Conversation, seed: int) -> Conversation:
    """Each run of digits in the facts becomes another of its length, there and wherever else the row has it."""
    draw, changes = random.Random(f"{seed} {row.context}"), {}
    for old in dict.fromkeys(_DIGITS.findall(" ".join(row.facts or ()))):
        changes[old] = old
        while changes[old] == old:
            changes[old] = draw.choice("123456789") + "".join(draw.choices("0123456789", k=len(old) - 1))

    def changed(texts: Sequence[str] | None) -> list[str]:
        return [_DIGITS.sub(lambda old: changes.get(old[0], old[0]), text) for text in texts or ()]

    response = row.response and changed([row.response])[0]
    references, facts = changed(row.references) or None, changed(row.facts)
    return replace(row, context=changed(row.context), response=response, references=references, facts=facts)


def without_grounds(row: Conversation, language: str) -> Conversation:
    """Without its gold facts, and those with a number or a term that a reference has and the context lacks."""

    def content(texts: Sequence[str]) -> set[str]:
        text = " ".join(texts)
        return {*numbers(text), *(term for term in language_of(language).terms(text) if not term.isdecimal())}

    news = content(row.all_references) - content(row.context)
    facts = enumerate(row.facts or ())
    kept = [(n, fact) for n, fact in facts if fact not in (row.gold_facts or ()) and news.isdisjoint(content([fact]))]
    return _with_facts(row, [fact for _, fact in kept], row.fact_entities and [row.fact_entities[n] for n, _ in kept])


def apply_control(rows: Sequence[Conversation], control: str, seed: int, language: str) -> list[Conversation]:
    if control == "gold-facts" and not any(row.gold_facts for row in rows):
        raise KgdistError("--control gold-facts needs rows with `gold_facts`, and these have none")
    if control == "wrong-facts":
        return with_wrong_facts(rows, seed)
    change = {
        "none": lambda row: row,
        "no-facts": lambda row: _with_facts(row, []),
        "gold-facts": lambda row: _with_facts(row, row.gold_facts) if row.gold_facts else row,
        "changed-facts": lambda row: with_changed_numbers(row, seed),
        "missing-facts": lambda row: without_grounds(row, language),
    }[control]
    return list(map(change, rows))
