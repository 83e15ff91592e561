"""Conversations, facts and replies from users' files, in chunks that other processes can parse."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from kgdist.compression import inner_suffix
from kgdist.config import ReaderConfig
from kgdist.errors import KgdistError
from kgdist.inputs import documents, json_rows, sources, tables
from kgdist.inputs.importers.dialogues import chat_rows, is_chat
from kgdist.records import MAX_TURNS, OTHER_NAMES, Conversation, Fact, RawConversation, RawFact, RawReply, Reply


class RawExchange(RawConversation, gc=False):
    """A conversation whose response is known, as training and evaluation need. It may be blank."""

    def __post_init__(self) -> None:
        if self.response is msgspec.UNSET and not self.references:
            raise ValueError("Object missing required field `response`")


@dataclass(frozen=True)
class Chunk:
    path: Path
    kind: Any  # the raw record that its rows should be
    first_line: int
    content: bytes | json_rows.Numbered  # JSON Lines, or the numbered rows of a table or an array

    def rows(self) -> list[Any]:
        numbered: bytes | Iterable[tuple[int, Any]] = self.content
        unit = "line" if inner_suffix(self.path) in (".csv", ".tsv") else "row"
        if isinstance(numbered, bytes):
            sources.decode(numbered, self.path, self.first_line)
            try:
                return [row.clean() for row in msgspec.json.Decoder(self.kind).decode_lines(numbered)]
            except (msgspec.DecodeError, RecursionError):  # go through it line by line, to read more or name the line
                numbered, unit = json_rows.line_rows(numbered, self.path, self.first_line), "line"
        return [
            row for number, fields in numbered for row in self._parse(fields, f"{self.path}, {unit} {number}", number)
        ]

    def _parse(self, fields: Any, where: str, number: int) -> list[Any]:
        if isinstance(fields, dict) and "context" not in fields and issubclass(self.kind, RawConversation):
            if self.kind is RawExchange and is_chat(fields):
                return [row for row in chat_rows(fields, f"chat-{number}", where) if isinstance(row, Conversation)]
            fields = {name: fields[other] for name, other in OTHER_NAMES.items() if other in fields} | fields
        if isinstance(fields, dict) and isinstance(fields.get("context"), list) and len(fields["context"]) > MAX_TURNS:
            raise KgdistError(f"{where}: the context has more than {MAX_TURNS:,} turns, the limit")
        return [json_rows.converted(fields, self.kind, where).clean()]


def _chunks_of(path: Path, kind: Any, config: ReaderConfig) -> Iterator[Chunk]:
    if inner_suffix(path) not in tables.EXTENSIONS:
        yield from (Chunk(path, kind, first, piece) for first, piece in json_rows.json_pieces(path, config.encoding))
        return
    fields = msgspec.structs.fields(kind)
    required = [field.name for field in fields if field.required] + ["response"] * (kind is RawExchange)
    rows = tables.read_table(path, [field.name for field in fields], required, config)
    while batch := list(itertools.islice(rows, json_rows.ROWS_IN_A_CHUNK)):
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


def fact_files(patterns: Sequence[str | Path]) -> list[Path]:
    """A folder stands for the documents in it."""
    found = (documents.documents_in(Path(name)) if Path(name).is_dir() else [name] for name in patterns)
    return sources.expand([path for paths in found for path in paths])


def read_facts(patterns: Sequence[str | Path], config: ReaderConfig | None = None) -> Iterator[Fact]:
    config = config or ReaderConfig()
    for path in fact_files(patterns):
        if path.is_file() and documents.is_document(path, config.encoding):
            yield from documents.document_facts(path, config.encoding)
        else:
            yield from _read([path], RawFact, config)


def read_replies(path: str | Path, config: ReaderConfig | None = None) -> list[Reply]:
    return list(_read([path], RawReply, config))
