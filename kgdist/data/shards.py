"""WebDataset tars whose samples are blocks of examples, and the index that finds and checks each block."""

import io
import re
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from kgdist.data.examples import Examples
from kgdist.errors import KgdistError
from kgdist.files import whole_file

BLOCK_EXAMPLES = 512
BLOCK = np.dtype([("shard", "<i4"), ("offset", "<i8"), ("examples", "<i4"), ("facts", "<i4"), ("checksum", "<u8")])
_LARGEST_BLOCK = 2**31 - 4096  # bytes; what one read gives
_TAR_SIZE = slice(124, 136)  # of a member's header
_NPZ_MEMBER = re.compile(  # a zip entry's header, and then a .npy file's
    rb"PK\x03\x04.{26}(?P<name>\w+)\.npy.{0,64}?\x93NUMPY\x01\x00.."
    rb"\{'descr': '(?P<dtype>[<>|][iu]\d)', 'fortran_order': False, 'shape': \((?P<length>\d+),\), \} *\n",
    re.DOTALL,
)


def write_shard(path: Path, number: int, blocks: Iterable[Examples]) -> np.ndarray:
    """Write one tar and return its rows of the index."""
    from webdataset import TarWriter

    index = []
    with whole_file(path) as file, TarWriter(file, encoder=False, mtime=0, format=tarfile.USTAR_FORMAT) as tar:
        for count, block in enumerate(blocks):
            buffer = io.BytesIO()
            np.savez(buffer, **block.arrays())  # type: ignore[arg-type]
            content = buffer.getvalue()
            index.append(
                (number, tar.tarstream.offset, len(block), len(block.facts), xxhash.xxh3_64_intdigest(content))
            )
            tar.write({"__key__": f"{number:05d}-{count:06d}", "npz": content})
    return np.array(index, BLOCK)


def _arrays(npz: bytes) -> dict[str, np.ndarray]:
    """Views of the flat arrays that `np.savez` stored. `np.load` is too slow for a step that reads 16 blocks."""
    arrays, offset = {}, 0
    while member := _NPZ_MEMBER.match(npz, offset):
        array = np.frombuffer(npz, member["dtype"].decode(), int(member["length"]), member.end())
        arrays[member["name"].decode()], offset = array, member.end() + array.nbytes
    return arrays


def block_in(file: Any, entry: np.void) -> Examples | None:
    """The block in the tar member at the file's position, or None if it is damaged."""
    try:
        size = int(file.read(tarfile.BLOCKSIZE)[_TAR_SIZE].strip(b"\0 "), 8)
    except ValueError:
        return None
    content = file.read(min(abs(size), _LARGEST_BLOCK))
    return Examples.from_arrays(_arrays(content)) if xxhash.xxh3_64_intdigest(content) == entry["checksum"] else None


def read_block(path: Path, entry: np.void) -> Examples:
    """Straight from where the index says that its tar member lies."""
    try:
        with path.open("rb", buffering=0) as file:
            file.seek(int(entry["offset"]))
            examples = block_in(file, entry)
    except OSError as error:
        raise KgdistError(f"cannot read the shard {path}: {error.strerror}") from None
    if examples is None:
        raise KgdistError(f"the shard {path} is damaged near byte {entry['offset']}; copy or prepare it again")
    return examples
