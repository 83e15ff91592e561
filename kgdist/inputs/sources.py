"""Users' files as UTF-8 bytes and lines: plain or gzip, in pieces of bounded size."""

import codecs
import glob
import gzip
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

from kgdist.errors import KgdistError

MAX_LINE_BYTES = 16 << 20
PIECE_BYTES = 8 << 20


def expand(patterns: Sequence[str | Path]) -> list[Path]:
    """The files that paths or globs name, each once. A name that exists is never read as a glob."""
    paths: dict[Path, Path] = {}
    for pattern in map(str, patterns):
        matches = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))
        if not matches:
            raise KgdistError(f"{pattern}: no such file")
        for path in map(Path, matches):
            if path.is_dir():
                raise KgdistError(f"{path} is a folder; name its files, or a glob such as '{path}/*.jsonl'")
            paths.setdefault(path.resolve(), path)
    return list(paths.values())


def extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def opened(path: Path) -> Iterator[BufferedIOBase]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise KgdistError(f"{path} is not a whole gzip file: {error}") from None
    except OSError as error:
        raise KgdistError(f"cannot read {path}: {error.strerror}") from None


def decode(content: bytes, path: Path, first_line: int = 1) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        line = first_line + content.count(b"\n", 0, error.start)
        raise KgdistError(f"{path}, line {line}: the text is not UTF-8; save the file as UTF-8") from None


def pieces(path: Path) -> Iterator[tuple[int, bytes]]:
    """Runs of whole lines, each with the number of its first line."""
    line = 1
    with opened(path) as file:
        while piece := file.read(PIECE_BYTES):
            piece += file.readline(MAX_LINE_BYTES + 1)
            breaks = piece.count(b"\n")
            if len(piece) - piece.rfind(b"\n", 0, -1) - 1 > MAX_LINE_BYTES:
                line += piece.count(b"\n", 0, -1)
                raise KgdistError(f"{path}, line {line} is longer than {MAX_LINE_BYTES >> 20} MiB, the limit")
            yield line, piece.removeprefix(codecs.BOM_UTF8)
            line += breaks


def lines(path: Path, keep_ends: bool = False) -> Iterator[tuple[int, str]]:
    """Numbered lines. Only CR and LF end one, whatever else Unicode calls a break."""
    for first, piece in pieces(path):
        for number, line in enumerate(piece.splitlines(keep_ends), first):
            yield number, decode(line, path, number)
