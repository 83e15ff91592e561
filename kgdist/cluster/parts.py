"""The parts of a long result, in a folder beside it. Each is whole or absent, so finished ones outlast a kill."""

import contextlib
import itertools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
import xxhash

from kgdist import files
from kgdist.cluster import stop
from kgdist.cluster.identity import identify, work_share
from kgdist.errors import KgdistError
from kgdist.outputs import Output
from kgdist.progress import notice, progress_bar

_RECORD = "header.json"
_OWN_NAME = re.compile(r"\d+\+\d+\.[0-9a-f]{8}\.(jsonl|journal)|header\.json|\.lock")

Work = Callable[[list[range]], Iterator[msgspec.Struct]]  # the rows of some parts, in order


def parts_folder(path: Path) -> Path:
    return path.with_name(f"{path.name}.parts")


def parts_record(path: Path) -> Path:
    """It says which job the parts belong to."""
    return parts_folder(path) / _RECORD


class Parts:
    def __init__(self, path: Path, rows: int, part_size: int) -> None:
        self.folder, self.record, self._name = parts_folder(path), parts_record(path), path.name
        self.spans = [range(start, min(start + part_size, rows)) for start in range(0, rows, part_size)]
        self._digits = math.ceil(math.log10(rows + 1))

    def is_own(self) -> bool:
        if self.record.is_file():
            return self.record.read_bytes().startswith(b'{"format":"kgdist-')
        if not self.folder.is_dir():
            return not self.folder.exists()
        return all(entry.name == ".lock" or files.is_scratch(entry) for entry in self.folder.iterdir())

    def require_own(self) -> None:
        if not self.is_own():
            raise KgdistError(f"{self.folder} is not kgdist's, but is where parts would go; move it or change --out")

    def begin(self, header: msgspec.Struct | None) -> None:
        """Start this job, or with None go on with the recorded one."""
        if header is not None:
            files.write_bytes(self.record, files.json_lines([header]))
        # Parts are named after the header as it was written, so that one of another job can never be joined in.
        written = msgspec.msgpack.encode(msgspec.json.decode(self.record.read_bytes()))
        self._job = xxhash.xxh3_64_hexdigest(written)[:8]

    def path(self, span: range) -> Path:
        return self.folder / f"{span.start:0{self._digits}d}+{len(span)}.{self._job}.jsonl"

    def journal(self, span: range) -> Path:
        """For what its work must not do twice, should it be killed."""
        return self.path(span).with_suffix(".journal")

    def missing(self, spans: Sequence[range]) -> list[range]:
        return [span for span in spans if not self.path(span).exists()]

    def make(self, spans: list[range], work: Work, shown: bool = True) -> None:
        rows = work(spans)
        with progress_bar(self._name, "rows", sum(map(len, spans)), shown) as bar:
            for span in spans:
                lines = []
                for row in itertools.islice(rows, len(span)):
                    stop.check("the finished parts are kept")
                    lines.append(msgspec.json.encode(row) + b"\n")
                    bar.update()
                files.write_bytes(self.path(span), b"".join(lines))

    def lines(self, span: range) -> list[bytes]:
        part = self.path(span)
        if len(lines := part.read_bytes().splitlines(keepends=True)) != len(span) or not lines[-1].endswith(b"\n"):
            raise KgdistError(f"{part} has {len(lines)} rows, not {len(span)} whole ones; delete it, and run again")
        return lines

    def remove(self) -> None:
        """The record goes last, and whatever else was put in the folder stays."""
        if self.folder.is_dir() and self.is_own():
            for entry in sorted(self.folder.iterdir(), key=lambda entry: entry == self.record):
                if _OWN_NAME.fullmatch(entry.name) or files.is_scratch(entry):
                    entry.unlink()
            with contextlib.suppress(OSError):
                self.folder.rmdir()


class PartedFile(ABC):
    """The workers never talk: worker i of n makes parts i, i + n, ..., and whoever finds all present joins them."""

    def __init__(self, output: Output, header: msgspec.Struct, rows: int, part_size: int) -> None:
        self.output, self.header, self.parts = output, header, Parts(output.path, rows, part_size)

    @abstractmethod
    def continues(self) -> bool:
        """Whether the recorded parts are this job's. If they are not, and may not be replaced, it raises."""

    def is_whole(self) -> bool:
        """Whether the file is known to be this job's result already."""
        return False

    def is_stale(self, span: range) -> bool:
        return False

    def content(self) -> Iterator[bytes]:
        return (line for span in self.parts.spans for line in self.parts.lines(span))

    def _begin(self, share: slice) -> list[range] | None:
        """This worker's parts to do, or None if the file is whole."""
        parts = self.parts
        if self.is_whole():
            parts.remove()
            return None
        parts.require_own()
        parts.begin(None if parts.record.exists() and self.continues() else self.header)
        for span in parts.spans:
            if parts.path(span).exists() and self.is_stale(span):
                parts.path(span).unlink()
        return parts.missing(parts.spans[share])

    def _join(self) -> bool:
        if self.is_whole():
            return True
        if missing := self.parts.missing(self.parts.spans):
            path = self.output.path
            notice(f"{len(missing)} parts of {path} are left to other workers; the last to finish writes the file")
            return False
        with self.output.replacing() as file:
            for piece in self.content():
                file.write(piece)
        self.parts.remove()
        return True

    def make(self, work: Work, alone: bool = False) -> bool:
        """Do this worker's missing parts, in order, or all if it is `alone`. Returns whether the file is now whole."""
        path, me, spans = self.output.path, identify(), self.parts.spans
        index, count = (0, 1) if alone else work_share(me)
        with contextlib.ExitStack() as lock:
            lock.enter_context(files.locked(path.parent, wait=True, name=f".{path.name}.lock"))
            if (mine := self._begin(slice(index, None, count))) is None:
                return True
            if not alone:
                lock.close()
                notice(f"{me}: {len(mine)} of {len(spans)} parts of {path}")
            elif len(mine) < len(spans):
                notice(f"continuing: {len(mine)} of {len(spans)} parts of {path} are left")
            try:
                self.parts.make(mine, work, shown=index == 0)
            finally:
                if alone and self.parts.missing(spans) == spans:
                    self.parts.remove()
            if not alone:
                lock.enter_context(files.locked(path.parent, wait=True, name=f".{path.name}.lock"))
            return self._join()
