"""Word files as they read with all tracked changes accepted. Their pages are not stored, so paragraphs are counted."""

import io
import re
from collections.abc import Iterator
from typing import Any

from docx.opc.constants import RELATIONSHIP_TYPE
from docx.opc.exceptions import OpcError
from docx.opc.package import OpcPackage
from lxml import etree

from kgdist.inputs import sources
from kgdist.inputs.documents.elements import Element, blocks_of, counted
from kgdist.inputs.documents.structure import BULLET, Block, Document, Unreadable

_W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_ID = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}id"
_UNSEEN = {"del", "moveFrom", "Fallback", "pPr", "rPr", "sdtPr", "tcPr", "delText"}
_CHARACTERS = {"tab": " ", "ptab": " ", "noBreakHyphen": "-"}
_NUMERALS = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I"}
_SYMBOLS = {"F0FC": "✓", "F0FB": "✗", "F0FE": "☑", "F0FD": "☒", "F0A8": "☐", "F0B0": "°", "F0B1": "±", "F0B4": "×"}
_SYMBOLS |= {"F0A3": "≤", "F0B3": "≥", "F06D": "µ", "F0E0": "→"}
_HYPERLINK = re.compile(r'\s*HYPERLINK\s+"([^"]+)"')
_OFF = (None, "0", "false", "off")


def _settings(properties: Any) -> dict[str, str]:
    """Its children's values by name, and those of the numbering within it."""
    found = [] if properties is None else [*properties.iterchildren(f"{_W}*"), *properties.iterfind(f"{_W}numPr/*")]
    return {one.tag[len(_W) :]: one.get(f"{_W}val", "1") for one in found}


def _integer(text: str | None, default: int) -> int:
    return int(text) if text and text[:9].isdecimal() and len(text) < 10 else default


class _Reader:
    def __init__(self, part: Any, left_out: set[str]) -> None:
        self.part, self.left_out, self.place = part, left_out, 0
        self.styles = {one.get(f"{_W}styleId"): one for one in self._related("STYLES", "style")}
        self.notes = {
            (kind, one.get(f"{_W}id")): one
            for kind in ("footnote", "endnote")
            for one in self._related(f"{kind.upper()}S", kind)
        }
        self.lists = {one.get(f"{_W}numId"): one for one in self._related("NUMBERING", "num")}
        self.shapes = {one.get(f"{_W}abstractNumId"): one for one in self._related("NUMBERING", "abstractNum")}
        self.counts: dict[str, dict[int, int]] = {}  # by list, then by level
        self.inherited: dict[tuple[str, str], dict[str, str]] = {}
        self.fields: list[str] = []  # the instructions of those that are open

    def _parts(self, kind: str) -> list[Any]:
        wanted = getattr(RELATIONSHIP_TYPE, kind)
        return [link.target_part for link in self.part.rels.values() if link.reltype == wanted and not link.is_external]

    def _related(self, kind: str, tag: str) -> list[Any]:
        return [one for part in self._parts(kind) for one in _xml(part).iterchildren(_W + tag)]

    def _style(self, name: str, kind: str) -> dict[str, str]:
        if (name, kind) not in self.inherited:
            self.inherited[name, kind] = {}  # styles may be based on each other in a ring
            if (style := self.styles.get(name)) is not None:
                own = _settings(style)
                settings = self._style(own.get("basedOn", ""), kind) | _settings(style.find(_W + kind))
                self.inherited[name, kind] = settings | {"name": own.get("name", "").lower()}
        return self.inherited[name, kind]

    def document(self) -> Iterator[Element | str]:
        for node in _xml(self.part).iterfind(f"{_W}body/*"):
            yield from self._read(node, "")
        if any(one.text for kind in ("HEADER", "FOOTER") for p in self._related(kind, "p") for one in p.iter(f"{_W}t")):
            self.left_out.add("page headers and footers")

    def _within(self, node: Any, style: str) -> list[Element | str]:
        return [part for child in node.iterchildren("{*}*") for part in self._read(child, style)]

    def _read(self, node: Any, style: str) -> list[Element | str]:
        tag = node.tag.rpartition("}")[2]
        if tag in _UNSEEN or (tag == "tr" and node.find(f"{_W}trPr/{_W}del") is not None):
            return []
        if tag in ("t", "sym", *_CHARACTERS):
            return [_CHARACTERS.get(tag) or _SYMBOLS.get(node.get(f"{_W}char", "").upper()) or node.text or ""]
        if tag in ("br", "cr"):
            return [Element("br")]
        if tag == "r":
            return self._run(node, style)
        if tag == "p":
            return self._paragraph(node)
        if tag == "tbl":
            return [self._table(node)]
        if tag == "altChunk":
            self.left_out.add("embedded documents")
        if tag in ("footnoteReference", "endnoteReference"):
            note = self.notes.pop((tag.removesuffix("Reference"), node.get(f"{_W}id")), None)
            return [] if note is None else [" [", *self._note(note, tag.removesuffix("Reference")), "]"]
        if tag == "instrText" and self.fields:
            self.fields[-1] += node.text or ""
        elif tag == "fldChar" and node.get(f"{_W}fldCharType") == "begin":
            self.fields.append("")
        elif tag == "fldChar" and node.get(f"{_W}fldCharType") == "end" and self.fields:
            found = _HYPERLINK.match(self.fields.pop())
            return [Element("link-end", attributes={"href": found[1]})] if found else []
        children = self._within(node, style)
        if tag == "f":  # a formula's fraction
            return [" ", *self._within(node[-2], style), "/", *self._within(node[-1], style)] if len(node) > 1 else []
        if tag in ("sup", "sub"):
            return [Element(tag, self.place, children)]
        found = _HYPERLINK.match(node.get(f"{_W}instr", ""))
        link = self.part.rels.get(node.get(_ID)) if tag == "hyperlink" else None
        address = found[1] if found else link.target_ref if link else ""
        return [Element("a", self.place, children, {"href": address})] if address else children

    def _note(self, note: Any, kind: str) -> list[Element | str]:
        """In brackets where its mark stands, since it may turn the sentence's meaning."""
        outer, self.part = self.part, self._parts(f"{kind.upper()}S")[0]
        words = [part for paragraph in note.iter(f"{_W}p") for part in (" ", *self._within(paragraph, ""))]
        self.part = outer
        while words and isinstance(words[0], str) and not words[0].strip():
            del words[0]
        return [words[0].lstrip(), *words[1:]] if words and isinstance(words[0], str) else words

    def _run(self, node: Any, style: str) -> list[Element | str]:
        own = _settings(node.find(f"{_W}rPr"))
        settings = self._style(style, "rPr") | self._style(own.get("rStyle", ""), "rPr") | own
        children = self._within(node, style)
        if not children:
            return []
        if settings.get("vanish") not in _OFF or {settings.get("strike"), settings.get("dstrike")} - set(_OFF):
            self.left_out.add("struck-out text" if settings.get("vanish") in _OFF else "hidden text")
            return []
        is_note = any(child.tag.endswith("noteReference") for child in node.iterchildren("{*}*"))
        if not is_note and (shift := {"superscript": "sup", "subscript": "sub"}.get(settings.get("vertAlign", ""))):
            children = [Element(shift, self.place, children)]
        children = children if settings.get("b") in _OFF else [Element("b", self.place, children)]
        is_linked = self.fields and _HYPERLINK.match(self.fields[-1])
        return [Element("link-part", self.place, children)] if is_linked else children

    def _paragraph(self, node: Any) -> list[Element | str]:
        self.place = place = self.place + 1
        own = _settings(node.find(f"{_W}pPr"))
        settings = self._style(own.get("pStyle", ""), "pPr") | own
        name, children = settings.get("name", ""), _with_links(self._within(node, own.get("pStyle", "")))
        if re.fullmatch(r"toc \d|toc heading|table of figures", name):
            self.left_out.add("navigation")
            return []
        if not children:
            return []
        label, indent = self._number(settings)
        level = _integer(name.removeprefix("heading "), _integer(settings.get("outlineLvl"), 9) + 1)
        if name == "title" or level < 10:
            return [Element(f"h{0 if name == 'title' else level}", place, [f"{label or ''} ", *children])]
        if label is None and isinstance(children[0], str) and (typed := BULLET.match(children[0])):
            label, children[0] = typed["number"] or "", children[0][typed.end() :]
        if label is not None:
            indent += _integer(name.rpartition(" ")[2], 1) - 1 if name.startswith("list") else 0
            return [Element("li", place, children, {"data-label": label, "data-indent": str(max(indent, 0))})]
        return [Element("pre" if re.search(r"\bcode|preformatted|macro", name) else "p", place, children)]

    def _number(self, settings: dict[str, str]) -> tuple[str | None, int]:
        """A list item's number as shown, or "" for a bullet; and its level."""
        level = min(_integer(settings.get("ilvl"), 0), 8)
        if (own := self.lists.get(settings.get("numId"))) is None:
            return None, 0
        shape = self.shapes.get(_settings(own).get("abstractNumId"), own)
        levels = {_integer(one.get(f"{_W}ilvl"), 0): _settings(one) for one in shape.iter(f"{_W}lvl")}
        counts = self.counts.setdefault(settings["numId"], {})
        counts[level] = counts.get(level, 0) + 1
        for deeper in range(level + 1, 9):
            counts.pop(deeper, None)

        def shown(found: re.Match) -> str:
            form = levels.get(which := int(found[1]) - 1, {})
            number = _integer(form.get("start"), 1) + counts.get(which, 1) - 1
            return counted(number, _NUMERALS.get(form.get("numFmt", ""), ""))

        form = levels.get(level, {})
        return "" if form.get("numFmt") == "bullet" else re.sub(r"%(\d)", shown, form.get("lvlText", "")[:50]), level

    def _table(self, node: Any) -> Element:
        table, above = Element("table", self.place + 1), dict[int, Element]()
        for row in node.xpath("*[local-name()='tr'] | *[local-name()='sdt']/*/*[local-name()='tr']"):
            if "del" in (settings := _settings(row.find(f"{_W}trPr"))):
                continue
            line = Element("tr" if settings.get("tblHeader") in _OFF else "thead", self.place + 1)
            column = _integer(settings.get("gridBefore"), 0)
            line.children += [Element("td", line.place, [], {"colspan": str(column)})] * bool(column)
            for cell in row.xpath("*[local-name()='tc'] | *[local-name()='sdt']/*/*[local-name()='tc']"):
                settings = _settings(cell.find(f"{_W}tcPr"))
                spans = {"colspan": settings.get("gridSpan", "1")}
                if settings.get("vMerge", "restart") != "restart" and (first := above.get(column)):
                    first.attributes = spans | {"rowspan": str(first.number("rowspan", 1) + 1)}
                else:
                    above[column] = Element("td", self.place + 1, self._within(cell, ""), spans)
                    line.children.append(above[column])
                column += _integer(spans["colspan"], 1)
            table.children.append(line)
        return table


def _with_links(children: list[Element | str]) -> list[Element | str]:
    """A link may be a field over several runs, which a mark ends. Word also cuts text into runs at whim."""
    joined: list[Element | str] = []
    for child in children:
        last = joined[-1] if joined else ""
        if isinstance(child, str) or isinstance(last, str):
            joined.append(child)
        elif child.tag == last.tag and child.tag in ("link-part", "sup", "sub"):
            last.children += child.children
        elif child.tag == "link-end":
            joined[-1] = Element("a", last.place, [last], child.attributes)
        else:
            joined.append(child)
    count = next((n for n, child in enumerate(joined) if not isinstance(child, str)), len(joined))
    return ["".join(map(str, joined[:count]))] * bool(count) + joined[count:]


def _xml(part: Any) -> Any:
    return (
        part.element
        if hasattr(part, "element")
        else etree.fromstring(part.blob, etree.XMLParser(resolve_entities=False))
    )


def blocks(document: Document) -> Iterator[Block]:
    content = document.content()
    try:
        sources.check_archive(document.path, io.BytesIO(content), sources.MAX_DOCUMENT_BYTES)
        part = OpcPackage.open(io.BytesIO(content)).main_document_part
        if _xml(part).tag != f"{_W}document":
            raise Unreadable("is not a Word document of the usual kind; save it as .docx again")
        yield from blocks_of(_Reader(part, document.left_out).document(), 1)
    except (OpcError, *sources.ARCHIVE_ERRORS) as error:
        raise Unreadable(f"is not a readable Word file: {error}") from None
