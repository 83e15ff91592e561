"""This checkout's commands against another's, taking turns on data and models that the other one made.

git worktree add ../before COMMIT
python -m benchmarks.against_checkout ../before train search

Those two race all three families, within five minutes on two cores. `paper` and `prepare` take much longer.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from statistics import median

from benchmarks.harness import ENV, FP32, flags, hardware, log_rows, settings, step_seconds, take_turns, training
from benchmarks.workload import Language, write_corpus
from kgdist.cli.request import columns
from kgdist.files import remove

HERE = Path(__file__).resolve().parent.parent
Seconds = tuple[float, float]  # of what is raced, by the clock; and of the whole command, in processor time
Jobs = Iterator[tuple[str, Callable[[Path], Seconds]]]  # each takes a checkout

WORKER = """
import contextlib, json, sys, time
from kgdist.cli.main import main
for line in sys.stdin:
    clock, processor = time.perf_counter(), time.process_time()
    with contextlib.redirect_stdout(sys.stderr):
        main(json.loads(line))
    print(json.dumps([time.perf_counter() - clock, time.process_time() - processor]), flush=True)
"""
CORPORA = {  # the words of its language, its general and grounded rows, and how many of each are held out
    "paper": (60_000, 120_000, 10_000, 8),
    "laptop": (20_000, 10_000, 5_000, 100),
    "copy": (20_000, 10_000, 5_000, 50),
    "pretrained": (300, 0, 1_000, 16),
}


@cache
def worker(checkout: Path, work: Path) -> subprocess.Popen:
    """One process runs all of a checkout's commands, so that only the first pays for the imports."""
    work.mkdir(parents=True, exist_ok=True)
    with (work / "commands.log").open("a") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        return subprocess.Popen([sys.executable, "-P", "-c", WORKER], env=ENV | {"PYTHONPATH": str(checkout)}, **pipes)


def kgdist(checkout: Path, work: Path, *arguments: object) -> Seconds:
    process = worker(checkout, work)
    print(json.dumps(list(map(str, arguments))), file=process.stdin, flush=True)
    if not (answer := process.stdout.readline()):
        sys.exit(f"kgdist {arguments[0]} failed in {checkout}; see {work / 'commands.log'}")
    return tuple(json.loads(answer))


def data_for(other: Path, work: Path, recipe: str) -> Path:
    if not (data := work / f"data-{recipe}").exists():
        words, general, grounded, held_out = CORPORA[recipe]
        inputs = write_corpus(work / "corpus", Language(words), general, grounded, grounded, words=(13, 13))
        own = settings(f"holdout.rows={held_out}", "prepare.workers=1", "knowledge.retriever=lexical")
        kgdist(other, work, "prepare", *flags(inputs), "--out", data, "--config", recipe, *own)
    return data


def trained(other: Path, work: Path, recipe: str, variant: str, steps: int, more: list[str], checkout: Path) -> Seconds:
    remove(run := work / f"{'model' if checkout == other else 'run'}-{recipe}")
    own = f"train.steps={1 + steps}", "train.log_every=1", "train.validation_rows=1", "train.decay_steps=0", *more
    _, processor = kgdist(checkout, work, *training(data_for(other, work, recipe), run, variant, *own, recipe=recipe))
    remove(run / "checkpoints")
    return step_seconds(log_rows(run / "metrics.jsonl")[1:]), processor


def searched(other: Path, work: Path, recipe: str, more: list[str], checkout: Path) -> Seconds:
    if not (model := work / f"model-{recipe}").exists():
        trained(other, work, recipe, "facts", 1, [], other)
    remove(out := work / "lists")
    own = settings("decode.min_length=10", "decode.max_length=12", "decode.max_tokens=20", *more)
    if (
        checkout / "kgdist/reranking/checking.py"
    ).exists():  # the search alone; benchmarks.answer_speed times the check
        own += settings("decode.check=false")
    places = "--model", model, "--data", data_for(other, work, recipe), "--out", out
    return kgdist(checkout, work, "generate", "--config", recipe, *places, *own)


def train(other: Path, work: Path) -> Jobs:
    job = partial(partial, trained, other, work)
    yield "laptop, 60 steps", job("laptop", "mtask-r", 60, [])
    yield "copy, 30 steps", job("copy", "mtask-r", 30, [])
    yield "pretrained, 3 steps of 8 rows", job("pretrained", "facts", 3, ["train.batch_size=8"])


def search(other: Path, work: Path) -> Jobs:
    job = partial(partial, searched, other, work)
    yield "generate, laptop, beam 50", job("laptop", [])
    yield "generate, laptop, beam 10, row by row", job("laptop", ["decode.beam_size=10", "decode.batch_size=1"])
    yield "generate, copy, beam 50", job("copy", [])
    yield "generate, pretrained, beam 1 with contrast", job("pretrained", [])


def paper(other: Path, work: Path) -> Jobs:
    yield "paper size, 4 NOFACTS steps, fp32", partial(trained, other, work, "paper", "seq2seq", 4, [FP32])
    yield "paper size, 4 FACTS steps", partial(trained, other, work, "paper", "facts", 4, [])
    yield "generate, paper size, beam 200", partial(searched, other, work, "paper", [])


def prepare(_: Path, work: Path) -> Jobs:
    inputs = write_corpus(work / "large", Language(500_000), 9_583_000, 417_000, 458_000)

    def run(checkout: Path) -> Seconds:
        remove(work / "prepared")
        return kgdist(checkout, work, "prepare", *flags(inputs), "--out", work / "prepared")

    yield "prepare, 10M rows, each with its own defaults", run


def main() -> None:
    kinds = {kind.__name__: kind for kind in (prepare, train, search, paper)}  # `prepare` forks, so it goes first
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("kinds", nargs="+", choices=kinds)
    parser.add_argument("--work", type=Path, default=Path("runs/against"))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    other, rows = options.other.resolve(), [("seconds", "other", "this", "turns", "this / other", "in processor time")]
    for kind in (kind for name, kind in kinds.items() if name in options.kinds):
        for name, job in kind(other, options.work):
            turns = take_turns({"other": partial(job, other), "this": partial(job, HERE)}, options.rounds)
            (theirs, their_load), (ours, our_load) = (map(median, zip(*own)) for own in turns.values())
            each = " / ".join(" ".join(f"{seconds:.2f}" for seconds, _ in own) for own in turns.values())
            rows.append(
                (name, f"{theirs:.2f}", f"{ours:.2f}", each, f"{ours / theirs:.2f}", f"{our_load / their_load:.2f}")
            )
    print(hardware(), columns(rows), sep="\n")


if __name__ == "__main__":
    main()
