"""Plain text, with the headings, lists and indented examples that people type into it."""

import itertools
import re
import textwrap
from collections.abc import Iterator

from kgdist.inputs.documents.structure import (
    BULLET,
    MINOR,
    Block,
    Code,
    Document,
    Heading,
    Item,
    Paragraph,
    tidy,
)

_RULE = re.compile(r"\s*([-=~*^_#+\"])\1{2,}\s*")
_NUMBERED = re.compile(r"(?:(?:Chapter|Appendix) \w+\.?|(?P<number>(?:\d+|[A-Z])(?:\.\d+)+)\.?) \S|(?P<marks>#{1,6}) ")
_LONGEST_TITLE = 80  # characters
_NARROWEST_WRAP = 40

_Lines = list[tuple[int, str]]


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _paragraphs(lines: _Lines) -> Iterator[Block]:
    """Wrapped prose is one paragraph. Otherwise a line that ends a sentence ends a paragraph, and short lines stay."""
    width = max(_NARROWEST_WRAP, *(len(line) for _, line in lines))
    texts = [tidy(line) for _, line in lines]
    is_wrapped = any(line[-1:] not in ".!?" and after[:1].islower() for line, after in itertools.pairwise(texts))
    parts, place, indent = [texts[0]], lines[0][0], min(_indent(line) for _, line in lines)
    for (_, before), (number, _), text in zip(lines, lines[1:], texts[1:]):
        is_full = len(before) + len(text.partition(" ")[0]) + 5 > width
        goes_on = text[:1].islower() or (is_wrapped and is_full)
        if (before[-1] in ".!?。！？" and not goes_on) or text.startswith("Q:"):
            yield Paragraph("".join(parts), place, indent)
            parts, place = [text], number
        else:
            parts += [" " if goes_on or is_full else "\n", text]
    yield Paragraph("".join(parts), place, indent)


def _title(lines: _Lines) -> Heading | None:
    """A few words that stand alone and are numbered as a section, or written in capitals."""
    text = tidy(" ".join(line for _, line in lines[:3]))
    if len(lines) > 2 or _indent(lines[0][1]) or text[-1:] in ".,;:!" or len(text) > 2 * _LONGEST_TITLE:
        return None
    if (found := _NUMBERED.match(text)) and (len(lines) == 1 or len(lines[0][1]) > _NARROWEST_WRAP):
        level = len(found["marks"] or "") or (found["number"] or "").count(".") + 1
        if found["marks"] or text[found.end() - 1].isupper() or text[found.end() - 3] == ".":
            return Heading(text.lstrip("# "), lines[0][0], level)
    is_capitals = len(lines) == 1 and text.isupper() and len(text) < _LONGEST_TITLE and not re.search(r"\d|:", text)
    return Heading(text, lines[0][0], MINOR) if is_capitals and not BULLET.match(text) else None


def _items(lines: _Lines) -> Iterator[Block]:
    """A mark starts an item where a list could start, or go on: a dash may also begin a line of wrapped prose."""
    starts: dict[int, re.Match] = {}
    for n, (_, line) in enumerate(lines):
        could_start = not n or starts or lines[n - 1][1][-1] in ":." or len(lines[n - 1][1]) < _NARROWEST_WRAP
        if could_start and (mark := BULLET.match(line, _indent(line))):
            starts[n] = mark
    for start, end in itertools.pairwise(sorted({0, *starts, len(lines)})):
        (place, line), mark = lines[start], starts.get(start)
        if not mark:
            yield from _paragraphs(lines[start:end])
            continue
        rest = (n for n in range(start + 1, end) if _indent(lines[n][1]) <= _indent(line))
        stop = next((n for n in rest if not lines[n][1].lstrip()[0].islower()), end)
        text = tidy(" ".join([line[mark.end() :], *(more for _, more in lines[start + 1 : stop])]))
        yield Item([Paragraph(text, place)], place, mark["number"] or "", _indent(line))
        yield from _paragraphs(lines[stop:end]) if stop < end else ()


def blocks(document: Document) -> Iterator[Block]:
    numbered = enumerate((line[0].rstrip().expandtabs() for line in re.finditer(r".*\n?", document.text())), 1)
    underlines: dict[str, int] = {}
    margin, is_introduced = 0, False
    for is_text, group in itertools.groupby(numbered, lambda entry: bool(tidy(entry[1]))):
        lines = list(group) if is_text else []
        lines = lines[1:] if lines and _RULE.fullmatch(lines[0][1]) else lines
        if len(lines) > 1 and (rule := _RULE.fullmatch(lines[1][1])) and len(lines[0][1]) < 2 * _LONGEST_TITLE:
            yield Heading(tidy(lines[0][1]), lines[0][0], underlines.setdefault(rule[1], len(underlines) + 1))
            lines, is_introduced = lines[2:], False
        if not (lines := [entry for entry in lines if not _RULE.fullmatch(entry[1])]):
            continue
        indent = min(_indent(line) for _, line in lines)
        is_list = BULLET.match(lines[0][1].lstrip())
        is_drawn = len(lines) > 1 and all(re.search(r"\S {3,}\S|^\s*[|+]", line) for _, line in lines)
        if not is_list and (is_drawn or (is_introduced and indent > margin + 1)):
            yield Code(textwrap.dedent("\n".join(line for _, line in lines)), lines[0][0], indent)
            continue
        yield from [title] if (title := _title(lines)) else _items(lines)
        margin, is_introduced = _indent(lines[-1][1]), lines[-1][1].endswith(":")
