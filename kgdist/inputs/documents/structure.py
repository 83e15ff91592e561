"""What every document is read into. A `place` is the number of a line, a page or a paragraph."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from kgdist.compression import read_bytes
from kgdist.errors import KgdistError
from kgdist.inputs import sources

MAX_DEPTH = 200
LONGEST_HEADING = 300  # characters
MINOR = 20  # the level of a line that only looks like a heading: below every real one
BULLET = re.compile(
    r"(?:[-*+•◦▪▫■□●○‣∙·–\uf0a7\uf0b7]|(?P<number>\d{1,3}[.)]|[a-h]\.|[a-z]\)|\((?:\d{1,2}|[a-z])\)))\s+(?=\S)"
)
_UNSEEN = dict.fromkeys(map(ord, "\0\u00ad\u200b\u2060\ufeff"))


class Unreadable(Exception):
    """Why a document is refused, in words that follow its name."""


TOO_DEEP = f"is nested more than {MAX_DEPTH} deep, the limit"


@dataclass(frozen=True)
class Document:
    path: Path
    encoding: str
    left_out: set[str] = field(default_factory=set)  # what its reader passed over, to be told to the user

    def content(self, most: int = sources.MAX_DOCUMENT_BYTES) -> bytes:
        if len(content := read_bytes(self.path, most + 1)) > most:
            raise sources.too_large(self.path, most)
        return content

    def text(self, most: int = sources.MAX_DOCUMENT_BYTES) -> str:
        """With line feeds, however its lines end."""
        with sources.opened(self.path, self.encoding) as file:
            if len(content := file.read(most + 1)) > most:
                raise sources.too_large(self.path, most)
        if (content := content.rstrip(b"\0\x1a")).count(b"\0") > len(content) / 10:
            raise KgdistError(
                f"{self.path} is not {self.encoding} text: it is full of zero bytes; {sources.NAME_ENCODING}"
            )
        return sources.decode(re.sub(rb"\r\r?\n|\r", b"\n", content.replace(b"\0", b"")), self.path)


@dataclass(slots=True)
class Heading:
    text: str  # an empty one only ends the sections of its level and below
    place: int
    level: float


@dataclass(slots=True)
class Paragraph:
    text: str
    place: int
    indent: float = 0  # in a format that does not nest its lists, a block belongs to the last item with a smaller one


@dataclass(slots=True)
class Code:
    text: str
    place: int
    indent: float = 0


@dataclass(slots=True)
class Row:
    cells: list[tuple[str, str]]  # each with its column's name, which may be empty
    place: int


@dataclass(slots=True)
class Group:
    """A quotation, a box, a term with its definition: all that it holds stands under its label."""

    blocks: list["Block"]
    place: int
    label: str = ""


@dataclass(slots=True)
class Item(Group):
    """Of a list. Its label is its number, if it has one."""

    indent: float = 0


Block = Heading | Paragraph | Code | Row | Group


def tidy(text: str) -> str:
    return " ".join((text if text.isascii() else text.translate(_UNSEEN)).split())


def row_cells(row: Row) -> list[str]:
    return [f"{name.rstrip(':')}: {cell}" if name else cell for name, cell in row.cells]


def flattened(blocks: Iterable[Block]) -> str:
    """On one line, as for a table's cell. What stood on different lines stays apart."""
    parts: list[str] = []
    for block in blocks:
        if isinstance(block, Group):
            parts.append(f"{block.label} {flattened(block.blocks)}")
        else:
            parts += [f"({', '.join(row_cells(block))})"] if isinstance(block, Row) else block.text.split("\n")
    parts = list(filter(None, map(tidy, parts)))
    return " ".join([part if part[-1] in ".,:;!?。" else f"{part};" for part in parts[:-1]] + parts[-1:])
