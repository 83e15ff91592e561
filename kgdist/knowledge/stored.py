"""Dataclasses of arrays and JSON values, a file for each field."""

from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np


def load_value(folder: Path, name: str) -> Any:
    """An array is mapped, not read, so all processes of a machine share one copy."""
    if (path := folder / f"{name}.npy").exists():
        return np.asarray(np.load(path, mmap_mode="r"))
    return msgspec.json.decode(path.with_suffix(".json").read_bytes())


@dataclass(frozen=True)
class Stored:
    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for field in fields(self):
            if isinstance(value := getattr(self, field.name), np.ndarray):
                np.save(folder / f"{field.name}.npy", value)
            else:
                (folder / f"{field.name}.json").write_bytes(msgspec.json.encode(value))

    @classmethod
    def load(cls, folder: Path) -> Self:
        """An array with a default may be absent: earlier releases did not write it."""
        stored = (one for one in fields(cls) if one.default_factory is MISSING or (folder / f"{one.name}.npy").exists())
        return cls(**{field.name: load_value(folder, field.name) for field in stored})
