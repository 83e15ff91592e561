"""Training at paper size: kgdist, the textbook model and OpenNMT-py, taking turns.

python -m benchmarks.train_speed --opennmt .venv-opennmt
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median

from benchmarks.harness import KGDIST, hardware, paper_size_data, settings, timed
from benchmarks.opennmt import OpenNMT
from kgdist.cli.request import columns
from kgdist.config import Mix, load_config
from kgdist.data.dataset import Dataset
from kgdist.data.streams import Stream
from kgdist.files import remove

WARM_UP = 2
MIXES = {"nofacts": Mix("general", "nofacts"), "facts": Mix("grounded", "facts")}


def kgdist_rate(data: Path, run: Path, task: str, steps: int, *more: str) -> tuple[float, float, float]:
    """`kgdist train` as a user runs it: tokens a second, peak memory, and the share of time spent waiting for data."""
    variant = {"nofacts": "seq2seq", "facts": "facts"}[task]
    own = settings(f"train.steps={steps}", "train.log_every=1", *more)
    peak = timed(
        *KGDIST, "train", "--config", "paper", "--data", data, "--out", run, "--variant", variant, "--overwrite", *own
    ).peak_gb
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()][WARM_UP:]
    remove(run)
    seconds = sum(row["tokens"] / row["tokens_per_second"] for row in rows)
    return sum(row["tokens"] for row in rows) / seconds, peak, fmean(row["data_wait_share"] for row in rows)


def run_textbook(data: Path, task: str, steps: int) -> None:
    """Dense fused Adam and clipping; on a GPU, cuDNN and bf16 autocast. Prints tokens a second."""
    import torch

    from benchmarks.textbook import Textbook
    from kgdist.model.network import ConversationModel

    config, dataset, device = load_config(["paper"]), Dataset(data), "cuda" if torch.cuda.is_available() else "cpu"
    tuned = ConversationModel(config.model, dataset.manifest.vocabulary, task == "facts")
    tuned.initialise(0)
    model = Textbook(tuned).to(device)
    del tuned
    optimizer, stream = torch.optim.Adam(model.parameters(), 0.001, fused=True), Stream(dataset, MIXES[task], 0)
    for step in range(steps):
        if step in (0, WARM_UP):
            torch.cpu.synchronize() if device == "cpu" else torch.cuda.synchronize()
            began, tokens = time.perf_counter(), 0
        examples = stream.read(step * config.train.batch_size, config.train.batch_size)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(examples)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.train.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        tokens += len(examples.target.values) + len(examples)
    loss.item()
    print(tokens / (time.perf_counter() - began))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--opennmt", type=Path, help="an environment with OpenNMT-py")
    parser.add_argument("--steps", type=int, default=5, help="timed steps a turn")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", nargs="+", default=[""], help="contestants whose names hold one of these")
    parser.add_argument("--textbook", choices=MIXES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    data, steps, run = paper_size_data(options.work), options.steps + WARM_UP, options.work / "run"
    if options.textbook:
        return run_textbook(data, options.textbook, steps)

    def textbook_rate(task: str) -> tuple[float, float]:
        child = timed(
            sys.executable, "-m", __spec__.name, "--work", options.work, "--steps", options.steps, "--textbook", task
        )
        return float(child.output.split()[-1]), child.peak_gb

    contestants = {}
    if options.opennmt:
        peer = OpenNMT(options.opennmt, Dataset(data), options.work)
        contestants["nofacts: OpenNMT-py"] = lambda: peer.train(steps, WARM_UP)
    else:
        contestants["nofacts: textbook"] = lambda: textbook_rate("nofacts")
    contestants |= {
        "nofacts: kgdist": lambda: kgdist_rate(data, run, "nofacts", steps),
        "nofacts: kgdist, sampled softmax": lambda: kgdist_rate(
            data, run, "nofacts", steps, "train.softmax_samples=4096"
        ),
        "facts: textbook": lambda: textbook_rate("facts"),
        "facts: kgdist": lambda: kgdist_rate(data, run, "facts", steps),
    }
    results = defaultdict(list)
    for _ in range(options.rounds):
        for name in (name for name in contestants if any(word in name for word in options.only)):
            results[name].append(contestants[name]())
            print(name, results[name][-1], file=sys.stderr)

    rates = {name: median(turn[0] for turn in turns) for name, turns in results.items()}
    baselines = [name for name in rates if "kgdist" not in name]
    rows = [("steps: contestant", "target tokens/s", "turns", "ratio", "peak GB", "waiting for data")]
    for name, turns in results.items():
        baseline = next((other for other in baselines if other.split(":")[0] == name.split(":")[0]), name)
        each, waiting = " ".join(f"{turn[0]:.0f}" for turn in turns), "".join(f"{share:.2%}" for share in turns[-1][2:])
        rows.append(
            (
                name,
                f"{rates[name]:.0f}",
                each,
                f"{rates[name] / rates[baseline]:.2f}",
                f"{max(t[1] for t in turns):.1f}",
                waiting,
            )
        )
    print(hardware(), columns(rows), sep="\n")
    return None


if __name__ == "__main__":
    main()
