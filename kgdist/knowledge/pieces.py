"""Long facts in pieces that a model can read whole."""

import bisect
from collections.abc import Callable

import regex

from kgdist.text import SENTENCE_END, UNSPACED_CHARACTER

# Where a piece may end, the best first. A number written in groups, such as 01223 987654, stays together if it can.
_BREAKS = (
    SENTENCE_END,
    regex.compile(r"(?<![\d)])\s+|\s+(?![\s\d(])|(?<=[，、；])"),
    regex.compile(rf"\s+|(?<={UNSPACED_CHARACTER})(?!\p{{M}})"),
    regex.compile(r"\X\K"),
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
