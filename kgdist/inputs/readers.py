"""Conversations, facts and replies from users' files, in chunks that other processes can parse."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from kgdist.compression import inner_suffix
from kgdist.config import ReaderConfig
from kgdist.errors import KgdistError
from kgdist.inputs import folders, json_rows, sources, tables
from kgdist.inputs.documents.reading import document_facts, is_document
from kgdist.inputs.documents.structure import Document
from kgdist.inputs.importers.dialogues import chat_rows, is_chat
from kgdist.progress import notice
from kgdist.records import MAX_TURNS, OTHER_NAMES, Conversation, Fact, RawConversation, RawFact, RawReply, Reply, truth
from kgdist.text import count_words, entity_key, well_formed


class RawExchange(RawConversation, gc=False):
    """A conversation whose response is known, as training and evaluation need. It may be blank."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if truth(self.answerable) is not False and self.response is msgspec.UNSET and not self.references:
            raise ValueError("Object missing required field `response`")


_NAMED = 5  # files in a notice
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


def _listing(patterns: Sequence[str | Path]) -> tuple[list[Path], set[Path], dict[Path, str]]:
    """The files, those of them that were only found in a folder, and what the folders hold besides."""
    paths, found, skipped = list[Path](), set[Path](), dict[Path, str]()
    for path in (path for name in patterns for path in sources.matches(str(name)) or [Path(name)]):
        if path.is_dir():
            listing = folders.list_folder(path)
            found.update(listing.files)
            skipped |= listing.skipped
        paths += listing.files if path.is_dir() else [path]
    return sources.expand(paths), found - set(map(Path, patterns)), skipped


def fact_files(patterns: Sequence[str | Path]) -> list[Path]:
    """A folder stands for the documents and tables in it."""
    return _listing(patterns)[0]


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


def _holds_facts(path: Path, config: ReaderConfig) -> bool:
    """A folder may also have conversations, settings and other tables."""
    if inner_suffix(path) in tables.EXTENSIONS:
        try:
            return any(_chunks_of(path, RawFact, config))
        except tables.OtherColumns:
            return False
    with sources.opened(path, config.encoding) as file:
        if inner_suffix(path) == ".json" and file.readline(100).strip() == b"{":  # one object over many lines
            return False
    _, first = next(json_rows.json_rows(path, config.encoding), ("", None))
    return isinstance(first, dict) and ("text" in first or {"question", "answer"} <= set(first))


def read_facts(patterns: Sequence[str | Path], config: ReaderConfig | None = None) -> Iterator[Fact]:
    """At the end it says what was left out, in a line for each reason."""
    config = config or ReaderConfig()
    paths, found, skipped = _listing(patterns)
    left_out = defaultdict(list)
    for path in paths:
        if is_document(path, config.encoding):
            yield from document_facts(document := Document(path, config.encoding))
            for reason in sorted(document.left_out):
                left_out[reason].append(path)
        elif path in found and not _holds_facts(path, config):
            skipped[path] = "tables with no `text`, nor `question` and `answer` (see reader.columns)"
        else:
            yield from _with_wordings_joined(_read([path], RawFact, config))
    for path, reason in sorted(skipped.items()):
        left_out[reason].append(path)
    for reason, own in left_out.items():
        more = f" and {len(own) - _NAMED:,} more" * (len(own) > _NAMED)
        notice(f"left out of the facts, {reason}: {', '.join(map(str, own[:_NAMED]))}{more}")


def read_replies(path: str | Path, config: ReaderConfig | None = None) -> list[Reply]:
    return list(_read([path], RawReply, config))
