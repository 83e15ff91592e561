"""What a command line asks for, and how results are printed."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import msgspec

from kgdist.settings import Choices, Layer

if TYPE_CHECKING:
    from kgdist.reranking.weights import Weights


@dataclass(frozen=True)
class Request(Choices):
    operands: Sequence[str] = ()

    def with_flags(self, flags: Layer) -> "Request":
        return replace(self, overrides=[*self.overrides, flags])

    def show(self, result: object, text: str) -> None:
        print(msgspec.json.encode(result).decode() if self.config.json else text)
        sys.stdout.flush()


def printable(text: str) -> str:
    """Users' text on one line, without the control codes that a terminal would act on."""
    return " ".join("".join(" " if ord(sign) < 32 or 127 <= ord(sign) < 160 else sign for sign in text).split())


def columns(rows: Sequence[Sequence[object]], right: bool = True) -> str:
    """Rows as aligned text. All columns but the first are set to the right, unless told otherwise."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    justify = str.rjust if right else str.ljust
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(justify, row[1:], widths[1:])]).rstrip() for row in cells)


def expectation(weights: "Weights") -> str:
    if not (expected := weights.expected):
        return ""
    rows = [("", "% of rows", "95% interval")]
    rows += [
        (name, f"{getattr(expected, name):.1f}", "{:.1f} to {:.1f}".format(*ends))
        for name, ends in expected.intervals.items()
    ]
    return f"What to expect, from {expected.rows:,} rows that the weights were not fitted to:\n{columns(rows)}"
