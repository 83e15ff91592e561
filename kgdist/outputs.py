"""Results at paths that users name. No command replaces a file that kgdist did not write, even under `--overwrite`.

Most results show their kind in their first bytes. The others are noted by checksum in a hidden list beside them, so
one that has since been edited counts as the user's.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kgdist import files
from kgdist.compression import compressing, read_bytes
from kgdist.errors import KgdistError

_WRITTEN = ".kgdist-written"
_HEAD_BYTES = 32 << 20
REPLIES = re.compile(rb'\{"id":[^\n]*,"context":\[[^\n]*,"reply":"[^\n]*,"facts":\[')


def versioned(format_name: str) -> re.Pattern[bytes]:
    return re.compile(rb'\{\s*"format": ?"%s"' % format_name.encode())


def require_writable(folder: Path) -> None:
    """It need not exist yet."""
    home = files.nearest_existing(folder)
    if not home.is_dir():
        raise KgdistError(f"cannot write to {folder}: {home} is a file, not a folder")
    if not os.access(home, os.W_OK | os.X_OK):
        raise KgdistError(f"cannot write to {home}: permission denied, or it is read-only")


def require_apart(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    existing = [path for path in inputs if path.is_file()]
    for output in filter(Path.is_file, outputs):
        if any(map(output.samefile, existing)):
            raise KgdistError(f"{output} is an input of this command, and is never replaced; choose another --out")


class Output:
    def __init__(self, path: str | Path, overwrite: bool, kind: re.Pattern[bytes] | None = None) -> None:
        """Checks at once what can be checked before the work is done. `kind` matches the start of such a result."""
        self.path, self.overwrite, self._kind = Path(path), overwrite, kind
        if self.path.is_dir() or str(path).endswith(os.sep):
            raise KgdistError(f"{path} is a folder; --out must name a file")
        if not self.is_stream:
            require_writable(self.path.resolve().parent)
        if kind:
            self.require_own()

    @property
    def is_stream(self) -> bool:
        return self.path.is_char_device() or self.path.is_fifo()

    @property
    def is_taken(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size > 0

    def _entry(self, file: Path) -> bytes:
        return files.checksum(file).encode() + b" " + os.fsencode(self.path.resolve().name) + b"\n"

    def _is_noted(self, file: Path) -> bool:
        written = self.path.resolve().with_name(_WRITTEN)
        return written.is_file() and self._entry(file) in written.read_bytes()

    def note(self, file: Path) -> None:
        """Record that this content, at this output's path, is kgdist's."""
        if not self._kind and not self._is_noted(file):
            with self.path.resolve().with_name(_WRITTEN).open("ab") as written:
                written.write(self._entry(file))

    def require_own(self) -> None:
        if not self.is_taken:
            return
        if not (self._kind.match(read_bytes(self.path, _HEAD_BYTES)) if self._kind else self._is_noted(self.path)):
            raise KgdistError(
                f"{self.path} already holds something else, which this command did not write or which has been edited; "
                "it is never replaced, so move it or choose another --out"
            )

    def require_replaceable(self) -> None:
        """Before something different takes the place of what is there."""
        self.require_own()
        if self.is_taken and not self.overwrite:
            raise KgdistError(f"{self.path} already holds something else; choose another --out, or pass --overwrite")

    def check(self, content: bytes) -> None:
        if self.is_taken and read_bytes(self.path) != content:
            self.require_replaceable()

    @contextmanager
    def replacing(self) -> Iterator[Any]:
        """A file to write the result to, once the checks have passed."""
        if self.is_stream:  # /dev/stdout and pipes are written to, never replaced
            with self.path.open("wb") as file, compressing(file, self.path) as packed:
                yield packed
            return
        with files.staged(self.path) as scratch:
            with scratch.open("wb") as file, compressing(file, self.path) as packed:
                yield packed
            self.note(scratch)

    def write(self, content: bytes) -> None:
        self.check(content)
        with self.replacing() as file:
            file.write(content)
