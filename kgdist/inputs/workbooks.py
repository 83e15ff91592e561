"""The rows of an Excel sheet, as a person sees them."""

import re
from collections.abc import Iterator
from typing import Any

from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

from kgdist.inputs import sources
from kgdist.inputs.cells import Uncomputed
from kgdist.inputs.shown import as_shown

_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s[^<>]*?ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_UNCOMPUTED = re.compile(rb'<c r="([A-Z]+\d+)"(?![^<>]*t="str")[^<>]*><f\b[^<>]*>(?:[^<]*</f>)?(?:<v ?/>|<v></v>)?</c>')
_ESCAPED = re.compile("_x(00[01][0-9A-F])_")  # as Excel stores a carriage return
_OVERLAP = 10_000  # bytes: more than the longest formula


def _survey(sheet: Any) -> tuple[dict[int, dict[int, int]], dict[int, set[int]]]:
    """By row: the columns where merged cells start, with their last rows; and those whose formulas have no values.

    openpyxl tells neither unless it holds the whole sheet in memory.
    """
    merged: dict[int, dict[int, int]] = {}
    uncomputed: dict[int, set[int]] = {}
    with sheet._get_source() as file:
        text = b""
        while piece := file.read(sources.PIECE_BYTES):
            text = text[-_OVERLAP:] + piece
            for column, row, _, last in (range_boundaries(name.decode()) for name in _MERGED.findall(text)):
                merged.setdefault(row, {})[column - 1] = last
            for row, column in (coordinate_to_tuple(name.decode()) for name in _UNCOMPUTED.findall(text)):
                uncomputed.setdefault(row, set()).add(column - 1)
    return merged, uncomputed


def shown_rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """The numbered rows that have anything of their own. A merged cell holds for all its rows."""
    merged, uncomputed = _survey(sheet)
    held: dict[int, tuple[Any, int]] = {}
    sheet.reset_dimensions()  # some writers record them wrongly
    for number, row in enumerate(sheet.iter_rows(), 1):
        texts = (as_shown(cell.value, cell.number_format) if cell.value is not None else "" for cell in row)
        cells: dict[int, Any] = {n: _ESCAPED.sub(lambda code: chr(int(code[1], 16)), t) for n, t in enumerate(texts)}
        has_own = any(map(str.strip, cells.values())) or number in uncomputed
        cells |= {column: Uncomputed() for column in uncomputed.get(number, ())}
        held = {column: entry for column, entry in held.items() if entry[1] >= number}
        held |= {column: (cells.get(column, ""), last) for column, last in merged.get(number, {}).items()}
        cells |= {column: value for column, (value, _) in held.items()}
        if has_own:
            yield number, [cells.get(column, "") for column in range(max(cells) + 1)]
