"""The device, threads and arithmetic that a rank works with."""

import os

import torch

from kgdist.cluster.identity import Identity
from kgdist.errors import KgdistError

_CPU_BF16_MIN_WIDTH = 512  # narrower products are bound by overhead, and casting only adds to it


def claim_device(me: Identity) -> torch.device:
    """Take this rank's GPU, or its share of the cores: left alone, every rank would take them all."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(me.cores, torch.get_num_threads()))
    if not torch.cuda.is_available():
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if 1 < gpus < me.local_size:
        raise KgdistError(f"{me.local_size} ranks on this node share {gpus} GPUs; start one rank per GPU")
    device = torch.device("cuda", me.local_rank % gpus)  # with --gpus-per-task, each rank sees only its own
    torch.cuda.set_device(device)
    return device


def choose_precision(asked: str, device: torch.device, hidden_size: int) -> str:
    """`auto` is mixed precision where the hardware has units for it; emulated bf16 is slower than fp32."""
    if asked != "auto":
        return asked
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    native = torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native and hidden_size >= _CPU_BF16_MIN_WIDTH else "fp32"
