"""One HTML page that needs no other file: the findings, the tables, learning curves and example replies."""

import base64
import io
from collections import defaultdict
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
from kgdist.evaluation.controls import apply_control
from kgdist.experiment.plan import Plan
from kgdist.experiment.results import Entry, Results
from kgdist.experiment.tables import COLUMNS, Table
from kgdist.experiment.wording import description, findings
from kgdist.reranking.generation import load_on_this_rank

_EXAMPLES = 8
_LEAST_WEIGHT = 0.05  # of a fact that a reply is said to have drawn on


@dataclass(frozen=True)
class _Shown:
    title: str
    reply: str
    drew_on: str = ""
    given: list[str] | None = None  # its facts, if they are not the example's own


def _curves(plan: Plan) -> str:
    """Dev perplexity by step, a panel for each corpus, as a base64 SVG. The legend stands beside them."""
    curves: dict[str, dict[tuple[int, str], list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for number, system in enumerate(plan.systems):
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
    keys = {system.title: Line2D([], [], color=f"C{number}") for number, system in enumerate(plan.systems)}
    if any(task == "autoencoder" for own in curves.values() for _, task in own):
        keys["repeating the facts"] = Line2D([], [], color="grey", linestyle=":")
    for text in figure.legend(keys.values(), keys, loc="outside right center", frameon=False).get_texts():
        text.set_parse_math(False)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()


def _shown(plan: Plan, entry: Entry, numbers: range, usual: Entry) -> list[_Shown]:
    """An entry's replies to some test rows, each with the fact that weighed most in it."""
    replies = [entry.replies[number] for number in numbers]
    if entry.system is None:
        return [_Shown(entry.title, row.reply) for row in replies]
    export, dataset = load_on_this_rank(str(entry.system.run), False, plan.config.device), entry.system.dataset
    rows = dataset.rows(dataset.main_corpus(plan.config.corpus), "test")
    rows = apply_control(rows, entry.control, plan.config.seed, dataset.manifest.knowledge.language)
    rows = export.fitted([replace(rows[number], response=row.reply) for number, row in zip(numbers, replies)])
    shown = []
    for number, row, reply, weights in zip(
        numbers, rows, replies, export.model.fact_weights(encode_rows(rows, export.tokenizer))
    ):
        facts, draws = row.facts or [], not reply.declined and max(weights, default=0) >= _LEAST_WEIGHT
        given = None if facts == usual.replies[number].facts else facts
        shown.append(_Shown(entry.title, reply.reply, facts[np.argmax(weights)] if draws else "", given))
    return shown


def html_report(plan: Plan, results: Results, tables: list[Table], entries: list[Entry]) -> str:
    """`plan` and `entries` are those of the first seed."""
    rows = entries[0].replies
    numbers = range(0, len(rows), max(1, len(rows) // _EXAMPLES))[:_EXAMPLES]
    replies = zip(*(_shown(plan, entry, numbers, entries[0]) for entry in entries))
    return jinja2.Template(Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True).render(
        results=results,
        findings=list(findings(results, entries)),
        systems={entry.title: description(entry) for entry in entries},
        tables=tables,
        columns=dict(COLUMNS.values()),
        curves=_curves(plan),
        examples=[(rows[number], own) for number, own in zip(numbers, replies)],
    )
