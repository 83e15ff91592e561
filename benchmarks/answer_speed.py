"""The time of one reply through the API: a quote from 100,000 passages, and what the check adds to a model's.

python -m benchmarks.answer_speed --facts documents.md --rows questions.jsonl
python -m benchmarks.answer_speed --facts facts.jsonl --rows test.jsonl --model RUN

The facts are filled up with short runs of their own words, so the passages that are read closely stay real ones.
"""

import argparse
import random
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.harness import hardware
from kgdist.api import Conversation, Responder
from kgdist.cli.request import columns
from kgdist.files import json_lines, write_bytes
from kgdist.inputs.readers import read_conversations, read_facts

FILLER_WORDS = 8


def filler(facts: str, passages: int, path: Path) -> Path:
    texts, draw = [fact.text for fact in read_facts([facts])], random.Random(0)
    words = " ".join(texts).split()
    write_bytes(
        path, json_lines({"text": " ".join(draw.choices(words, k=FILLER_WORDS))} for _ in range(passages - len(texts)))
    )
    return path


def milliseconds(answer: Callable[[], object]) -> float:
    began = time.perf_counter()
    answer()
    return 1000 * (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--facts", required=True)
    parser.add_argument("--rows", required=True)
    parser.add_argument("--model")
    parser.add_argument("--passages", type=int, default=100_000)
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"))
    options = parser.parse_args()
    rows = list(read_conversations([options.rows]))
    rows = [
        Conversation(row.context, entities=row.entities) for row in random.Random(0).sample(rows, options.questions)
    ]
    if options.model:
        settings = {"checked": {}, "unchecked": {"decode.check": False}}
        responders = {name: Responder(options.model, options.facts, settings=own) for name, own in settings.items()}
    else:
        more = filler(options.facts, options.passages, options.work / "filler.jsonl")
        responders = {f"quoting from {options.passages:,}": Responder(facts=[options.facts, more])}
    times = np.array(  # in turn for each row, the first of which warms them up
        [[milliseconds(lambda: list(one.replies([row]))) for one in responders.values()] for row in rows[:1] + rows]  # noqa: B023
    )[1:]
    table = [(name, *(f"{ms:.0f}" for ms in np.quantile(own, (0.5, 0.95)))) for name, own in zip(responders, times.T)]
    print(hardware(), columns([("milliseconds", "median", "95th percentile"), *table]), sep="\n")
    if options.model:
        print(f"the check adds {times[:, 0].sum() / times[:, 1].sum() - 1:.0%}")


if __name__ == "__main__":
    main()
