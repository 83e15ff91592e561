"""An N-best file, made in parts by any number of workers."""

from collections.abc import Callable, Iterator
from pathlib import Path

from kgdist import files
from kgdist.cluster.parts import PartedFile
from kgdist.errors import KgdistError
from kgdist.outputs import Output, versioned
from kgdist.reranking.nbest import Header, NBestRow, parse_row, read_header, read_rows
from kgdist.settings import as_tree, differences

IsCurrent = Callable[[int, NBestRow], bool]  # whether a stored row, by its number, still follows from the job's input
_NOT_COMPARED = dict.fromkeys(("recipes", "language", "habits"))  # the rest of a header says all that these do


def nbest_output(path: str | Path, overwrite: bool) -> Output:
    output = Output(path, overwrite, versioned("kgdist-nbest"))
    if output.is_stream:
        raise KgdistError(f"N-best lists are made in parts, so --out must be a file, which {path} is not")
    return output


class NBestWriter(PartedFile):
    def __init__(self, output: Output, header: Header, part_size: int, is_current: IsCurrent | None = None) -> None:
        super().__init__(output, header, header.rows, part_size)
        self._is_current = is_current

    def _same_job(self, path: Path, check_rows: bool) -> bool:
        try:
            if changed := differences(*(as_tree(one) | _NOT_COMPARED for one in (read_header(path), self.header))):
                raise KgdistError(f"{path} was made differently: {'; '.join(changed)}")
            for number, row in enumerate(read_rows(path)) if check_rows else ():
                if self._is_current and not self._is_current(number, row):
                    raise KgdistError(f"{path} was made from other lists: row {number + 1} of the input has changed")
        except KgdistError as error:
            if self.output.overwrite:
                return False
            raise KgdistError(f"{error}. Choose another --out, or pass --overwrite") from None
        return True

    def is_whole(self) -> bool:
        return self.output.is_taken and self._same_job(self.output.path, check_rows=True)

    def continues(self) -> bool:
        return self._same_job(self.parts.record, check_rows=False)

    def _rows(self, span: range) -> list[NBestRow]:
        where = f"{self.parts.path(span)} (delete it, and run again)"
        return [parse_row(line, where) for line in self.parts.lines(span)]

    def is_stale(self, span: range) -> bool:
        return self._is_current is not None and not all(map(self._is_current, span, self._rows(span)))

    def content(self) -> Iterator[bytes]:
        yield files.json_lines([self.header])
        yield from (files.json_lines(self._rows(span)) for span in self.parts.spans)
