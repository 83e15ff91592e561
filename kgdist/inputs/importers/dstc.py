"""The Dialog System Technology Challenge: track 2 of DSTC7, and the knowledge tracks of DSTC9 to DSTC11."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from kgdist.errors import KgdistError
from kgdist.files import fingerprint
from kgdist.inputs import sources
from kgdist.records import Conversation, Fact, Name, Reply
from kgdist.text import entity_key

_UNDISCLOSED = "__UNDISCLOSED__"
_TAG = re.compile(r"</?(?:title|h[1-6]|p|anchor)>")


def _columns(path: Path, count: int, what: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in sources.lines(path):
        if line.strip():
            if len(cells := line.split("\t")) != count:
                raise KgdistError(
                    f"{path}, line {number} has {len(cells)} tab-separated columns; DSTC7 {what} have {count}"
                )
            yield number, cells


def read_dstc7(paths: Sequence[Path]) -> Iterator[Conversation | Fact | str]:
    """Each linked page is an entity of its own, named by its thread, so its facts are stored once."""
    if len(paths) != 2:
        raise KgdistError("dstc7 takes two files: the convos, then the facts")
    for _, (name, forum, thread, _, _, context, response) in _columns(paths[0], 7, "convos (the first file)"):
        turns = re.split(r"(?<!\S)EOS(?!\S)", context.strip().removeprefix("START").removeprefix("..."))
        yield Conversation(
            [turn.strip() for turn in turns if turn.strip()],
            "" if response.strip() == _UNDISCLOSED else response.strip(),
            id=name,
            dialogue_id=thread,
            entities=[f"{forum}/{thread}"],
        )
    for _, (_, forum, thread, _, fact) in _columns(paths[1], 5, "facts (the second file)"):
        text = " ".join(_TAG.sub(" ", fact).split())
        yield Fact(f"{forum}/{thread}", text) if text else "fact with markup only"


def dstc7_submission(convos: Path, replies: Sequence[Reply]) -> bytes:
    """The test file with its seventh column filled in and the others as they were."""
    by_id, lines = {str(row.id): row.reply for row in replies}, []
    for number, cells in _columns(convos, 7, "convos"):
        if cells[0] not in by_id:
            raise KgdistError(f"{convos}, line {number}: no reply has the id {cells[0]}")
        lines.append("\t".join([*cells[:6], " ".join(by_id[cells[0]].split())]) + "\n")
    return "".join(lines).encode()


class _Turn(msgspec.Struct):
    text: str


class _Snippet(msgspec.Struct):
    domain: str
    entity_id: Name


class _Label(msgspec.Struct):
    target: bool
    response: str = ""
    knowledge: list[_Snippet] = []


class _Document(msgspec.Struct):
    title: str
    body: str


class _Question(msgspec.Struct):
    question: str
    answer: str


class _Review(msgspec.Struct):
    sentences: dict[str, str]


class _Entity(msgspec.Struct):
    name: str | None = None
    docs: dict[str, _Document] = {}
    faqs: dict[str, _Question] = {}
    reviews: dict[str, _Review] = {}


def _load(paths: Sequence[Path], name: str, kind: Any) -> Any:
    named = [path for path in paths if name in path.name.lower()]
    if len(paths) != 3 or len(named) != 1:
        raise KgdistError("this format takes three files, with `knowledge`, `logs` and `labels` in their names")
    with sources.opened(named[0]) as file:
        text = sources.decode(file.read().removeprefix(codecs.BOM_UTF8), named[0])
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise KgdistError(f"{named[0]} is not a DSTC {name} file: {error}") from None


def read_knowledge_track(paths: Sequence[Path]) -> Iterator[Conversation | Fact | str]:
    knowledge = _load(paths, "knowledge", dict[str, dict[str, _Entity]])
    logs, labels = _load(paths, "logs", list[list[_Turn]]), _load(paths, "labels", list[_Label])
    if len(logs) != len(labels):
        raise KgdistError(
            f"the logs have {len(logs)} instances and the labels {len(labels)}; they must be of one split"
        )
    entities = {(domain, number): entity for domain, own in knowledge.items() for number, entity in own.items()}
    bearers = Counter(entity_key(entity.name or domain) for (domain, _), entity in entities.items())
    names = {}
    for (domain, number), entity in entities.items():
        name = entity.name or domain  # taxis and trains have facts, but no names
        unique = bearers[entity_key(name)] == 1
        names[domain, number] = name if unique else f"{name} ({domain} {number})"
        texts = [sentence for review in entity.reviews.values() for sentence in review.sentences.values()]
        texts += [f"{faq.question} {faq.answer}" for faq in entity.faqs.values()]
        texts += [f"{document.title} {document.body}" for document in entity.docs.values()]
        yield from (Fact(names[domain, number], text, () if unique else (name,)) for text in texts)
    for number, (log, label) in enumerate(zip(logs, labels)):
        if not label.response:
            yield "instance without a response (it seeks no knowledge)"
            continue
        keys = dict.fromkeys((snippet.domain, str(snippet.entity_id)) for snippet in label.knowledge)
        if unknown := [key for key in keys if key not in names]:
            raise KgdistError(f"label {number} names the entity {'/'.join(unknown[0])}, which the knowledge file lacks")
        turns = [turn.text for turn in log]
        # The files have no dialogue ids, but the instances of one dialogue begin alike.
        yield Conversation(turns, label.response, number, fingerprint(turns[:1]), entities=[names[key] for key in keys])
