"""A copy of the data on each node's own disk, for file systems that are slow to share."""

import shutil
from pathlib import Path

from kgdist import files
from kgdist.data.dataset import FACTS, MANIFEST, Dataset


def stage(dataset: Dataset, scratch: str) -> Dataset:
    """One process of the node copies, and the rest wait. Later jobs on the same data find the copy."""
    folder = Path(scratch) / f"kgdist-{dataset.manifest.fingerprint}"
    with files.locked(folder, wait=True):
        for name in [*dataset.manifest.files, MANIFEST]:
            source, target = dataset.folder / name, folder / name
            if not name.startswith(f"{FACTS}/") and not (
                target.exists() and target.stat().st_size == source.stat().st_size
            ):
                files.sweep(target.parent)
                with files.staged(target) as copy:
                    shutil.copyfile(source, copy)
    return Dataset(folder)
