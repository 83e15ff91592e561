"""Files that their names say are compressed."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kgdist.errors import KgdistError


def _zstd(file: Any, mode: str) -> Any:
    import pyarrow

    if mode == "rb":
        return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
    return pyarrow.CompressedOutputStream(file, "zstd")


def _gzip(file: Any, mode: str) -> Any:
    return gzip.GzipFile("", mode, 6, file, mtime=0)  # without a name or a time, equal content gives equal bytes


_CODECS: dict[str, tuple[str, Callable[..., Any]]] = {
    ".gz": ("gzip", _gzip),
    ".bz2": ("bzip2", bz2.BZ2File),
    ".xz": ("xz", lzma.LZMAFile),
    ".zst": ("Zstandard", _zstd),
}


def inner_suffix(path: Path) -> str:
    """`.csv` for `Rows.CSV.gz`."""
    return (Path(path.stem) if path.suffix.lower() in _CODECS else path).suffix.lower()


@contextmanager
def decompressed(path: Path) -> Iterator[Any]:
    """A binary file that can `peek`. JSON is read as it stands under any name: release 0.1 never compressed it."""
    name, codec = _CODECS.get(path.suffix.lower(), ("", None))
    try:
        with path.open("rb") as file:
            yield file if codec is None or file.peek(1)[:1] == b"{" else codec(file, "rb")
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None) or not codec:
            raise KgdistError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
        raise KgdistError(f"{path} is not a whole {name} file: {error}") from None


def read_bytes(path: Path, most: int = -1) -> bytes:
    with decompressed(path) as file:
        return file.read(most)


@contextmanager
def compressing(file: Any, path: Path) -> Iterator[Any]:
    """What is written goes into `file` as `path`'s name asks."""
    if path.suffix.lower() not in _CODECS:
        yield file
        return
    with _CODECS[path.suffix.lower()][1](file, "wb") as packed:
        yield packed
