"""A document's table as rows whose cells have their columns' names."""

import calendar
import re
from dataclasses import dataclass

from kgdist.inputs.documents.structure import Block, Group, Heading, Row, Unreadable, flattened

MAX_COLUMNS = 1_000
_MOST_SPREAD = 50  # places of the grid for each cell that is written
_LONGEST_NAME = 60  # characters, where nothing marks a row as the header
_VALUE = re.compile(rf"[$€£¥]\s?\d|^\W*\d(?!\d{{3}}$)|:$|^(?:yes|no|free|{'|'.join(calendar.day_name)})$", re.I)
_COLUMN_NAME = re.compile(
    r"\b(?:prices?|costs?|fees?|rates?|amount|hours|times?|dates?|days|description|definition|meaning|details|values?"
    r"|answers?|phone|address|size|weight|quantity|status|notes?|name|type|purpose)\b",
    re.I,
)


@dataclass(slots=True, eq=False)
class Cell:
    blocks: list[Block]
    place: int
    is_name: bool = False  # it is marked as a header, or bold, or empty
    rows: int = 1
    columns: int = 1
    is_in_head: bool = False


def _grid(rows: list[list[Cell]]) -> list[list[Cell | None]]:
    """A cell that spans several places stands in each."""
    grid: list[list[Cell | None]] = []
    above: dict[int, tuple[Cell, int]] = {}  # by column: the cell, and the row at which it ends
    room = _MOST_SPREAD * sum(map(len, rows)) + 10 * MAX_COLUMNS
    for number, row in enumerate(rows):
        above = {column: held for column, held in above.items() if held[1] > number}
        column = 0
        for cell in row:
            while column in above:
                column += 1
            end = column + min(cell.columns, MAX_COLUMNS // 10)
            above.update(dict.fromkeys(range(column, end), (cell, number + cell.rows)))
            if (column := end) > MAX_COLUMNS:
                raise Unreadable(f"has a table of more than {MAX_COLUMNS:,} columns, the limit")
        grid.append([above[column][0] if column in above else None for column in range(max(above) + 1)])
        if (room := room - len(grid[-1])) < 0:
            raise Unreadable(f"has a table whose cells span over {_MOST_SPREAD} places on average, the limit")
    return grid


def _header_rows(rows: list[list[Cell]], texts: dict[Cell, str]) -> int:
    """Unmarked, a first row is the header if it has no values. Two columns are more often keys with their values."""
    if any(cell.is_in_head for cell in rows[0]):
        return next((n for n, row in enumerate(rows) if not row[0].is_in_head), len(rows))
    marked = next((n for n, row in enumerate(rows) if not all(cell.is_name for cell in row)), 1)
    while marked > 1 and len(rows[marked - 1]) == 1:  # it labels the rows below
        marked -= 1
    first = [texts[cell] for cell in rows[0]]
    if marked or len(first) < 2 or (rows[0][0].is_name and first[0]):
        return marked
    has_values = any(len(text) > _LONGEST_NAME or _VALUE.search(text) for text in first)
    return int(not has_values and (len(first) > 2 or not first[0] or bool(_COLUMN_NAME.search(first[1]))))


def _lays_out(rows: list[list[Cell]]) -> bool:
    """Whether it only places things on the page."""
    if any(cell.is_in_head for cell in rows[0]) or (len(rows) > 1 and all(cell.is_name for cell in rows[0])):
        return False
    blocks = (block for row in rows for cell in row if not cell.is_name for block in cell.blocks)
    return max(map(len, rows)) == 1 or any(isinstance(block, Heading | Row) for block in blocks)


def table_blocks(rows: list[list[Cell]], is_layout: bool = False) -> list[Block]:
    if not rows or is_layout or _lays_out(rows):
        return [block for row in rows for cell in row for block in cell.blocks]
    texts = {cell: flattened(cell.blocks) for row in rows for cell in row}
    is_label = len(rows) > 1 and len(rows[0]) == 1 < len(rows[1]) and rows[0][0].rows == 1 < rows[0][0].columns
    if is_label and (all(cell.is_name for cell in rows[1]) or sum(len(row) == 1 for row in rows) == 1):  # of it all
        return [Group(table_blocks(rows[1:]), rows[0][0].place, texts[rows[0][0]])]
    grid, count = _grid(rows), _header_rows(rows, texts)
    count *= count < len(rows)
    names = [
        " ".join(dict.fromkeys(texts[cell].replace("; ", " ") for cell in column if cell and texts[cell]))
        for column in ([row[n] for row in grid[:count] if n < len(row)] for n in range(max(map(len, grid))))
    ]
    blocks: list[Block] = []
    section, used = blocks, set[str]()
    for written, row in zip(rows[count:], grid[count:]):
        spanned: dict[Cell, dict[str, None]] = {}
        for name, cell in zip(names, row):
            if cell and texts[cell]:
                spanned.setdefault(cell, {})[name] = None
        cells = [(", ".join(filter(None, own)), texts[cell]) for cell, own in spanned.items()]
        place = written[0].place
        if len(cells) == 1 and len(row) > 1 and row[0] is row[-1]:  # a label across the table, for the rows below
            blocks.append(Group(section := [], place, cells[0][1]))
        elif len(cells) == 2 and not any(names):
            section.append(Row([(cells[0][1], cells[1][1])], place))
        elif cells:
            section.append(Row(cells, place))
            used.update(name for own in spanned.values() for name in own)
    if unused := [name for name in dict.fromkeys(names) if name and name not in used]:  # as in a form to fill in
        blocks.append(Row([("", ", ".join(unused))], rows[0][0].place))
    return blocks
