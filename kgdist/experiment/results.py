"""From an experiment's runs and N-best lists to its figures."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from kgdist import files
from kgdist.cluster import stop
from kgdist.config import Corpus
from kgdist.errors import KgdistError
from kgdist.evaluation.bleu import Bleu, bleu_of
from kgdist.evaluation.metrics import Figures, evaluate
from kgdist.evaluation.perplexity import Perplexity, perplexity
from kgdist.experiment.plan import Plan, System
from kgdist.formats import Versioned
from kgdist.progress import notice
from kgdist.records import Conversation, Reply
from kgdist.reranking.generation import load_on_this_rank
from kgdist.reranking.mert import tune
from kgdist.reranking.nbest import read_header
from kgdist.reranking.rerank import Weights, rerank

T = TypeVar("T")
_CONSTANT_CANDIDATES = 50


class Result(msgspec.Struct):
    name: str
    title: str
    control: bool
    figures: Figures
    perplexity: dict[str, Perplexity]  # on the test rows, by corpus
    weights: Weights | None


class Results(Versioned, kw_only=True):
    format: str = "kgdist-results"
    version: int = 1
    data: str
    synthetic: bool
    baseline: str  # what the paired tests compare with
    systems: list[Result]


def _cached(plan: Plan, inputs: Sequence[object], kind: type[T], work: Callable[[], T]) -> T:
    key = files.fingerprint([files.checksum(part) if isinstance(part, Path) else part for part in inputs])
    path = plan.out / "cache" / f"{key}.msgpack"
    if not path.exists():
        stop.check("what is finished is kept")
        files.write_bytes(path, msgspec.msgpack.encode(work()))
    return msgspec.msgpack.decode(path.read_bytes(), type=kind)


def _perplexities(plan: Plan, system: System, control: str) -> dict[str, Perplexity]:
    def work() -> dict[str, Perplexity]:
        export, dataset = load_on_this_rank(str(system.run), reverse=False), plan.dataset
        corpora: Sequence[Corpus] = ("general", "grounded") if control == "none" else ("grounded",)
        rows = {corpus: dataset.rows(corpus, "test") for corpus in corpora if dataset.has(corpus, "test")}
        scored = {corpus: own for corpus, own in rows.items() if any(row.response for row in own)}
        return {corpus: perplexity(export, own, control, plan.config.seed) for corpus, own in scored.items()}

    return _cached(plan, [system.fingerprint, plan.dataset.manifest.fingerprint, control], dict[str, Perplexity], work)


def _weights(plan: Plan, system: System) -> Weights:
    dev, config = plan.nbest(system, "dev"), plan.config
    weights = _cached(
        plan, [dev, config.evaluate, config.seed], Weights, lambda: tune(dev, config.evaluate, config.seed)
    )
    files.write_json(plan.out / "weights" / f"{system.name}.json", weights)
    return weights


def best_constant(dev: Sequence[Conversation], tokenizer: str) -> str:
    """Of some dev responses, the one that scores best on dev as the reply to everything."""
    references = [row.all_references for row in dev if row.all_references]
    candidates = [own[0] for own in references[:: max(1, len(references) // _CONSTANT_CANDIDATES)]]
    bleu = Bleu(tokenizer, references)
    return candidates[int(np.argmax(bleu_of(np.sum([bleu.counts(candidates, own) for own in references], 0))))]


def collect(plan: Plan, synthetic: bool = False) -> tuple[Results, dict[str, list[Reply]]]:
    """Tune on dev, rerank test and score it. Returns the figures, and each system's replies by title."""
    config = plan.config
    entries: list[tuple[str, str, list[Reply], dict[str, Perplexity], Weights | None]] = []
    for system, split, control in plan.decodes():
        if read_header(path := plan.nbest(system, split, control)).model != system.fingerprint:
            raise KgdistError(f"{path} is from an earlier state of {system.run}; generate again with --overwrite")
        if split == "test":
            notice(f"scoring {system.name}" + (f" with {control}" if control != "none" else ""))
            weights, own = _weights(plan, system), control == "none"
            name, title = (system.name, system.title) if own else (control, f"{system.title}, wrong facts")
            replies = rerank(path, weights)
            entries.append((name, title, replies, _perplexities(plan, system, control), weights))
    rows = entries[0][2]
    constant = best_constant(
        plan.dataset.rows(plan.dataset.main_corpus(config.corpus), "dev"), config.evaluate.tokenizer
    )
    entries.append(("constant", "Constant reply", [replace(row, reply=constant) for row in rows], {}, None))
    if any(row.facts for row in rows):
        entries.append(
            ("top-fact", "Top retrieved fact", [replace(row, reply="".join(row.facts[:1])) for row in rows], {}, None)
        )

    _, baseline, baseline_replies, *_ = next((entry for entry in entries if entry[0] == "mtask"), entries[0])
    results = []
    for number, (name, title, replies, perplexities, tuned) in enumerate(entries):
        files.write_bytes(plan.out / "replies" / f"{name}.jsonl", files.json_lines(replies))
        figures = evaluate(replies, config.evaluate, config.seed, None if title == baseline else baseline_replies)
        results.append(Result(name, title, number >= len(plan.systems), figures, perplexities, tuned))
    summary = Results(data=plan.dataset.folder.resolve().name, synthetic=synthetic, baseline=baseline, systems=results)
    return summary, {title: replies for _, title, replies, *_ in entries}
