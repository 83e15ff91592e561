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
from kgdist.cluster.group import Group
from kgdist.cluster.identity import Identity
from kgdist.config import load_config
from kgdist.data.dataset import Dataset
from kgdist.files import remove
from kgdist.models.network import ConversationModel
from kgdist.training import loader
from kgdist.training.exchange import crowded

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


def counted(dataset: Dataset, model: ConversationModel, ranks: int, batch: int, variant: str, samples: int) -> float:
    """The bytes that a rank sends in the first step, from the rows that the ranks' shares really touch."""
    own = [f"train.batch_size={batch}", f"train.accumulation={ranks}", f"train.softmax_samples={samples}"]
    config, alone = load_config(["paper"], own), Group(Identity(), torch.device("cpu"), None)
    shares = next(loader.steps(dataset, config.variants[variant], config, alone, 0)).batches
    ring, parameters = 2 * (ranks - 1) / ranks, dict(model.named_parameters())
    tables = {"source_table": "source", "target_table": "inputs", "facts_encoder.A": "bags", "facts_encoder.C": "bags"}
    total = 0.0
    for name, parameter in parameters.items():
        if name == "output_weight" and samples:
            total += ring * len(shares[0].candidates.ids) * parameter[0].nbytes
        elif name not in tables:
            total += ring * parameter.nbytes
        elif getattr(shares[0], tables[name]):
            rows = [len(getattr(share, tables[name]).types) for share in shares]
            gathered = (ranks - 1) * max(rows) * (parameter[0].nbytes + 8)  # padded to the most, with an index each
            total += ring * parameter.nbytes if crowded(sum(rows), len(parameter)) else gathered
    return total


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
        model = ConversationModel(load_config(["paper"]).model, dataset.manifest.vocabulary, reads_facts=True)
    rows = [("MB sent: ranks", "global batch", "dense DDP", "NOFACTS", "FACTS", "NOFACTS, sampled", "FACTS, sampled")]
    for ranks, batch in ((2, 2 * BATCH), (8, 8 * BATCH), (64, 64 * BATCH), (64, BATCH)):
        dense = 2 * (ranks - 1) / ranks * sum(parameter.nbytes for parameter in model.parameters())
        ours = [counted(dataset, model, ranks, batch, name, n) for n in (0, 4096) for name in VARIANTS.values()]
        rows.append((ranks, batch, *(f"{count / 1e6:.0f}" for count in (dense, *ours))))
    print(columns(rows))


if __name__ == "__main__":
    main()
