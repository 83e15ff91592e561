"""The ordinary words of some training text. A name that is one of them needs more evidence before it is linked."""

import re
from collections import Counter
from collections.abc import Iterable

from kgdist.knowledge.subjects import Subjects
from kgdist.knowledge.words import key_of, keys_of, visible, word_pattern
from kgdist.records import Conversation

ROWS = 40_000  # of each input
_SENTENCE_START = re.compile(r"(?:^|[.!?\n])\W*(?:[^\W\d]\w*)?")


def _names_of_subject(row: Conversation, subjects: Subjects) -> Iterable[str]:
    """Without labels, a row is about the names that it capitalises, or else about all that it has."""
    entities = subjects.entities(row) if row.entities is not None else None
    if entities is None:
        mentions = [mention for turn in row.context for mention in subjects.linker.mentions(turn)]
        chosen = [mention for mention in mentions if mention.is_capitalised] or mentions
        entities = [entity for mention in chosen for entity in mention.entities[:10]]
    return (name for entity in entities for name in subjects.store.names[entity])


def _capitalised_within(text: str) -> set[str]:
    within = _SENTENCE_START.sub(" ", text) if not text.islower() else ""
    words = word_pattern(text).findall(within) if not within.islower() else ()
    return {key_of(word) for word in words if word[0].isupper()}


def ordinary_words(general: Iterable[Conversation], grounded: Iterable[Conversation], subjects: Subjects) -> set[str]:
    """Those that are in lower case in more turns than they are capitalised, or name what the row is about."""
    plain, as_name = Counter[str](), Counter[str]()
    seen: set[str] = set()  # neighbouring rows share their turns
    for rows, have_subject in ((general, False), (grounded, True)):
        for row in rows:
            own = set(keys_of(" ".join(_names_of_subject(row, subjects)))) if have_subject else set()
            for turn in {*row.context, row.response or ""} - seen:
                seen.add(turn)
                text = visible(turn)
                words = set(word_pattern(text).findall(text))
                lower = set(map(key_of, filter(str.islower, words)))
                plain.update(lower - own)
                as_name.update(lower & own | _capitalised_within(text))
    return {word for word, count in plain.items() if count >= 2 and count > as_name[word]}
