"""CSV, TSV and Parquet files as rows of named fields."""

import ast
import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kgdist.config import ReaderConfig
from kgdist.errors import KgdistError
from kgdist.inputs import sources
from kgdist.progress import notice

EXTENSIONS = (".csv", ".tsv", ".parquet")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # lines
_LIST_FIELDS = ("context", "references", "entities", "facts", "aliases")
_LIST_CELL = re.compile(r"""\[\s*(["'].*["']|[\d,\s]*)\s*\]""", re.DOTALL)

Rows = Iterator[tuple[int, dict[str, Any]]]


def _label(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class _Layout:
    """Which columns hold which fields."""

    def __init__(self, path: Path, names: Collection[str], required: Collection[str], config: ReaderConfig) -> None:
        self.path = path
        mapped = {name: config.columns.get(name, name) for name in names}
        self.wanted = {name: [column] if isinstance(column, str) else list(column) for name, column in mapped.items()}
        self.required = [column for name in required for column in self.wanted[name]]
        self.asked = {name for name in names if name in config.columns}

    def fits(self, header: Sequence[str]) -> bool:
        return set(map(_label, self.required)) <= set(map(_label, header))

    def refuse(self, found: str) -> KgdistError:
        return KgdistError(
            f"{self.path} has no header with the columns {', '.join(self.required)} (it starts: {found[:200]}); "
            "name yours with --set reader.columns.FIELD=COLUMN"
        )

    def positions(self, header: Sequence[str]) -> dict[str, list[int]]:
        labels = list(map(_label, header))
        for column in itertools.chain(*self.wanted.values()):
            if labels.count(_label(column)) > 1:
                raise KgdistError(f"{self.path} has more than one column named {column}")
        found = {
            name: [labels.index(label) for label in map(_label, columns) if label in labels]
            for name, columns in self.wanted.items()
        }
        return {name: places for name, places in found.items() if places}

    def report_missing(self, positions: Mapping[str, list[int]]) -> None:
        """One mapping serves all inputs, so a mapped column may rightly be absent from some of them."""
        for name in sorted(self.asked - set(positions)):
            notice(f"{self.path} has no column {', '.join(self.wanted[name])}; its rows have no {name}")


def _scalar(cell: Any) -> str:
    if isinstance(cell, float):  # a column of ids with gaps is stored as floats
        return "" if cell != cell else str(int(cell) if cell.is_integer() else cell)
    return "" if cell is None else str(cell)


def _items(cell: Any) -> list[Any]:
    """A cell holds one item, or a list as JSON or pandas writes it."""
    if isinstance(cell, list):
        return cell
    text = _scalar(cell)
    if _LIST_CELL.fullmatch(text.strip()):
        try:
            return json.loads(text)
        except ValueError:
            return ast.literal_eval(text.strip())
    return [text] if text.strip() else []


def _fields(cells: Sequence[Any], positions: Mapping[str, list[int]], where: str) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, places in positions.items():
        if name not in _LIST_FIELDS:
            row[name] = " ".join(_scalar(cells[place]) for place in places).strip()
            continue
        try:
            items = [item for place in places for item in _items(cells[place])]
        except (ValueError, SyntaxError):
            raise KgdistError(f"{where}: {name} looks like a list but is not valid JSON") from None
        # An empty cell says nothing, so the linker still runs; `[]` says "none".
        if items or name == "context" or any(cells[place] in ([], "[]") for place in places):
            row[name] = items
    return row


def _delimited(layout: _Layout, quotes: bool) -> Rows:
    path = layout.path
    csv.field_size_limit(sources.MAX_LINE_BYTES)
    lines = sources.lines(path, keep_ends=True)
    first = ""
    for skipped, line in itertools.islice(lines, _HEADER_WITHIN):  # noqa: B007 (titles may stand above the header)
        first = first or line.strip()
        headers = {
            separator: next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for separator in _SEPARATORS
        }
        if fitting := [separator for separator in _SEPARATORS if layout.fits(headers[separator])]:
            break
    else:
        raise layout.refuse(first) if first else KgdistError(f"{path} is empty")
    separator = max(fitting, key=lambda separator: len(headers[separator]))
    header = headers[separator]
    positions = layout.positions(header)
    layout.report_missing(positions)
    width = max(place for place, name in enumerate(header) if name.strip()) + 1
    reader = csv.reader(
        (line for _, line in lines),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
    )
    number = skipped + 1
    try:
        for cells in reader:
            where = f"{path}, line {number}"
            if "".join(cells).strip() and cells != header:  # joined files repeat their header
                if len(cells) < width or "".join(cells[max(width, len(header)) :]).strip():
                    raise KgdistError(f"{where} has {len(cells)} cells, but the header has {width}")
                yield number, _fields(cells, positions, where)
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise KgdistError(
            f"{path}, line {number}: {error}; if quotation marks are plain text here, --set reader.quotes=false"
        ) from None


def _parquet(layout: _Layout) -> Rows:
    import pyarrow
    import pyarrow.parquet

    path, number = layout.path, 0
    try:
        with sources.opened(path) as file:
            table = pyarrow.parquet.ParquetFile(file)
            names = table.schema_arrow.names
            if not layout.fits(names):
                raise layout.refuse(", ".join(names))
            used = [names[place] for place in sorted(set(itertools.chain(*layout.positions(names).values())))]
            positions = layout.positions(used)
            layout.report_missing(positions)
            for batch in table.iter_batches(4096, columns=used, use_threads=False):
                for cells in zip(*(batch[name].to_pylist() for name in used)):
                    number += 1
                    yield number, _fields(cells, positions, f"{path}, row {number}")
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise KgdistError(f"{path} is not a readable Parquet file after row {number}: {error}") from None


def read_table(path: Path, names: Collection[str], required: Collection[str], config: ReaderConfig) -> Rows:
    """Numbered rows with those of the fields `names` that the table has."""
    layout = _Layout(path, names, required, config)
    return _parquet(layout) if sources.extension(path) == ".parquet" else _delimited(layout, config.quotes)
