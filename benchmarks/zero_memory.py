"""A rank's memory while it fine-tunes a backbone on a CPU: one rank at ZeRO stage 0, against two at stage 3.

python -m benchmarks.zero_memory

"State" is every tensor that Python can reach, with its gradient, at the fullest moment of the optimizer's step. The
other columns are the process's peak resident memory in each phase, with about 0.5 GB of libraries.
"""

import argparse
import gc
import json
import re
import socket
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import FP32, KGDIST, flags, hardware, log_rows, settings, timed, training
from kgdist.cli import main as cli
from kgdist.cli.request import columns
from kgdist.cluster.identity import identify
from kgdist.files import remove
from kgdist.preparing.toy import write_toy_corpus
from kgdist.training import trainer
from kgdist.training.engines.optimizer import Optimizer
from kgdist.training.engines.protocol import Engine
from kgdist.training.run.state import RunState

MOST = 0.6
PHASES = {
    "loading": (trainer, "build_trainer"),
    "steps": (Engine, "train_on"),
    "validation": (trainer.Trainer, "_validate"),
    "saving": (RunState, "save"),
}
SHORT = "train.steps=2", "train.batch_size=2", "train.log_every=1", "train.validation_rows=2", "device=cpu"


def reachable_bytes() -> int:
    tensors = [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor)]
    tensors += [one.grad for one in tensors if one.is_leaf and one.grad is not None]
    storages = (one.untyped_storage() for one in tensors if one.layout == torch.strided and not one.is_meta)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measured_rank(folder: Path, arguments: list[str]) -> None:
    """`kgdist`, which leaves its figures in the folder."""
    figures: dict[str, int] = defaultdict(int)

    def watch(name: str, owner: Any, attribute: str, measure: Callable[[], int]) -> None:
        work = getattr(owner, attribute)

        def watched(*given: Any) -> Any:
            if measure is peak_resident_bytes:
                Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
            result = work(*given)
            figures[name] = max(figures[name], measure())
            (folder / f"rank-{identify().rank}.json").write_text(json.dumps(figures))
            return result

        setattr(owner, attribute, watched)

    watch("state", Optimizer, "_move", reachable_bytes)
    for name, (owner, attribute) in PHASES.items():
        watch(name, owner, attribute, peak_resident_bytes)
    cli.main(arguments)


def measured(work: Path, ranks: int, stage: int, *pairs: str) -> tuple[dict[str, float], list[float]]:
    """The gigabytes of the fullest rank, and the losses."""
    (zero := work / "zero.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = "torch.distributed.run", "--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", port
    command = training(work / "data", work / "run", "facts", *SHORT, FP32, *pairs, recipe="pretrained")
    timed(sys.executable, "-m", *launcher, "-m", __spec__.name, "rank", work, *command, "--deepspeed_config", zero)
    by_rank = [json.loads((work / f"rank-{rank}.json").read_text()) for rank in range(ranks)]
    losses = [row["loss"] for row in log_rows(work / "run/metrics.jsonl")]
    remove(work / "run")
    return {name: max(own[name] for own in by_rank) / 1e9 for name in ("state", *PHASES)}, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--lora-rank", type=int, default=0)
    options = parser.parse_args()
    own = f"model.backbone={options.backbone}", f"model.lora_rank={options.lora_rank}"
    with tempfile.TemporaryDirectory() as folder:
        work, few = Path(folder), ("knowledge.retriever=lexical", "knowledge.top_k=1", "holdout.rows=2")
        inputs = flags(write_toy_corpus(work / "corpus", venues=100))
        timed(*KGDIST, "prepare", *inputs, "--out", work / "data", "--config", "pretrained", *settings(*own, *few))
        results = {f"stage {s}, {r} rank{'s' * (r > 1)}": measured(work, r, s, *own) for r, s in ((1, 0), (2, 3))}
    rows = [
        [name, *(f"{value:.2f}" for value in sizes.values()), " ".join(f"{loss:.5f}" for loss in losses)]
        for name, (sizes, losses) in results.items()
    ]
    print(f"{options.backbone}; {hardware()}; GB", columns([["", "state", *PHASES, "losses"], *rows]), sep="\n")
    alone, sharded = (sizes["state"] for sizes, _ in results.values())
    print(f"a rank at stage 3 holds {sharded / alone:.1%} of one rank's state")
    if sharded > MOST * alone and not options.lora_rank:
        sys.exit(f"that is over {MOST:.0%}")


if __name__ == "__main__":
    measured_rank(Path(sys.argv[2]), sys.argv[3:]) if sys.argv[1:2] == ["rank"] else main()
