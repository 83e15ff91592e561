"""What a command line asks for, and how results are printed."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from kgdist.config import Config
from kgdist.settings import build_config

Layer = Mapping[str, Any]


@dataclass(frozen=True)
class Request:
    recipes: Sequence[Layer]  # from --config
    overrides: Sequence[Layer]  # from --set, then from flags
    operands: Sequence[str]

    def layered(self, below: Sequence[Layer] = (), between: Layer | None = None) -> Config:
        """The config with further defaults below the recipes, or further settings between them and the overrides."""
        return build_config(*below, *self.recipes, between or {}, *self.overrides)

    def as_of(self, edition: int) -> "Request":
        """The same command under the defaults and built-in recipes of an edition, to continue what it began."""
        return Request([{"edition": edition}, *self.recipes], self.overrides, self.operands)

    @cached_property
    def config(self) -> Config:
        return self.layered()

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
