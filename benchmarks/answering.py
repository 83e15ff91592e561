"""The part `answers` of `benchmarks.commands`: quoting, the check, chat backbones, and learning from documents.

Sizes are small, since most rows run a pretrained model.
"""

import sys
from pathlib import Path

from benchmarks.features import Kgdist, Runs
from benchmarks.harness import log_rows, settings, timed, training
from kgdist.files import json_lines
from kgdist.settings import PRESETS

CHAT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
MANUAL = PRESETS.parent.parent / "docs"
BY_WORDS = settings("decode.checker=words", "knowledge.retriever=lexical")
SHORT = settings("decode.max_length=10")


def _quoting(kgdist: Kgdist, work: Path) -> Runs:
    facts = log_rows(work / "corpus/facts.jsonl")
    page = "".join(f"<h2>{row['entity']}</h2><ul><li>{row['text']}</li></ul>" for row in facts)
    (work / "facts.html").write_text(page)
    rows = [{"context": [f"{' '.join(row['text'].split()[:5])}?"], "response": row["text"]} for row in facts[::50]]
    rows[::3] = [{"context": [f"{row['context'][0]} Why in Oslo?"], "answerable": False} for row in rows[::3]]
    (work / "asked.jsonl").write_bytes(json_lines(rows))
    (work / "few-asked.jsonl").write_bytes(json_lines(rows[::10]))
    asked, few = ("--input", work / "asked.jsonl"), ("--facts", work / "few-facts.jsonl")
    yield (
        "respond: quotes by words, HTML",
        kgdist("respond", "--facts", work / "facts.html", *asked, "--out", work / "f", *BY_WORDS),
    )
    yield "respond: quotes by meaning, a tenth", kgdist("respond", *few, *asked, "--out", work / "g")
    yield (
        "calibrate: by words",
        kgdist("calibrate", "--facts", work / "facts.md", *asked, "--out", work / "h", *BY_WORDS),
    )
    yield (
        "respond: a chat model, prompted",
        kgdist("respond", "--model", CHAT, *few, "--input", work / "few-asked.jsonl", "--out", work / "i", *SHORT),
    )


def _chat_model(kgdist: Kgdist, work: Path, size: int) -> Runs:
    own = f"model.backbone={CHAT}", "knowledge.retriever=lexical", "knowledge.top_k=2", "holdout.rows=4"
    inputs = "--train", work / "few.jsonl", "--facts", work / "few-facts.jsonl"
    yield (
        "prepare: a chat template, a tenth",
        kgdist("prepare", "--config", "pretrained", *inputs, "--out", work / "chat", *settings(*own)),
    )
    own += (f"train.steps={size}", "train.batch_size=2", "model.lora_rank=8", "decode.max_length=2")
    yield (
        "train: LoRA, 1 or 10 steps",
        kgdist(*training(work / "chat", work / "lora", "facts", *own, recipe="pretrained")),
    )
    two = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "-m", "kgdist"
    stage_3 = "--deepspeed_config", MANUAL.parent / "launch/zero3.json"
    yield (
        "train: the same at ZeRO 3, two ranks",
        timed(*two, *training(work / "chat", work / "zero", "facts", *own, recipe="pretrained"), *stage_3),
    )


def _learning(kgdist: Kgdist, work: Path, size: int) -> Runs:
    own = settings(f"train.steps={size}", "train.validation_rows=2")
    yield (
        "train: checker, 1 or 10 steps",
        kgdist("train", "--variant", "checker", "--data", work / "chat", "--out", work / "checker", *own),
    )
    yield "evaluate: with the checker", kgdist("evaluate", "--replies", work / "g", "--checker", work / "checker")
    source = "--facts", MANUAL / "faq.csv", "--teacher", TEACHER, *settings(f"synthesize.passages={4 * size}")
    yield "synthesize: 4 or 40 passages", kgdist("synthesize", *source, "--out", work / "learnt/rows.jsonl")
    (work / "real.jsonl").write_bytes(json_lines([{"context": ["Who built the shop?"], "answerable": False}] * 20))
    yield (
        "learn: the rest, 1 or 10 steps",
        kgdist("learn", *source, "--input", work / "real.jsonl", "--out", work / "learnt", *own, *SHORT),
    )


def run_answering(kgdist: Kgdist, work: Path, size: int) -> Runs:
    yield from _quoting(kgdist, work)
    yield from _chat_model(kgdist, work, size)
    yield from _learning(kgdist, work, size)
