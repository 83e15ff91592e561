"""Prepared data in object storage, copied to this node as it is needed and checked against its manifest."""

import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from kgdist import files
from kgdist.credentials import MASK, hidden, revealed
from kgdist.credentials import is_url as is_url
from kgdist.errors import KgdistError, first_line

T = TypeVar("T")
_PLAIN_NAME = re.compile(r"\w[\w-]*(/\w[\w-]*)?(\.\w+)?", re.ASCII)
_REFUSAL = re.compile(r"(?i:error):? 40[13]\b|\b(?:Forbidden|Unauthorized)\b")
_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}
PAUSES = (0.2, 1, 3, 10)  # seconds, between tries
_SILENT_SECONDS = 60


def _is_final(error: Exception) -> bool:
    """Whether the file is missing or refused. Each library, and each program of a pipe, says so in its own way."""
    if isinstance(status := getattr(error, "status", None) or getattr(error, "code", None), int):
        return status in (401, 403)
    return isinstance(error, FileNotFoundError | PermissionError) or bool(_REFUSAL.search(str(error)))


def _joined(url: str, name: str) -> str:
    folder, mark, query = url.partition("?") if url.startswith("http") else (url, "", "")
    return url.replace("{}", name) if "{}" in url else f"{folder.rstrip('/')}/{name}{mark}{query}"


def _own_temporary_folder() -> Path:
    folder = Path(tempfile.gettempdir()) / f"kgdist-{os.getuid()}"
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise KgdistError(f"{folder} belongs to another user; name a folder for the data with --stage-to")
    return folder


class Remote:
    """A folder at a URL. In a `pipe:` command, `{}` stands for a file's name; without one, `/NAME` is appended."""

    def __init__(self, url: str) -> None:
        self._url, self.has_ranges = hidden(url), not url.startswith("pipe:")
        if MASK in revealed(self._url):
            raise KgdistError(f"{url} is a stored URL, without its password or token; give the whole one")

    def url(self, name: str) -> str:
        """As it may be shown."""
        if not _PLAIN_NAME.fullmatch(name):  # it goes into a path, and perhaps into a command
            raise KgdistError(f"the manifest of {self._url} is damaged: it names the file {name!r}")
        return _joined(self._url, name)

    def _whole_url(self, name: str) -> str:
        self.url(name)
        return _joined(revealed(self._url), name)

    def _file_system(self) -> Any:
        import aiohttp
        import fsspec

        protocol = self._url.partition(":")[0]
        if protocol in ("http", "https"):
            patience = aiohttp.ClientTimeout(None, sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
            return fsspec.filesystem(protocol, client_kwargs={"timeout": patience, "trust_env": True})
        try:
            return fsspec.filesystem(protocol)
        except (ImportError, ValueError) as error:
            advice = f"pip install '.[{_EXTRAS[protocol]}]'" if protocol in _EXTRAS else str(error)
            raise KgdistError(f"cannot open {self._url}: {advice}") from None

    def download(self, name: str, target: Path) -> None:
        if self.has_ranges:
            self._file_system().get_file(self._whole_url(name), str(target))
            return
        with target.open("wb") as file:  # the command may quote its URL, so what it says does not go straight to a log
            command = self._whole_url(name).removeprefix("pipe:")
            done = subprocess.run(command, shell=True, stdout=file, stderr=subprocess.PIPE, check=False)
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().splitlines()[-3:]
            raise OSError(" ".join([f"the command ended with status {done.returncode}.", *said]))

    def read(self, name: str, span: range) -> bytes:
        content = self._file_system().cat_file(self._whole_url(name), start=span.start, end=span.stop)
        return content[span.start : span.stop] if len(content) > len(span) else content  # a server may send it all

    def tried(self, name: str, work: Callable[[], T]) -> T:
        """A dropped connection or damage on the way is worth some more tries. A missing file or a refusal is not."""
        for pause in (*PAUSES, None):
            try:
                return work()
            except KgdistError:
                raise
            except Exception as error:  # each protocol's library has its own
                if pause is None or _is_final(error):
                    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
                    raise KgdistError(f"cannot get {self.url(name)}: {first_line(cause)}") from None
            time.sleep(pause or 0)
        raise AssertionError

    def whole(self, name: str) -> bytes:
        with tempfile.NamedTemporaryFile() as file:
            self.tried(name, lambda: self.download(name, Path(file.name)))
            return Path(file.name).read_bytes()


class Mirror:
    """The node's copy. Its processes share it, each file is fetched once, and later jobs find it."""

    def __init__(self, remote: Remote, checksums: dict[str, str], fingerprint: str, cache: Path | None) -> None:
        self.remote, self._checksums = remote, checksums
        for name in (*checksums, fingerprint):
            remote.url(name)
        self.folder = (cache or _own_temporary_folder()) / f"kgdist-{fingerprint}"
        self._failure: KgdistError | None = None
        self._asked_for: set[str] = set()

    def fetch(self, name: str, again: bool = False) -> Path:
        """With `again`, a copy that is there is checked first."""
        target = self.folder / name

        def download() -> None:
            self.remote.download(name, partial := target.with_name(f".{target.name}.partial"))
            if files.checksum(partial) != self._checksums[name]:
                partial.unlink()
                raise ValueError("it is damaged: its checksum is not the manifest's")
            partial.replace(target)

        with files.locked(target.parent, wait=True, name=f".{target.name}.lock"):
            if not target.exists() or (again and files.checksum(target) != self._checksums[name]):
                self.remote.tried(name, download)
        return target

    def fetch_in_background(self, names: Iterable[str]) -> None:
        def work(wanted: list[str]) -> None:
            try:
                for name in wanted:
                    self.fetch(name)
            except KgdistError as error:
                self._failure = error

        if wanted := [name for name in names if name not in self._asked_for]:
            self._asked_for.update(wanted)
            threading.Thread(target=work, args=(wanted,), daemon=True).start()

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure
