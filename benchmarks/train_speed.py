"""Training at paper size: kgdist, the textbook model and OpenNMT-py, taking turns.

python -m benchmarks.train_speed --opennmt .venv-opennmt
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path
from statistics import fmean, median

from benchmarks.harness import (
    FP32,
    KGDIST,
    gains_by_bf16,
    hardware,
    log_rows,
    paper_size_data,
    take_turns,
    timed,
    token_rate,
    training,
)
from benchmarks.opennmt import OpenNMT
from kgdist.cli.request import columns
from kgdist.config import Mix
from kgdist.data.dataset import Dataset
from kgdist.data.streams import Stream
from kgdist.files import remove
from kgdist.settings import load_config

MIXES = {"nofacts": Mix("general", "nofacts"), "facts": Mix("grounded", "facts")}
VARIANTS = {"nofacts": "seq2seq", "facts": "facts"}


def kgdist_rate(data: Path, run: Path, steps: int, warm_up: int, task: str, *more: str) -> tuple[float, float, float]:
    """`kgdist train` as a user runs it: tokens a second, peak memory, and the share of time spent waiting for data."""
    remove(run)
    own = f"train.steps={steps}", f"train.log_every={warm_up // 2}", *more
    peak = timed(*KGDIST, *training(data, run, VARIANTS[task], *own)).peak_gb
    rows = [row for row in log_rows(run / "metrics.jsonl") if row["step"] > warm_up]
    remove(run)
    return token_rate(rows), peak, fmean(row["data_wait_share"] for row in rows)


def textbook_rate(data: Path, task: str, steps: int, warm_up: int, *pairs: str) -> float:
    """Dense fused Adam and clipping, in the precision that kgdist would take. Tokens a second after the warm-up."""
    import torch

    from benchmarks.textbook import Textbook
    from kgdist.cluster.device import choose_precision
    from kgdist.kernels.forms import DTYPES
    from kgdist.models.families import build_model

    config, dataset, device = (
        load_config(["paper"], pairs),
        Dataset(data),
        "cuda" if torch.cuda.is_available() else "cpu",
    )
    tuned = build_model(config.model, dataset.tokenizer, task == "facts")
    tuned.initialise(0)
    model = Textbook(tuned).to(device)
    del tuned
    optimizer, stream = torch.optim.Adam(model.parameters(), 0.001, fused=True), Stream(dataset, MIXES[task], 0)
    dtype = DTYPES[choose_precision(config.train.precision, torch.device(device), config.model.hidden_size)]
    for step in range(warm_up + steps):
        if step in (0, warm_up):
            torch.cpu.synchronize() if device == "cpu" else torch.cuda.synchronize()
            began, tokens = time.perf_counter(), 0
        examples = stream.read(step * config.train.batch_size, config.train.batch_size)
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = model(examples)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.train.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        tokens += len(examples.target.values) + len(examples)
    loss.item()
    return tokens / (time.perf_counter() - began)


def table(results: dict[str, list[tuple]]) -> str:
    """The first contestant on each kind of step is its baseline."""
    rows, baselines = [("steps: contestant", "target tokens/s", "turns", "ratio", "peak GB", "waiting for data")], {}
    for name, turns in results.items():
        rates, peaks, *waits = zip(*turns)
        ratio = median(rates) / baselines.setdefault(name.partition(":")[0], median(rates))
        each, waiting = " ".join(f"{rate:.0f}" for rate in rates), f"{max(waits[0]):.2%}" if waits else ""
        rows.append((name, f"{median(rates):.0f}", each, f"{ratio:.2f}", f"{max(peaks):.1f}", waiting))
    return columns(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--opennmt", type=Path, help="an environment with OpenNMT-py")
    parser.add_argument("--steps", type=int, default=5, help="timed steps a turn")
    parser.add_argument("--warm-up", type=int, default=2, help="at least 2")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--tasks", nargs="+", choices=MIXES, default=list(MIXES))
    parser.add_argument("--textbook", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    data, warm_up, steps = paper_size_data(options.work), options.warm_up, options.steps + options.warm_up
    if options.textbook:
        return print(textbook_rate(data, options.textbook[0], options.steps, warm_up, *options.textbook[1:]))

    def textbook(task: str, *pairs: str) -> tuple[float, float]:
        child = timed(sys.executable, "-m", __spec__.name, *sys.argv[1:], "--textbook", task, *pairs)
        return float(child.output.split()[-1]), child.peak_gb

    ours, contestants = partial(kgdist_rate, data, options.work / "run", steps, warm_up), {}
    option = "train.softmax_samples=4096"
    like_peer = [FP32] if gains_by_bf16() else []
    for task in options.tasks:
        if options.opennmt and task == "nofacts":
            peer = OpenNMT(options.opennmt, Dataset(data), options.work)
            contestants[f"{task}: OpenNMT-py"] = partial(peer.train, steps, warm_up)
            contestants[f"{task}: OpenNMT-py, without huge pages"] = partial(peer.train, steps, warm_up, False)
        else:
            contestants[f"{task}: textbook"] = partial(textbook, task, *like_peer)
        contestants[f"{task}: kgdist"] = partial(ours, task, *like_peer)
        contestants[f"{task}: kgdist, dense Adam"] = partial(ours, task, "train.optimizer=adam", *like_peer)
        contestants[f"{task}: kgdist, {option}"] = partial(ours, task, option, *like_peer)
        if like_peer:
            contestants[f"{task}, bf16: textbook"] = partial(textbook, task)
            contestants[f"{task}, bf16: kgdist"] = partial(ours, task)
    return print(hardware(), table(take_turns(contestants, options.rounds)), sep="\n")


if __name__ == "__main__":
    main()
