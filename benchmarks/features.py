"""The second half of `benchmarks.commands`: other kinds of input, settings off the default path, and the server.

It works in the folder that the first half has filled.
"""

import functools
import json
import lzma
import sys
import threading
import time
from collections.abc import Callable, Iterator
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.harness import Timed, log_rows, settings, timed, training
from benchmarks.serve_speed import ask, served
from kgdist.files import json_lines

Kgdist = Callable[..., Timed]
Runs = Iterator[tuple[str, Timed]]
FORCED = settings("decode.min_length=10", "decode.max_length=10")


def write_other_forms(work: Path) -> None:
    """The corpus again, as people bring it."""
    import openpyxl
    import pyarrow.parquet

    train, facts, general = (log_rows(work / f"corpus/{name}.jsonl") for name in ("train", "facts", "general"))
    pairs, book = [(row["context"][0], row["response"]) for row in train], openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for pair in [("context", "response"), *pairs]:
        sheet.append(pair)
    book.save(work / "train.xlsx")
    (work / "facts.csv").write_text("\n".join(["entity;text", *(";".join(row.values()) for row in facts)]), "utf-16")
    (work / "general.json.xz").write_bytes(lzma.compress(json.dumps(general).encode(), preset=0))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(general), work / "general.parquet")
    (work / "facts.md").write_text("\n\n".join(f"## {row['entity']}\n\n{row['text']}" for row in facts))
    texts = {row["entity"]: row["text"] for row in facts}
    gold = [row | {"gold_facts": [texts[row["context"][0].split()[0][1:]]]} for row in train]
    (work / "gold.jsonl").write_bytes(json_lines(gold))
    shared = ({"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]} for a, b in pairs)
    (work / "sharegpt.jsonl").write_bytes(json_lines(shared))
    entities: dict[str, dict] = {}
    for number, row in enumerate(facts):
        entity = entities.setdefault(row["entity"][5:], {"name": row["entity"], "docs": {}})
        entity["docs"][number] = {"title": "Note.", "body": row["text"]}
    (work / "knowledge.json").write_text(json.dumps({"hotel": entities}))
    (work / "logs.json").write_text(json.dumps([[{"text": context}] for context, _ in pairs[: len(pairs) // 20]]))
    for name, rows in (("few", gold), ("few-facts", facts)):
        (work / f"{name}.jsonl").write_bytes(json_lines(rows[: len(rows) // 10]))


def _inputs(kgdist: Kgdist, work: Path, size: int) -> Runs:
    def prepare(out: str, *pairs: str, recipe: str = "laptop", **inputs: str) -> Timed:
        named = [word for flag, name in inputs.items() for word in (f"--{flag}", work / name)]
        own = settings(f"holdout.rows={100 * size}", *pairs)
        return kgdist("prepare", "--config", recipe, *named, "--out", work / out, *own)

    yield "import sharegpt", kgdist("import", "sharegpt", work / "sharegpt.jsonl", "--out", work / "sharegpt")
    yield (
        "import dstc10",
        kgdist("import", "dstc10", work / "knowledge.json", work / "logs.json", "--out", work / "dstc"),
    )
    yield (
        "prepare: Excel, UTF-16, a JSON array in xz",
        prepare("a", general="general.json.xz", train="train.xlsx", facts="facts.csv"),
    )
    yield "prepare: Parquet, Markdown", prepare("b", general="general.parquet", train="train.xlsx", facts="facts.md")
    yield "prepare: gold facts", prepare("gold", train="gold.jsonl", facts="corpus/facts.jsonl")
    yield (
        "prepare: pretrained, dense, a tenth",
        prepare("dense", recipe="pretrained", train="few.jsonl", facts="few-facts.jsonl"),
    )


class _Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def _training(kgdist: Kgdist, work: Path, size: int) -> Runs:
    def train(out: str, *pairs: str, data: object = work / "data") -> list[object]:
        return training(data, work / out, "mtask-r", f"train.steps={20 * size}", *pairs, recipe="laptop")

    fixed = "train.cuda_graphs=true", "train.deterministic=true", "train.precision=bf16"
    yield "train: fixed shapes, deterministic, bf16", kgdist(*train("fixed", *fixed))
    yield (
        "train: warm start, staged",
        kgdist(*train("warm"), "--init-from", work / "fixed", "--stage-to", work / "local"),
    )
    yield "train: one more step", kgdist(*train("fixed", *fixed, f"train.steps={20 * size + 1}"))
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Quiet, directory=work)) as store:
        threading.Thread(target=store.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{store.server_port}/data"
        yield "train: from a URL", kgdist(*train("remote", data=url), "--stage-to", work / "fetched")
        store.shutdown()
    two = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "-m", "kgdist"
    yield "train: two ranks", timed(*two, *train("two"))
    own = f"train.steps={size}", "train.validation_rows=8"
    yield (
        "train: pretrained, 1 or 10 steps",
        kgdist(*training(work / "dense", work / "t5", "facts", *own, recipe="pretrained")),
    )


def _answering(kgdist: Kgdist, work: Path) -> Runs:
    copy, rows = ("--model", work / "copy"), work / "data/grounded/test.jsonl"
    for control in ("changed-facts", "missing-facts", "gold-facts"):
        yield f"perplexity: {control}", kgdist("perplexity", *copy, "--data", work / "gold", "--control", control)
    asked = work / "dstc/conversations.jsonl"
    yield (
        "respond: Markdown facts",
        kgdist("respond", *copy, "--facts", work / "facts.md", "--input", asked, "--out", work / "c", *FORCED),
    )
    facts = "--facts", work / "dstc/facts.jsonl"
    yield (
        "respond: sampling",
        kgdist("respond", *copy, *facts, "--input", asked, "--out", work / "d", "--method", "nucleus", *FORCED),
    )
    files = "--input", work / "logs.json", "--knowledge", work / "knowledge.json"
    yield "submission", kgdist("submission", "--replies", work / "d", *files, "--out", work / "entry.json")
    t5 = "--model", work / "t5", "--data", work / "dense"
    yield "generate: pretrained, a tenth", kgdist("generate", *t5, "--out", work / "e", *FORCED)
    began = time.perf_counter()
    with served(*copy, *facts, *FORCED) as (address, server):
        ask(address, [row["context"] for row in log_rows(rows)], 8)
        yield "serve: 8 clients", Timed(time.perf_counter() - began, server.memory_info().rss / 1e9, "")


def run_features(kgdist: Kgdist, work: Path, size: int) -> Runs:
    yield from _inputs(kgdist, work, size)
    yield from _training(kgdist, work, size)
    yield from _answering(kgdist, work)
