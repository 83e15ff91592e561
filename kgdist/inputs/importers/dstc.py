"""The Dialog System Technology Challenge: track 2 of DSTC7, and the knowledge tracks of DSTC9 to DSTC11."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from kgdist.errors import KgdistError
from kgdist.files import fingerprint
from kgdist.inputs import json_rows, sources
from kgdist.records import Conversation, Fact, Name, Reply
from kgdist.text import entity_key

_UNDISCLOSED = "__UNDISCLOSED__"
_TAG = re.compile(r"</?(?:title|h[1-6]|p|anchor)>")


def _columns(path: Path, encoding: str, count: int, what: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in sources.lines(path, encoding):
        if line.strip():
            if len(cells := line.split("\t")) != count:
                raise KgdistError(
                    f"{path}, line {number} has {len(cells)} tab-separated columns; DSTC7 {what} have {count}"
                )
            yield number, cells


def read_dstc7(paths: Sequence[Path], encoding: str) -> Iterator[Conversation | Fact | str]:
    """Each linked page is an entity of its own, named by its thread, so its facts are stored once."""
    if len(paths) != 2:
        raise KgdistError("dstc7 takes two files: the convos, then the facts")
    for _, (name, forum, thread, _, _, context, response) in _columns(paths[0], encoding, 7, "convos (the first file)"):
        turns = re.split(r"(?<!\S)EOS(?!\S)", context.strip().removeprefix("START").removeprefix("..."))
        yield Conversation(
            [turn.strip() for turn in turns if turn.strip()],
            "" if response.strip() == _UNDISCLOSED else response.strip(),
            id=name,
            dialogue_id=thread,
            entities=[f"{forum}/{thread}"],
        )
    for _, (_, forum, thread, _, fact) in _columns(paths[1], encoding, 5, "facts (the second file)"):
        text = " ".join(_TAG.sub(" ", fact).split())
        yield Fact(f"{forum}/{thread}", text) if text else "fact with markup only"


def dstc7_submission(convos: Path, replies: Sequence[Reply], encoding: str) -> bytes:
    """The test file with its seventh column filled in and the others as they were."""
    by_id, lines = {str(row.id): row.reply for row in replies}, []
    for number, cells in _columns(convos, encoding, 7, "convos"):
        if cells[0] not in by_id:
            raise KgdistError(f"{convos}, line {number}: no reply has the id {cells[0]}")
        lines.append("\t".join([*cells[:6], " ".join(by_id[cells[0]].split())]) + "\n")
    return "".join(lines).encode()


class _Turn(msgspec.Struct):
    text: str


class _Snippet(msgspec.Struct):
    domain: str
    entity_id: Name
    doc_id: Name | None = None
    doc_type: str = "doc"
    sent_id: Name | None = None

    @property
    def place(self) -> tuple[str, str, str]:
        return self.doc_type, str(self.doc_id), str(self.sent_id) if self.doc_type == "review" else ""


class _Label(msgspec.Struct):
    target: bool
    response: str | None = None
    knowledge: list[_Snippet] | None = None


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

    def texts(self) -> dict[tuple[str, str, str], str]:
        """By what a label calls each: its type, its document and, in a review, its sentence."""
        reviews = self.reviews.items()
        texts = {("review", doc, n): text for doc, review in reviews for n, text in review.sentences.items()}
        texts |= {("faq", doc, ""): f"{faq.question} {faq.answer}" for doc, faq in self.faqs.items()}
        return texts | {("doc", doc, ""): f"{document.title} {document.body}" for doc, document in self.docs.items()}


def _load(paths: Sequence[Path], encoding: str, name: str, kind: Any) -> Any:
    named = [path for path in paths if name in path.name.lower()]
    if len(paths) != 3 or len(named) != 1:
        raise KgdistError("this format takes three files, with `knowledge`, `logs` and `labels` in their names")
    with sources.opened(named[0], encoding) as file:
        document = json_rows.parse(sources.decode(file.read(), named[0]), str(named[0]))
    return json_rows.converted(document, kind, f"{named[0]} is not a DSTC {name} file")


def read_knowledge_track(paths: Sequence[Path], encoding: str) -> Iterator[Conversation | Fact | str]:
    knowledge = _load(paths, encoding, "knowledge", dict[str, dict[str, _Entity]])
    logs, labels = _load(paths, encoding, "logs", list[list[_Turn]]), _load(paths, encoding, "labels", list[_Label])
    if len(logs) != len(labels):
        raise KgdistError(
            f"the logs have {len(logs)} instances and the labels {len(labels)}; they must be of one split"
        )
    entities = {(domain, number): entity for domain, own in knowledge.items() for number, entity in own.items()}
    bearers = Counter(entity_key(entity.name or domain) for (domain, _), entity in entities.items())
    names, texts = {}, {key: entity.texts() for key, entity in entities.items()}
    for (domain, number), entity in entities.items():
        name = entity.name or domain  # taxis and trains have facts, but no names
        unique = bearers[entity_key(name)] == 1
        names[domain, number] = name if unique else f"{name} ({domain} {number})"
        yield from (
            Fact(names[domain, number], text, () if unique else (name,)) for text in texts[domain, number].values()
        )
    for number, (log, label) in enumerate(zip(logs, labels)):
        if not label.response:
            yield "instance without a response (it seeks no knowledge)"
            continue
        keys = dict.fromkeys((snippet.domain, str(snippet.entity_id)) for snippet in label.knowledge or ())
        if unknown := [key for key in keys if key not in names]:
            raise KgdistError(f"label {number} names the entity {'/'.join(unknown[0])}, which the knowledge file lacks")
        turns = [turn.text for turn in log]
        # The files have no dialogue ids, but the instances of one dialogue begin alike.
        row = Conversation(turns, label.response, number, fingerprint(turns[:1]), entities=[names[key] for key in keys])
        labelled = (texts[one.domain, str(one.entity_id)].get(one.place) for one in label.knowledge or ())
        row.gold_facts = [text.strip() for text in labelled if text] or None
        yield row
