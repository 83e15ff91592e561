"""The files that a folder of facts stands for."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from kgdist.compression import inner_suffix
from kgdist.errors import KgdistError
from kgdist.inputs import tables
from kgdist.inputs.documents.reading import FORMATS

SUFFIXES = (*FORMATS, *tables.EXTENSIONS, ".jsonl", ".ndjson", ".json")


@dataclass
class Listing:
    files: list[Path] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)  # with the reason


def _is_prepared(folder: Path) -> bool:
    return (folder / "facts" / "first_fact.npy").exists()


def list_folder(top: Path) -> Listing:
    """Links are followed, each folder once. Hidden files, and the locks of open Office files, do not count."""

    def refuse(error: OSError) -> None:
        raise KgdistError(f"cannot read {error.filename}: {error.strerror}")

    listing, seen = Listing(), set[str]()
    for parent, folders, names in os.walk(top, onerror=refuse, followlinks=True):
        folder, real = Path(parent), os.path.realpath(parent)
        if real in seen or (seen and _is_prepared(folder)):
            listing.skipped |= {} if real in seen else {folder: "prepared data"}
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != ".")
        for path in (folder / name for name in names if not name.startswith((".", "~$"))):
            if inner_suffix(path) not in SUFFIXES:
                listing.skipped[path] = "files of other kinds"
            elif path.is_file():
                listing.files.append(path)
            else:
                listing.skipped[path] = "links that lead to no file"
    if not listing.files:
        raise KgdistError(f"{top} is a folder without documents or tables ({' '.join(SUFFIXES)})")
    listing.files.sort()
    return listing
