"""What each approximation costs in quality on real text: lazy Adam, the sampled softmax and the shortlist.

python -m benchmarks.approximations --data DATA                 # prepared with `--config paper`
python -m benchmarks.approximations --data DATA --model RUN     # the shortlist alone, with a model of your own
"""

import argparse
from pathlib import Path

from benchmarks.harness import KGDIST, log_rows, timed, training
from kgdist.api import Responder
from kgdist.cli.request import columns
from kgdist.config import EvaluateConfig
from kgdist.data.dataset import Dataset
from kgdist.evaluation.metrics import evaluate

TRAININGS = {
    "dense-adam": ["train.optimizer=adam"],
    "lazy-adam": [],
    "lazy-adam-sampled": ["train.softmax_samples=4096"],
}


def final_perplexities(data: Path, work: Path, steps: int) -> str:
    """MTASK-R at laptop size, to the end of its schedule. Validation is exact. Finished runs are kept."""
    own = (
        f"train.steps={steps}",
        f"train.decay_steps={steps}",
        f"train.validate_every={steps}",
        "train.validation_rows=5000",
    )
    rows = [("dev perplexity", "general", "grounded")]
    for name, more in TRAININGS.items():
        timed(*KGDIST, *training(data, work / name, "mtask-r", *own, *more, recipe="laptop"))
        rows.append((name, *(f"{row['perplexity']:.2f}" for row in log_rows(work / name / "validation.jsonl"))))
    return columns(rows)


def shortlist_bleu(data: Path, model: Path, count: int, shortlists: list[int], bonus: float) -> str:
    dataset = Dataset(data)
    tests = dataset.rows(dataset.main_corpus(""), "test")
    tests = tests[:: max(1, len(tests) // count)][:count]
    rows, exact = [(f"beam 200, {len(tests)} test rows", "BLEU", "replies as exact search's")], None
    for size in (0, *shortlists):
        own = {"beam_size": 200, "shortlist": size, "length_bonus": bonus}
        replies = list(Responder(model, data, settings={"decode": own}).replies(tests))
        exact = exact or replies
        same = sum(ours.reply == theirs.reply for ours, theirs in zip(replies, exact)) / len(replies)
        bleu = evaluate(replies, EvaluateConfig(resamples=0), 0).bleu
        rows.append((f"shortlist {size}" if size else "exact", f"{bleu:.3f}", f"{same:.1%}"))
    return columns(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark/approximations"))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--steps", type=int, default=1_000)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--shortlists", type=int, nargs="+", default=[8_000])
    parser.add_argument("--length-bonus", type=float, default=0.8)
    options = parser.parse_args()
    if not options.model:
        print(final_perplexities(options.data, options.work, options.steps), flush=True)
    model = options.model or options.work / "lazy-adam"
    print(shortlist_bleu(options.data, model, options.rows, options.shortlists, options.length_bonus))


if __name__ == "__main__":
    main()
