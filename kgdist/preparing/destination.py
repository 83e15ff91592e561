"""The folder that `prepare` fills: whether it may, where the work goes meanwhile, and how the result gets there."""

from pathlib import Path
from typing import Any

from kgdist import files
from kgdist.data.dataset import FACTS, MANIFEST, SHEET, TOKENIZER, Dataset
from kgdist.errors import KgdistError
from kgdist.outputs import require_writable
from kgdist.settings import differences

_WORK = ".kgdist.partial"
_NOT_USERS = (_WORK, "lost+found")
_ENTRIES = (MANIFEST, TOKENIZER, SHEET, FACTS, "general", "grounded")


class Destination:
    def __init__(self, out: str) -> None:
        """A folder that exists may be a mount point, or the working folder, so it is filled and never renamed."""
        self.out = Path(out).resolve()
        self.work = self.out / _WORK if self.out.is_dir() else self.out.with_name(f".{self.out.name}.partial")
        self._whole = self.work / "whole"

    def _contents(self) -> list[Path]:
        tops = [top for top in self.out.iterdir() if top.name not in _NOT_USERS]
        return [path for top in tops for path in (top, *top.rglob("*"))]

    def is_current(self, recipe: dict[str, Any], overwrite: bool, inputs: list[Path]) -> bool:
        """Whether the data is there already. Raises if it may not be made."""
        out = self.out
        require_writable(out)
        if self._whole.exists():  # a job was killed while it moved its result in
            with files.locked(self.work):
                self._move_in()
            files.discard(self.work)
        if not out.exists() or not self._contents():
            return False
        if not (out / MANIFEST).is_file():
            raise KgdistError(f"{out} exists and is not prepared data; choose a new or empty folder for --out")
        manifest = Dataset(out).manifest
        if not overwrite:
            if changed := differences(manifest.recipe, recipe):
                raise KgdistError(
                    f"{out} was prepared differently: {'; '.join(changed)}. Choose another --out, or pass --overwrite"
                )
            for name, stored in manifest.files.items():
                try:
                    if name != SHEET:  # judges may have filled it in
                        files.verify(out / name, stored.checksum)
                except KgdistError as error:
                    raise KgdistError(f"{error}; pass --overwrite to prepare the data again") from None
            return True
        sheet = out / SHEET
        if SHEET in manifest.files and sheet.exists() and files.checksum(sheet) != manifest.files[SHEET].checksum:
            raise KgdistError(f"--overwrite would delete {sheet}, which has been edited; move it first")
        for path in self._contents():
            if not path.is_dir() and path.relative_to(out).as_posix() not in (MANIFEST, *manifest.files):
                raise KgdistError(f"--overwrite would delete {path}, which prepare did not write; move it first")
        if inside := [path for path in inputs if path.resolve().is_relative_to(out)]:
            raise KgdistError(f"--overwrite would replace {inside[0]}, an input of this command; copy it elsewhere")
        return False

    def publish(self, result: Path) -> None:
        if not self.work.is_relative_to(self.out):
            result.rename(self.out)
            return
        result.rename(self._whole)
        self._move_in()

    def _move_in(self) -> None:
        """The old manifest goes first and the new one comes last. It can be repeated after a kill at any point."""
        if not (replaced := self.work / "replaced").exists():
            for name in _ENTRIES:
                files.remove(self.out / name)
            replaced.touch()
        for name in reversed(_ENTRIES):
            if (self._whole / name).exists():
                (self._whole / name).rename(self.out / name)
