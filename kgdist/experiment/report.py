"""One HTML page that needs no other file: the findings, the tables, learning curves and example replies."""

import base64
import functools
import io
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import msgspec
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter
from msgspec.structs import replace

from kgdist.data.examples import encode_rows
from kgdist.evaluation.bootstrap import spread
from kgdist.evaluation.controls import apply_control
from kgdist.evaluation.correctness import is_labelled, outcome_counts
from kgdist.experiment.plan import Plan
from kgdist.experiment.results import Entry, Results
from kgdist.experiment.tables import COLUMNS, Table
from kgdist.experiment.wording import description, findings
from kgdist.models.export import Export
from kgdist.records import Conversation, Reply
from kgdist.reranking.generation import load_on_this_rank

EXAMPLES = 8
_LEAST_WEIGHT = 0.05  # of a fact that a reply is said to have drawn on


@dataclass(frozen=True)
class _Shown:
    title: str
    reply: str
    drew_on: str = ""
    given: list[str] | None = None  # its facts, if they are not the example's own
    cited: Sequence[str] = ()


def _curves(plan: Plan) -> str:
    """Dev perplexity by step, a panel for each corpus."""
    curves: dict[str, dict[tuple[int, str], list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for number, system in enumerate(plan.trained):
        for row in msgspec.json.Decoder().decode_lines((system.run / "validation.jsonl").read_bytes()):
            corpus, task = row["stream"].split("/")
            curves[corpus][number, task].append((row["step"], row["perplexity"]))
    figure = Figure(figsize=(11, 4), layout="constrained")
    for place, (corpus, own) in enumerate(sorted(curves.items()), 1):
        axes = figure.add_subplot(1, len(curves), place, title=f"{corpus.capitalize()} data", yscale="log")
        for (number, task), curve in own.items():
            axes.plot(*zip(*curve), ":." if task == "autoencoder" else "-o", color=f"C{number}", markersize=3)
        axes.set(xlabel="step", ylabel="dev perplexity")
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(
            LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5) if high > 8 * low else "all")
        )
        axes.yaxis.set_major_formatter("{x:,.6g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    keys = {system.title: Line2D([], [], color=f"C{number}") for number, system in enumerate(plan.trained)}
    if any(task == "autoencoder" for own in curves.values() for _, task in own):
        keys["repeating the facts"] = Line2D([], [], color="grey", linestyle=":")
    return _with_legend(figure, keys)


def _with_legend(figure: Figure, keys: dict[str, Line2D]) -> str:
    """As a base64 SVG."""
    for text in figure.legend(keys.values(), keys, loc="outside right center", frameon=False).get_texts():
        text.set_parse_math(False)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()


def wrong_against_answered_plot(entries: list[Entry], language: str) -> str:
    """A dot for each system, and a line through it if its check has a threshold to move."""
    figure, keys = Figure(figsize=(8, 4), layout="constrained"), {}
    axes = figure.add_subplot(xlabel="answered, % of rows", ylabel="wrong, % of rows", xlim=(0, 102))
    for number, entry in enumerate(
        entry for entry in entries if entry.control == "none" and (entry.system or entry.curve)
    ):
        if rows := list(filter(is_labelled, entry.replies)):
            wrong, answered = outcome_counts(rows, language)["wrong"], sum(not row.declined for row in rows)
            axes.plot(*zip(*entry.curve), color=f"C{number}")
            point = 100 * answered / len(rows), 100 * sum(count for count, _ in wrong) / len(rows)
            [keys[entry.title]] = axes.plot(*point, "o", color=f"C{number}")
    axes.set_ylim(bottom=0)
    return _with_legend(figure, keys)


def cited(reply: Reply) -> list[str]:
    pairs = dict.fromkeys((reply.facts[one.fact], one.source) for one in reply.citations)
    return [f"{fact} ({source})" if source else fact for fact, source in pairs]


def _drew_on(entry: Entry, rows: list[Conversation], numbers: list[int], load: Callable[[str], Export]) -> list[str]:
    """For a system that cites nothing: the fact that weighed most in each of some replies."""
    if entry.system is None or any(row.citations for row in entry.replies):
        return [""] * len(numbers)
    export = load(str(entry.system.run))
    rows = export.fitted([replace(rows[number], response=entry.replies[number].reply) for number in numbers])
    return [
        (row.facts or [])[np.argmax(own)]
        if max(own, default=0) >= _LEAST_WEIGHT and not entry.replies[number].declined
        else ""
        for number, row, own in zip(numbers, rows, export.model.fact_weights(encode_rows(rows, export.tokenizer)))
    ]


def _shown(plan: Plan, entry: Entry, numbers: list[int], usual: Entry, load: Callable[[str], Export]) -> list[_Shown]:
    """An entry's replies to some test rows."""
    dataset, shown = (entry.system or plan).dataset, []
    rows = dataset.rows(dataset.main_corpus(plan.config.corpus), "test")
    rows = apply_control(rows, entry.control, plan.config.seed, dataset.manifest.knowledge.language)
    for number, drew_on in zip(numbers, _drew_on(entry, rows, numbers, load)):
        reply, facts = entry.replies[number], rows[number].facts or []
        given = None if facts == usual.replies[number].facts else facts
        shown.append(_Shown(entry.title, reply.reply, drew_on, given, cited(reply)))
    return shown


def rendered(template: str, **values: object) -> str:
    pages = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    return pages.get_template(template).render(values)


def html_report(plan: Plan, results: Results, tables: list[Table], entries: list[Entry]) -> str:
    """`plan` and `entries` are those of the first seed."""
    rows = entries[0].replies
    numbers = spread(range(len(rows)), EXAMPLES)
    load = functools.lru_cache(1)(lambda run: load_on_this_rank(run, False, plan.config.device))
    replies = zip(*(_shown(plan, entry, numbers, entries[0], load) for entry in entries))
    return rendered(
        "report.html",
        results=results,
        findings=list(findings(results, entries)),
        systems={entry.title: description(entry) for entry in entries},
        tables=tables,
        columns=dict(COLUMNS.values()),
        curves=_curves(plan),
        risks=wrong_against_answered_plot(entries, plan.dataset.manifest.knowledge.language),
        examples=[(rows[number], own) for number, own in zip(numbers, replies)],
    )
