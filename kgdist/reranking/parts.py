"""An N-best file made by any number of workers, in whole parts that outlast a kill.

The workers never talk: worker i of n makes parts i, i + n, ..., and whoever finds all parts present joins them.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import xxhash

from kgdist import files
from kgdist.cluster import stop
from kgdist.cluster.identity import identify, work_share
from kgdist.config import as_tree, differences
from kgdist.errors import KgdistError
from kgdist.progress import notice, progress_bar
from kgdist.reranking.nbest import Header, NBestRow, parse_row, parts_folder, parts_record, read_header, read_rows


class PartedFile:
    def __init__(self, path: Path, header: Header, part_size: int, overwrite: bool) -> None:
        self._path, self._header, self._overwrite = path, header, overwrite
        self._folder = parts_folder(path)
        self._spans = [range(start, min(start + part_size, header.rows)) for start in range(0, header.rows, part_size)]
        self._digits = math.ceil(math.log10(header.rows + 1))

    def _part(self, span: range) -> Path:
        return self._folder / f"{span.start:0{self._digits}d}+{len(span)}.{self._job}.jsonl"

    def _same_job(self, path: Path, check_rows: bool) -> bool:
        try:
            if changed := differences(as_tree(read_header(path)), as_tree(self._header)):
                raise KgdistError(f"{path} was made differently: {'; '.join(changed)}")
            for _ in read_rows(path) if check_rows else ():
                pass
        except KgdistError as error:
            if self._overwrite:
                return False
            raise KgdistError(f"{error}. Choose another --out, or pass --overwrite") from None
        return True

    def _finished(self) -> bool:
        return self._path.exists() and self._same_job(self._path, check_rows=True)

    def _begin(self) -> bool:
        if self._finished():
            files.discard(self._folder)
            return False
        record = parts_record(self._path)
        if not (record.exists() and self._same_job(record, check_rows=False)):
            files.write_bytes(record, files.json_lines([self._header]))
        # Parts are named after the header as it was written, so that one of another job can never be joined in.
        self._job = xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(msgspec.json.decode(record.read_bytes())))[:8]
        return True

    def _join(self) -> bool:
        if self._finished():
            return True
        if missing := sum(not self._part(span).exists() for span in self._spans):
            notice(f"{missing} parts of {self._path} are left to other workers; the last to finish writes the file")
            return False
        with files.whole_file(self._path) as file:
            file.write(files.json_lines([self._header]))
            for span in self._spans:
                part = self._part(span)
                rows = [
                    parse_row(line, f"{part} (delete it, and run again)") for line in part.read_bytes().splitlines()
                ]
                if len(rows) != len(span):
                    raise KgdistError(f"{part} has {len(rows)} rows, not {len(span)}; delete it, and run again")
                file.write(files.json_lines(rows))
        files.discard(self._folder)
        return True

    def make(self, work: Callable[[list[range]], Iterator[NBestRow]]) -> bool:
        """Do this worker's missing parts, in order. Returns whether the file is now whole."""
        me, lock = identify(), f".{self._path.name}.lock"
        index, count = work_share(me)
        with files.locked(self._path.parent, wait=True, name=lock):
            if not self._begin():
                return True
            mine = [span for span in self._spans[index::count] if not self._part(span).exists()]
        notice(f"{me}: {len(mine)} of {len(self._spans)} parts of {self._path}")
        with progress_bar(self._path.name, "rows", sum(map(len, mine)), index == 0) as bar:
            rows = work(mine)
            for span in mine:
                lines = []
                for row in itertools.islice(rows, len(span)):
                    stop.check("the finished parts are kept")
                    lines.append(msgspec.json.encode(row) + b"\n")
                    bar.update()
                files.write_bytes(self._part(span), b"".join(lines))
        with files.locked(self._path.parent, wait=True, name=lock):
            return self._join()
