"""Users' files as UTF-8 bytes and lines, in pieces of bounded size."""

import codecs
import glob
import io
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kgdist.compression import decompressed
from kgdist.errors import KgdistError

MAX_LINE_BYTES = 16 << 20
MAX_DOCUMENT_BYTES = 128 << 20
MAX_WORKBOOK_BYTES = 1 << 30
PIECE_BYTES = 8 << 20
ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, KeyError, ValueError, SyntaxError)
NAME_ENCODING = "save the file as UTF-8, or name its encoding with --set reader.encoding=NAME"


def matches(pattern: str) -> list[Path]:
    """A name that exists is never read as a glob."""
    return [Path(pattern)] if Path(pattern).exists() else sorted(map(Path, glob.glob(pattern, recursive=True)))


def expand(patterns: Sequence[str | Path]) -> list[Path]:
    """The files that paths or globs name, each once."""
    paths: dict[Path, Path] = {}
    for pattern in map(str, patterns):
        if not (found := matches(pattern)):
            raise KgdistError(f"{pattern}: no such file")
        for path in found:
            if path.is_dir():
                raise KgdistError(f"{path} is a folder; name its files, or a glob such as '{path}/*.jsonl'")
            paths.setdefault(path.resolve(), path)
    return list(paths.values())


@contextmanager
def opened(path: Path, encoding: str) -> Iterator[Any]:
    """The text as UTF-8. A byte-order mark wins over `encoding`."""
    with decompressed(path) as file:
        if file.peek(3).startswith(codecs.BOM_UTF8):
            encoding = "utf-8"
            file.read(3)
        elif file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and "32" not in encoding:
            encoding = "utf-16"
        if codecs.lookup(encoding).name == "utf-8":
            yield file
            return
        import pyarrow

        try:
            yield io.BufferedReader(pyarrow.transcoding_input_stream(pyarrow.PythonFile(file, "r"), encoding, "utf-8"))
        except UnicodeError as error:
            raise KgdistError(f"{path} is not {encoding} text ({error}); {NAME_ENCODING}") from None


def too_large(path: Path, most: int) -> KgdistError:
    return KgdistError(f"{path} holds more than {most >> 20:,} MiB, the limit for its format; split it into several")


def check_archive(path: Path, file: Any, most: int) -> None:
    """An Office file is a zip archive, which says how large it is unpacked."""
    if file.read(4) == b"\xd0\xcf\x11\xe0":
        raise KgdistError(f"{path} is locked with a password, or in Office's old format; save a plain copy")
    if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > most:
        raise too_large(path, most)


def decode(content: bytes, path: Path, first_line: int = 1) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        line = first_line + content.count(b"\n", 0, error.start)
        raise KgdistError(f"{path}, line {line}: the text is not UTF-8; {NAME_ENCODING}") from None


def pieces(file: Any, path: Path) -> Iterator[tuple[int, bytes]]:
    """Runs of whole lines, each with the number of its first line."""
    line = 1
    while piece := file.read(PIECE_BYTES):
        piece += file.readline(MAX_LINE_BYTES + 1)
        breaks = piece.count(b"\n")
        if len(piece) - piece.rfind(b"\n", 0, -1) - 1 > MAX_LINE_BYTES:
            line += piece.count(b"\n", 0, -1)
            raise KgdistError(f"{path}, line {line} is longer than {MAX_LINE_BYTES >> 20} MiB, the limit")
        yield line, piece.removeprefix(codecs.BOM_UTF8)
        line += breaks


def lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Numbered lines without their ends. Only a line feed ends one, whatever else Unicode calls a break."""
    with opened(path, encoding) as file:
        for first, piece in pieces(file, path):
            if first == 1 and b"\n" not in piece and b"\r" in piece.rstrip(b"\r"):
                raise KgdistError(f"{path} ends its lines with carriage returns alone; save it with line feeds")
            for number, line in enumerate(decode(piece, path, first).removesuffix("\n").split("\n"), first):
                yield number, line.removesuffix("\r")


def table_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Numbered lines with their ends, which in a table may also be carriage returns."""
    with opened(path, encoding) as file:
        for first, piece in pieces(file, path):
            for number, line in enumerate(piece.splitlines(keepends=True), first):
                yield number, decode(line, path, number)
