"""A context as a backbone is to read it: who spoke each turn, and what stays of a turn that is too long."""

import itertools

from kgdist.data.tokenizer import Tokenizer
from kgdist.knowledge.turns import is_question
from kgdist.records import Conversation, usual_roles
from kgdist.text import sentences


def both_ends(text: str, tokenizer: Tokenizer, tokens: int) -> str:
    """Without its middle, so that it takes at most so many tokens."""
    ids = tokenizer.encode(text)
    half = min(tokens, len(ids)) // 2
    while len(tokenizer.encode(text)) > tokens:
        ends = ids[:half], ids[len(ids) - half :]
        text, half = " ".join(tokenizer.decode(end).strip("\ufffd") for end in ends).strip(), half - 1
    return text


def with_its_question(turn: str, tokenizer: Tokenizer, tokens: int) -> str:
    """What fits of a long turn: first its questions, and then its sentences from both ends inwards."""
    parts, kept = sentences(turn), list[int]()
    inwards = sorted(range(len(parts)), key=lambda place: min(place, len(parts) - 1 - place))
    wanted = sorted(inwards, key=lambda place: not is_question(parts[place]))

    def text(places: list[int]) -> str:
        return " ".join(parts[place] for place in sorted(places))

    for place in wanted[:tokens]:
        if len(tokenizer.encode(text([*kept, place]))) <= tokens:
            kept.append(place)
        elif not kept:
            return both_ends(parts[place], tokenizer, tokens)
    return text(kept)


def alternating(row: Conversation) -> list[str]:
    """Its turns, with an empty one wherever a side did not speak, so that the roles are the usual ones."""
    turns, sides = list[str](), itertools.cycle(("user", "assistant"))
    for turn, role in zip(row.context[::-1], (row.roles or usual_roles(len(row.context)))[::-1]):
        if role != next(sides):
            turns.append("")
            next(sides)
        turns.append(turn)
    return turns[::-1]
