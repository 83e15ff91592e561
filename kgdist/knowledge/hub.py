"""How anything from the Hugging Face hub is loaded: only safetensors, and none of a model's own code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from kgdist.cluster.identity import identify
from kgdist.errors import KgdistError, first_line

NO_CODE: dict[str, Any] = {"trust_remote_code": False}
SAFE_WEIGHTS: dict[str, Any] = NO_CODE | {"use_safetensors": True, "dtype": "float32"}


@contextmanager
def loading(key: str, name: str | Path) -> Iterator[None]:
    """Without transformers' progress bars and advice, and with its errors as one message that names the setting."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (KgdistError, MemoryError):
        raise
    except Exception as error:  # the hub's, the network's or the loader's
        cause = "it needs code of its own, which kgdist never runs" if "trust_remote_code" in str(error) else ""
        raise KgdistError(f"{key}: cannot load {name} ({cause or first_line(error)})") from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def helper_device(wanted: str) -> str:
    """Where a small model runs. `auto` is this task's GPU, which tasks may share, or else the CPU."""
    if wanted != "auto":
        return wanted
    return f"cuda:{identify().local_rank % torch.cuda.device_count()}" if torch.cuda.is_available() else "cpu"
