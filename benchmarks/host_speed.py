"""The host's part of a step on the tuned path: reading, laying out and packing one rank's micro-batch, on one core.

python -m benchmarks.host_speed
"""

import argparse
import itertools
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks.harness import hardware, paper_size_data
from benchmarks.train_speed import MIXES
from kgdist.cli.request import columns
from kgdist.data.dataset import Dataset
from kgdist.data.streams import Stream
from kgdist.models.families import build_model
from kgdist.settings import load_config
from kgdist.training.batches.augmentation import Augmenter
from kgdist.training.batches.sampler import BatchSampler
from kgdist.training.engines.recurrent.capacities import Capacities

SIZES = {(128, 1): 256, (1024, 8): 64, (8192, 64): 32}  # (global batch, ranks): steps, over several windows of blocks


def measure(dataset: Dataset, copy: bool, task: str, batch: int, ranks: int) -> tuple[float, int]:
    """Milliseconds a step, the median of five rounds; and how many shapes those steps took."""
    config = load_config(["paper"], [f"model.copy={copy}", f"train.batch_size={batch}"])
    with torch.device("meta"):
        model = build_model(config.model, dataset.tokenizer, reads_facts=True)
    augmenter = Augmenter(dataset.tokenizer, config.knowledge, model.vary_share, model.decline_share) if copy else None
    sampler = BatchSampler([Stream(dataset, MIXES[task], 0)], config.train, 0, 0, ranks, augmenter)
    capacities, steps, rounds, shapes = Capacities(model, sampler), sampler.steps(0), [], set()
    for _ in range(5):
        began = time.perf_counter()
        shapes |= {capacities.pack(step)[0].shapes for step in itertools.islice(steps, SIZES[batch, ranks])}
        rounds.append(1e3 * (time.perf_counter() - began) / SIZES[batch, ranks])
    return median(rounds), len(shapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--data", type=Path, help="a prepared corpus, in place of the paper-size workload")
    options = parser.parse_args()
    torch.set_num_threads(1)
    dataset = Dataset(options.data or paper_size_data(options.work))
    rows = [("ms a step (shapes)", *(f"{batch} over {ranks} ranks" for batch, ranks in SIZES))]
    for (family, copy), task in itertools.product({"paper's": False, "copying": True}.items(), MIXES):
        figures = (measure(dataset, copy, task, *size) for size in SIZES)
        rows.append((f"{family}, {task}", *(f"{spent:.2f} ({shapes})" for spent, shapes in figures)))
    print(hardware(), columns(rows), sep="\n")


if __name__ == "__main__":
    main()
