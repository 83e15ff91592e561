"""How soon kgdist reaches the dev perplexity that OpenNMT-py has after some steps: paper size, real general text.

python -m benchmarks.time_to_quality --opennmt .venv-opennmt --data DATA
"""

import argparse
from pathlib import Path

from benchmarks.harness import KGDIST, hardware, log_rows, step_seconds, timed, training
from benchmarks.opennmt import OpenNMT
from kgdist.cli.request import columns
from kgdist.data.dataset import Dataset
from kgdist.files import remove


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--opennmt", type=Path, required=True, help="an environment with OpenNMT-py")
    parser.add_argument("--data", type=Path, required=True, help="prepared with `--config paper --general ...`")
    parser.add_argument("--steps", type=int, default=64, help="OpenNMT-py's")
    options = parser.parse_args()
    steps, run = options.steps, options.work / "run"
    target, allowed = OpenNMT(options.opennmt, Dataset(options.data), options.work, steps).learn(steps)

    remove(run)
    own = f"train.steps={steps * 3 // 2}", f"train.validate_every={steps // 4}", "train.log_every=1", "train.patience=0"
    timed(*KGDIST, *training(options.data, run, "seq2seq", "train.softmax_samples=4096", *own))
    rows = [
        ("", "steps", "seconds", "dev perplexity", "sooner by"),
        ("OpenNMT-py", steps, f"{allowed:.0f}", f"{target:.1f}", ""),
    ]
    for point in log_rows(run / "validation.jsonl"):
        seconds = step_seconds(log_rows(run / "metrics.jsonl")[: point["step"]])
        sooner = f"{allowed / seconds:.1f}" if point["perplexity"] <= target else ""
        rows.append(("kgdist, sampled softmax", point["step"], f"{seconds:.0f}", f"{point['perplexity']:.1f}", sooner))
    remove(run)
    print(hardware(), columns(rows), sep="\n")


if __name__ == "__main__":
    main()
