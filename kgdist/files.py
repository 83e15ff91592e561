"""Whole-or-nothing writes, checksums and locks."""

import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import xxhash

from kgdist.errors import KgdistError


class Busy(KgdistError):
    """Another process holds the lock."""


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file or folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _scratch_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.tmp")


def is_scratch(path: Path) -> bool:
    return re.fullmatch(r"\..+\.[0-9a-f]{8}\.tmp", path.name, re.DOTALL) is not None


def discard(path: Path) -> None:
    """Delete a folder so that no half of it is ever seen under its name."""
    if path.exists():
        remove(path.rename(_scratch_name(path)))


def sweep(folder: Path) -> None:
    """Delete what killed writers left in a folder. The caller holds the folder's lock."""
    for leftover in filter(is_scratch, folder.glob(".*.tmp")):
        remove(leftover)


def nearest_existing(path: Path) -> Path:
    """The path itself, or else the folder in which it would be made."""
    return next(place for place in (path.resolve(), *path.resolve().parents) if place.exists())


@contextmanager
def scratch_folder(near: Path) -> Iterator[Path]:
    """A temporary folder on the file system of `near`, which need not exist yet."""
    scratch = _scratch_name(nearest_existing(near) / "kgdist")
    scratch.mkdir()
    try:
        yield scratch
    finally:
        remove(scratch)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a scratch name for a file or a flat folder; it becomes `path` once it is whole and on disk."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _scratch_name(path)
    try:
        yield scratch
        for written in [*scratch.iterdir(), scratch] if scratch.is_dir() else [scratch]:
            _sync(written)
        scratch.replace(path)
        _sync(path.parent)
    except OSError as error:
        raise KgdistError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        remove(scratch)


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    with staged(path) as scratch, scratch.open("wb") as file:
        yield file


def write_bytes(path: Path, content: bytes) -> None:
    with whole_file(path) as file:
        file.write(content)


def json_document(value: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json_document(value))


def json_lines(rows: Iterable[Any]) -> bytes:
    return msgspec.json.Encoder().encode_lines(list(rows))


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while piece := file.read(1 << 22):
            digest.update(piece)
    return digest.hexdigest()


def fingerprint(value: Any) -> str:
    """A short name for any value that msgspec can encode."""
    return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(value, order="deterministic"))


def verify(path: Path, expected: str) -> None:
    if not path.is_file():
        raise KgdistError(f"{path} is missing")
    if checksum(path) != expected:
        raise KgdistError(f"{path} is damaged: its checksum is not the recorded one")


@contextmanager
def locked(folder: Path, wait: bool = False, name: str = ".lock") -> Iterator[None]:
    """Be the only writer of a folder. The system frees the lock when its holder dies, which no marker file would do."""
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise Busy(f"another job is writing to {folder}; wait for it, or choose another --out") from None
            except OSError as error:
                raise KgdistError(
                    f"the file system of {folder} cannot lock files ({error.strerror}), so two jobs could ruin each "
                    "other's work; use another one, or have it mounted with the option `flock`"
                ) from None
            if os.fstat(file.fileno()).st_nlink:  # or its last holder has removed it, with its folder
                yield
                return
