"""From an experiment's runs and N-best lists to its figures."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from kgdist import files
from kgdist.cluster import stop
from kgdist.config import BY_WORDS, Corpus
from kgdist.errors import KgdistError
from kgdist.evaluation.bleu import Bleu, bleu_of
from kgdist.evaluation.bootstrap import spread
from kgdist.evaluation.metrics import Figures, by_seed, measure, summarise
from kgdist.evaluation.perplexity import Perplexity, perplexity
from kgdist.experiment.plan import Plan, System
from kgdist.formats import Versioned
from kgdist.models.card import read_card
from kgdist.models.checker.judge import checker_fingerprint
from kgdist.outputs import REPLIES, Output, versioned
from kgdist.progress import notice
from kgdist.records import Conversation, Reply
from kgdist.reranking.calibration import calibrate, can_calibrate, wrong_against_answered
from kgdist.reranking.checking import Checker
from kgdist.reranking.choice import Chooser, listed
from kgdist.reranking.generation import load_on_this_rank
from kgdist.reranking.mert import tune
from kgdist.reranking.nbest import NBestRow, read_header, read_rows
from kgdist.reranking.weights import Weights

T = TypeVar("T")
_CONSTANT_CANDIDATES = 50


class Result(msgspec.Struct):
    name: str
    title: str
    control: bool
    figures: Figures
    perplexity: dict[str, Perplexity]  # on the test rows, by corpus
    weights: Weights | None  # of the first seed
    by_seed: dict[str, list[float]] = {}  # what the figures, and the perplexities, are the means of


class Results(Versioned, kw_only=True):
    format: str = "kgdist-results"
    version: int = 4
    data: str
    synthetic: bool
    baseline: str  # what the paired tests compare with
    systems: list[Result]
    seeds: tuple[int, ...] = ()


def weights_output(plan: Plan, system: System) -> Output:
    return Output(plan.out / "weights" / f"{system.name}.json", True, versioned("kgdist-weights"))


def replies_output(plan: Plan, name: str) -> Output:
    return Output(plan.out / "replies" / f"{name}.jsonl", True, REPLIES)


def cached(out: Path, inputs: Sequence[object], kind: type[T], work: Callable[[], T]) -> T:
    key = files.fingerprint([files.checksum(part) if isinstance(part, Path) else part for part in inputs])
    path = out / "cache" / f"{key}.msgpack"
    if not path.exists():
        stop.check("what is finished is kept")
        files.write_bytes(path, msgspec.msgpack.encode(work()))
    return msgspec.msgpack.decode(path.read_bytes(), type=kind)


def _perplexities(plan: Plan, system: System, control: str) -> dict[str, Perplexity]:
    def work() -> dict[str, Perplexity]:
        export, dataset = load_on_this_rank(str(system.run), False, plan.config.device), system.dataset
        corpora: Sequence[Corpus] = ("general", "grounded") if control == "none" else ("grounded",)
        rows = {corpus: dataset.rows(corpus, "test") for corpus in corpora if dataset.has(corpus, "test")}
        scored = {corpus: own for corpus, own in rows.items() if any(row.response for row in own)}
        return {corpus: perplexity(export, own, control, plan.config.seed) for corpus, own in scored.items()}

    return cached(
        plan.out,
        [read_header(plan.nbest(system, "test")).model, system.dataset.manifest.fingerprint, control, plan.config.seed],
        dict[str, Perplexity],
        work,
    )


def _weights(plan: Plan, system: System) -> Weights:
    dev, config = plan.nbest(system, "dev"), plan.config
    weights = cached(
        plan.out, [dev, config.evaluate, config.seed], Weights, lambda: tune(dev, config.evaluate, config.seed)
    )
    weights_output(plan, system).write(files.json_document(weights))
    return weights


def best_constant(dev: Sequence[Conversation], tokenizer: str) -> str:
    """Of some dev responses, the one that scores best on dev as the reply to everything."""
    references = [row.all_references for row in dev if row.all_references]
    candidates = [own[0] for own in spread(references, _CONSTANT_CANDIDATES)]
    bleu = Bleu(tokenizer, references)
    return candidates[int(np.argmax(bleu_of(np.sum([bleu.counts(candidates, own) for own in references], 0))))]


@dataclass(frozen=True)
class Entry:
    """A row of the tables, before it is scored."""

    name: str
    title: str
    replies: list[Reply]
    perplexity: dict[str, Perplexity] = field(default_factory=dict)
    weights: Weights | None = None
    system: System | None = None
    control: str = "none"
    curve: list[tuple[float, float]] = field(default_factory=list)  # answered and wrong, as its threshold moves


def _require_current(plan: Plan, system: System, path: Path) -> None:
    header, data = read_header(path), system.dataset.manifest.fingerprint
    if header.data != data or not (system.untrained or read_card(system.run).data == data):
        raise KgdistError(f"{system.run} and {path} are not both from {system.dataset.location}; give the same --data")
    for run, recorded in ((system, header.model), (plan.reverse, header.reverse)):
        if not run.untrained and recorded != run.fingerprint:
            raise KgdistError(f"{path} is from an earlier state of {run.run}; generate again with --overwrite")


def _entries(plan: Plan) -> Iterator[Entry]:
    for system, split, control in plan.decodes():
        _require_current(plan, system, plan.nbest(system, split, control))
    for system, split, control in plan.decodes():
        if split == "test":
            notice(f"scoring {system.name}" + (f" with {control}" if control != "none" else ""))
            weights, own = _weights(plan, system), control == "none"
            name, title = (
                (system.name, system.title) if own else (control, f"{system.title}, {control.replace('-', ' ')}")
            )
            header, lists = read_header(path := plan.nbest(system, split, control)), list(read_rows(path))
            chooser = Chooser(weights, header.decode.fallback, header.language)
            replies, curve = list(map(chooser.reply, lists)), wrong_against_answered(lists, chooser) if own else []
            yield Entry(name, title, replies, _perplexities(plan, system, control), weights, system, control, curve)


def _quoting(plan: Plan) -> Entry:
    """From the same facts as the systems, behind the best check that any of them has, and tuned as they are."""
    config, dataset = plan.config, plan.dataset
    names = sorted({read_header(plan.nbest(system, "test")).decode.checker for system in plan.systems} - {"", BY_WORDS})
    name, language = config.decode.checker or next(iter(names), BY_WORDS), dataset.manifest.knowledge.language

    def work() -> list[list[NBestRow]]:
        checker, corpus = Checker(name, language, config.device), dataset.main_corpus(config.corpus)
        return [checker(list(map(listed, dataset.rows(corpus, split)))) for split in ("dev", "test")]

    dev, test = cached(
        plan.out,
        [dataset.manifest.fingerprint, config.corpus, checker_fingerprint(name) or name],
        list[list[NBestRow]],
        work,
    )
    chooser = Chooser(Weights(), config.decode.fallback, language)
    if config.evaluate.max_wrong or can_calibrate(dev):
        chooser = Chooser(calibrate(dev, chooser, config.evaluate.max_wrong, config.seed), chooser.fallback, language)
    return Entry("quotes", "Quoting", list(map(chooser.reply, test)), curve=wrong_against_answered(test, chooser))


def _baselines(plan: Plan, rows: list[Reply]) -> Iterator[Entry]:
    dev = plan.dataset.rows(plan.dataset.main_corpus(plan.config.corpus), "dev")
    constant = best_constant(dev, plan.config.evaluate.tokenizer)
    yield Entry(
        "constant", "Constant reply", [replace(row, reply=constant, declined=False, citations=[]) for row in rows]
    )
    if any(row.facts for row in rows):
        yield Entry(
            "top-fact",
            "Top retrieved fact",
            [replace(row, reply="".join(row.facts[:1]), declined=False, citations=[]) for row in rows],
        )
        yield _quoting(plan)


def _mean(runs: Sequence[Perplexity]) -> Perplexity:
    """Its interval is the mean of theirs, and so covers the rows alone."""
    means = {name: fmean(getattr(run, name) for run in runs) for name in ("perplexity", "word_perplexity", "loss")}
    low, high = map(fmean, zip(*(run.interval for run in runs)))
    return replace(runs[0], interval=(low, high), **means)


def _written_entries(plan: Plan) -> list[Entry]:
    entries = list(_entries(plan))
    entries += _baselines(plan, entries[0].replies)
    for entry in entries:
        replies_output(plan, entry.name).write(files.json_lines(entry.replies))
    return entries


def collect(plans: Sequence[Plan], synthetic: bool = False) -> tuple[Results, list[Entry]]:
    """Tune on dev, rerank test and score it, for each seed. Returns the figures, and the first seed's replies."""
    config, rows = plans[0].config, {runs[0].name: runs for runs in zip(*map(_written_entries, plans))}
    language = plans[0].dataset.manifest.knowledge.language
    measured = {
        name: [measure(entry.replies, config.evaluate, config.seed, language) for entry in runs]
        for name, runs in rows.items()
    }
    baseline, results = "mtask" if "mtask" in rows else next(iter(rows)), []
    for number, (name, runs) in enumerate(rows.items()):
        figures = summarise(measured[name], () if name in (baseline, "changed-facts") else measured[baseline])
        by_corpus = {corpus: [entry.perplexity[corpus] for entry in runs] for corpus in runs[0].perplexity}
        values = by_seed(measured[name]) | {
            f"{kind}/{corpus}": [getattr(one, kind) for one in own]
            for corpus, own in by_corpus.items()
            for kind in ("perplexity", "word_perplexity")
        }
        means = {corpus: _mean(own) for corpus, own in by_corpus.items()}
        is_control = number >= len(plans[0].trained)
        results.append(Result(name, runs[0].title, is_control, figures, means, runs[0].weights, values))
    summary = Results(
        data=Path(plans[0].dataset.location).resolve().name,
        synthetic=synthetic,
        baseline=rows[baseline][0].title,
        systems=results,
        seeds=tuple(plan.config.seed for plan in plans),
    )
    return summary, [runs[0] for runs in rows.values()]
