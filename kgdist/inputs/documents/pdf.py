"""A PDF's headings, paragraphs, lists and tables, told from how its lines are printed."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator

from kgdist.inputs.documents.grids import Cell, table_blocks
from kgdist.inputs.documents.pdf_lines import HYPHEN, Line, pages_of
from kgdist.inputs.documents.structure import BULLET, MINOR, Block, Code, Document, Heading, Item, Paragraph
from kgdist.text import mostly_unspaced

_PAGE_NUMBER = re.compile(r"(?i)[-– ]*(?:page )?(?:\d{1,3}|[ivxl]{1,7})(?: ?(?:of|/) ?\d+)?[-– ]*")
_CONTENTS = re.compile(r"(?:\. ?){4}\s*(\d+)\Z")
_ADDRESS_GOES_ON = re.compile(r"\S*?(?:https?:|/)\S*+(?<=[/_=.:]) (?=[a-z/])[\w-]*+(?:/|\.[a-z])")
_NOTE = re.compile(r"[⁰¹²³⁴⁵⁶⁷⁸⁹*†]|\d{1,3} ?[A-Z]")
_CHAPTER = re.compile(r"(?i)(?:chapter|appendix|part)(?: [\w-]+)?")
_SECTION = re.compile(r"(?:\d+|[A-Z])(?:\.\d+)*\.?")
_STOPS = tuple(".!?。！？")
_ENDS = (*_STOPS, ":")


def _body_size(pages: list[list[Line]]) -> float:
    sizes = Counter[float]()
    for line in (line for lines in pages for line in lines):
        sizes[line.size] += len(line.text)
    return sizes.most_common(1)[0][0]


def _margins(lines: list[Line]) -> Iterator[Line]:
    """The lines at the top and at the bottom of a page that stand apart from the rest."""
    for ordered in (sorted(lines, key=lambda line: line.y), sorted(lines, key=lambda line: -line.y)):
        for count in (3, 2, 1):
            edge, rest = ordered[:count], ordered[count : count + 1]
            if rest and abs(rest[0].y - edge[-1].y) > 1.9 * edge[-1].size > abs(edge[-1].y - edge[0].y) / 2:
                yield from edge
                break


def _contents(lines: list[Line], pages: int) -> list[Line]:
    """The entries of a table of contents. Dots may also lead to prices, but those do not rise as pages do."""
    numbers = [int(found[1]) for line in lines if (found := _CONTENTS.search(line.text[-30:]))]
    if len(numbers) < 3 or numbers != sorted(numbers) or numbers[-1] > pages:
        return []
    entries = [n for n, line in enumerate(lines) if _CONTENTS.search(line.text[-30:])]
    near = [n for n in range(len(lines))[max(entries[0] - 2, 0) : entries[-1] + 3] if lines[n].text[-1].isdecimal()]
    return lines[near[0] : near[-1] + 1]


def _without_furniture(pages: list[list[Line]], body: float, left_out: set[str]) -> list[list[Line]]:
    """A running header or footer comes again at the same height, the same but for the number of its page."""

    def forms(line: Line) -> set[tuple[int, str, int]]:
        numbers = list(re.finditer(r"\d{1,5}", line.text[:200]))
        edges = [found for found in numbers if found.start() == 0 or found.end() == len(line.text)]
        blanked = {(line.text[: n.start()] + line.text[n.end() :], int(n[0]) - line.page) for n in numbers}
        counting = {("", int(n[0]) - line.page) for n in edges if len(line.spans) > 1 and len(pages) > 9}
        return {(round(line.y / 3), *form) for form in {(line.text, 0), *blanked, *counting}}

    def is_small(line: Line) -> bool:
        return line.size < (1.1 if _CHAPTER.fullmatch(line.text) else 1.3) * body

    margins = [{id(line): line for line in _margins(lines) if is_small(line)} for lines in pages]
    counts = Counter(form for own in margins for form in {form for line in own.values() for form in forms(line)})
    least = 2 if len(pages) < 4 else 3
    running = [one for own in margins for one in own.values() if max(counts[form] for form in forms(one)) >= least]
    # Headers that name their sections differ, but start alike, and all stand at one height.
    plain = [(round(one.y / 3), one.text[:20]) for own in margins for one in own.values() if one.size <= body]
    heights = Counter[int]()
    for (height, _), count in Counter(plain).items():
        heights[height] += count * (count > 1)
    heights |= Counter(round(line.y / 3) for line in running)
    dropped = set(map(id, running))
    for key, line in (entry for own in margins for entry in own.items()):
        if heights[round(line.y / 3)] > max(len(pages) / 3, 5) or _PAGE_NUMBER.fullmatch(line.text):
            dropped.add(key)
    contents = {id(line) for lines in pages for line in _contents(lines, len(pages))}
    left_out.update(reason for reason, own in (("page headers and footers", dropped), ("navigation", contents)) if own)
    dropped |= contents
    return [[line for line in lines if id(line) not in dropped] for lines in pages]


class _Reader:
    def __init__(self, pages: list[list[Line]], body: float) -> None:
        self.body = body
        self.lines = list(_notes_last(pages, body))
        self.words = Counter(word for line in self.lines for word in re.findall(r"\w+(?:-\w+)*", line.text.lower()))
        large = [line for line in self.lines if line.size > 1.1 * body]
        inner = {round(line.size) for line in large if line.page > 1 or len(pages) < 10}  # a cover has its author too
        self.sizes = sorted(inner | {round(max((line.size for line in large), default=0))}, reverse=True)
        self.lefts = [min((line.left for line in lines), default=0) for lines in pages]
        steps = Counter(
            round((one.y - two.y) / one.size, 1)
            for one, two in zip(self.lines, self.lines[1:])
            if one.size == two.size == body and 0.8 < (one.y - two.y) / one.size < 2.5 and two.text[0].islower()
        )
        self.spacing = steps.most_common(1)[0][0] if steps else 1.2
        self.rights = [max((line.right for line in lines if not line.is_code), default=0) for lines in pages]

    def _joined(self, texts: list[str]) -> str:
        """A hyphen that ends a line stays, unless the document or the look of the word says that it is one word."""
        parts = texts[:1]
        for text in texts[1:]:
            last = parts[-1]
            if re.search(rf"\w[-{HYPHEN}]\Z", last[-2:]):
                start, end = re.split(r"[^\w-]", last[-60:-1].lower())[-1], re.split(r"[^\w-]", text.lower())[0]
                whole, hyphenated = self.words[start + end], self.words[f"{start}-{end}"]
                are_words = self.words[start] > 1 and self.words[end] > 1 and min(len(start), len(end)) > 2
                is_word = (start + end).isalpha() and (text[0].islower() or last[-3:-1].isupper())
                parts[-1] = last[:-1] + (
                    "" if is_word and (whole > hyphenated or not (hyphenated or are_words)) else "-"
                )
            elif not _ADDRESS_GOES_ON.match(f"{last[-200:].rpartition(' ')[2]} {text}") and not (
                mostly_unspaced(last) and mostly_unspaced(text)
            ):
                parts.append(" ")
            parts.append(text)
        return "".join(parts).replace(HYPHEN, "-")

    def _level(self, line: Line) -> int:
        if not any(map(str.isalpha, line.text)):
            return 0
        if line.size > 1.1 * self.body:
            return min(self.sizes.index(round(line.size)) + 1, MINOR - 2) if round(line.size) in self.sizes else 0
        is_alone = len(line.spans) == 1 or _SECTION.fullmatch(line.spans[0].text)
        is_title = line.is_bold and is_alone and len(line.text) < 100 and not line.text.endswith((".", ":", "!"))
        return MINOR if is_title and not line.is_code else 0

    def _goes_on(self, first: Line, last: Line, line: Line) -> bool:
        """Whether a line belongs to the paragraph of the one above."""
        step, is_item = (last.y - line.y) / last.size, BULLET.match(first.text)
        room = self.rights[last.page - 1] - last.right
        is_full = room < (len(line.text.partition(" ")[0]) + 3) * 0.55 * line.size
        is_open = not last.text.endswith(_ENDS)
        runs_on = is_open and (line.text[0].islower() or last.text[-1] in f"{HYPHEN},")
        if first.size > 1.1 * self.body and self._level(first):
            is_chapter = _CHAPTER.fullmatch(last.text if last is first else f"{first.text} {last.text}")
            wraps = line.size == last.size and 0 < step < 1.7 and not re.match(r"\d+\.\d", line.text)
            return line.page == last.page and line.size > 1.1 * self.body and bool(is_chapter or wraps)
        if abs(line.size - last.size) > 0.12 * last.size and not (is_full and runs_on and 0 < step < 1.6):
            return False
        if (mark := BULLET.match(line.text)) and (is_item or not is_open or not is_full or mark[0][0] == "•"):
            return False
        if line.page != last.page or step < 0:  # on the next page, or in the next column
            return runs_on or (is_open and is_full and not self._level(line))
        if step > self.spacing + 0.25 or (len(line.spans) > 2 and not runs_on):
            return False
        if self._level(first):
            return self._level(line) == self._level(first) and (runs_on or is_full)
        if line.is_code != last.is_code or self._level(line):
            return is_full and is_open
        is_outdented = line.left < first.left + 0.5 * line.size
        is_indented = line.left > last.left + 0.8 * line.size and not is_item and not is_open
        return runs_on or (not is_indented and (is_full or (is_open and not (is_item and is_outdented))))

    def _table(self, start: int) -> tuple[list[list[Cell]], int]:
        """The rows that keep to the columns of this line, and the line after them."""
        head = self.lines[start]
        rows: list[list[list[str]]] = []
        firsts: list[Line] = []
        end, whole, column = start, 0, 1
        for number in range(start, len(self.lines)):
            line, above = self.lines[number], self.lines[max(number - 1, start)]
            is_far = line.page == above.page and above.y - line.y > 3.5 * line.size
            columns = [_column(span.left, span.right, head) for span in line.spans]
            if is_far or -1 in columns or (line.size > 1.1 * head.size) or columns != sorted(columns):
                break
            if columns[0] == 0 and (column or (len(columns) > 1 and any(rows[-1][1:]))):
                rows.append([[] for _ in head.spans])
                firsts.append(line)
            elif line.page != above.page:
                break
            for span, column in zip(line.spans, columns):
                rows[-1][column].append(span.text)
            if column:
                end, whole = number + 1, len(rows)
        cells = [
            [
                Cell([Paragraph(self._joined(texts), line.page)] if texts else [], line.page, line.is_bold)
                for texts in row
            ]
            for row, line in zip(rows[:whole], firsts)
            if row is rows[0] or row != rows[0]
        ]
        return cells, end

    def blocks(self) -> Iterator[Block]:
        lines, start, no_table_until = self.lines, 0, 0
        while start < len(lines):
            first, end = lines[start], start + 1
            if len(first.spans) > 1 and first.size <= 1.1 * self.body and start >= no_table_until:
                rows, no_table_until = self._table(start)
                if len(rows) > 1:
                    yield from table_blocks(rows)
                    start = no_table_until
                    continue
            after = lines[min(end, len(lines) - 1)]
            is_term = first.size <= 1.1 * self.body and not after.is_code and 0 < first.y - after.y < 2 * first.size
            if is_term and (first.is_code or first.is_bold) and 10 < after.left - first.left < 40:
                yield Paragraph(first.text, first.page, self._indent([first]))
            elif first.is_code and not self._level(first):
                while end < len(lines) and lines[end].is_code and not self._level(lines[end]):
                    end += 1
                margin = min(line.left for line in lines[start:end])
                indented = (
                    " " * min(round((one.left - margin) / (0.6 * one.size)), 80) + one.text for one in lines[start:end]
                )
                yield Code("\n".join(indented).replace(HYPHEN, "-"), first.page, self._indent(lines[start:end]))
            else:
                while end < len(lines) and self._goes_on(first, lines[end - 1], lines[end]):
                    end += 1
                yield self._prose(lines[start:end])
            start = end

    def _prose(self, lines: list[Line]) -> Block:
        first, text = lines[0], self._joined([line.text for line in lines])
        number, level = _SECTION.match(text), min(map(self._level, lines))
        if level and (not text.endswith((".", "!")) or text[0].isdecimal()):  # in one type, 4.1 is below 4
            return Heading(text, first.page, level + (min(number[0].strip(".").count("."), 9) / 10 if number else 0))
        if mark := BULLET.match(text):
            return Item(
                [Paragraph(text[mark.end() :], first.page)], first.page, mark["number"] or "", self._indent(lines)
            )
        return Paragraph(text, first.page, self._indent(lines))

    def _indent(self, lines: list[Line]) -> int:
        """A second column, or a centred line, is not indented."""
        width = min(line.left - self.lefts[line.page - 1] for line in lines)
        return round(width / 6) if width < 100 else 0


def _column(left: float, right: float, head: Line) -> int:
    """The one column that a span stands under, or else is nearest to; -1 if it reaches under two."""
    under = [n for n, span in enumerate(head.spans) if span.left < right and left < span.right]
    if under:
        return under[0] if len(under) == 1 else -1
    return min(range(len(head.spans)), key=lambda n: max(head.spans[n].left - right, left - head.spans[n].right))


def _notes_last(pages: list[list[Line]], body: float) -> Iterator[Line]:
    """Footnotes wait for the end of the section, so that they part no sentence and no list."""
    notes: list[list[Line]] = []
    for lines in pages:
        small = list(itertools.takewhile(lambda line: line.size < 0.9 * body, reversed(lines)))[::-1]
        start = next((n for n, line in enumerate(small) if _NOTE.match(line.text)), len(small))
        if notes and notes[-1] and not notes[-1][-1].text.endswith(_STOPS):  # the last note goes on here
            notes[-1] += small[:start]
        notes.append(small[start:])
    waiting: list[Line] = []
    moved = {id(line) for own in notes for line in own}
    for lines, own in zip(pages, notes):
        for line in (line for line in lines if id(line) not in moved):
            if line.size > 1.1 * body:
                yield from waiting
                waiting = []
            yield line
        waiting += own
    yield from waiting


def blocks(document: Document) -> Iterator[Block]:
    pages = pages_of(document)
    body = _body_size(pages)
    return _Reader(_without_furniture(pages, body, document.left_out), body).blocks()
