"""A tree of HTML's elements as blocks. Markdown, reStructuredText and Word come this way too."""

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from urllib.parse import unquote

from kgdist.inputs.documents.grids import Cell, table_blocks
from kgdist.inputs.documents.structure import (
    LONGEST_HEADING,
    MINOR,
    Block,
    Code,
    Group,
    Heading,
    Item,
    Paragraph,
    flattened,
    tidy,
)

_LEVELS = {f"h{level}": level for level in range(MINOR)}
_BLOCKS = re.compile(
    r"h\d+|address|article|aside|blockquote|body|caption|center|d[dlt]|details|dialog|div|fieldset|figcaption|figure"
    r"|footer|form|header|hgroup|hr|html|legend|li|main|menu|[ou]l|p|pre|section|summary|table|t(?:body|foot|head|[dhr])"
)
_is_block = functools.lru_cache(maxsize=512)(_BLOCKS.fullmatch)
_BREAK = "\x1e"  # stands for <br> while other white space is collapsed
_RAISED, _LOWERED = "\x02", "\x03"
_FRACTION = re.compile(f"{_RAISED}(\\d+){_RAISED} ?[/⁄] ?{_LOWERED}?(\\d+){_LOWERED}?")
_SHIFTED = re.compile(f"([{_RAISED}{_LOWERED}])([^{_RAISED}{_LOWERED}]*)\\1")
_SMALL = {
    _RAISED: str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻"),
    _LOWERED: str.maketrans("0123456789+-−", "₀₁₂₃₄₅₆₇₈₉₊₋₋"),
}
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*:|//", re.IGNORECASE)


@dataclass(slots=True)
class Element:
    tag: str
    place: int = 0
    children: list["Element | str"] = field(default_factory=list)
    attributes: dict[str, str] | None = None

    def get(self, name: str) -> str:
        return self.attributes.get(name, "") if self.attributes else ""

    def number(self, name: str, default: int) -> int:
        return int(value) if (value := self.get(name).strip()[:9]).isdecimal() else default

    def find(self, *tags: str) -> Iterator["Element"]:
        """The outermost elements within it that have one of these tags."""
        for child in self.children:
            if isinstance(child, Element):
                yield from [child] if child.tag in tags else child.find(*tags)


def raised(text: str) -> str:
    return f"{_RAISED}{text}{_RAISED}"


def _shifted(found: re.Match) -> str:
    text = found[2]
    if re.fullmatch(r"[-+−0-9,\s]*", text):
        return text.translate(_SMALL[found[1]])
    if re.fullmatch(r"st|nd|rd|th|e|er|re|TM|SM|\W*|\s*\[.*\]", text):
        return text
    return ("^" if found[1] == _RAISED else "_") + (text if text.isalnum() else f"({text})")


def with_shifts(text: str) -> str:
    """What is raised or lowered never joins the number before it."""
    if _RAISED in text or _LOWERED in text:
        text = _SHIFTED.sub(_shifted, _FRACTION.sub(r" \1/\2", text))
    return text.replace(_RAISED, "").replace(_LOWERED, "")


def is_cross_reference(address: str) -> bool:
    return "#" in address and not _SCHEME.match(address) and not address.startswith("/")


def linked(text: str, address: str) -> str:
    """A link's words with its address, unless they are the address or it only points elsewhere in the manual."""
    if not text.strip() or is_cross_reference(address) or address.lower().startswith(("javascript:", "data:")):
        return text
    address = re.sub(r"^(?:mailto|tel):([^?]*).*", r"\1", address.strip())
    bare = re.sub(r"\W", "", unquote(re.sub(r"^\w+://(?:www\.)?", "", address)))
    is_shown = bare in re.sub(r"\W", "", unquote(text)) and (re.search(r"\w[./@]\w", text) or bare.isdecimal())
    return text if is_shown or not bare else f"{text.rstrip()} ({address}){text[len(text.rstrip()) :]}"


def _inline(node: Element | str) -> str:
    if isinstance(node, str):
        return node
    if node.tag == "br":
        return _BREAK
    if node.tag == "img":
        return node.get("alt") and f" {node.get('alt')} "
    if node.tag == "input":
        is_ticked = "checked" in (node.attributes or ())
        return ("[x] " if is_ticked else "[ ] ") if node.get("type") == "checkbox" else " "
    text = "".join(map(_inline, node.children))
    if node.tag == "a" and (address := node.get("href")):
        if is_cross_reference(address) and (mark := re.fullmatch(rf"{_RAISED}\[?(\w+)\]?{_RAISED}", text)):
            return f"[{mark[1]}]"
        return "" if address[0] == "#" and text.strip() in "¶#§🔗↩︎" else linked(text, address)
    if node.tag == "sup":
        return f"[{text.strip('[]')}]" if any(node.find("a")) else raised(text)
    if node.tag == "sub":
        return f"{_LOWERED}{text}{_LOWERED}"
    if node.tag == "q":
        return f"“{text}”"
    if _is_block(node.tag) or node.tag == "option":
        return f"{_BREAK}{text}{_BREAK}"
    return f" {text} " if node.tag in ("button", "label") else text


def _line(node: Element) -> str:
    return tidy(with_shifts(_inline(node)))


def _is_bold(node: Element | str) -> bool:
    if isinstance(node, str):
        return not node.strip(" \t\n\xa0:")
    return node.tag in ("b", "strong") or all(map(_is_bold, node.children))


def _paragraphs(run: list[Element | str], place: int) -> Iterator[Block]:
    """Two line breaks part paragraphs. A short line in bold is a heading."""
    lines = [tidy(line) for line in with_shifts("".join(map(_inline, run))).split(_BREAK)]
    texts = [text.strip() for text in "\n".join(lines).split("\n\n") if text.strip(".,;|·• \n")]
    for text in texts:
        is_title = len(texts) == 1 and len(text) < LONGEST_HEADING / 3 and text[-1] not in ".!:：" and "\n" not in text
        is_title = is_title and all(map(_is_bold, run)) and any(Element("", 0, run).find("b", "strong"))
        yield Heading(text, place, MINOR) if is_title else Paragraph(text, place)


def _holds_blocks(node: Element) -> bool:
    return bool(_is_block(node.tag)) or any(isinstance(one, Element) and _holds_blocks(one) for one in node.children)


def blocks_of(children: Iterable[Element | str], place: int) -> Iterator[Block]:
    run: list[Element | str] = []
    for child in children:
        if isinstance(child, Element) and _holds_blocks(child):
            yield from _paragraphs(run, place) if run else ()
            yield from _block(child)
            run, place = [], child.place
        elif run or not (isinstance(child, str) and child.isspace()):
            place = child.place if isinstance(child, Element) and not run else place
            run.append(child)
    yield from _paragraphs(run, place) if run else ()


def _within(node: Element) -> list[Block]:
    return list(blocks_of(node.children, node.place))


def _block(node: Element) -> Iterable[Block]:
    tag, place = node.tag, node.place
    if tag in _LEVELS:
        return [Heading(text, place, _LEVELS[tag])] if (text := _line(node)) else []
    if tag == "pre":
        lines = with_shifts("".join(map(_inline, node.children))).replace(_BREAK * 2, "\n").replace(_BREAK, "\n")
        code = "\n".join(line.rstrip() for line in lines.split("\n")).strip("\n")
        return [Code(code, place)] if code else []
    if tag in ("ul", "ol", "menu"):
        return _items(node, 0)
    if tag == "li":
        return _item(node, node.get("data-label"), node.number("data-indent", 0))
    if tag == "dl":
        return _definitions(node)
    if tag == "table":
        return _table(node)
    if tag in ("details", "fieldset"):
        titles = [child for child in node.children if getattr(child, "tag", "") in ("summary", "legend")][:1]
        title = "".join(_line(one) for one in titles if isinstance(one, Element))
        rest = blocks_of((child for child in node.children if not titles or child is not titles[0]), place)
        blocks = [*([Heading(title, place, MINOR - 1)] if title else []), *rest]
        return [Group(blocks, place)] if blocks else []
    if tag in ("blockquote", "aside") or "admonition" in node.get("class").split():
        blocks = _within(node)
        is_titled = any("admonition-title" in one.get("class") for one in node.find("p"))
        label = flattened([blocks.pop(0)]) if is_titled and blocks else ""
        return [Group(blocks, place, label)] if blocks or label else []
    if tag == "footer" and node.get("role") == "contentinfo":
        return [Heading("", place, 2), *_within(node)]
    if tag == "a" and (address := linked("Link", node.get("href"))) != "Link":  # a whole card that is a link
        blocks = _within(node)
        last = next((block for block in reversed(blocks) if isinstance(block, Paragraph | Heading)), None)
        if last:
            last.text += address.removeprefix("Link")
        return blocks
    return blocks_of(node.children, place)


def _item(node: Element, label: str, indent: int) -> list[Block]:
    blocks = _within(node)
    if blocks and isinstance(first := blocks[0], Heading) and first.level == MINOR:
        blocks[0] = Paragraph(first.text, first.place)
    return [Item(blocks, node.place, label, indent)] if blocks else []


def _items(node: Element, indent: int) -> Iterator[Block]:
    number = node.number("start", 1)
    for child in node.children:
        if isinstance(child, Element) and child.tag == "li":
            number = child.number("value", number)
            yield from _item(child, f"{counted(number, node.get('type'))}." if node.tag == "ol" else "", indent)
            number += 1
        elif isinstance(child, Element) and child.tag in ("ul", "ol"):  # as word processors export a sublist
            yield from _items(child, indent + 1)
        else:
            yield from blocks_of([child], node.place)


def counted(number: int, style: str) -> str:
    """In letters or Roman numerals, if the style is `a`, `A`, `i` or `I`."""
    if style in ("a", "A") and 0 < number <= 26:
        return chr(ord(style) + number - 1)
    if style in ("i", "I") and 0 < number < 40:
        roman = "x" * (number // 10) + ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")[number % 10]
        return roman if style == "i" else roman.upper()
    return str(number)


def _definitions(node: Element) -> Iterator[Block]:
    terms: list[Element] = []
    blocks: list[Block] = []

    def group() -> list[Block]:
        label = ", ".join(filter(None, map(_line, terms)))
        return [Group(blocks, (terms or [node])[0].place, label)] if label or blocks else []

    for child in node.children:
        is_wrapper = isinstance(child, Element) and child.tag == "div" and any(child.find("dt"))
        for part in child.children if isinstance(child, Element) and is_wrapper else [child]:
            if isinstance(part, Element) and part.tag == "dt":
                if blocks:
                    yield from group()
                    terms, blocks = [], []
                terms.append(part)
            else:
                blocks += blocks_of([part], node.place)
    yield from group()


def _table_rows(node: Element, is_head: bool, strays: list[Element | str]) -> Iterator[list[Cell]]:
    row = []
    for child in node.children:
        if isinstance(child, str) or not (child.tag in ("td", "th") or any(child.find("td", "th"))):
            strays.append(child)
        elif child.tag in ("td", "th"):
            names = is_head or child.tag == "th" or _is_bold(child)
            spans = child.number("rowspan", 1) or 1 << 30, child.number("colspan", 1) or 1
            row.append(Cell(_within(child), child.place, names, *spans, is_head))
        else:
            yield from _table_rows(child, is_head or child.tag == "thead", strays)
    if row:
        yield row


def _table(node: Element) -> Iterator[Block]:
    strays: list[Element | str] = []  # its caption, and what browsers show above it
    rows = list(_table_rows(node, False, strays))
    blocks = table_blocks(rows, node.get("role") in ("presentation", "none"))
    caption = flattened(blocks_of(strays, node.place))
    return iter([Group(blocks, node.place, caption)] if caption else blocks)
