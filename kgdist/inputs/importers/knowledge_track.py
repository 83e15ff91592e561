"""The knowledge tracks of the Dialog System Technology Challenges 9 to 11: their files in, and submissions out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from kgdist.errors import KgdistError
from kgdist.files import fingerprint, json_document
from kgdist.inputs import json_rows, sources
from kgdist.records import Conversation, Fact, Name, Reply
from kgdist.text import entity_key

_Key = tuple[str, str]  # of an entity: its domain and its id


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


def _load(path: Path, encoding: str, name: str, kind: Any) -> Any:
    with sources.opened(path, encoding) as file:
        document = json_rows.parse(sources.decode(file.read(), path), str(path), f"expected a DSTC {name} file")
    return json_rows.converted(document, kind, f"{path} is not a DSTC {name} file")


class _Knowledge:
    def __init__(self, path: Path, encoding: str) -> None:
        domains = _load(path, encoding, "knowledge", dict[str, dict[str, _Entity]])
        entities = {(domain, number): entity for domain, own in domains.items() for number, entity in own.items()}
        self.texts = {key: entity.texts() for key, entity in entities.items()}
        self.plain_names = {key: entity.name or key[0] for key, entity in entities.items()}  # taxis have no names
        bearers = Counter(map(entity_key, self.plain_names.values()))
        self.names = {
            key: name if bearers[entity_key(name)] == 1 else f"{name} ({' '.join(key)})"
            for key, name in self.plain_names.items()
        }

    def facts(self) -> Iterator[Fact]:
        for key, name in self.names.items():
            aliases = () if name == self.plain_names[key] else (self.plain_names[key],)
            yield from (Fact(name, text, aliases) for text in self.texts[key].values())


def read_knowledge_track(paths: Sequence[Path], encoding: str) -> Iterator[Conversation | Fact | str]:
    """Without labels, as a test set comes, every instance is a row to be answered."""
    named = {name: path for name in ("knowledge", "logs", "labels") for path in paths if name in path.name.lower()}
    if len(named) != len(paths) or len(set(named.values())) != len(paths) or not {"knowledge", "logs"} <= set(named):
        raise KgdistError("this format takes files with `knowledge`, `logs` and, if known, `labels` in their names")
    knowledge = _Knowledge(named["knowledge"], encoding)
    logs = _load(named["logs"], encoding, "logs", list[list[_Turn]])
    labels = _load(named["labels"], encoding, "labels", list[_Label]) if "labels" in named else [None] * len(logs)
    if len(logs) != len(labels):
        raise KgdistError(
            f"the logs have {len(logs)} instances and the labels {len(labels)}; they must be of one split"
        )
    yield from knowledge.facts()
    for number, (log, label) in enumerate(zip(logs, labels)):
        turns = [turn.text for turn in log]
        # The files have no dialogue ids, but the instances of one dialogue begin alike.
        row = Conversation(turns, label and label.response, number, fingerprint(turns[:1]))
        if label is None:
            yield row
            continue
        if not label.response:
            yield "instance without a response (it seeks no knowledge)"
            continue
        keys = dict.fromkeys((snippet.domain, str(snippet.entity_id)) for snippet in label.knowledge or ())
        if unknown := [key for key in keys if key not in knowledge.names]:
            raise KgdistError(f"label {number} names the entity {'/'.join(unknown[0])}, which the knowledge file lacks")
        labelled = (knowledge.texts[one.domain, str(one.entity_id)].get(one.place) for one in label.knowledge or ())
        row.entities = [knowledge.names[key] for key in keys]
        row.gold_facts = [text.strip() for text in labelled if text] or None
        yield row


def _snippet(key: _Key, place: tuple[str, str, str]) -> dict[str, Any]:
    kind, document, sentence = place
    fields = {"domain": key[0], "entity_id": key[1], "doc_type": kind * (kind != "doc"), "doc_id": document}
    return {
        name: int(value) if value.isdecimal() else value
        for name, value in (fields | {"sent_id": sentence}).items()
        if value
    }


def knowledge_track_submission(logs_file: Path, knowledge_file: Path, replies: Sequence[Reply], encoding: str) -> bytes:
    """A label for each instance. One without a reply, or with a declined one, is said to seek no knowledge."""
    logs, knowledge = _load(logs_file, encoding, "logs", list[list[_Turn]]), _Knowledge(knowledge_file, encoding)
    keys = {entity_key(name): key for key, name in knowledge.names.items()}
    texts = {key: {place: entity_key(text) for place, text in own.items()} for key, own in knowledge.texts.items()}

    def snippets(row: Reply) -> Iterator[tuple[_Key, tuple[str, str, str]]]:
        own = [keys[name] for name in map(entity_key, row.entities) if name in keys] or list(texts)
        for fact in map(entity_key, row.facts):
            holders = [(key, place) for key in own for place, text in texts[key].items() if fact in text]
            if not holders:
                raise KgdistError(f"the reply with id {row.id} has a fact that {knowledge_file} lacks: {fact[:80]}")
            yield min(holders, key=lambda one: len(texts[one[0]][one[1]]))  # itself, or the text that it is a piece of

    labels: dict[int, dict[str, Any]] = {}
    for row in replies:
        number = int(row.id) if str(row.id).isdecimal() else len(logs)
        asked = [turn.text.split() for log in logs[number : number + 1] for turn in log[-1:]]
        if not asked or number in labels or (row.context and [row.context[-1].split()] != asked):
            raise KgdistError(
                f"the reply with id {row.id!r} is not the one answer to that instance of {logs_file}; "
                "answer the rows that `kgdist import` makes of this file"
            )
        used = [_snippet(*one) for one in dict.fromkeys(snippets(row))]
        labels[number] = (
            {"target": False} if row.declined else {"target": True, "knowledge": used, "response": row.reply}
        )
    return json_document([labels.get(number, {"target": False}) for number in range(len(logs))])
