"""Takes up changed facts files while a server runs."""

import contextlib
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from kgdist.data.dataset import MANIFEST
from kgdist.errors import KgdistError, first_line
from kgdist.inputs.readers import fact_files
from kgdist.progress import notice
from kgdist.serving.responder import Responder

_SECONDS_BETWEEN_LOOKS = 0.5


def state_of(patterns: Sequence[str]) -> object:
    """It differs whenever a file is written, replaced, added or removed."""
    try:
        manifests = [Path(name) / MANIFEST for name in patterns if (Path(name) / MANIFEST).is_file()]
        stats = {path: path.stat() for path in manifests or fact_files(patterns)}
    except (KgdistError, OSError) as error:
        return str(error)
    return {
        path: (one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns)
        for path, one in stats.items()
        if path.is_file()
    }


def _being_written(state: object) -> str:
    """One of the files that a process still has open for writing, as far as this user may see; or else ""."""
    paths = {str(path.resolve()) for path in state} if isinstance(state, dict) else ()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError, KeyError):  # it is gone, another user's, or has an odd file
            for file in process.open_files():
                if file.path in paths and getattr(file, "mode", "r") != "r":
                    return file.path
    return ""


class Watcher:
    def __init__(self, responder: Responder, patterns: Sequence[str], loaded: object) -> None:
        """`loaded` is the files' state from before the responder read them."""
        self._responder, self._patterns, self._loaded = responder, patterns, loaded
        self.reloads, self.problem = 0, ""
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        """A change is read once it has stood still, and the old facts serve until the new ones are ready."""
        seen = self._loaded
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            before, seen = seen, state_of(self._patterns)
            if not seen == before != self._loaded:
                continue
            if path := _being_written(seen):
                self._keep_old_facts(f"{path} is still open for writing")
            elif state_of(self._patterns) == seen:  # or a writer has come and gone during that search
                self._loaded = seen
                try:
                    self._responder.use_facts(self._patterns)
                except Exception as error:  # no file may end the watch
                    self._keep_old_facts(first_line(error))
                else:
                    self.reloads, self.problem = self.reloads + 1, ""
                    notice("the changed facts are in use")

    def _keep_old_facts(self, problem: str) -> None:
        if problem != self.problem:
            self.problem = problem
            notice(f"the facts have changed, but cannot be read; the earlier ones stay in use: {problem}")
