"""An N-best file made by any number of workers.

The workers never talk: worker i of n makes parts i, i + n, ..., and whoever finds all parts present joins them.
"""

from collections.abc import Callable
from pathlib import Path

from kgdist import files
from kgdist.cluster.identity import identify, work_share
from kgdist.cluster.parts import Parts, Work
from kgdist.errors import KgdistError
from kgdist.outputs import Output, versioned
from kgdist.progress import notice
from kgdist.reranking.nbest import Header, NBestRow, parse_row, read_header, read_rows
from kgdist.settings import as_tree, differences

IsCurrent = Callable[[int, NBestRow], bool]  # whether a stored row, by its number, still follows from the job's input


def nbest_output(path: str | Path, overwrite: bool) -> Output:
    output = Output(path, overwrite, versioned("kgdist-nbest"))
    if output.is_stream:
        raise KgdistError(f"N-best lists are made in parts, so --out must be a file, which {path} is not")
    return output


class NBestWriter:
    def __init__(self, output: Output, header: Header, part_size: int, is_current: IsCurrent | None = None) -> None:
        self._output, self._path, self._header, self._is_current = output, output.path, header, is_current
        self._parts = Parts(self._path, header.rows, part_size)

    def _same_job(self, path: Path, check_rows: bool) -> bool:
        try:
            if changed := differences(*(as_tree(one) | {"recipes": None} for one in (read_header(path), self._header))):
                raise KgdistError(f"{path} was made differently: {'; '.join(changed)}")
            for number, row in enumerate(read_rows(path)) if check_rows else ():
                if self._is_current and not self._is_current(number, row):
                    raise KgdistError(f"{path} was made from other lists: row {number + 1} of the input has changed")
        except KgdistError as error:
            if self._output.overwrite:
                return False
            raise KgdistError(f"{error}. Choose another --out, or pass --overwrite") from None
        return True

    def _finished(self) -> bool:
        return self._output.is_taken and self._same_job(self._path, check_rows=True)

    def _rows(self, span: range) -> list[NBestRow]:
        where = f"{self._parts.path(span)} (delete it, and run again)"
        return [parse_row(line, where) for line in self._parts.lines(span)]

    def _begin(self, share: slice) -> list[range] | None:
        """This worker's parts to do, or None if the file is whole."""
        parts = self._parts
        if self._finished():
            parts.remove()
            return None
        parts.require_own()
        parts.begin(None if parts.record.exists() and self._same_job(parts.record, check_rows=False) else self._header)
        for span in parts.spans if self._is_current else ():
            if (
                self._is_current
                and parts.path(span).exists()
                and not all(map(self._is_current, span, self._rows(span)))
            ):
                parts.path(span).unlink()
        return parts.missing(parts.spans[share])

    def _join(self) -> bool:
        if self._finished():
            return True
        if missing := self._parts.missing(self._parts.spans):
            notice(
                f"{len(missing)} parts of {self._path} are left to other workers; the last to finish writes the file"
            )
            return False
        with self._output.replacing() as file:
            file.write(files.json_lines([self._header]))
            for span in self._parts.spans:
                file.write(files.json_lines(self._rows(span)))
        self._parts.remove()
        return True

    def make(self, work: Work) -> bool:
        """Do this worker's missing parts, in order. Returns whether the file is now whole."""
        me, lock = identify(), f".{self._path.name}.lock"
        index, count = work_share(me)
        with files.locked(self._path.parent, wait=True, name=lock):
            if (mine := self._begin(slice(index, None, count))) is None:
                return True
        notice(f"{me}: {len(mine)} of {len(self._parts.spans)} parts of {self._path}")
        self._parts.make(mine, work, shown=index == 0)
        with files.locked(self._path.parent, wait=True, name=lock):
            return self._join()
