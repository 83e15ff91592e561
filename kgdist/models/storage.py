"""Named tensors and a JSON note in one safetensors file, with a checksum over both. Loading runs no code."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import torch
import xxhash
from torch import Tensor

from kgdist.errors import KgdistError
from kgdist.files import whole_file

DTYPE_NAMES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
DTYPE_NAMES |= {torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"}
DTYPE_NAMES |= {torch.uint8: "U8", torch.bool: "BOOL"}


class Lazy(Mapping[str, Tensor]):
    """Tensors that are made when they are asked for, and not kept. Each outline has one's shape and type."""

    def __init__(self, outlines: Mapping[str, Tensor], make: Callable[[str], Tensor]) -> None:
        self.outlines, self._make = outlines, make

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.outlines:
            raise KeyError(name)
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self.outlines

    def __iter__(self) -> Iterator[str]:
        return iter(self.outlines)

    def __len__(self) -> int:
        return len(self.outlines)

    def flat(self, name: str, start: int, end: int) -> Tensor:
        return self[name].flatten()[start:end]

    def only(self, names: Iterable[str]) -> "Lazy":
        return Lazy({name: self.outlines[name] for name in names}, self._make)


def lazy(tensors: Mapping[str, Tensor]) -> Lazy:
    return tensors if isinstance(tensors, Lazy) else Lazy(tensors, lambda name: tensors[name].detach())


def outline(shape: Iterable[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def raw(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _checksum(tensors: Iterable[tuple[str, Tensor]], note: bytes) -> str:
    """They come in the order of their names."""
    digest = xxhash.xxh3_64(note)
    for name, tensor in tensors:
        digest.update(f"{name}{list(tensor.shape)}{tensor.dtype}".encode())
        digest.update(raw(tensor))
    return digest.hexdigest()


def save_tensors(path: Path, tensors: Mapping[str, Tensor], note: object) -> str:
    """One at a time, which safetensors' own writer cannot do. Returns the checksum."""
    encoded, entries, end = msgspec.json.encode(note), dict[str, Any](), 0
    # Wide types go first, so that each tensor is aligned.
    for name, one in sorted(lazy(tensors).outlines.items(), key=lambda item: (-item[1].itemsize, item[0])):
        entries[name] = {
            "dtype": DTYPE_NAMES[one.dtype],
            "shape": [*one.shape],
            "data_offsets": [end, end + one.nbytes],
        }
        end += one.nbytes

    def header(checksum: str) -> bytes:
        metadata = {"format": "pt", "kgdist": f"{checksum} {encoded.decode()}"}
        text = msgspec.json.encode({"__metadata__": metadata} | entries)
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    def written(name: str) -> tuple[str, Tensor]:
        file.seek(start + entries[name]["data_offsets"][0])
        file.write(raw(tensor := tensors[name].cpu()))
        return name, tensor

    start = len(header(_checksum((), encoded)))
    with whole_file(path) as file:
        checksum = _checksum(map(written, sorted(entries)), encoded)
        file.seek(0)
        file.write(header(checksum))
    return checksum


@contextmanager
def opened(path: Path, mapped: bool = False) -> Iterator[Any]:
    """What has been read of a `mapped` file stays in the process's memory."""
    if not path.is_file():
        raise KgdistError(f"{path} is missing")
    try:
        with safetensors.safe_open(path, "pt", backend="mmap" if mapped else "pread") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise KgdistError(f"{path} is damaged: {error}") from None


def head(file: Any) -> tuple[bytes, str]:
    """The note and the checksum."""
    checksum, _, note = (file.metadata() or {}).get("kgdist", "").partition(" ")
    return note.encode(), checksum


def recorded_checksum(path: Path) -> str:
    with opened(path) as file:
        return head(file)[1]


def _verified(file: Any, path: Path) -> tuple[bytes, str]:
    note, checksum = head(file)
    if _checksum(((name, file.get_tensor(name)) for name in sorted(file.keys())), note) != checksum:
        raise KgdistError(f"{path} is damaged: its checksum is not the recorded one")
    return note, checksum


def verified(path: Path) -> tuple[bytes, str]:
    """The note and the checksum, once every tensor has been checked against that."""
    with opened(path) as file:
        return _verified(file, path)


def load_tensors(path: Path) -> tuple[dict[str, Tensor], bytes, str]:
    """The tensors, the note and the checksum."""
    with opened(path, mapped=True) as file:  # opened once: a running job may replace its export at any time
        return {name: file.get_tensor(name) for name in file.keys()}, *_verified(file, path)  # noqa: SIM118 (no dict)
