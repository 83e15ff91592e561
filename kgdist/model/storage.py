"""Named tensors and a JSON note in one safetensors file, with a checksum over both. Loading runs no code."""

from collections.abc import Mapping
from pathlib import Path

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


def load_tensors(path: Path, verify: bool = True, prefix: str = "") -> tuple[dict[str, Tensor], bytes, str]:
    """The tensors whose names start with `prefix`, without it; the note; and the checksum."""
    if not path.is_file():
        raise KgdistError(f"{path} is missing")
    try:
        with safetensors.safe_open(path, "pt") as file:
            checksum, _, note = (file.metadata() or {}).get("kgdist", "").partition(" ")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except safetensors.SafetensorError as error:
        raise KgdistError(f"{path} is damaged: {error}") from None
    if verify and _checksum(tensors, note.encode()) != checksum:
        raise KgdistError(f"{path} is damaged: its checksum is not the recorded one")
    wanted = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    return wanted, note.encode(), checksum
