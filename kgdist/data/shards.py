"""WebDataset tars whose samples are blocks of examples, and the index that finds and checks each block."""

import io
import tarfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash

from kgdist.data.examples import Examples
from kgdist.errors import KgdistError
from kgdist.files import whole_file

BLOCK_EXAMPLES = 512
BLOCK = np.dtype([("shard", "<i4"), ("offset", "<i8"), ("examples", "<i4"), ("facts", "<i4"), ("checksum", "<u8")])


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


def read_block(path: Path, entry: np.void) -> Examples:
    # The file is passed open because webdataset would read its name as a URL.
    from webdataset.tariterators import tar_file_iterator

    try:
        with path.open("rb") as file:
            file.seek(int(entry["offset"]))
            content = next(tar_file_iterator(file))["data"]
    except OSError as error:
        raise KgdistError(f"cannot read the shard {path}: {error.strerror}") from None
    except (tarfile.TarError, StopIteration):
        content = b""
    if xxhash.xxh3_64_intdigest(content) != entry["checksum"]:
        raise KgdistError(f"the shard {path} is damaged near byte {entry['offset']}; copy or prepare it again")
    return Examples.from_arrays(np.load(io.BytesIO(content), allow_pickle=False))
