"""Conversations, facts and replies from users' files, in chunks that other processes can parse."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from kgdist.compression import inner_suffix
from kgdist.config import ReaderConfig
from kgdist.errors import KgdistError
from kgdist.inputs import documents, json_rows, sources, tables
from kgdist.inputs.importers.dialogues import chat_rows, is_chat
from kgdist.progress import notice
from kgdist.records import MAX_TURNS, OTHER_NAMES, Conversation, Fact, RawConversation, RawFact, RawReply, Reply
from kgdist.text import count_words, entity_key, well_formed


class RawExchange(RawConversation, gc=False):
    """A conversation whose response is known, as training and evaluation need. It may be blank."""

    def __post_init__(self) -> None:
        if self.response is msgspec.UNSET and not self.references:
            raise ValueError("Object missing required field `response`")


_ALSO_REQUIRED = {RawExchange: ["response"], RawFact: ["text"]}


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
                rows = msgspec.json.Decoder(self.kind).decode_lines(numbered)
                if self.kind is not RawFact:
                    return [row.clean() for row in rows]
                lines = [n for n, line in enumerate(numbered.split(b"\n"), self.first_line) if line.strip()]
                if len(lines) == len(rows):
                    return [row.clean(f"{self.path}, line {line}") for row, line in zip(rows, lines)]
            except (msgspec.DecodeError, RecursionError):  # go through it line by line, to read more or name the line
                pass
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
        row = json_rows.converted(fields, self.kind, where)
        return [row.clean(where) if self.kind is RawFact else row.clean()]


def _chunks_of(path: Path, kind: Any, config: ReaderConfig) -> Iterator[Chunk]:
    if inner_suffix(path) not in tables.EXTENSIONS:
        yield from (Chunk(path, kind, first, piece) for first, piece in json_rows.json_pieces(path, config.encoding))
        return
    fields = msgspec.structs.fields(kind)
    required = [field.name for field in fields if field.required] + _ALSO_REQUIRED.get(kind, [])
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


def _with_wordings_joined(facts: Iterable[Fact]) -> Iterator[Fact]:
    """Rows with one answer are one entry. Not so for one word: a bare "Yes." means what its own question says."""
    entries: dict[tuple[str, str], list[Fact]] = {}
    for fact in facts:
        if fact.heading:
            answer = fact.text[fact.heading :]
            same = " ".join(answer.split()) if count_words(answer) > 1 else fact.text
            entries.setdefault((entity_key(fact.entity), same), []).append(fact)
            continue
        if fact.questions:
            notice(f"{fact.source}: the question has no answer, and is left out")
        yield fact
    for rows in entries.values():
        questions = tuple(dict.fromkeys(question for row in rows for question in row.questions))
        aliases = tuple(dict.fromkeys(alias for row in rows for alias in row.aliases))
        yield replace(rows[0], questions=questions, aliases=aliases)


def given_facts(facts: Iterable[Fact]) -> Iterator[Fact]:
    """A program's own facts, checked and tidied as a file's are."""
    for fact in facts:
        fields = well_formed(asdict(fact))
        tidy = json_rows.converted(fields, RawFact, "a fact").clean()
        parts = {name: fields[name] for name in ("heading", "lead", "questions")}
        yield json_rows.converted(asdict(tidy) | parts, Fact, "a fact")


def read_facts(patterns: Sequence[str | Path], config: ReaderConfig | None = None) -> Iterator[Fact]:
    config = config or ReaderConfig()
    for path in fact_files(patterns):
        if path.is_file() and documents.is_document(path, config.encoding):
            yield from documents.document_facts(path, config.encoding)
        else:
            yield from _with_wordings_joined(_read([path], RawFact, config))


def read_replies(path: str | Path, config: ReaderConfig | None = None) -> list[Reply]:
    return list(_read([path], RawReply, config))
