"""Formats that hold whole dialogues: ParlAI's two, chat messages, and line-aligned files."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from kgdist.errors import KgdistError
from kgdist.inputs import sources
from kgdist.inputs.json_rows import converted, json_rows
from kgdist.records import MAX_TURNS, Conversation, Role, as_heading, unusual

_NUMBERED = re.compile(r"(\d{1,9}) (.*)", re.DOTALL)
_PERSONAS = ("your persona:", "partner's persona:")
_USERS, _ASSISTANTS = ("user", "human"), ("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing")
_INSTRUCTIONS, _SOURCES_OF_FACTS = ("system", "developer"), ("tool", "function", "ipython", "observation")


class _Dialogue:
    """Turns and facts so far."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.turns: list[str] = []
        self.facts: list[str] = []
        self.roles: list[Role] = []
        self.unanswered = False

    def hear(self, text: str, role: Role = "user") -> None:
        if text.strip() and text.strip() != "__SILENCE__":
            self.turns = [*self.turns[1 - MAX_TURNS :], text.strip()]
            self.roles = [*self.roles[1 - MAX_TURNS :], role]
            self.unanswered = True

    def answer(self, responses: Sequence[str], facts: Sequence[str] = ()) -> Conversation | str:
        row = Conversation(self.turns, responses[0], dialogue_id=self.name, references=list(responses[1:]) or None)
        row.facts = [*self.facts, *facts]
        self.hear(responses[0], "assistant")
        self.unanswered = False
        return row if row.context else "opening turn (it answers nothing, and stays as context)"

    def close(self) -> Iterator[str]:
        if self.unanswered:
            yield "last turn without an answer"


def _unescape(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t").replace("__PIPE__", "|")


def _parlai_fields(line: str, where: str) -> dict[str, str]:
    """Either format's line as the fields of the `text:` format. A dialogue starts where `number` does not rise."""
    if numbered := _NUMBERED.fullmatch(line):
        text, _, rest = numbered[2].partition("\t")
        return {"text": text, "labels": rest.partition("\t")[0], "number": numbered[1]}
    fields = {key.strip(): value for key, _, value in (field.partition(":") for field in line.split("\t"))}
    if "text" not in fields:
        raise KgdistError(f"{where} is in neither of ParlAI's formats: it has no line number and no `text:` field")
    fields.pop("number", None)
    return fields


def read_parlai(paths: Sequence[Path], encoding: str) -> Iterator[Conversation | str]:
    dialogues = (_Dialogue(f"episode-{number}") for number in itertools.count())
    for path in paths:
        dialogue, previous = next(dialogues), 0
        for number, line in sources.lines(path, encoding):
            if not line.strip():
                continue
            fields = _parlai_fields(line, f"{path}, line {number}")
            if "number" in fields:
                if int(fields["number"]) <= previous:
                    yield from dialogue.close()
                    dialogue = next(dialogues)
                previous = int(fields["number"])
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
    role: str = ""
    content: str | list[_Part] | None = None
    weight: float | None = None
    speaker: str = msgspec.field(default="", name="from")  # ShareGPT's words for the first two
    value: str | None = None


class _Document(msgspec.Struct):
    text: str
    title: str | None = None


class _Chat(msgspec.Struct):
    documents: list[str | _Document] | None = None  # as `apply_chat_template` takes them
    facts: str | list[str] | None = None
    messages: list[_Message] | None = None
    conversations: list[_Message] | None = None
    system: str | None = None
    prompt: str | list[_Message] | None = None
    completion: str | list[_Message] | None = None

    def own_facts(self) -> list[str]:
        given = [*([self.facts] if isinstance(self.facts, str) else self.facts or ()), *(self.documents or ())]
        texts = (one if isinstance(one, str) else as_heading(one.title or "") + one.text for one in given)
        return [text for text in texts if text.strip()]

    def turns(self) -> list[_Message]:
        turns = [_Message("system", self.system)] if self.system else []
        for role, said in (("user", self.prompt), ("assistant", self.completion)):
            if not (self.messages or self.conversations):
                turns += said if isinstance(said, list) else [_Message(role, said)]
        return [*turns, *(self.messages or self.conversations or ())]


def is_chat(row: dict[str, Any]) -> bool:
    return any(isinstance(row.get(name), list) for name in ("messages", "conversations", "completion"))


def chat_rows(row: Any, name: str, where: str) -> Iterator[Conversation | str]:
    """Each assistant turn is a response. System messages instruct; documents and tool messages are its own facts."""
    chat, dialogue = converted(row, _Chat, where), _Dialogue(name)
    if not (is_chat(row) or "completion" in row):
        raise KgdistError(f"{where} has no `messages`, `conversations`, or `prompt` and `completion`")
    dialogue.facts, instructions = chat.own_facts(), list[str]()
    for message in chat.turns():
        said_by, content = message.role or message.speaker, message.content or message.value or ""
        text = (content if isinstance(content, str) else " ".join(part.text for part in content)).strip()
        role = said_by.strip().lower()
        if role not in (*_USERS, *_ASSISTANTS, *_INSTRUCTIONS, *_SOURCES_OF_FACTS, "function_call"):
            raise KgdistError(f"{where}: unknown role {said_by!r}")
        if not text or role == "function_call":
            yield "message without text"
        elif role in _ASSISTANTS and message.weight != 0:
            roles = unusual(dialogue.roles)
            if isinstance(answered := dialogue.answer([text]), Conversation):
                answered.system, answered.roles = "\n\n".join(instructions) or None, roles
            yield answered
        elif role in _INSTRUCTIONS:
            instructions.append(text)
        elif role in _SOURCES_OF_FACTS:
            dialogue.facts.append(text)
        else:
            dialogue.hear(text, "assistant" if role in _ASSISTANTS else "user")
    yield from dialogue.close()


def read_messages(paths: Sequence[Path], encoding: str) -> Iterator[Conversation | str]:
    rows = (entry for path in paths for entry in json_rows(path, encoding))
    for number, (where, row) in enumerate(rows):
        yield from chat_rows(row, f"chat-{number}", where)


def read_aligned(paths: Sequence[Path], encoding: str) -> Iterator[Conversation | str]:
    """Line n of each file belongs to row n. Tabs separate a source's turns, and a row's facts."""
    if len(paths) not in (2, 3):
        raise KgdistError("lines takes a source file, a response file, and optionally a facts file")
    for number, entries in enumerate(itertools.zip_longest(*(sources.lines(path, encoding) for path in paths)), 1):
        source, response, *facts = lines = [entry[1].strip() if entry else "" for entry in entries]
        if not any(lines):
            continue
        if None in entries:
            raise KgdistError(f"{paths[entries.index(None)]} has no line {number}, so the files are not aligned")
        turns, own = ([cell.strip() for cell in line.split("\t") if cell.strip()] for line in (source, "".join(facts)))
        yield Conversation(turns, response, facts=own)
