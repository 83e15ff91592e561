"""reStructuredText, Sphinx's too. Nothing is read but the file itself."""

import re
import textwrap
from collections.abc import Iterator
from typing import Any, ClassVar

from docutils import nodes
from docutils.core import publish_doctree
from docutils.parsers.rst import Directive, directives
from docutils.parsers.rst.languages import en

from kgdist.inputs.documents.elements import Element, blocks_of
from kgdist.inputs.documents.structure import MAX_DEPTH, MINOR, TOO_DEEP, Block, Document, Unreadable

MAX_BYTES = 4 << 20
MAX_LINE = 20_000  # characters; docutils holds substitutions to it too
_SETTINGS = {
    "_disable_config": True,
    "file_insertion_enabled": False,
    "raw_enabled": False,
    "doctitle_xform": False,
    "docinfo_xform": False,
    "syntax_highlight": "none",
    "line_length_limit": MAX_LINE,
    "report_level": 2,
    "halt_level": 5,
    "warning_stream": False,
    "traceback": True,
}
_TAGS = {
    node: tag
    for tag, names in {
        "p": "paragraph caption attribution subtitle line_block",
        "pre": "literal_block doctest_block math_block",
        "ul": "bullet_list",
        "ol": "enumerated_list",
        "li": "list_item",
        "dl": "definition_list field_list option_list",
        "div": "definition_list_item field option_list_item",
        "dt": "term field_name option_group",
        "dd": "definition field_body description",
        "blockquote": "block_quote topic sidebar",
        "table": "table",
        "thead": "thead",
        "tr": "row",
        "td": "entry",
        "strong": "strong",
        "sup": "superscript",
        "sub": "subscript",
        "a": "reference",
        "img": "image",
    }.items()
    for node in names.split()
}
_NUMERALS = {"loweralpha": "a", "upperalpha": "A", "lowerroman": "i", "upperroman": "I"}
_CODE = {"code", "code-block", "sourcecode", "doctest", "testcode", "testoutput", "productionlist", "math"}
_UNSHOWN = {"toctree", "contents", "index", "highlight", "module", "currentmodule", "tabularcolumns", "testsetup"}
_ELSEWHERE = re.compile(r"include|literalinclude|raw|auto\w+")
_LABELS = {
    "versionadded": "New in version",
    "versionchanged": "Changed in version",
    "deprecated": "Deprecated since version",
    "seealso": "See also",
}
_ROLE = re.compile(r":[\w:.+-]+:`(.*)`|`(.*)`_{0,2}|(\w[\w.-]*)_", re.DOTALL)


class _AnyDirective(Directive):
    """What Sphinx or one of its extensions would show: its argument as a label over its content."""

    has_content = True  # with no arguments or options declared, those are content too
    option_spec: ClassVar[None] = None

    def run(self) -> list[Any]:
        name, content = self.name.lower(), self.content
        if name in _UNSHOWN or _ELSEWHERE.fullmatch(name):
            return [] if name in _UNSHOWN else [nodes.comment(elsewhere=True)]
        argument = self.block_text.partition("\n")[0].partition("::")[2].strip()
        if name in _LABELS or name == "math":  # their text may begin on the first line
            argument = argument.partition(" ")[0] if name in _LABELS and name != "seealso" else ""
        if argument:
            content[0] = content[0].removeprefix(argument).strip()
        start = 0
        while start < len(content) and re.fullmatch(r"\s*(?::[\w-]+:(?: .*)?)?", content[start]):
            start += 1
            if start > bool(argument) and not content[start - 1].strip():
                break
        if name in _CODE:
            return [nodes.literal_block("", textwrap.dedent("\n".join(content[start:])), line=self.lineno)]
        label = f"{_LABELS.get(name, '')} {argument if name not in ('only', 'ifconfig') else ''}".strip()
        box = nodes.container(label=label, line=self.lineno)
        self.state.nested_parse(content[start:], self.content_offset + start, box)
        return [box]


def _box(label: str, children: list[Element | str], place: int) -> Element:
    return Element("dl", place, [Element("dt", place, [label]), Element("dd", place, children)])


def _without_markup(source: str) -> str:
    """The words of a role or a reference that only Sphinx can resolve."""
    if not (found := _ROLE.fullmatch(source)):
        return source
    text = found[1] or found[2] or found[3] or ""
    text = text.rpartition("<")[0].strip() or text if text.endswith(">") else text
    return text.rpartition(".")[2].lstrip("~") if text.startswith("~") else text.lstrip("!").replace("-->", "→")


def _element(node: Any, place: int, level: int, depth: int, left_out: set[str]) -> Element | str:
    if isinstance(node, nodes.Text):
        return node.astext()
    if depth > MAX_DEPTH:
        raise Unreadable(TOO_DEEP)
    kind = node.tagname
    place = node.get("line") or (node.line - (kind == "title" and level > 0) if node.line else place)
    if kind == "problematic":
        return _without_markup(node.astext())
    if kind == "system_message":  # markup that is wrong is kept as it was typed
        if node.get("level") == 2 and "deactivated" in node.astext():
            left_out.add("what other files or programs would add")
        elif typed := [child.astext() for child in node.findall(nodes.literal_block) if node["level"] > 2]:
            return Element("pre", place, list(typed))
        return ""
    if isinstance(node, nodes.Invisible) and not (kind == "target" and node.children):
        left_out.update(["what other files or programs would add"] if node.get("elsewhere") else [])
        return ""
    if "system-messages" in node["classes"]:
        return ""
    level += kind == "section"
    children = [_element(child, place, level, depth + 1, left_out) for child in node.children]
    if kind in ("footnote_reference", "citation_reference", "label"):
        return f"[{node.astext()}]"
    if kind in ("footnote", "citation") and isinstance(children[0], str):
        return Element("li", place, children[1:], {"data-label": children[0]})
    if kind == "rubric" or (kind == "title" and node.parent.tagname != "table"):
        is_section = kind == "title" and node.parent.tagname == "section"
        return Element(f"h{min(level, MINOR - 1) if is_section else MINOR - 1}", place, children)
    if isinstance(node, nodes.Admonition) or node.get("label"):
        return _box(node.get("label") or ("" if kind == "admonition" else kind.capitalize()), children, place)
    if kind in ("line", "classifier") or (kind == "option" and node is not node.parent[0]):
        children.insert(0, {"classifier": ": ", "option": ", "}.get(kind) or Element("br"))
    attributes = {
        "href": node.get("refuri", ""),
        "alt": node.get("alt", ""),
        "start": str(node.get("start", 1)),
        "type": _NUMERALS.get(node.get("enumtype"), ""),
        "rowspan": str(node.get("morerows", 0) + 1),
        "colspan": str(node.get("morecols", 0) + 1),
    }
    return Element(_TAGS.get(kind, "span"), place, [node.get("delimiter", ""), *children], attributes)


def blocks(document: Document) -> Iterator[Block]:
    text = document.text(MAX_BYTES)
    if any(len(line.expandtabs()) > MAX_LINE for line in text.split("\n")):
        raise Unreadable(f"has a line of more than {MAX_LINE:,} characters, the limit for reStructuredText")
    for name in set(re.findall(r"\.\. +([\w:+.-]{1,60}?) ?::(?=\s|\Z)", text.lower())):
        if name not in en.directives or name in _CODE | _UNSHOWN or _ELSEWHERE.fullmatch(name):
            directives.register_directive(name, _AnyDirective)
    tree = publish_doctree(text, settings_overrides=_SETTINGS)
    return blocks_of([_element(tree, 1, 0, 0, document.left_out)], 1)
