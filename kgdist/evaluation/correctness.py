"""Whether replies are right, wrong or declined. Words decide it, so that no model marks the work."""

from collections.abc import Sequence
from typing import Any

from kgdist.knowledge.words import keys_of, language_of
from kgdist.records import Reply

_LEAST_SHARE = 0.6  # of a right reply's words that are in the references or the gold facts
_WORD_FOR_WORD = 0.25  # of the quotes; if so many are their references, those are a FAQ's answers


def _is_right_by_words(row: Reply, stop_words: frozenset[str]) -> bool:
    """Stop words and the question's words do not count. It is lenient with a reply that turns a fact round."""
    dull = stop_words | {word.replace("'", "") for word in stop_words} | set(keys_of("".join(row.context[-1:])))
    said, wanted = [word for word in keys_of(row.reply) if word not in dull], set(keys_of(" ".join(row.references)))
    allowed = wanted | set(keys_of(" ".join(row.gold_facts)))
    return not wanted.isdisjoint(said) and sum(word in allowed for word in said) >= _LEAST_SHARE * len(said)


def is_labelled(row: Any) -> bool:
    """Whether a reply to this row, list or conversation can be judged."""
    return row.answerable is False or bool(getattr(row, "all_references", row.references))


def right_replies(rows: Sequence[Reply], language: str = "english") -> list[bool]:
    """For each row, whether a reply is given and is right. Where a FAQ is quoted, only the very entry is."""
    given = [not row.declined and row.answerable is not False and bool(row.references) for row in rows]
    is_same = [keys_of(row.reply) in map(keys_of, row.references) for row in rows]
    is_quote = [own and any(fact.endswith(f" {row.reply}") for fact in row.facts) for row, own in zip(rows, given)]
    are_entries = sum(map(bool.__and__, is_same, is_quote)) > _WORD_FOR_WORD * sum(is_quote)
    stop_words = language_of(language).stop_words
    return [
        own and (same or (not (quote and are_entries) and _is_right_by_words(row, stop_words)))
        for row, own, same, quote in zip(rows, given, is_same, is_quote)
    ]


def outcome_counts(rows: Sequence[Reply], language: str) -> dict[str, list[tuple[float, int]]]:
    """Each figure's count for each row, with whether the row counts towards it."""
    counts: dict[str, list[tuple[float, int]]] = {
        "accuracy": [],
        "wrong": [],
        "true_declines": [],
        "false_declines": [],
    }
    for row, right in zip(rows, right_replies(rows, language)):
        known, to_decline = is_labelled(row), row.answerable is False
        counts["accuracy"].append((right or (to_decline and row.declined), known))
        counts["wrong"].append((known and not (right or row.declined), known))
        counts["true_declines"].append((to_decline and row.declined, to_decline))
        counts["false_declines"].append((known and not to_decline and row.declined, known and not to_decline))
    return counts
