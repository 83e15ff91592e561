"""Rows in JSON: a line each, or one array of them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from kgdist.errors import KgdistError
from kgdist.inputs import sources
from kgdist.text import well_formed

MAX_ARRAY_BYTES = 1 << 30
ROWS_IN_A_CHUNK = 10_000
_EXPECTED = "expected one JSON object a line, or one array (tables must end in .csv, .tsv, .xlsx or .parquet)"

_DECODER = json.JSONDecoder(parse_constant=lambda _: None)
Numbered = list[tuple[int, Any]]


def parse(text: str, where: str, expected: str = _EXPECTED) -> Any:
    """JSON as Python and JavaScript really write it: NaN is a gap, and half an emoji is dropped."""
    try:
        value = _DECODER.decode(text)
        return well_formed(value) if "\\ud" in text or "\\uD" in text else value
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if error.lineno > 1 else f"column {error.colno}"
        raise KgdistError(f"{where}: malformed JSON at {place} ({error.msg}); {expected}") from None
    except (RecursionError, ValueError):
        raise KgdistError(f"{where}: the JSON is nested too deeply, or has an endless number") from None


def converted(row: Any, kind: Any, where: str) -> Any:
    try:
        return msgspec.convert(row, kind)
    except msgspec.ValidationError as error:
        raise KgdistError(f"{where}: {str(error).replace('`$.', '`')}") from None


def line_rows(piece: bytes, path: Path, first_line: int) -> Iterator[tuple[int, Any]]:
    lines = enumerate(sources.decode(piece, path, first_line).split("\n"), first_line)
    return ((n, parse(text, f"{path}, line {n}")) for n, line in lines if (text := line.strip("\ufeff \t\r")).strip())


def json_pieces(path: Path, encoding: str) -> Iterator[tuple[int, bytes | Numbered]]:
    """Runs of JSON Lines, still unparsed, or runs of an array's numbered items; each with its first number."""
    with sources.opened(path, encoding) as file:
        if not file.peek(1).lstrip().startswith(b"["):
            yield from ((line, piece) for line, piece in sources.pieces(file, path) if piece and not piece.isspace())
            return
        content = bytearray()
        while piece := file.read(sources.PIECE_BYTES):
            content += piece
            if len(content) > MAX_ARRAY_BYTES:
                raise KgdistError(f"{path} is a JSON array of over 1 GiB, the limit; save it as JSON Lines")
    items = list(enumerate(parse(sources.decode(bytes(content), path), str(path)), 1))
    yield from ((start + 1, items[start : start + ROWS_IN_A_CHUNK]) for start in range(0, len(items), ROWS_IN_A_CHUNK))


def json_rows(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    """Each row, after its place for error messages."""
    for first, piece in json_pieces(path, encoding):
        unit, rows = ("line", line_rows(piece, path, first)) if isinstance(piece, bytes) else ("row", piece)
        yield from ((f"{path}, {unit} {number}", row) for number, row in rows)
