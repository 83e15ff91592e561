"""What a teacher has said, on disk as soon as it is said, so that nothing is asked twice."""

import threading
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kgdist.errors import KgdistError
from kgdist.synthesis.teachers import Teacher


class Journal:
    """A line is an object of replies by prompt. A kill may leave half of the last."""

    def __init__(self, teacher: Teacher, path: Path) -> None:
        self._teacher, self._path, self._lock = teacher, path, threading.Lock()
        whole = path.read_bytes().rpartition(b"\n")[0] if path.exists() else b""
        try:
            lines = msgspec.json.Decoder(dict[str, str]).decode_lines(whole)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise KgdistError(f"{path} is damaged; delete it, and run again") from None
        self._replies = {prompt: reply for line in lines for prompt, reply in line.items()}
        with path.open("ab") as file:
            file.truncate(len(whole) + bool(whole))

    def _note(self, replies: dict[str, str]) -> None:
        with self._lock, self._path.open("ab") as file:
            file.write(msgspec.json.encode(replies) + b"\n")
            self._replies |= replies

    def __call__(self, prompts: Sequence[str]) -> list[str]:
        self._teacher.ask(list(dict.fromkeys(prompts)), self._replies, self._note)
        return [self._replies[prompt] for prompt in prompts]
