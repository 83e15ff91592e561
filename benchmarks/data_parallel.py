"""Data parallel at paper size: two ranks of one core against one, and the bytes that a rank sends in a step.

python -m benchmarks.data_parallel
"""

import argparse
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch

from benchmarks.harness import ENV, FP32, hardware, log_rows, paper_size_data, take_turns, token_rate, training
from benchmarks.train_speed import VARIANTS
from kgdist.cli.request import columns
from kgdist.data.dataset import Dataset
from kgdist.data.streams import Stream
from kgdist.files import remove
from kgdist.models.families import build_model
from kgdist.models.protocol import Model
from kgdist.settings import load_config
from kgdist.training.batches.sampler import BatchSampler
from kgdist.training.engines.recurrent.layout import lay_out

BATCH, WARM_UP = 128, 2  # the batch is of one rank


def measured(data: Path, run: Path, steps: int, variant: str, ranks: int) -> tuple[float, float]:
    """Target tokens a second, and the bytes of a rank's step by the loopback interface's counter."""
    remove(run)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = ["torch.distributed.run", "--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", port]
    own = f"train.steps={steps}", f"train.batch_size={BATCH * ranks}", "train.log_every=1", FP32
    command = [sys.executable, "-m", *launcher, "-m", "kgdist", *training(data, run, variant, *own)]
    sent, log = {}, run / "metrics.jsonl"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=ENV | {"OMP_NUM_THREADS": "1"}, **quiet) as job:
        while job.poll() is None:
            if log.exists() and (step := log.read_bytes().count(b"\n")) not in sent:
                sent[step] = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
            time.sleep(0.05)
    if job.returncode:
        raise SystemExit("training failed")
    rate = token_rate(log_rows(log)[WARM_UP:])
    remove(run)
    return rate, (sent[steps] - sent[WARM_UP]) / (steps - WARM_UP) / ranks


def counted(dataset: Dataset, model: Model, ranks: int, batch: int, variant: str, samples: int) -> float:
    """The bytes that a rank sends round a ring in the first step, from the rows that the global batch really names."""
    config = load_config(["paper"], [f"train.batch_size={batch}", f"train.softmax_samples={samples}"])
    streams = [Stream(dataset, mix, 0) for mix in config.variants[variant].mix]
    step = next(BatchSampler(streams, config.train, 0, 0, ranks).steps(0))
    rows = lay_out(model, step, longest_first=False)[0].global_rows
    sizes = (
        len(rows[name]) * parameter[0].nbytes if name in rows else parameter.nbytes
        for name, parameter in model.named_parameters()
        if step.grounded or not name.startswith("facts_encoder")
    )
    return 2 * (ranks - 1) / ranks * sum(sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--steps", type=int, default=4, help="timed steps a turn")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    data = paper_size_data(options.work)
    job = partial(measured, data, options.work / "run", options.steps + WARM_UP)
    results = take_turns(
        {f"{task}: {ranks}": partial(job, variant, ranks) for task, variant in VARIANTS.items() for ranks in (1, 2)},
        options.rounds,
    )
    rows = [("steps: ranks", "target tokens/s", "turns", "ratio", "MB sent")]
    for name, turns in results.items():
        rates, sent = zip(*turns)
        ratio = median(rates) / median(rate for rate, _ in results[name[:-1] + "1"])
        each = " ".join(f"{rate:.0f}" for rate in rates)
        rows.append((name, f"{median(rates):.0f}", each, f"{ratio:.2f}", f"{median(sent) / 1e6:.0f}"))
    print(hardware(), columns(rows), sep="\n")

    dataset = Dataset(data)
    with torch.device("meta"):
        model = build_model(load_config(["paper"]).model, dataset.tokenizer, reads_facts=True)
    rows = [("MB sent: ranks", "global batch", "dense DDP", "NOFACTS", "FACTS", "NOFACTS, sampled", "FACTS, sampled")]
    for ranks, batch in ((2, 2 * BATCH), (8, 8 * BATCH), (64, 64 * BATCH), (64, BATCH)):
        dense = 2 * (ranks - 1) / ranks * sum(parameter.nbytes for parameter in model.parameters())
        ours = [counted(dataset, model, ranks, batch, name, n) for n in (0, 4096) for name in VARIANTS.values()]
        rows.append((ranks, batch, *(f"{count / 1e6:.0f}" for count in (dense, *ours))))
    print(columns(rows))


if __name__ == "__main__":
    main()
