"""Conversations, facts and replies from users' files, in chunks that other processes can parse."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from kgdist.config import ReaderConfig
from kgdist.errors import KgdistError
from kgdist.inputs import sources, tables
from kgdist.records import MAX_TURNS, Conversation, Fact, RawConversation, RawFact, RawReply, Reply

_TABLE_CHUNK_ROWS = 10_000


class RawExchange(RawConversation, gc=False):
    """A conversation whose response is known, as training and evaluation need."""

    def __post_init__(self) -> None:
        if self.response is None and not self.references:
            raise ValueError("Object missing required field `response`")


@dataclass(frozen=True)
class Chunk:
    path: Path
    kind: Any  # the raw record that its rows should be
    first_line: int
    content: bytes | list[tuple[int, dict[str, Any]]]  # JSON Lines, or the numbered rows of a table

    def rows(self) -> list[Any]:
        if isinstance(self.content, list):
            return [self._parse(number, fields).clean() for number, fields in self.content]
        text = sources.decode(self.content, self.path, self.first_line)
        try:
            rows = msgspec.json.Decoder(self.kind).decode_lines(self.content)
        except (msgspec.DecodeError, RecursionError):  # go through it line by line, to name the line
            numbered = enumerate(text.split("\n"), self.first_line)
            rows = [self._parse(number, line.removeprefix("\ufeff")) for number, line in numbered if line.strip()]
        return [row.clean() for row in rows]

    def _parse(self, number: int, row: str | dict[str, Any]) -> Any:
        try:
            return msgspec.json.decode(row, type=self.kind) if isinstance(row, str) else msgspec.convert(row, self.kind)
        except msgspec.ValidationError as error:
            problem = str(error).replace("`$.", "`")
            if "length <=" in problem and "context" in problem:
                problem = f"the context has more than {MAX_TURNS:,} turns, the limit"
        except (msgspec.DecodeError, RecursionError) as error:
            problem = f"{error}; expected one JSON object a line (tables must end in .csv, .tsv or .parquet)"
        unit = "row" if sources.extension(self.path) == ".parquet" else "line"
        raise KgdistError(f"{self.path}, {unit} {number}: {problem}")


def _chunks_of(path: Path, kind: Any, config: ReaderConfig) -> Iterator[Chunk]:
    if sources.extension(path) not in tables.EXTENSIONS:
        yield from (
            Chunk(path, kind, line, piece) for line, piece in sources.pieces(path) if piece and not piece.isspace()
        )
        return
    fields = msgspec.structs.fields(kind)
    required = [field.name for field in fields if field.required] + ["response"] * (kind is RawExchange)
    rows = tables.read_table(path, [field.name for field in fields], required, config)
    while batch := list(itertools.islice(rows, _TABLE_CHUNK_ROWS)):
        yield Chunk(path, kind, batch[0][0], batch)


def chunks(patterns: Sequence[str | Path], kind: Any, config: ReaderConfig) -> Iterator[Chunk]:
    known = {*RawConversation.__struct_fields__, *RawFact.__struct_fields__, *RawReply.__struct_fields__}
    if unknown := sorted(set(config.columns) - known):
        raise KgdistError(f"unknown config key reader.columns.{unknown[0]}; the fields are {', '.join(sorted(known))}")
    for path in sources.expand(patterns):
        empty = True
        for chunk in _chunks_of(path, kind, config):
            empty = False
            yield chunk
        if empty:
            raise KgdistError(f"{path} is empty: it has no rows")


def _read(patterns: Sequence[str | Path], kind: Any, config: ReaderConfig | None) -> Iterator[Any]:
    for chunk in chunks(patterns, kind, config or ReaderConfig()):
        yield from chunk.rows()


def read_conversations(patterns: Sequence[str | Path], config: ReaderConfig | None = None) -> Iterator[Conversation]:
    return _read(patterns, RawConversation, config)


def read_facts(patterns: Sequence[str | Path], config: ReaderConfig | None = None) -> Iterator[Fact]:
    return _read(patterns, RawFact, config)


def read_replies(path: str | Path, config: ReaderConfig | None = None) -> list[Reply]:
    return list(_read([path], RawReply, config))
