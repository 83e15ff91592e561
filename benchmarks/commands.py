"""Wall time and peak memory of each command and of the Python API, on an input and on one ten times its size.

python -m benchmarks.commands
"""

import argparse
import csv
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.answering import run_answering
from benchmarks.features import FORCED, Kgdist, Runs, run_features, write_other_forms
from benchmarks.harness import KGDIST, Timed, flags, hardware, log_rows, settings, timed, training
from benchmarks.workload import Language, write_corpus
from kgdist.cli.request import columns
from kgdist.evaluation.human import ANSWERS, QUESTIONS
from kgdist.files import json_lines, remove

PARTS = ["conversations", "answers"]
API = """
import json, sys
from kgdist.api import Responder
responder = Responder(sys.argv[1], sys.argv[2], settings={"decode.min_length": 10, "decode.max_length": 10})
for row in map(json.loads, open(sys.argv[3])):
    responder.scores(row["context"], [responder.reply(row["context"]).text, row["response"]])
"""


def _fill_in(sheet: Path) -> Path:
    """Simulated answers."""
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["id"], *[list(ANSWERS)[number % 5]] * 2) for number, row in enumerate(csv.DictReader(file))]
    with sheet.open("w", newline="") as file:
        csv.writer(file).writerows([("id", *QUESTIONS), *rows])
    return sheet


def _write_inputs(work: Path, size: int) -> dict[str, list[str]]:
    inputs = write_corpus(work / "corpus", Language(20_000, size), 20_000 * size, 2_000 * size, 2_000 * size)
    chats = (
        {"messages": [{"role": role, "content": text} for role, text in zip(("user", "assistant"), row["context"])]}
        for row in log_rows(Path(inputs["general"][0]))
    )
    (work / "chats.jsonl").write_bytes(json_lines(chats))
    write_other_forms(work)
    return inputs


def run_all(work: Path, size: int, parts: list[str]) -> Iterator[tuple[str, Timed]]:
    """Size 1 is 22,000 conversations, 2,000 facts, 20 steps and 100 held-out rows, at laptop size with subwords."""
    with ProcessPoolExecutor(1) as pool:  # a child's peak memory is never below its parent's, so this one stays small
        inputs = pool.submit(_write_inputs, work, size).result()

    def kgdist(*arguments: object) -> Timed:
        return timed(*KGDIST, *arguments, XDG_CACHE_HOME=str(work / "cache"))

    if "conversations" in parts:
        yield from _run_paper(kgdist, work, size, inputs)
        yield from run_features(kgdist, work, size)
    if "answers" in parts:
        yield from run_answering(kgdist, work, size)


def _run_paper(kgdist: Kgdist, work: Path, size: int, inputs: dict[str, list[str]]) -> Runs:
    data, facts, contexts = work / "data", inputs["facts"][0], work / "data/grounded/test.jsonl"
    lists, scored, weights, replies, others = (
        work / name for name in ("lists", "scored", "weights", "replies", "others")
    )
    steps = f"train.steps={20 * size}"
    yield "--help", kgdist("--help")
    yield "import", kgdist("import", "messages", work / "chats.jsonl", "--out", work / "imported")
    yield (
        "prepare",
        kgdist("prepare", "--config", "laptop", *flags(inputs), "--out", data, *settings(f"holdout.rows={100 * size}")),
    )
    yield "inspect", kgdist("inspect", "--data", data)
    yield "doctor", kgdist("doctor", "--data", data)
    for name in ("mtask-rf", "reverse", "copy"):
        variant, recipe = ("mtask-r", "copy") if name == "copy" else (name, "laptop")
        yield f"train {name}", kgdist(*training(data, work / name, variant, steps, recipe=recipe))
    yield "perplexity", kgdist("perplexity", "--model", work / "copy", "--data", data)
    model = ["--model", work / "mtask-rf"]
    yield (
        "generate",
        kgdist("generate", "--config", "laptop", *model, "--data", data, "--split", "dev", "--out", lists, *FORCED),
    )
    yield "rescore", kgdist("rescore", "--model", work / "reverse", "--nbest", lists, "--out", scored)
    yield "tune", kgdist("tune", "--nbest", scored, "--out", weights)
    yield "rerank", kgdist("rerank", "--nbest", scored, "--weights", weights, "--out", replies)
    yield "evaluate", kgdist("evaluate", "--replies", replies)
    dev = contexts.with_name("dev.jsonl")
    yield (
        "respond, copy",
        kgdist("respond", "--model", work / "copy", "--facts", facts, "--input", dev, "--out", others, *FORCED),
    )
    key = ["--key", work / "key"]
    yield "pairs", kgdist("pairs", "--replies", replies, "--baseline", others, "--out", work / "sheet.csv", *key)
    yield (
        "judgements",
        kgdist("judgements", "--answers", _fill_in(work / "sheet.csv"), *key, "--out", work / "votes.png"),
    )
    yield (
        "API, row by row",
        timed(sys.executable, "-c", API, work / "copy", facts, contexts, XDG_CACHE_HOME=str(work / "cache")),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    work, rows = options.work / "commands", {}
    for size in options.sizes:
        remove(work)
        for name, run in run_all(work, size, options.parts):
            rows.setdefault(name, [name]).extend([f"{run.seconds:.2f}", f"{run.peak_gb:.2f}"])
            print(*rows[name], file=sys.stderr)
    header = ["", *(f"size {size}: {unit}" for size in options.sizes for unit in ("s", "GB"))]
    print(hardware(), columns([header, *rows.values()]), sep="\n")


if __name__ == "__main__":
    main()
