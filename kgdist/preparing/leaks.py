"""Held-out responses that a model could simply copy from the facts."""

from collections import defaultdict
from collections.abc import Sequence

from kgdist.knowledge.store import FactStore
from kgdist.preparing.rowkeys import bare_text
from kgdist.records import Conversation
from kgdist.text import count_words

IN_FACTS = "held-out responses that stand in the facts"
_LEAST_WORDS = 3  # "Yes." stands in any text
_ENDING = 24  # characters


def responses_in_facts(rows: Sequence[Conversation], store: FactStore) -> int:
    """Those within their row's facts, and those that end any fact, as a FAQ's answers do however they are cut."""
    count, by_ending = 0, defaultdict[str, list[str]](list)
    for row in rows:
        if count_words(response := (row.response or "").strip()) < _LEAST_WORDS:
            continue
        if (bare := bare_text(response)) and any(bare in bare_text(fact) for fact in row.facts or ()):
            count += 1
        else:
            by_ending[response[-_ENDING:]].append(response)
    for text in store.texts() if by_ending else ():
        if (others := by_ending.get(text[-_ENDING:])) and text.endswith(tuple(others)):
            by_ending[text[-_ENDING:]] = rest = [response for response in others if not text.endswith(response)]
            count += len(others) - len(rest)
    return count
