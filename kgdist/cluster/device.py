"""The device, threads and arithmetic that a rank works with."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic

from kgdist.cluster.identity import Identity, granted_gpus, may_have_own_gpu
from kgdist.errors import KgdistError

_M_MMAP_THRESHOLD = -3  # from malloc.h
_CPU_BF16_MIN_WIDTH = 512  # narrower products are bound by overhead, and casting only adds to it


def too_few_gpus(ranks: int, gpus: int) -> KgdistError:
    return KgdistError(
        f"{ranks} ranks on one node share {gpus} GPU{'s' * (gpus > 1)}; start one rank per GPU, or --set device=cpu"
    )


def _unusable(cause: str) -> KgdistError:
    return KgdistError(
        f"{cause}. Install a torch that suits this node: its CUDA 13 build needs driver 580 and a Turing card or "
        "later, and its CUDA 12.6 build (cu126) serves older drivers and Volta; `make setup TORCH_INDEX=URL` takes "
        "that build's index. To work on CPUs, --set device=cpu"
    )


def _require_kernels(device: torch.device) -> None:
    """Machine code runs on later cards of its generation, and PTX on all later ones."""
    card, built = torch.cuda.get_device_capability(device), torch.cuda.get_arch_list()
    for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(built)):
        if divmod(int(number), 10) <= card and (kind == "compute" or int(number) // 10 == card[0]):
            return
    if built and not torch.version.hip:
        raise _unusable(f"torch {torch.__version__} has no kernels for this GPU, sm_{card[0]}{card[1]}")


def claim_device(me: Identity, wanted: str = "auto") -> torch.device:
    """Take this rank's GPU, or its share of the cores: left alone, every rank would take them all."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(me.cores, torch.get_num_threads()))
    if wanted == "cpu" or not torch.cuda.is_available():
        if wanted != "cpu" and granted_gpus():
            build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
            raise _unusable(f"this job was given GPUs, but torch {torch.__version__}, which {build}, cannot use them")
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if gpus < me.local_size and not (gpus == 1 and may_have_own_gpu(me)):
        raise too_few_gpus(me.local_size, gpus)
    device = torch.device("cuda", me.local_rank % gpus)  # with --gpus-per-task, each rank sees only its own
    _require_kernels(device)
    torch.cuda.set_device(device)
    return device


def return_freed_memory() -> None:
    """From now on, as soon as it is free. glibc would keep what tensors of up to 32 MB leave between the others."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def choose_precision(asked: str, device: torch.device, hidden_size: int, fits_fp16: bool = True) -> str:
    """`auto` is mixed precision where the hardware has units for it; emulated bf16 is slower than fp32."""
    if asked != "auto":
        return asked
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        return "bf16" if major >= 8 else "fp16" if major == 7 and fits_fp16 else "fp32"
    native = torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native and hidden_size >= _CPU_BF16_MIN_WIDTH else "fp32"


@contextmanager
def deterministic() -> Iterator[None]:
    """Sums in a fixed order, on a GPU too. Enter it before the process's first product."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    options: Any = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), options.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    options.fill_uninitialized_memory = False  # nothing reads it, and filling it is slow
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        options.fill_uninitialized_memory = before[1]
