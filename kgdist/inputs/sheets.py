"""Spreadsheets for human judges."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kgdist.config import ReaderConfig
from kgdist.inputs import sources, tables


def _as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell


def sheet_bytes(header: Sequence[str], rows: Iterable[Sequence[str]]) -> bytes:
    text = io.StringIO()
    # Quoted throughout, so that a spreadsheet that splits at semicolons starts no new cell inside one.
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows([header, *(map(_as_text, row) for row in rows)])
    return text.getvalue().encode("utf-8-sig")  # without the mark, Excel does not take it for UTF-8


def read_sheet(
    patterns: Sequence[str | Path], encoding: str, required: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[tuple[Path, str, dict[str, str]]]:
    """Each row's file, its place for error messages, and its cells."""
    for path in sources.expand(patterns):
        for line, cells in tables.read_table(
            path, [*required, *optional], required, ReaderConfig(quotes=True, encoding=encoding)
        ):
            yield path, f"{path}, line {line}", cells
