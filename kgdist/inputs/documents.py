"""Markdown and plain text as facts of no entity: one for each paragraph, list item or table row."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kgdist.compression import inner_suffix
from kgdist.errors import KgdistError
from kgdist.inputs import sources
from kgdist.records import Fact, as_heading

_SUFFIXES = (".md", ".markdown", ".txt")
_FRONT_MATTER = re.compile(r"\A---\n.*?\n---\n", re.DOTALL)


def is_document(path: Path, encoding: str) -> bool:
    """JSON Lines may be called .txt too."""
    if inner_suffix(path) not in _SUFFIXES:
        return False
    with sources.opened(path, encoding) as file:
        return not file.peek(1).lstrip().startswith(b"{")


def documents_in(folder: Path) -> list[Path]:
    found = [path for path in folder.rglob("*") if inner_suffix(path) in _SUFFIXES and path.is_file()]
    if not (shown := [path for path in found if not any(part[0] == "." for part in path.relative_to(folder).parts)]):
        raise KgdistError(f"{folder} is a folder without .md or .txt files; name its files, or a glob")
    return sorted(shown)


def _text_of(token: Any) -> str:
    if token.type == "inline":
        parts = (part for part in token.children if part.type != "html_inline")
        return "".join(" " if part.type.endswith("break") else part.content for part in parts)
    return re.sub("<[^<>]*>", " ", token.content) if token.type == "html_block" else token.content


def _markdown_blocks(text: str) -> Iterator[tuple[int, str, str]]:
    from markdown_it import MarkdownIt

    headings, columns, cells, opened, line = dict[str, str](), list[str](), list[str](), "", 1
    text = _FRONT_MATTER.sub(lambda found: "\n" * found[0].count("\n"), text)
    for token in MarkdownIt().enable("table").parse(text):
        content, line = _text_of(token), token.map[0] + 1 if token.map else line
        if token.type == "tr_close":
            content, cells = ", ".join(f"{name}: {cell}" for name, cell in zip(columns, cells) if cell), []
        if token.type == "table_open":
            columns = []
        elif token.type == "heading_open":
            headings = {tag: title for tag, title in headings.items() if tag < token.tag} | {token.tag: ""}
        elif opened == "heading_open":
            headings[max(headings)] = content.strip()
        elif opened in ("th_open", "td_open"):
            (columns if opened == "th_open" else cells).append(content)
        elif content.strip():
            yield line, as_heading(" > ".join(headings.values())), content
        opened = token.type


def document_facts(path: Path, encoding: str) -> Iterator[Fact]:
    text = "\n".join(line for _, line in sources.lines(path, encoding))
    if inner_suffix(path) == ".txt":  # lines that each end a sentence are a list; others are a wrapped paragraph
        line = 1
        for block in re.split(r"(\n\s*\n|(?<=[.!。！])[ \t]*\n(?=\s*[^\sa-z]))", text):
            if block.strip():
                yield Fact("", " ".join(block.split()), (), f"{path}, line {line}")
            line += block.count("\n")
        return
    for line, heading, block in _markdown_blocks(text):
        yield Fact("", heading + " ".join(block.split()), (), f"{path}, line {line}", len(heading))
