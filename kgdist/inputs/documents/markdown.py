"""Markdown, by way of the HTML that it stands for."""

import re
from collections.abc import Iterator
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml

from kgdist.inputs.documents.pages import markup_blocks
from kgdist.inputs.documents.structure import MAX_DEPTH, TOO_DEEP, Block, Document, Unreadable

# Settings between two rules at the very top. Prose between two rules has a capital, or a line that is no setting.
_FRONT_MATTER = re.compile(
    r"(---|\+\+\+)[ \t]*\n(?=[a-z_][\w-]* ?[:=])"
    r"(?:(?:[\w-]+ ?[:=].*|[ \t].*|- .*|#.*|\[.*\]|)\n){1,200}?(?:\1|\.\.\.)[ \t]*$",
    re.MULTILINE,
)
_TITLE = re.compile(r"^title ?[:=][ \t]*(.*)", re.MULTILINE)
_TAG = re.compile(r"<([A-Za-z][^\s/<>]*+)(?![^<>]*/>)")
_NEED_NO_END = re.compile("[bh]r|img|input|wbr|col|source|meta|p|li|d[dt]|t(?:[rdh]|head|body)|div|center|font", re.I)
_FOOTNOTE = re.compile(r"\[\^([^\]\s]{1,40})\](:?)")
_FENCED_BOX = re.compile(r"^:::+ *+(?:\{?(\w++)\}?[\[ ]?([^\]\n]*+)\]?)? *$|^\[!(\w+)\]$", re.MULTILINE)
_INDENTED_BOX = re.compile(r'(?:!!!|\?\?\?\+?|===) ++(?=[\w"])(\w*+) *+(?:"(.*)" *)?')
_ANCHOR = re.compile(r" \{#[\w-]+\}$")


def _box(state: Any, start: int, end: int, silent: bool) -> bool:
    """A rule for the boxes and tabs of MkDocs, whose indented content would otherwise be code."""
    found = _INDENTED_BOX.fullmatch(state.src, state.bMarks[start] + state.tShift[start], state.eMarks[start])
    if not found or silent:
        return bool(found)
    stop = start + 1
    while stop < end and (state.isEmpty(stop) or state.sCount[stop] >= state.blkIndent + 4):
        stop += 1
    state.push("box_open", "aside", 1).map = [start, stop]
    title = escapeHtml(found[2] or found[1].capitalize())
    state.push("html_block", "", 0).content = f'<p class="admonition-title">{title}</p>'
    state.blkIndent += 4
    state.md.block.tokenize(state, start + 1, stop)
    state.blkIndent -= 4
    state.push("box_close", "aside", -1)
    state.line = stop
    return True


def _parser(nesting: int) -> MarkdownIt:
    return MarkdownIt("commonmark", {"maxNesting": nesting}).enable(["table", "strikethrough"])


def _box_title(found: re.Match) -> str:
    title = found[2] or (found[1] or found[3] or "").capitalize()
    return title and f"{title}:"


def _html_lines(text: str, document: Document) -> Iterator[tuple[int, str]]:
    """Words are parsed a block at a time, so that the tokens of a long file are never all in memory."""
    closed = {name.lower() for name in re.findall(r"</([^\s<>]+)", text)}

    def is_tag(name: str) -> bool:
        return name.lower() in closed or _NEED_NO_END.fullmatch(name) is not None

    def markup(html: str) -> str:
        """A tag that is never closed is a placeholder, as in `ssh <host>`."""
        return _TAG.sub(lambda tag: tag[0] if is_tag(tag[1]) else f"&lt;{tag[1]}", html)

    outer, inner, line = _parser(MAX_DEPTH + 1), _parser(20), 1
    outer.core.ruler.enableOnly(["normalize", "block"])
    outer.block.ruler.after("fence", "box", _box)
    links: dict[str, Any] = {}
    tokens = outer.parse(text, links)
    if any(token.level >= MAX_DEPTH for token in tokens):
        raise Unreadable(TOO_DEEP)
    tokens.reverse()
    while tokens:
        token = tokens.pop()
        line = token.map[0] + 1 if token.map else line
        if token.type == "html_block":
            if token.content.rfind("<!--") > token.content.rfind("-->"):
                document.left_out.add("all after a comment that is never closed")
            yield from enumerate((f"{part}\n" for part in markup(token.content).split("\n")), line)
        elif token.type == "inline":
            content = _FENCED_BOX.sub(_box_title, _ANCHOR.sub("", token.content))
            parts = inner.parseInline(content, links)[0].children or []
            for part in parts:
                if part.type == "html_inline":
                    part.content = markup(part.content)
                elif part.type == "text":
                    part.content = _FOOTNOTE.sub(r"[\1]", part.content)
            yield line, inner.renderer.render(parts, inner.options, links)
        else:
            token.hidden = False
            yield line, inner.renderer.render([token], inner.options, links)


def blocks(document: Document) -> Iterator[Block]:
    text, title = document.text(), ""
    if settings := _FRONT_MATTER.match(text):
        title = found[1].strip().strip("\"'") if (found := _TITLE.search(settings[0])) else ""
        text = "\n" * settings[0].count("\n") + text[settings.end() :]
        document.left_out.add("front matter")
    text = re.sub(r"^\[\^(?=[^\]\s]+\]:)", r"\\[^", text, flags=re.MULTILINE)  # or it would define a link
    return markup_blocks(_html_lines(text, document), document, title)
