"""Replies to a whole file of contexts. A stopped job keeps its finished parts, and continues."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from kgdist import files
from kgdist.cluster.parts import PartedFile
from kgdist.compression import read_bytes
from kgdist.errors import KgdistError
from kgdist.formats import Versioned
from kgdist.outputs import Output
from kgdist.records import Conversation, Reply
from kgdist.serving.responder import ROWS_AT_ONCE, Responder


class Job(Versioned, kw_only=True):
    format: str = "kgdist-replies-parts"
    version: int = 1
    responder: str  # fingerprints
    rows: str


class _RepliesFile(PartedFile):
    def continues(self) -> bool:
        is_same = self.parts.record.read_bytes() == files.json_lines([self.header])
        if not (is_same or self.output.overwrite) and any(self.parts.folder.glob("[0-9]*.jsonl")):
            raise KgdistError(
                f"{self.parts.folder} holds the unfinished work of another model, input, facts or settings; "
                "choose another --out, or pass --overwrite"
            )
        return is_same

    def content(self) -> Iterator[bytes]:
        self.output.check(whole := b"".join(super().content()))
        yield whole


def answer_file(responder: Responder, rows: Sequence[Conversation], output: Output) -> list[Reply]:
    rows = [replace(row, id=number) if row.id in (None, "") else row for number, row in enumerate(rows)]
    if output.is_stream:
        output.write(files.json_lines(replies := list(responder.replies(rows))))
        return replies
    # Without --overwrite, a file that is there may stay only if it holds these very replies.
    kept = read_bytes(output.path).splitlines() if output.is_taken and not output.overwrite else None
    if kept is not None and len(kept) != len(rows):
        output.require_replaceable()

    def work(spans: list[range]) -> Iterator[Reply]:
        for span in spans:
            for number, reply in zip(span, responder.replies(rows[span.start : span.stop])):
                if kept is not None and kept[number] != msgspec.json.encode(reply):
                    output.require_replaceable()
                yield reply

    job = Job(responder=responder.fingerprint, rows=files.fingerprint(rows))
    _RepliesFile(output, job, len(rows), ROWS_AT_ONCE).make(work, alone=True)
    return msgspec.json.Decoder(Reply).decode_lines(read_bytes(output.path))
