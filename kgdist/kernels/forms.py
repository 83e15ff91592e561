"""Which form of a kernel runs: the plain one in library calls, the one tuned for CPUs, or the Triton one."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

import torch
from torch import Tensor

Form = Literal["plain", "cpu", "triton"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_chosen: ContextVar[Form | None] = ContextVar("form", default=None)
_tf32_lock = threading.Lock()
_tf32_before: list[tuple[bool, bool]] = []  # an entry for each open block; the first has the process's own flags


def form_on(device: torch.device) -> Form:
    """Triton is never the default: its callers first check that it works on this machine."""
    return _chosen.get() or ("cpu" if device.type == "cpu" else "plain")


def can_try_triton(device: torch.device) -> bool:
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


@contextmanager
def using(form: Form | None) -> Iterator[None]:
    """Choose the form within this thread; None leaves it to the device."""
    token = _chosen.set(form)
    try:
        yield
    finally:
        _chosen.reset(token)


def product_dtype(device: torch.device) -> torch.dtype:
    """The type in which autocast runs products."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


def product_fp32(left: Tensor, right: Tensor) -> Tensor:
    half_on_gpu = left.is_cuda and left.dtype != torch.float32
    return torch.mm(left, right, out_dtype=torch.float32) if half_on_gpu else left.float() @ right.float()


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """On a GPU, cuDNN's fp32 is otherwise TF32, and a score then moves with the rest of its batch.

    The flags are the whole process's, so they come back only when the last thread leaves.
    """
    if device.type != "cuda":
        yield
        return
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    with _tf32_lock:
        _tf32_before.append((cudnn.allow_tf32, matmul.allow_tf32))
        cudnn.allow_tf32 = matmul.allow_tf32 = False
    try:
        yield
    finally:
        with _tf32_lock:
            cudnn.allow_tf32, matmul.allow_tf32 = _tf32_before.pop()
