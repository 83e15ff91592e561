"""A reply in tokens: how many the model read for it, and its first so many. Without a model, words count."""

import bisect
import re

from kgdist.data.examples import encode_rows
from kgdist.models.export import Export
from kgdist.records import Conversation, Reply
from kgdist.text import character_ends, count_words


def count_tokens(export: Export | None, text: str) -> int:
    return len(export.tokenizer.encode(text)) if export else count_words(text)


def prompt_tokens(export: Export | None, reply: Reply) -> int:
    """With the entities' names and a backbone's own words around them, and without what did not fit."""
    if export is None:
        return sum(map(count_words, [*reply.context, *reply.facts]))
    facts, owners = (reply.facts, reply.fact_entities) if export.model.reads_facts else ([], [])
    examples = encode_rows([Conversation(reply.context, facts=facts, fact_entities=owners)], export.tokenizer)
    if prompter := getattr(export.model, "_prompter", None):
        return len(prompter(examples, True).values)
    return len(examples.source.values) + len(examples.facts.values)


def first_tokens(export: Export | None, text: str, count: int) -> str:
    """The start of the text, as it is written, that takes at most `count` tokens. It ends with a whole character."""
    for word in re.finditer(r"\S+", text):
        if (size := count_tokens(export, word[0])) > count:
            ends = [0, *character_ends(word[0])]
            fitting = bisect.bisect_right(ends, count, 1, key=lambda end: count_tokens(export, word[0][:end]))
            return text[: word.start() + ends[fitting - 1]].rstrip()
        count -= size
    return text
