"""A reply in tokens: how many the model read for it, and its first so many. Without a model, words count."""

import bisect
import re
from typing import TYPE_CHECKING

from kgdist.data.examples import encode_rows
from kgdist.records import Conversation, Reply
from kgdist.text import character_ends, count_words

if TYPE_CHECKING:
    from kgdist.models.export import Export


def count_tokens(export: "Export | None", text: str) -> int:
    return len(export.tokenizer.encode(text)) if export else count_words(text)


def prompt_tokens(export: "Export | None", reply: Reply) -> int:
    """With the entities' names and a backbone's own words around them, and without what did not fit."""
    if export is None:
        return sum(map(count_words, [*reply.context, *reply.facts]))
    row = Conversation(reply.context, facts=reply.facts, fact_entities=reply.fact_entities)
    return export.model.prompt_tokens(encode_rows([row], export.tokenizer))


def first_tokens(export: "Export | None", text: str, count: int) -> str:
    """The start of the text, as it is written, that takes at most `count` tokens. It ends with a whole character."""
    for word in re.finditer(r"\S+", text):
        if (size := count_tokens(export, word[0])) > count:
            ends = [0, *character_ends(word[0])]
            fitting = bisect.bisect_right(ends, count, 1, key=lambda end: count_tokens(export, word[0][:end]))
            return text[: word.start() + ends[fitting - 1]].rstrip()
        count -= size
    return text
