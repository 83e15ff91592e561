"""Which files are documents, and their facts."""

import importlib
from collections.abc import Iterator
from pathlib import Path

from kgdist.compression import inner_suffix
from kgdist.errors import KgdistError
from kgdist.extras import require_extra
from kgdist.inputs import sources
from kgdist.inputs.documents.passages import passages
from kgdist.inputs.documents.structure import TOO_DEEP, Document, Unreadable
from kgdist.records import Fact

MAX_CHARACTERS = 4 * sources.MAX_DOCUMENT_BYTES  # of one document's facts, which repeat its headings

# By suffix: the reader's module, what it counts, and the package of the extra that it needs.
FORMATS = {
    **dict.fromkeys((".md", ".markdown", ".mdx"), ("markdown", "line", "")),
    **dict.fromkeys((".html", ".htm", ".xhtml"), ("pages", "line", "")),
    ".txt": ("plain", "line", ""),
    ".rst": ("restructured", "line", "docutils"),
    ".pdf": ("pdf", "page", "pypdfium2"),
    ".docx": ("word", "paragraph", "docx"),
}
_OTHERS = (".doc", ".docm", ".odt", ".rtf", ".pages", ".epub", ".ppt", ".pptx", ".xls", ".ods", ".numbers", ".xlsm")


def is_document(path: Path, encoding: str) -> bool:
    """JSON Lines may be called .txt too."""
    if (suffix := inner_suffix(path)) in _OTHERS:
        raise KgdistError(f"{path}: {suffix} files cannot be read; save it as .docx, .pdf, .html or .xlsx")
    if suffix != ".txt" or not path.is_file():
        return suffix in FORMATS and path.is_file()
    with sources.opened(path, encoding) as file:
        return not file.peek(1).lstrip().startswith(b"{")


def document_facts(document: Document) -> Iterator[Fact]:
    path, room = document.path, MAX_CHARACTERS
    module, unit, package = FORMATS[".rst" if ".rst.txt" in path.name else inner_suffix(path)]  # as Sphinx names them
    if package:
        require_extra("documents", f"reading {path}", package)
    reader = importlib.import_module(f"kgdist.inputs.documents.{module}")
    try:
        for heading, lead, body, place in passages(reader.blocks(document)):
            if (room := room - len(text := heading + lead + body)) < 0:
                raise Unreadable(f"gives more than {MAX_CHARACTERS:,} characters of facts, the limit")
            yield Fact("", text, (), f"{path}, {unit} {place}", len(heading), len(lead))
    except (Unreadable, RecursionError) as error:
        raise KgdistError(f"{path} {error if isinstance(error, Unreadable) else TOO_DEEP}") from None
    if room == MAX_CHARACTERS:
        document.left_out.add("files with no text")
