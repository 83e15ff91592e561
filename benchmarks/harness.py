"""What the benchmarks share: timed child processes, and the paper-size data."""

import json
import os
import platform
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.workload import Language, write_corpus
from kgdist.data.dataset import MANIFEST
from kgdist.settings import load_config

KGDIST = (sys.executable, "-m", "kgdist")
# The `kgdist` command asks torch for huge pages, which spares it page faults. The other contestants get them too.
ENV = os.environ | {"THP_MEM_ALLOC_ENABLE": "1"}
FP32 = "train.precision=fp32"  # all that OpenNMT-py has on a CPU, where kgdist's default may be bf16


@dataclass(frozen=True)
class Timed:
    seconds: float
    peak_gb: float  # of the largest process
    output: str


def timed(*command: object, **env: str) -> Timed:
    began = time.perf_counter()
    arguments = list(map(str, command))
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=ENV | env
    ) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{' '.join(arguments)} failed:\n{output[-3000:]}")
    return Timed(time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9, output)


def flags(inputs: dict[str, list[str]]) -> list[str]:
    return [word for name, paths in inputs.items() for word in (f"--{name}", *paths)]


def settings(*pairs: str) -> list[str]:
    return [word for pair in pairs for word in ("--set", pair)]


def training(data: Path, run: Path, variant: str, *pairs: str, recipe: str = "paper") -> list[object]:
    """The arguments of `kgdist` that train a run."""
    return ["train", "--config", recipe, "--data", data, "--out", run, "--variant", variant, *settings(*pairs)]


def log_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def step_seconds(rows: Iterable[dict]) -> float:
    """What these rows of `metrics.jsonl` took, without validation and saves, if every step is logged."""
    return sum(row["tokens"] / row["tokens_per_second"] for row in rows)


def token_rate(rows: list[dict]) -> float:
    return sum(row["tokens"] for row in rows) / step_seconds(rows)


def take_turns(contestants: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list]:
    """A machine's speed wanders, so each round runs every contestant once."""
    results = defaultdict(list)
    for _ in range(rounds):
        for name, contestant in contestants.items():
            results[name].append(contestant())
            print(name, results[name][-1], file=sys.stderr)
    return results


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {len(os.sched_getaffinity(0))} cores"


def gains_by_bf16() -> bool:
    """Whether this is a CPU on which the paper's model trains in bf16 by default."""
    import torch

    from kgdist.cluster.device import choose_precision

    width = load_config(["paper"]).model.hidden_size
    return not torch.cuda.is_available() and choose_precision("auto", torch.device("cpu"), width) == "bf16"


def paper_size_data(work: Path, held_out: int = 64, recipe: str = "paper") -> Path:
    """A vocabulary of 50,000 words; about 27 source and 14 target tokens; ten facts on grounded rows."""
    data = work / "data"
    if not (data / MANIFEST).exists():
        inputs = write_corpus(work / "corpus", Language(60_000), 120_000, 10_000, 10_000, words=(13, 13))
        timed(
            *KGDIST, "prepare", *flags(inputs), "--out", data, "--config", recipe, *settings(f"holdout.rows={held_out}")
        )
    return data
