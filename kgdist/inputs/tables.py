"""CSV, TSV, Excel and Parquet files as rows of named fields."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kgdist.compression import decompressed, inner_suffix
from kgdist.config import ReaderConfig
from kgdist.errors import KgdistError
from kgdist.inputs import sources
from kgdist.inputs.cells import as_list, as_text
from kgdist.progress import notice
from kgdist.records import OTHER_NAMES

EXTENSIONS = (".csv", ".tsv", ".xlsx", ".parquet")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # lines
_LIST_FIELDS = ("context", "references", "entities", "facts", "gold_facts", "aliases", "roles")
_FAQ = ("question", "answer")
_OTHER_LABELS = {other: name for name, other in OTHER_NAMES.items()}
_OTHER_LABELS |= {other: name for name in _FAQ for other in (f"{name}s", name[0])}

Rows = Iterator[tuple[int, dict[str, Any]]]


class OtherColumns(KgdistError):
    """A table holds something other than what was asked for."""


def _label(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class _Layout:
    """Which columns hold which fields."""

    def __init__(self, path: Path, names: Collection[str], required: Collection[str], config: ReaderConfig) -> None:
        self.path = path
        mapped = {name: config.columns.get(name, name) for name in names}
        self.wanted = {name: [column] if isinstance(column, str) else list(column) for name, column in mapped.items()}
        choices = [required, _FAQ] if set(_FAQ) <= set(names) else [required]
        self.required = [[column for name in choice for column in self.wanted[name]] for choice in choices]
        self.asked = {name for name in names if name in config.columns}

    def _labels(self, header: Sequence[str]) -> list[str]:
        labels = list(map(_label, header))
        absent = set(self.wanted) - set(labels) - self.asked
        ours = {other: name for other, name in _OTHER_LABELS.items() if name in absent}
        named = {_label(column) for name in self.asked for column in self.wanted[name]}
        return [label if label in named else ours.get(label, label) for label in labels]

    def fits(self, header: Sequence[str]) -> bool:
        labels = set(self._labels(header))
        return any(labels.issuperset(map(_label, columns)) for columns in self.required)

    def refuse(self, found: str) -> KgdistError:
        columns = " or ".join(map(", ".join, self.required))
        return OtherColumns(
            f"{self.path} has no header with the columns {columns} (it starts: {found[:200]}); "
            "name yours with --set reader.columns.FIELD=COLUMN"
        )

    def positions(self, header: Sequence[str]) -> dict[str, list[int]]:
        labels = self._labels(header)
        for column in itertools.chain(*self.wanted.values()):
            if labels.count(_label(column)) > 1:
                raise KgdistError(f"{self.path} has more than one column named {column}")
        found = {
            name: [labels.index(label) for label in map(_label, columns) if label in labels]
            for name, columns in self.wanted.items()
        }
        return {name: places for name, places in found.items() if places and not (name in _FAQ and found.get("text"))}

    def report_missing(self, positions: Mapping[str, list[int]]) -> None:
        """One mapping serves all inputs, so a mapped column may rightly be absent from some of them."""
        for name in sorted(self.asked - set(positions) - set(_FAQ)):
            notice(f"{self.path} has no column {', '.join(self.wanted[name])}; its rows have no {name}")


def _fields(cells: Sequence[Any], positions: Mapping[str, list[int]], where: str) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, places in positions.items():
        try:
            if name in ("source", "url") and any(isinstance(cells[place], dict | list) for place in places):
                continue  # a column that has the name for other ends
            if name not in _LIST_FIELDS:
                row[name] = " ".join(as_text(cells[place]) for place in places).strip()
                continue
            lists = [items for place in places if (items := as_list(cells[place])) is not None]
        except (ValueError, RecursionError) as error:
            raise KgdistError(f"{where}: {name} {error}") from None
        if lists or name == "context":  # an empty cell says nothing, so the linker still runs; `[]` says "none"
            row[name] = [item for items in lists for item in items]
    if "declined" in row:
        row["declined"] = row["declined"].lower() in ("true", "1", "yes")
    return row


def _may_be_several_rows(lines: Sequence[str], separator: str, header: Sequence[str]) -> bool:
    """Whether the lines of one quoted record would also be rows, were the quotation marks plain text."""
    between = re.compile(",(?! )" if separator == "," else re.escape(separator))  # prose has a space after its commas
    return len(lines) > 1 and all(len(between.findall(line)) == len(header) - 1 for line in lines if line.strip())


def _delimited(layout: _Layout, config: ReaderConfig) -> Rows:
    path = layout.path
    csv.field_size_limit(sources.MAX_LINE_BYTES)
    lines = sources.table_lines(path, config.encoding)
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
    record: list[str] = []  # the lines of the row being read

    def remembered() -> Iterator[str]:
        for _, line in lines:
            record.append(line)
            yield line

    reader = csv.reader(
        remembered(),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_NONE if config.quotes is False else csv.QUOTE_MINIMAL,
    )
    number = skipped + 1
    try:
        for row, cells in enumerate(reader, skipped + 1):
            where = f"{path}, line {number}"
            if config.quotes is None and _may_be_several_rows(record, separator, header):
                raise KgdistError(
                    f"{where}: a quotation mark joins {len(record)} lines that look like rows of their own; "
                    "--set reader.quotes=false if such marks are plain text here, or true if this is one row"
                )
            record.clear()
            if "".join(cells).strip() and cells != header:  # joined files repeat their header
                if len(cells) < width or "".join(cells[max(width, len(header)) :]).strip():
                    raise KgdistError(f"{where} has {len(cells)} cells, but the header has {width}")
                fields = _fields(cells, positions, where)
                if "source" in layout.wanted and not (fields.get("source") or fields.get("url")):
                    fields["source"] = f"{path}, row {row}"  # as a spreadsheet counts, however many lines a cell has
                yield number, fields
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
        with decompressed(path) as file:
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


def _workbook(layout: _Layout, config: ReaderConfig) -> Rows:
    """The one sheet that has the header. Formulas count as the values that were saved with them."""
    import openpyxl

    from kgdist.inputs.workbooks import shown_rows

    path, found = layout.path, {}
    try:
        with decompressed(path) as file:
            sources.check_archive(path, file, sources.MAX_WORKBOOK_BYTES)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            for sheet in book.worksheets:
                if sheet.title == config.sheet or (not config.sheet and sheet.sheet_state == "visible"):
                    rows = shown_rows(sheet)
                    headers = (list(map(str, cells)) for _, cells in itertools.islice(rows, _HEADER_WITHIN))
                    if header := next(filter(layout.fits, headers), None):
                        found[sheet.title] = header, rows
            if not found:
                raise layout.refuse(f"the sheets {', '.join(book.sheetnames)}")
            if len(found) > 1:
                raise KgdistError(f"{path} has rows in {' and '.join(found)}; choose one with --set reader.sheet=NAME")
            [(header, rows)] = found.values()
            positions = layout.positions(header)
            layout.report_missing(positions)
            for number, cells in rows:
                if cells != header:  # it may be repeated for each printed page
                    yield number, _fields([*cells, *[None] * len(header)], positions, f"{path}, row {number}")
    except sources.ARCHIVE_ERRORS as error:
        raise KgdistError(f"{path} is not a readable Excel workbook: {error}") from None


def read_table(path: Path, names: Collection[str], required: Collection[str], config: ReaderConfig) -> Rows:
    """Numbered rows with those of the fields `names` that the table has."""
    layout = _Layout(path, names, required, config)
    if inner_suffix(path) == ".parquet":
        return _parquet(layout)
    return (_workbook if inner_suffix(path) == ".xlsx" else _delimited)(layout, config)
