"""How the Triton GRU's work is cut up, so that a slice of the recurrent weight fits each program's shared memory."""

import functools
from dataclasses import dataclass
from typing import Any

import torch


class DoesNotFit(RuntimeError):
    pass


@dataclass(frozen=True)
class Tiling:
    """A program owns `units` hidden units of `rows` sequences."""

    rows: int = 16
    units: int = 32
    warps: int = 4


def padded_width(width: int) -> int:
    """Triton's blocks are powers of two, and its products need 16."""
    return max(16, 1 << (width - 1).bit_length())


def choose_tiling(width: int, shared_bytes: int, processors: int) -> Tiling:
    """For half precision, on a card with so much shared memory for a program and so many multiprocessors."""
    for tiling in (Tiling(), Tiling(units=16)) if width <= 512 else (Tiling(units=16),):
        needed = 2 * padded_width(width) * (3 * tiling.units + tiling.rows)  # three gates' weights, and the states
        if needed <= shared_bytes and width <= processors * tiling.units:  # programs that wait must all be on the chip
            return tiling
    raise DoesNotFit(
        f"a GRU of width {width} does not fit this GPU's {processors} multiprocessors "
        f"with {shared_bytes >> 10} KiB of shared memory each"
    )


@functools.cache
def tiling_on(device: torch.device, width: int) -> Tiling:
    if device.type == "cpu":  # Triton's interpreter
        return Tiling(units=16)
    card: Any = torch.cuda.get_device_properties(device)
    return choose_tiling(width, card.shared_memory_per_block_optin, card.multi_processor_count)
