"""This checkout's commands against another's, taking turns on data and models that the other one made.

git worktree add ../before COMMIT
python -m benchmarks.against_checkout ../before train search prepare
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.harness import (
    FP32,
    Timed,
    flags,
    hardware,
    log_rows,
    settings,
    step_seconds,
    take_turns,
    timed,
    training,
)
from benchmarks.workload import Language, write_corpus
from kgdist.cli.request import columns
from kgdist.files import remove

HERE = Path(__file__).resolve().parent.parent
Jobs = Iterator[tuple[str, Callable[[Path], float]]]  # each takes a checkout, and gives seconds


def kgdist(checkout: Path, *arguments: object) -> Timed:
    return timed(sys.executable, "-P", "-m", "kgdist", *arguments, PYTHONPATH=str(checkout))


def like_for_like(checkout: Path) -> list[str]:
    """The first release's defaults and recipes, so that both do the same work."""
    return settings("edition=1") if (checkout / "kgdist/presets/builtin/edition-1.toml").exists() else []


def data_for(other: Path, work: Path, recipe: str) -> Path:
    if not (data := work / f"data-{recipe}").exists():
        inputs = write_corpus(work / "corpus", Language(60_000), 120_000, 10_000, 10_000, words=(13, 13))
        own = settings(f"holdout.rows={8 if recipe == 'paper' else 100}")
        kgdist(other, "prepare", *flags(inputs), "--out", data, "--config", recipe, *own, *like_for_like(other))
    return data


def train(other: Path, work: Path) -> Jobs:
    def steps(recipe: str, variant: str, count: int, more: list[str], checkout: Path) -> float:
        remove(run := work / "run")
        own = f"train.steps={2 + count}", "train.log_every=1", "train.validation_rows=1", *more
        arguments = training(data_for(other, work, recipe), run, variant, *own, recipe=recipe)
        kgdist(checkout, *arguments, *like_for_like(checkout))
        return step_seconds(log_rows(run / "metrics.jsonl")[2:])

    yield "paper size, 4 NOFACTS steps, fp32", partial(steps, "paper", "seq2seq", 4, [FP32])
    yield "paper size, 4 FACTS steps", partial(steps, "paper", "facts", 4, [])
    yield "laptop, 100 steps", partial(steps, "laptop", "mtask-r", 100, [])
    yield "copy, 30 steps", partial(steps, "copy", "mtask-r", 30, [])


def search(other: Path, work: Path) -> Jobs:
    def generate(recipe: str, more: list[str], checkout: Path) -> float:
        data, run, out = data_for(other, work, recipe), work / f"model-{recipe}", work / "lists"
        if not run.exists():
            kgdist(other, *training(data, run, "mtask-r", "train.steps=2", recipe=recipe), *like_for_like(other))
        remove(out)
        own = settings("decode.min_length=10", "decode.max_length=12", "decode.max_tokens=20", *more)
        return kgdist(
            checkout, "generate", "--config", recipe, "--model", run, "--data", data, "--out", out, *own
        ).seconds

    yield "generate, paper size, beam 200", partial(generate, "paper", [])
    yield "generate, laptop, beam 50", partial(generate, "laptop", [])
    yield "generate, copy, beam 50", partial(generate, "copy", [])
    yield (
        "generate, laptop, beam 10, row by row",
        partial(generate, "laptop", ["decode.beam_size=10", "decode.batch_size=1"]),
    )


def prepare(_: Path, work: Path) -> Jobs:
    inputs = write_corpus(work / "large", Language(500_000), 9_583_000, 417_000, 458_000)

    def run(checkout: Path) -> float:
        remove(work / "prepared")
        return kgdist(checkout, "prepare", *flags(inputs), "--out", work / "prepared").seconds

    yield "prepare, 10M rows, each with its own defaults", run


def main() -> None:
    kinds = {kind.__name__: kind for kind in (train, search, prepare)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("kinds", nargs="+", choices=kinds)
    parser.add_argument("--work", type=Path, default=Path("runs/against"))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    other, rows = options.other.resolve(), [("seconds", "other", "this", "turns", "this / other")]
    for kind in options.kinds:
        for name, job in kinds[kind](other, options.work):
            turns = take_turns({"other": partial(job, other), "this": partial(job, HERE)}, options.rounds)
            theirs, ours = map(median, turns.values())
            each = " / ".join(" ".join(f"{seconds:.2f}" for seconds in own) for own in turns.values())
            rows.append((name, f"{theirs:.2f}", f"{ours:.2f}", each, f"{ours / theirs:.2f}"))
    print(hardware(), columns(rows), sep="\n")


if __name__ == "__main__":
    main()
