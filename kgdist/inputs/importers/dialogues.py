"""Formats that hold whole dialogues: ParlAI's two, chat messages, and line-aligned files."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from kgdist.errors import KgdistError
from kgdist.files import checksum
from kgdist.inputs import sources
from kgdist.records import MAX_TURNS, Conversation

_NUMBERED = re.compile(r"(\d+) (.*)", re.DOTALL)
_PERSONAS = ("your persona:", "partner's persona:")


class _Dialogue:
    """Turns and facts so far."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.turns: list[str] = []
        self.facts: list[str] = []
        self.unanswered = False

    def hear(self, text: str) -> None:
        if text.strip() and text.strip() != "__SILENCE__":
            self.turns = [*self.turns[1 - MAX_TURNS :], text.strip()]
            self.unanswered = True

    def answer(self, responses: Sequence[str], facts: Sequence[str] = ()) -> Conversation | str:
        row = Conversation(self.turns, responses[0], dialogue_id=self.name, references=list(responses[1:]) or None)
        row.facts = [*self.facts, *facts]
        self.hear(responses[0])
        self.unanswered = False
        return row if row.context else "opening turn (it answers nothing, and stays as context)"

    def close(self) -> Iterator[str]:
        if self.unanswered:
            yield "last turn without an answer"


def _unescape(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t").replace("__PIPE__", "|")


def _parlai_fields(line: str, where: str) -> dict[str, str]:
    """Either format's line as the fields of the `text:` format; `first` marks a numbered dialogue's start."""
    if numbered := _NUMBERED.fullmatch(line):
        text, _, rest = numbered[2].partition("\t")
        return {"text": text, "labels": rest.partition("\t")[0], "first": "true" if numbered[1] == "1" else ""}
    fields = {key.strip(): value for key, _, value in (field.partition(":") for field in line.split("\t"))}
    if "text" not in fields:
        raise KgdistError(f"{where} is in neither of ParlAI's formats: it has no line number and no `text:` field")
    return fields


def read_parlai(paths: Sequence[Path]) -> Iterator[Conversation | str]:
    for path in paths:
        prefix = checksum(path)[:8]  # dialogue ids of different files never meet
        dialogues = (_Dialogue(f"{prefix}-{number}") for number in itertools.count())
        dialogue = next(dialogues)
        for number, line in sources.lines(path):
            if not line.strip():
                continue
            fields = _parlai_fields(line, f"{path}, line {number}")
            if fields.get("first"):
                yield from dialogue.close()
                dialogue = next(dialogues)
            for text in _unescape(fields["text"]).split("\n"):
                if text.lower().startswith(_PERSONAS):
                    dialogue.facts.append(re.sub(f"(?i)^{_PERSONAS[0]}", "", text).strip())
                else:
                    dialogue.hear(text)
            labels = (fields.get("labels") or fields.get("eval_labels", "")).split("|")
            if responses := [_unescape(label).strip() for label in labels if label.strip()]:
                yield dialogue.answer(
                    responses, list(filter(str.strip, _unescape(fields.get("knowledge", "")).split("\n")))
                )
            if fields.get("episode_done", "").strip().lower() in ("true", "1"):
                yield from dialogue.close()
                dialogue = next(dialogues)
        yield from dialogue.close()


class _Part(msgspec.Struct):
    text: str = ""


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Part] | None = None
    weight: float = 1.0


class _Chat(msgspec.Struct):
    messages: list[_Message]


def read_messages(paths: Sequence[Path]) -> Iterator[Conversation | str]:
    """Each assistant turn is a response. System and tool messages are the chat's own facts."""
    for path in paths:
        prefix = checksum(path)[:8]
        numbered = ((number, line) for number, line in sources.lines(path) if line.strip())
        for count, (number, line) in enumerate(numbered):
            try:
                chat = msgspec.json.decode(line, type=_Chat)
            except msgspec.DecodeError as error:
                raise KgdistError(f"{path}, line {number}: {error}") from None
            dialogue = _Dialogue(f"{prefix}-{count}")
            for message in chat.messages:
                role, content = message.role.strip().lower(), message.content or ""
                text = (content if isinstance(content, str) else " ".join(part.text for part in content)).strip()
                if role not in ("user", "assistant", "system", "developer", "tool", "function"):
                    raise KgdistError(f"{path}, line {number}: unknown role {message.role!r}")
                if not text:
                    yield "message without text"
                elif role == "assistant" and message.weight:
                    yield dialogue.answer([text])
                elif role in ("user", "assistant"):
                    dialogue.hear(text)
                else:
                    dialogue.facts.append(text)
            yield from dialogue.close()


def read_aligned(paths: Sequence[Path]) -> Iterator[Conversation | str]:
    """Line n of each file belongs to row n. Tabs separate a source's turns, and a row's facts."""
    if len(paths) not in (2, 3):
        raise KgdistError("lines takes a source file, a response file, and optionally a facts file")
    for number, entries in enumerate(itertools.zip_longest(*map(sources.lines, paths)), 1):
        source, response, *facts = lines = [entry[1].strip() if entry else "" for entry in entries]
        if not any(lines):
            continue
        if None in entries:
            raise KgdistError(f"{paths[entries.index(None)]} has no line {number}, so the files are not aligned")
        turns, own = ([cell.strip() for cell in line.split("\t") if cell.strip()] for line in (source, "".join(facts)))
        yield Conversation(turns, response, facts=own)
