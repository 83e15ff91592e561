"""Track 2 of the 7th Dialog System Technology Challenge: its files in, and submissions out."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kgdist.errors import KgdistError
from kgdist.inputs import sources
from kgdist.records import Conversation, Fact, Reply

_UNDISCLOSED = "__UNDISCLOSED__"
_TAG = re.compile(r"</?(?:title|h[1-6]|p|anchor)>")


def _columns(path: Path, encoding: str, count: int, what: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in sources.lines(path, encoding):
        if line.strip():
            if len(cells := line.split("\t")) != count:
                raise KgdistError(
                    f"{path}, line {number} has {len(cells)} tab-separated columns; DSTC7 {what} have {count}"
                )
            yield number, cells


def read_dstc7(paths: Sequence[Path], encoding: str) -> Iterator[Conversation | Fact | str]:
    """Each linked page is an entity of its own, named by its thread, so its facts are stored once."""
    if len(paths) != 2:
        raise KgdistError("dstc7 takes two files: the convos, then the facts")
    for _, (name, forum, thread, _, _, context, response) in _columns(paths[0], encoding, 7, "convos (the first file)"):
        turns = re.split(r"(?<!\S)EOS(?!\S)", context.strip().removeprefix("START").removeprefix("..."))
        yield Conversation(
            [turn.strip() for turn in turns if turn.strip()],
            "" if response.strip() == _UNDISCLOSED else response.strip(),
            id=name,
            dialogue_id=thread,
            entities=[f"{forum}/{thread}"],
        )
    for _, (_, forum, thread, _, fact) in _columns(paths[1], encoding, 5, "facts (the second file)"):
        text = " ".join(_TAG.sub(" ", fact).split())
        yield Fact(f"{forum}/{thread}", text) if text else "fact with markup only"


def dstc7_submission(convos: Path, replies: Sequence[Reply], encoding: str) -> bytes:
    """The test file with its seventh column filled in and the others as they were."""
    by_id, lines = {str(row.id): row.reply for row in replies}, []
    for number, cells in _columns(convos, encoding, 7, "convos"):
        if cells[0] not in by_id:
            raise KgdistError(f"{convos}, line {number}: no reply has the id {cells[0]}")
        lines.append("\t".join([*cells[:6], " ".join(by_id[cells[0]].split())]) + "\n")
    return "".join(lines).encode()
