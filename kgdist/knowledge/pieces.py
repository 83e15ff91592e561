"""Long facts in pieces that a model can read whole."""

import bisect
from collections.abc import Callable

import regex
from msgspec.structs import replace

from kgdist.records import Fact
from kgdist.text import CHARACTER, SENTENCE_END, UNSPACED_CHARACTER, mostly_unspaced, sentences

# Where a piece may end, the best first. A number written in groups, such as 01223 987654, stays together if it can.
_BREAKS = (
    SENTENCE_END,
    regex.compile(r"(?<![\d)])\s+|\s+(?![\s\d(])|(?<=[，、；])"),
    regex.compile(rf"\s+|(?!\p{{M}})(?<={UNSPACED_CHARACTER})"),
    regex.compile(rf"{CHARACTER}\K"),
    regex.compile(r"(?s).\K"),  # within a letter that has more marks than fit
)
_LONGEST_PIECE = 50_000  # characters


def _longest_start(text: str, fits: Callable[[str], bool]) -> int:
    for breaks in _BREAKS:
        ends = [found.end() for found in breaks.finditer(text) if 0 < found.end() < len(text)]
        if count := bisect.bisect_left(ends, True, key=lambda end: not fits(text[:end])):
            return ends[count - 1]
    return 1


def cut_to_fit(text: str, fits: Callable[[str], bool]) -> list[str]:
    """Whole sentences where they fit, or else whole words. Nothing but the spaces between pieces is lost."""
    pieces, start = [], 0
    while start < len(text):
        size = 256  # look no further than is needed, or a long article would take quadratic time
        while (
            (whole := fits(ahead := text[start : start + size])) and start + size < len(text) and size < _LONGEST_PIECE
        ):
            size *= 2
        end = len(ahead) if whole and start + size >= len(text) else _longest_start(ahead, fits)
        pieces.append(ahead[:end].strip())
        start += end
    return list(filter(None, pieces))


def _parts(fact: Fact) -> tuple[str, str, str]:
    start = fact.heading + fact.lead
    return fact.text[: fact.heading], fact.text[fact.heading : start], fact.text[start:]


def _elided(text: str, size: int) -> str:
    """Both ends stay: the first heading names the subject, and the last words lead on to what follows."""
    if len(text) <= size:
        return text
    start, end = text[: size // 2], text[len(text) - size // 2 :]
    if not mostly_unspaced(text):
        start, end = start.rpartition(" ")[0], end.partition(" ")[2]
    return f"{start} … {end}".lstrip() if start or end else ""


def _with_room(heading: str, lead: str, fits: Callable[[str], bool]) -> tuple[str, str]:
    """Whole if they leave a third of a piece, or else shortened to a half. The headings yield first."""

    def within(size: int) -> tuple[str, str]:
        short = _elided(heading, max(size // 3, size - len(lead)))
        return short, _elided(lead, size - len(short))

    if fits((both := heading + lead) + both[len(both) // 2 :]):
        return heading, lead
    sizes = range(min(len(both), _LONGEST_PIECE))
    return within(max(bisect.bisect_left(sizes, True, key=lambda size: not fits("".join(within(size)) * 2)) - 1, 0))


def fact_pieces(fact: Fact, fits: Callable[[str], bool], said: set[tuple[str, str]]) -> list[Fact]:
    """Each under the fact's headings and lead-in. Where those are shortened, they are also given whole, once.

    `said` holds those that have been, by entity.
    """
    *whole, body = _parts(fact)
    heading, lead = _with_room(whole[0], whole[1], fits)
    start, full = heading + lead, "".join(whole)
    pieces = []
    if (start != full or not body.strip()) and (fact.entity, full) not in said:
        said.add((fact.entity, full))
        pieces = [replace(fact, text=text, heading=0, lead=0) for text in cut_to_fit(full, fits)]
    texts = cut_to_fit(body, lambda text: fits(start + text))
    return pieces + [replace(fact, text=start + text, heading=len(heading), lead=len(lead)) for text in texts]


def fact_sentences(fact: Fact) -> list[Fact]:
    heading, lead, body = _parts(fact)
    return [replace(fact, text=heading + lead + sentence) for sentence in sentences(body)] or [fact]
