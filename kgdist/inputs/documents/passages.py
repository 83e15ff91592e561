"""The splitter: a document's blocks as passages that can each be understood alone."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from kgdist.inputs.documents.structure import (
    LONGEST_HEADING,
    MAX_DEPTH,
    MINOR,
    TOO_DEEP,
    Block,
    Code,
    Group,
    Heading,
    Item,
    Paragraph,
    Row,
    Unreadable,
    row_cells,
)
from kgdist.records import as_heading
from kgdist.text import SENTENCE_END, count_words

_LONGEST_LEAD = 400  # characters
_LONGEST_TERM = 80
_STUB_WORDS = 3  # "For example:" says nothing without the sentence before it
_COLONS = (":", "：")
_FINISHED = re.compile(r"[.!?。！？؟।]['\"”’)\]]*(?: ?\[\w+\])?\Z")
_POINTS_AHEAD = re.compile(r"\b(?:following|follows|below|these)\b", re.IGNORECASE)


class Passage(NamedTuple):
    heading: str
    lead: str
    body: str
    place: int


@dataclass(slots=True)
class _Section:
    heading: Heading
    is_said: bool = False


def _is_finished(text: str) -> bool:
    return _FINISHED.search(text[-20:]) is not None


def _last_sentence(text: str, least_words: int = 1) -> int:
    """Where it starts. One of too few words takes in those before it."""
    since = max(len(text) - _LONGEST_LEAD, 0)
    starts = [0] * (not since) + [found.end() for found in SENTENCE_END.finditer(text, since)]
    long_enough = (start for start in reversed(starts) if count_words(text[start:]) >= least_words)
    return next(long_enough, starts[0] if starts else text.find(" ", since) + 1 or since)


def _with_terms(blocks: Iterable[Block]) -> Iterator[Block]:
    """A few words with a paragraph indented under them are an item."""
    for block, after in itertools.pairwise(itertools.chain(blocks, [Heading("", 0, 0)])):
        if isinstance(block, Paragraph) and isinstance(after, Paragraph) and after.indent > block.indent:
            is_term = len(block.text) < _LONGEST_TERM and not _is_finished(block.text)
            yield Item([Paragraph(block.text, block.place)], block.place, "", block.indent) if is_term else block
        else:
            yield block


def _nested(blocks: Iterable[Block]) -> Iterator[Block]:
    """With each block inside the item that its indent puts it under."""
    parents: list[Item] = []
    for block in _with_terms(blocks):
        while parents and getattr(block, "indent", 0) <= parents[-1].indent:
            if len(parents) == 1:
                yield parents[0]
            parents.pop()
        if isinstance(block, Item):
            block = replace(block, blocks=list(block.blocks))
        if parents and isinstance(block, Item | Paragraph | Code):
            parents[-1].blocks.append(replace(block, indent=0))
        elif not isinstance(block, Item):
            yield block
        parents += [block] if isinstance(block, Item) else []
        if len(parents) > MAX_DEPTH:
            raise Unreadable(TOO_DEEP)
    yield from parents[:1]


def _runs(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    """Blocks that belong together: a paragraph with what it introduces, and code with the words that go on after it."""
    run: list[Block] = []
    has_code = False
    for block in _nested(blocks):
        if isinstance(block, Heading) and len(block.text) > LONGEST_HEADING:
            block = Paragraph(block.text, block.place)
        if run and ((has_code and isinstance(block, Row | Group)) or not _goes_on(run, block)):
            yield run
            run, has_code = [], False
        run.append(block)
        has_code |= isinstance(block, Code)
    if run:
        yield run


def _goes_on(run: list[Block], block: Block) -> bool:
    last = run[-1]
    if isinstance(block, Heading) or isinstance(last, Heading):
        return False
    if isinstance(last, Code):
        return isinstance(block, Code) or (isinstance(block, Paragraph) and block.text[0].islower())
    if not isinstance(last, Paragraph):
        return type(block) is type(last)
    if isinstance(block, Paragraph):
        is_stub = block.text.endswith(_COLONS) and count_words(block.text) <= _STUB_WORDS
        return last.text.endswith(_COLONS) or (
            is_stub and len(run) == 1 and _is_finished(last.text) and not _is_question(last)
        )
    return True


def _is_question(block: Block) -> bool:
    """One that stands alone heads its answer."""
    return isinstance(block, Paragraph) and block.text[-1] in "?？؟" and not _last_sentence(block.text)


class _Splitter:
    def __init__(self) -> None:
        self.sections: list[_Section] = []
        self.heading = ""

    def passages(self, blocks: Iterable[Block], lead: str = "") -> Iterator[Passage]:
        """Headings among these blocks end with them."""
        outer = self.sections
        for run in _runs(blocks):
            first = run[0]
            if not lead and isinstance(first, Paragraph) and _is_question(first):
                first = Heading(first.text, first.place, MINOR + 1)
            if isinstance(first, Heading):
                kept = [section for section in self.sections if section.heading.level < first.level]
                yield from self._enter(kept + [_Section(first)] * bool(first.text), outer, lead)
                run = run[1:]
            yield from self._run(run, lead)
        yield from self._enter(outer, outer, lead)

    def _enter(self, sections: list[_Section], outer: list[_Section], lead: str) -> Iterator[Passage]:
        """A heading that is left with nothing under it is a passage itself."""
        if sections is self.sections:
            return
        last = self.sections[-1] if self.sections else None
        if last and not last.is_said and not any(last is section for section in (*sections, *outer)):
            self._set(self.sections[:-1])
            yield self._passage(lead, last.heading.text, last.heading.place)
        self._set(sections)

    def _set(self, sections: list[_Section]) -> None:
        self.sections = sections
        self.heading = as_heading(" > ".join(dict.fromkeys(section.heading.text for section in sections)))

    def _passage(self, lead: str, body: str, place: int) -> Passage:
        for section in self.sections:
            section.is_said = True
        return Passage(self.heading, lead, body, place)

    def _run(self, run: list[Block], lead: str) -> Iterator[Passage]:
        count = next((n for n, block in enumerate(run) if not isinstance(block, Paragraph)), len(run))
        texts = [block for block in run if isinstance(block, Paragraph | Code)]
        words, rest = " ".join(block.text for block in texts[:count]), run[count:]
        if words and not rest:
            own = len(texts[0].text) + 1 if count > 1 and not _last_sentence(texts[0].text) else 0
            own *= texts[0].text.endswith(_COLONS)
            yield self._passage(lead + words[:own], words[own:], run[0].place)
        elif rest and isinstance(rest[0], Code):
            start = _last_sentence(words, _STUB_WORDS + 1)
            if alone := self._remainder(words, start) if start else "":
                yield self._passage(lead, alone, run[0].place)
            code = "\n".join(block.text for block in texts[count:])
            yield self._passage(lead + (words and f"{words[start:]}\n"), code, run[count if start else 0].place)
        elif rest:
            start = _last_sentence(words)
            introduces = words.endswith(_COLONS) or bool(_POINTS_AHEAD.search(words[start:]))
            introduces = introduces or (type(rest[0]) is not Group and not (start and _is_finished(words)))
            if alone := self._remainder(words, start) if introduces else words:
                yield self._passage(lead, alone, run[0].place)
            lead += as_heading(words[start:]) if introduces else ""
            for block in rest:
                yield from self._member(block, lead)

    @staticmethod
    def _remainder(words: str, start: int) -> str:
        """What a paragraph says by itself, if from `start` on it leads in to something."""
        if _is_finished(words) or (start and not _is_finished(words[:start].rstrip())):
            return words
        return words[:start].rstrip()

    def _member(self, block: Block, lead: str) -> Iterator[Passage]:
        if isinstance(block, Row):
            first, *others = row_cells(block)
            key = f"{first}, " if others and len(first) <= _LONGEST_LEAD else ""
            yield self._passage(lead + key, ", ".join(others if key else [first, *others]), block.place)
        elif isinstance(block, Item):
            yield from self._item(block, lead + (block.label and f"{block.label} "))
        elif isinstance(block, Group):
            if len(block.label) > _LONGEST_LEAD or (block.label and not block.blocks):
                yield self._passage(lead, block.label, block.place)
            start = _last_sentence(block.label) if len(block.label) > _LONGEST_LEAD else 0
            yield from self.passages(block.blocks, lead + as_heading(block.label[start:]))

    def _item(self, item: Item, lead: str) -> Iterator[Passage]:
        """Its first words are the parent of all else in it, if they are a mere name or have a list under them."""
        first, *rest = item.blocks
        if rest and isinstance(first, Paragraph) and len(first.text) <= LONGEST_HEADING:
            is_name = not _is_finished(first.text) and not first.text.endswith(_COLONS) and not first.text.count(". ")
            if isinstance(rest[0], Item) or (is_name and not isinstance(rest[0], Code)):
                if _is_finished(first.text):
                    yield self._passage(lead, first.text, first.place)
                yield from self.passages(rest, lead + as_heading(first.text))
                return
        yield from self.passages(item.blocks, lead)


def passages(blocks: Iterable[Block]) -> Iterator[Passage]:
    return _Splitter().passages(blocks)
