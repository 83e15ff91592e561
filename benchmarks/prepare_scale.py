"""`prepare` on a generated corpus of the paper's size, and on fractions of it. It needs about 25 GB of disk.

python -m benchmarks.prepare_scale --millions 1 10 24
"""

import argparse
import itertools
import subprocess
import time
from pathlib import Path

import psutil

from benchmarks.harness import KGDIST, flags, hardware, settings, timed
from benchmarks.workload import Language, write_corpus
from kgdist.cli.request import columns
from kgdist.data.dataset import Dataset
from kgdist.data.readers import read_conversations
from kgdist.files import remove


def watched(*command: object) -> tuple[float, float]:
    """Seconds, and the peak memory of all the command's processes together, shared pages counted once."""
    began, peak = time.perf_counter(), 0
    with psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            try:
                peak = max(peak, sum(one.memory_full_info().pss for one in (child, *child.children(recursive=True))))
            except psutil.Error:
                continue
            time.sleep(0.5)
    if child.returncode:
        raise SystemExit("prepare failed")
    return time.perf_counter() - began, peak / 1e9


def bare_rate(dataset: Dataset, general: list[str]) -> float:
    """Rows a second of SentencePiece alone, on all cores, with the text already in memory."""
    rows = list(itertools.islice(read_conversations(general), 100_000))
    texts = [turn for row in rows for turn in (*row.context, row.response)]
    began = time.perf_counter()
    dataset.tokenizer.processor.encode(texts, num_threads=psutil.cpu_count())
    return len(rows) / (time.perf_counter() - began)


def first_batch_at(dataset: Dataset, step: int) -> float:
    """The only part of a resume that depends on how far the run has come."""
    from kgdist.cluster.group import join
    from kgdist.config import load_config
    from kgdist.training.loader import steps
    from kgdist.training.schedule import choose_variant

    config, group = load_config(["paper"]), join(60)
    began = time.perf_counter()
    next(steps(dataset, choose_variant(config, dataset)[1], config, group, step))
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark/scale"))
    parser.add_argument("--millions", type=float, nargs="+", default=[1, 10, 24], help="rows, 23 in 24 of them general")
    options = parser.parse_args()
    table = [
        ("rows", "seconds", "peak GB", "rows/s", "bare SentencePiece rows/s", "train 1 step, s", "batch of step 5M, s")
    ]
    for millions in options.millions:
        remove(options.work)
        unit, data = millions * 1e6 / 24, options.work / "data"
        inputs = write_corpus(options.work, Language(500_000), round(23 * unit), round(unit), round(1.1 * unit))
        seconds, peak = watched(*KGDIST, "prepare", *flags(inputs), "--out", data)
        start = timed(
            *KGDIST, "train", "--data", data, "--out", options.work / "run", *settings("train.steps=1")
        ).seconds
        bare, deep = bare_rate(Dataset(data), inputs["general"]), first_batch_at(Dataset(data), 5_000_000)
        rates = f"{millions * 1e6 / seconds:,.0f}", f"{bare:,.0f}"
        table.append((f"{millions:g}M", f"{seconds:.0f}", f"{peak:.1f}", *rates, f"{start:.1f}", f"{deep:.2f}"))
        print(table[-1], flush=True)
    remove(options.work)
    print(hardware(), columns(table), sep="\n")


if __name__ == "__main__":
    main()
