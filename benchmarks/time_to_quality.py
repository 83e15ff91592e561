"""How soon kgdist reaches the dev perplexity that OpenNMT-py has after some steps: paper size, real general text.

python -m benchmarks.time_to_quality --opennmt .venv-opennmt --data DATA
"""

import argparse
from pathlib import Path

from benchmarks.harness import FP32, KGDIST, hardware, log_rows, step_seconds, timed, training
from benchmarks.opennmt import OpenNMT
from kgdist.cli.request import columns
from kgdist.data.dataset import Dataset
from kgdist.files import remove

STARTS = {"default start": "train.unigram_start=true", "the paper's start": "train.unigram_start=false"}


def learning_curve(data: Path, run: Path, steps: int, setting: str) -> list[tuple[int, float, float]]:
    """With the sampled softmax, for half as many steps again as the peer: steps, seconds and exact dev perplexity."""
    remove(run)
    own = f"train.steps={steps * 3 // 2}", f"train.validate_every={steps // 4}", "train.log_every=1", "train.patience=0"
    timed(*KGDIST, *training(data, run, "seq2seq", "train.softmax_samples=4096", FP32, setting, *own))
    logged, points = log_rows(run / "metrics.jsonl"), log_rows(run / "validation.jsonl")
    remove(run)
    return [(point["step"], step_seconds(logged[: point["step"]]), point["perplexity"]) for point in points]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--opennmt", type=Path, required=True, help="an environment with OpenNMT-py")
    parser.add_argument("--data", type=Path, required=True, help="prepared with `--config paper --general ...`")
    parser.add_argument("--steps", type=int, default=64, help="OpenNMT-py's")
    options = parser.parse_args()
    steps = options.steps
    target, allowed = OpenNMT(options.opennmt, Dataset(options.data), options.work, steps).learn(steps)

    rows = [("", "steps", "seconds", "dev perplexity", "sooner by")]
    rows.append(("OpenNMT-py", steps, f"{allowed:.0f}", f"{target:.1f}", ""))
    for start, setting in STARTS.items():
        for step, seconds, perplexity in learning_curve(options.data, options.work / "run", steps, setting):
            sooner = f"{allowed / seconds:.1f}" if perplexity <= target else ""
            rows.append((f"kgdist, {start}", step, f"{seconds:.0f}", f"{perplexity:.1f}", sooner))
    print(hardware(), columns(rows), sep="\n")


if __name__ == "__main__":
    main()
