"""`prepare` on a generated corpus of the paper's size, and on fractions of it. It needs about 25 GB of disk.

python -m benchmarks.prepare_scale --millions 1 10 24
"""

import argparse
import itertools
import json
import subprocess
import time
from pathlib import Path

import psutil

from benchmarks.harness import KGDIST, flags, hardware, settings, timed
from benchmarks.workload import Language, write_corpus
from kgdist.cli.request import columns
from kgdist.data.dataset import Dataset
from kgdist.files import remove, write_json
from kgdist.inputs.readers import read_conversations
from kgdist.models.storage import load_tensors, save_tensors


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


def one_step(data: Path, run: Path, after: int) -> float:
    """Seconds for `kgdist train` to start, train one step, validate and save. A deep checkpoint is a relabelled one."""
    if after:
        [path] = run.glob("checkpoints/*")
        tensors, note, _ = load_tensors(path)
        save_tensors(path.with_name(f"step-{after:09d}.safetensors"), tensors, json.loads(note) | {"step": after})
    return timed(*KGDIST, "train", "--data", data, "--out", run, *settings(f"train.steps={after + 1}")).seconds


def corpus(work: Path, millions: float) -> dict[str, list[str]]:
    """It is written once and kept."""
    listing, unit = work / f"{millions:g}M/inputs.json", millions * 1e6 / 24
    if not listing.exists():
        sizes = round(23 * unit), round(unit), round(1.1 * unit)
        write_json(listing, write_corpus(listing.parent, Language(500_000), *sizes))
    return json.loads(listing.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark/scale"))
    parser.add_argument("--millions", type=float, nargs="+", default=[1, 10, 24], help="rows, 23 in 24 of them general")
    options = parser.parse_args()
    table = [("rows", "seconds", "peak GB", "rows/s", "bare SentencePiece rows/s", "start, s", "resume at step 5M, s")]
    for millions in options.millions:
        inputs, data = corpus(options.work, millions), options.work / "data"
        seconds, peak = watched(*KGDIST, "prepare", *flags(inputs), "--out", data)
        start, deep = (one_step(data, options.work / "run", after) for after in (0, 5_000_000))
        bare = bare_rate(Dataset(data), inputs["general"])
        rates = f"{millions * 1e6 / seconds:,.0f}", f"{bare:,.0f}"
        table.append((f"{millions:g}M", f"{seconds:.0f}", f"{peak:.1f}", *rates, f"{start:.1f}", f"{deep:.1f}"))
        print(table[-1], flush=True)
        for made in (data, options.work / "run"):
            remove(made)
    print(hardware(), columns(table), sep="\n")


if __name__ == "__main__":
    main()
