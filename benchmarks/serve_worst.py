"""How late one client's replies are, while `kgdist serve` has in hand the worst request that its limits allow.

python -m benchmarks.serve_worst [--model RUN] --facts facts.jsonl

It fails if a reply is a second late.
"""

import argparse
import http.client
import itertools
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

from benchmarks.harness import hardware, settings
from benchmarks.serve_speed import served
from kgdist.cli.request import columns
from kgdist.inputs.readers import read_facts
from kgdist.serving.completions import MAX_CONTEXT_CHARACTERS, MAX_FACT_CHARACTERS, MAX_FACTS, MAX_TURN_CHARACTERS
from kgdist.serving.server import LARGE_FROM

BODY_BYTES = 1_000_000


def body(turns: list[str], facts: list[str] | None = None) -> bytes:
    messages = [{"role": "user", "content": turn} for turn in turns]
    return json.dumps({"messages": messages, "facts": facts}, ensure_ascii=False).encode()


def seconds_for(address: str, request: bytes) -> float:
    began = time.perf_counter()
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", "/v1/chat/completions", request)
        if "choices" not in (answer := json.load(connection.getresponse())):
            sys.exit(f"the server has refused a request: {answer}")
    return time.perf_counter() - began


def texts(unit: str, count: int, characters: int) -> list[str]:
    """So many different ones, of this many characters in all."""
    size = characters // count
    source = unit * (characters // len(unit) + 1)
    return [f"{number} {source[number * size :][:size]}"[:size] for number in range(count)]


def worst_requests(unit: str) -> dict[str, bytes]:
    """The largest that the limits allow, and the largest that still shares a worker with the small ones."""
    width = len(json.dumps(unit, ensure_ascii=False).encode()[1:-1]) / len(unit)
    turns = texts(unit, MAX_CONTEXT_CHARACTERS // MAX_TURN_CHARACTERS, MAX_CONTEXT_CHARACTERS)
    rest = min(MAX_FACT_CHARACTERS, int((BODY_BYTES - len(body(turns))) / width) - 10 * MAX_FACTS)
    small = int((LARGE_FROM - 100) / width)
    return {
        "turns": body(turns),
        "turns and many facts": body(turns, texts(unit, MAX_FACTS, rest)),
        "one long fact": body(turns[-1:], texts(unit, 1, MAX_FACT_CHARACTERS)),
        "small: a turn": body(texts(unit, 1, small)),
        "small: a fact": body(["?"], texts(unit, 1, small)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="without one, replies are quotes")
    parser.add_argument("--facts", required=True)
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    facts = list(itertools.islice(read_facts([options.facts]), 5_000))
    name = min(filter(None, (fact.entity for fact in facts)), key=len, default="Ask")
    units = {
        "a name": f"{name} ",
        "the facts' words": " ".join(fact.text for fact in facts),
        "one word": "ab",
        "combining marks": "\u0301\u0316",
        "a sign of 18 letters": "ﷺ",
    }
    usual = body([f"What can you tell me about {facts[0].entity or facts[0].text[:40]}?"])
    rows = [("made of", "request", "its seconds", "the other's latest reply")]
    given = ["--model", options.model] if options.model else []
    with (
        served(*given, "--facts", options.facts, *settings(*options.set)) as (address, _),
        ThreadPoolExecutor() as pool,
    ):
        alone = median(seconds_for(address, usual) for _ in range(7))
        for made_of, unit in units.items():
            for kind, request in worst_requests(unit).items():
                worst, waits = pool.submit(seconds_for, address, request), []
                time.sleep(0.005)
                while not (waits and worst.done()):
                    waits.append(seconds_for(address, usual))
                rows.append((made_of, kind, f"{worst.result():.2f}", f"{max(waits) - alone:.2f}"))
    late = max(float(row[-1]) for row in rows[1:])
    print(hardware(), columns(rows), f"A reply takes {alone:.3f} s alone, and is at most {late:.2f} s late.", sep="\n")
    sys.exit(late >= 1)


if __name__ == "__main__":
    main()
