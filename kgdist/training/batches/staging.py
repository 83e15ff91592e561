"""A copy of the data on each node's own disk, for file systems that are slow to share."""

import os
import re
import shutil
import socket
from pathlib import Path

from kgdist import files
from kgdist.data.dataset import FACTS, MANIFEST, Dataset
from kgdist.data.remote import is_url
from kgdist.errors import KgdistError


def _expanded(stage_to: str) -> Path | None:
    """Variables are read on each node, since SLURM sets such as SLURM_TMPDIR only there."""
    expanded = os.path.expanduser(os.path.expandvars(stage_to))
    if unset := re.search(r"\$\{?(\w+)", expanded):
        raise KgdistError(f"--stage-to {stage_to}: the variable {unset[1]} is not set on {socket.gethostname()}")
    return Path(expanded) if stage_to else None


def staged_dataset(location: str, stage_to: str) -> Dataset:
    dataset = Dataset(location, scratch := _expanded(stage_to))
    for corpus in dataset.manifest.shards:
        dataset.shards(corpus)  # type: ignore[arg-type]
    return _copied(dataset, scratch) if scratch and not is_url(location) else dataset


def _copied(dataset: Dataset, scratch: Path) -> Dataset:
    """One process of the node copies, and the rest wait. Later jobs on the same data find the copy."""
    folder = scratch / f"kgdist-{dataset.manifest.fingerprint}"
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
