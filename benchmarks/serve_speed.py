"""`kgdist serve` under one client and under eight, and its memory over many requests.

python -m benchmarks.serve_speed --model RUN --facts facts.jsonl --rows test.jsonl

Every reply must be the one that `kgdist respond` gives.
"""

import argparse
import http.client
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median, quantiles
from urllib.parse import urlsplit

import psutil

from benchmarks.harness import ENV, KGDIST, hardware, log_rows, settings, timed
from kgdist.cli.request import columns
from kgdist.files import json_lines
from kgdist.inputs.readers import read_conversations


@contextmanager
def served(*arguments: object) -> Iterator[tuple[str, psutil.Process]]:
    command = list(map(str, [*KGDIST, "serve", "--port", 0, *arguments]))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=ENV) as server:
        try:
            yield urlsplit(server.stdout.readline().strip()).netloc, psutil.Process(server.pid)
        finally:
            server.terminate()


def ask(address: str, contexts: Sequence[list[str]], clients: int) -> tuple[list[str], list[float], float]:
    """Each client asks again as soon as it has its reply. The replies, their seconds, and the replies a second."""
    numbers, replies, waits = iter(range(len(contexts))), [""] * len(contexts), []

    def client(_: int) -> None:
        with closing(http.client.HTTPConnection(address)) as connection:
            for number in numbers:
                turns = enumerate(contexts[number], 1 - len(contexts[number]))
                messages = [{"role": "assistant" if back % 2 else "user", "content": text} for back, text in turns]
                began = time.perf_counter()
                connection.request("POST", "/v1/chat/completions", json.dumps({"messages": messages}).encode())
                replies[number] = json.load(connection.getresponse())["choices"][0]["message"]["content"]
                waits.append(time.perf_counter() - began)

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    return replies, waits, len(contexts) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark/serve"))
    for name in ("model", "facts", "rows"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--count", type=int, default=400, help="rows a turn")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--requests", type=int, default=10_000, help="for the memory; each has a word of its own")
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    contexts = [row.context for row in read_conversations([options.rows])][: options.count]
    given, answers = (
        ("--model", options.model, "--facts", options.facts, *settings(*options.set)),
        options.work / "replies",
    )
    options.work.mkdir(parents=True, exist_ok=True)
    (options.work / "rows").write_bytes(json_lines({"context": turns} for turns in contexts))
    timed(*KGDIST, "respond", *given, "--input", options.work / "rows", "--out", answers, "--overwrite")
    expected, turns, memory = [row["reply"] for row in log_rows(answers)], {1: [], 8: []}, []

    with served(*given) as (address, server):
        ask(address, contexts[:16], 8)
        for clients in [*turns] * options.rounds:
            turns[clients].append(ask(address, contexts, clients))
        for tenth in range(10 if options.requests else 0):
            size = options.requests // 10
            numbered = (
                (number, contexts[number % len(contexts)]) for number in range(tenth * size, (tenth + 1) * size)
            )
            ask(address, [[*own[:-1], f"{own[-1]} x{number}"] for number, own in numbered], 8)
            memory.append(f"{server.memory_info().rss / 1e6:.0f}")

    rows, alone = [("clients", "replies/s", "ratio", "median ms", "95th percentile", "not as respond's")], None
    for clients, own in turns.items():
        replies, waits, rates = zip(*own)
        alone, waits = alone or median(rates), [1e3 * wait for turn in waits for wait in turn]
        differing = sum(ours != theirs for turn in replies for ours, theirs in zip(turn, expected))
        figures = median(rates) / alone, median(waits), quantiles(waits, n=20)[-1]
        rows.append((clients, " ".join(f"{rate:.1f}" for rate in rates), *(f"{one:.2f}" for one in figures), differing))
    print(
        hardware(), columns(rows), f"MB after each tenth of {options.requests:,} requests: {' '.join(memory)}", sep="\n"
    )
    sys.exit(any(row[-1] for row in rows[1:]))


if __name__ == "__main__":
    main()
