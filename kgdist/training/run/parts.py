"""The tensors of a checkpoint, read one at a time, whether its own file holds them or its parts do.

Each rank writes one part, which has a flat slice of each tensor. In the order of the ranks, these make it whole.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from kgdist.models.storage import DTYPE_NAMES, Lazy, head, opened, outline, save_tensors

Slice = tuple[Tensor, torch.Size]  # and the shape of the whole
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def part_path(checkpoint: Path, rank: int) -> Path:
    return checkpoint.with_suffix(f".part-{rank:05d}")


def listed_parts(note: bytes) -> list[str]:
    return msgspec.json.decode(note).get("parts", [])


def save_part(path: Path, slices: Mapping[str, Slice]) -> str:
    shapes = {name: list(shape) for name, (_, shape) in slices.items()}
    return save_tensors(path, {name: own for name, (own, _) in slices.items()}, {"shapes": shapes})


class _Saved(Lazy):
    def __init__(self, main: Any, parts: Sequence[Any], prefix: str) -> None:
        self._main, self._parts, self._prefix = main, parts, prefix
        self._cut = msgspec.json.decode(head(parts[0])[0])["shapes"] if parts else {}
        stored = {name: file.get_slice(name) for file in (main, *parts[:1]) for name in file.keys()}  # noqa: SIM118
        outlines = {
            name.removeprefix(prefix): outline(self._cut.get(name, one.get_shape()), _DTYPES[one.get_dtype()])
            for name, one in stored.items()
            if name.startswith(prefix)
        }
        super().__init__(outlines, self._whole)

    def _whole(self, name: str) -> Tensor:
        if self._prefix + name not in self._cut:
            return self._main.get_tensor(self._prefix + name)
        return self.flat(name, 0, self.outlines[name].numel()).view(self.outlines[name].shape)

    def flat(self, name: str, start: int, end: int) -> Tensor:
        if self._prefix + name not in self._cut:
            return super().flat(name, start, end)
        result, offset = torch.empty(end - start, dtype=self.outlines[name].dtype), 0
        for stored in (part.get_slice(self._prefix + name) for part in self._parts):
            first, last = max(start, offset), min(end, offset + stored.get_shape()[0])
            if first < last:
                result[first - start : last - start] = stored[first - offset : last - offset]
            offset += stored.get_shape()[0]
        return result


@contextlib.contextmanager
def saved_tensors(checkpoint: Path, prefix: str) -> Iterator[Lazy]:
    """Those whose names start with `prefix`, without it."""
    with contextlib.ExitStack() as stack:
        main = stack.enter_context(opened(checkpoint))
        ranks = range(len(listed_parts(head(main)[0])))
        yield _Saved(main, [stack.enter_context(opened(part_path(checkpoint, rank))) for rank in ranks], prefix)
