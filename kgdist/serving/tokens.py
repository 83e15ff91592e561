"""A reply in tokens: how many the model read for it, and its first so many. Without a model, words count."""

import bisect
import re
from typing import TYPE_CHECKING

from kgdist.data.examples import encode_rows
from kgdist.records import Conversation, Reply
from kgdist.text import character_ends, count_words

if TYPE_CHECKING:
    from kgdist.models.export import Export


def as_asked(reply: Reply) -> Conversation:
    """The grounded row that it answers."""
    names = reply.fact_entities or None
    return Conversation(reply.context, facts=reply.facts, fact_entities=names, system=reply.system, roles=reply.roles)


def count_tokens(export: "Export | None", text: str) -> int:
    return len(export.tokenizer.encode(text)) if export else count_words(text)


def prompt_tokens(export: "Export | None", reply: Reply) -> int:
    """With the entities' names and a backbone's own words around them, and without what did not fit."""
    if export is None:
        return sum(map(count_words, [*reply.context, *reply.facts]))
    return export.model.prompt_tokens(encode_rows([as_asked(reply)], export.tokenizer))


def first_tokens(export: "Export | None", text: str, count: int) -> str:
    """The start of the text, as it is written, that takes at most `count` tokens. It ends with a whole character."""

    def fitting(ends: list[int]) -> int:
        return bisect.bisect_right(ends, count, key=lambda end: count_tokens(export, text[:end]))

    words = list(re.finditer(r"\S+", text))
    if (whole := fitting([word.end() for word in words])) == len(words):
        return text
    start = words[whole].start()
    ends = [start + end for end in character_ends(words[whole][0])]
    return text[: [start, *ends][fitting(ends)]].rstrip()
