"""`kgdist chat` at paper size with a million facts: time to be ready, and time for a turn at beam 10.

python -m benchmarks.chat_latency
"""

import argparse
import os
import subprocess
import time
from pathlib import Path
from statistics import median

from benchmarks.harness import KGDIST, hardware, paper_size_data, settings, timed
from benchmarks.workload import Language, write_corpus
from kgdist.cli.request import columns
from kgdist.files import remove


def converse(command: list[str], cache: Path, turns: list[str]) -> tuple[float, float]:
    """Seconds until the prompt, and the median seconds of a turn."""
    began, seconds = time.perf_counter(), []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, env=os.environ | {"XDG_CACHE_HOME": str(cache)}, **pipes) as chat:
        for said, awaited in [("", "Ready"), *((turn, "bot>") for turn in turns)]:
            print(said, file=chat.stdin, flush=True)
            next(line for line in chat.stdout if line.startswith(awaited))
            seconds.append(time.perf_counter() - began)
            began = time.perf_counter()
    return seconds[0], median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"))
    work = parser.parse_args().work
    data, language = paper_size_data(work), Language(500_000)
    facts = write_corpus(work / "chat", language, 0, 0, 1_000_000)["facts"]
    turns = [f"@venue{1000 + number} {text}" for number, text in enumerate(language.texts(7, 13))]
    rows = [("model", "first start, s", "second start, s", "turn of 14 words, s", "turn of 30 words, s")]
    for name in ("mtask-r", "copy"):
        own = settings("train.steps=1", f"model.copy={name == 'copy'}")
        timed(*KGDIST, "train", "--config", "paper", "--data", data, "--out", work / "chat" / name, *own)
        remove(work / "chat/cache")
        command = [*KGDIST, "chat", "--model", str(work / "chat" / name), "--facts", *facts]
        (first, usual), (second, longest) = (
            converse(command + settings(f"decode.min_length={n}", f"decode.max_length={n}"), work / "chat/cache", turns)
            for n in (14, 30)
        )
        rows.append((name, f"{first:.1f}", f"{second:.1f}", f"{usual:.2f}", f"{longest:.2f}"))
    remove(work / "chat")
    print(hardware(), columns(rows), sep="\n")


if __name__ == "__main__":
    main()
