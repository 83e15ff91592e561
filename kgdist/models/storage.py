"""Named tensors and a JSON note in one safetensors file, with a checksum over both. Loading runs no code."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from kgdist.errors import KgdistError
from kgdist.files import staged


def _checksum(tensors: Mapping[str, Tensor], note: bytes) -> str:
    digest = xxhash.xxh3_64(note)
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}{tensor.dtype}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save_tensors(path: Path, tensors: Mapping[str, Tensor], note: object) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    encoded = msgspec.json.encode(note)
    with staged(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode
        try:
            safetensors.torch.save_file(
                on_host, scratch, {"kgdist": f"{_checksum(on_host, encoded)} {encoded.decode()}"}
            )
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        scratch.chmod(mode)  # safetensors may write through a private temporary file


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise KgdistError(f"{path} is missing")
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise KgdistError(f"{path} is damaged: {error}") from None


def _metadata(file: Any) -> tuple[str, str]:
    checksum, _, note = (file.metadata() or {}).get("kgdist", "").partition(" ")
    return checksum, note


def recorded_checksum(path: Path) -> str:
    with _opened(path) as file:
        return _metadata(file)[0]


def load_tensors(path: Path, verify: bool = True, prefix: str = "") -> tuple[dict[str, Tensor], bytes, str]:
    """The tensors whose names start with `prefix`, without it; the note; and the checksum."""
    with _opened(path) as file:  # opened once: a running job may replace its export at any time
        checksum, note = _metadata(file)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    if verify and _checksum(tensors, note.encode()) != checksum:
        raise KgdistError(f"{path} is damaged: its checksum is not the recorded one")
    wanted = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    return wanted, note.encode(), checksum
