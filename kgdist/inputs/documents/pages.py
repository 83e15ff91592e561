"""HTML as a browser shows it, less what only leads to other pages."""

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from lxml import etree

from kgdist.compression import read_bytes
from kgdist.inputs.documents.elements import Element, blocks_of, is_cross_reference
from kgdist.inputs.documents.structure import MAX_DEPTH, TOO_DEEP, Block, Document, Heading, Unreadable, tidy

_NEVER_SHOWN = {"script", "style", "title", "template", "noscript", "svg", "iframe", "datalist", "rp", "annotation"}
_NAVIGATION = {"toc", "toctree-wrapper", "navheader", "navfooter", "navbar", "breadcrumb", "breadcrumbs", "skip-link"}
_OPENS_ON_A_CLICK = re.compile("accordion|collaps|answer|faq|tab-?(?:pane|content|item)|toggle|until-found", re.I)
_HIDDEN = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.I)
_STRUCK = re.compile("line-through", re.I)
_KEPT = ("href", "alt", "class", "role", "rowspan", "colspan", "start", "value", "type", "checked")
_CHARSET = re.compile(rb"<meta[^<>]{0,200}charset\s*=\s*[\"']?([\w-]+)", re.I)


class _Builder:
    """Takes the parser's events, and keeps the elements that a reader sees."""

    def __init__(self, left_out: set[str]) -> None:
        self.line, self.title, self.left_out = 1, "", left_out
        self.open = [Element("html", 1)]
        self._styles = {".hidden": "display:none", ".d-none": "display:none", ".line-through": "line-through"}
        self._controlled: set[str] = set()  # the ids of what a button shows

    def _why_unseen(self, tag: str, given: Mapping[str, str]) -> str:
        if tag in ("del", "s", "strike"):
            return "struck-out text"
        if not given or tag in ("html", "body", "main"):
            return "navigation" * (tag == "nav")
        classes = given.get("class", "").split()
        if tag == "nav" or given.get("role") in ("navigation", "search") or _NAVIGATION.intersection(classes):
            return "navigation"
        self._controlled.update(given.get("aria-controls", "").split())
        selectors = [f"#{given.get('id')}", *(f"{start}.{name}" for name in classes for start in ("", tag))]
        style = ";".join([given.get("style", ""), *(self._styles.get(selector, "") for selector in selectors)])
        if _STRUCK.search(style):
            return "struck-out text"
        if "hidden" not in given and not _HIDDEN.search(style):
            return ""
        signs = " ".join([*(given.get(name, "") for name in ("id", "role", "hidden")), self.open[-1].get("class")])
        on_wide_screens = any(re.match(r"(?:sm|md|lg|xl):|d-(?:sm|md|lg|xl)-", name) for name in classes)
        opens = given.get("id") in self._controlled or _OPENS_ON_A_CLICK.search(" ".join([signs, *classes]))
        return "" if opens or on_wide_screens else "hidden text"

    def start(self, tag: str, given: Mapping[str, str]) -> None:
        if len(self.open) > MAX_DEPTH:
            raise Unreadable(TOO_DEEP)
        kept = {name: given[name] for name in _KEPT if name in given} if given else {}
        if tag == "footer" and all(one.tag in ("html", "body", "div") for one in self.open):
            kept["role"] = "contentinfo"  # it ends the page, not the last section
        if reason := self._why_unseen(tag, given):
            kept["unseen"] = reason
        self.open.append(Element(tag, self.line, [], kept or None))

    def data(self, text: str) -> None:
        self.open[-1].children.append(text)

    def end(self, tag: str) -> None:
        element = self.open.pop()
        if tag in ("style", "title") and self.open[-1].tag != "svg":
            text = "".join(child for child in element.children if isinstance(child, str))
            self.title = self.title or tidy(text) * (tag == "title")
            self._styles.update(_plain_rules(text) if tag == "style" else ())
        is_contents = tag in ("ul", "ol", "dl") and _is_contents(element) and len(list(element.find("a"))) > 2
        if reason := element.get("unseen") or "navigation" * is_contents:
            self.left_out.update([reason] if element.children else [])
        elif tag not in _NEVER_SHOWN:
            self.open[-1].children.append(element)

    def close(self) -> Element:
        while len(self.open) > 1:
            self.end(self.open[-1].tag)
        return self.open[0]


def _is_contents(node: Element | str) -> bool:
    if isinstance(node, str):
        return not any(map(str.isalpha, node))
    return is_cross_reference(node.get("href")) if node.tag == "a" else all(map(_is_contents, node.children))


def _plain_rules(sheet: str) -> Iterator[tuple[str, str]]:
    """Selectors with their declarations, outside rules such as `@media print`."""
    depth, selectors = 0, ""
    for text, brace in re.findall(r"([^{}]*+)([{}]|\Z)", re.sub(r"/\*.*?(?:\*/|\Z)", "", sheet, flags=re.DOTALL)):
        if brace == "{" and not depth:
            selectors = text
        elif brace == "}" and depth == 1 and "@" not in selectors:
            shown = ";".join(found[0] for rule in (_HIDDEN, _STRUCK) if (found := rule.search(text)))
            yield from ((selector.strip(), shown) for selector in selectors.split(","))
        depth = max(depth + (1 if brace == "{" else -1), 0)


def markup_blocks(lines: Iterable[tuple[int, str]], document: Document, title: str = "") -> Iterator[Block]:
    """`lines` are pieces of HTML, each after the line that it came from. The title heads a page that has no <h1>."""
    builder = _Builder(document.left_out)
    parser = etree.HTMLParser(target=builder, encoding="utf-8", huge_tree=True, no_network=True)
    parser.feed(b"<!doctype html>")
    for builder.line, line in lines:
        # Browsers show what follows these, and libxml2 would not.
        parser.feed(re.sub(r"(?i)</(?:body|html)\s*>", "", line).encode())
    root = parser.close()
    if (title := title or builder.title) and not any(root.find("h1")) and any(blocks_of(root.children, 1)):
        yield Heading(title, 1, 0)
    yield from blocks_of(root.children, 1)


def blocks(document: Document) -> Iterator[Block]:
    if document.encoding == "utf-8" and (declared := _CHARSET.search(read_bytes(document.path, 2048))):
        try:
            name = codecs.lookup(declared[1].decode()).name
            "".encode(name)
        except LookupError:
            name = "utf-8"
        as_browsers_do = {"iso8859-1": "cp1252", "ascii": "utf-8", "utf-16": "utf-8", "gb2312": "gbk"}
        document = replace(document, encoding=as_browsers_do.get(name, name))
    text = document.text()
    if text.rfind("<!--") > text.rfind("-->"):
        document.left_out.add("all after a comment that is never closed")
    return markup_blocks(enumerate((line[0] for line in re.finditer(r".*\n?", text)), 1), document)
