"""One HTML page that needs no other file: the tables, learning curves and example replies."""

import base64
import io
from collections import defaultdict
from pathlib import Path

import jinja2
import msgspec
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from kgdist.experiment.plan import Plan
from kgdist.experiment.tables import Table
from kgdist.records import Reply

_EXAMPLES = 8


def _curves(plan: Plan) -> str:
    """Dev perplexity by step, a panel for each corpus, as a base64 SVG."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    panels = dict(zip(("general", "grounded"), figure.subplots(1, 2)))
    for colour, system in enumerate(plan.systems):
        points = defaultdict(list)
        for row in msgspec.json.Decoder().decode_lines((system.run / "validation.jsonl").read_bytes()):
            points[row["stream"]].append((row["step"], row["perplexity"]))
        for stream, curve in points.items():
            corpus, task = stream.split("/")
            label = f" {system.title}" + (", autoencoder" if task == "autoencoder" else "")
            panels[corpus].plot(
                *zip(*curve), ":." if task == "autoencoder" else "-o", color=f"C{colour}", label=label, markersize=3
            )
    for corpus, axes in panels.items():
        axes.set(
            title=f"{corpus.capitalize()} data",
            xlabel="step",
            ylabel="dev perplexity",
            yscale="log",
            visible=bool(axes.lines),
        )
        axes.yaxis.set_major_formatter(LogFormatter())
        axes.yaxis.set_minor_formatter(LogFormatter())
        for text in axes.legend(fontsize="small").get_texts() if axes.lines else ():
            text.set_parse_math(False)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()


def html_report(plan: Plan, tables: list[Table], replies: dict[str, list[Reply]]) -> str:
    rows = next(iter(replies.values()))
    shown = range(0, len(rows), max(1, len(rows) // _EXAMPLES))[:_EXAMPLES]
    examples = [(rows[number], {title: own[number].reply for title, own in replies.items()}) for number in shown]
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True)
    return template.render(tables=tables, curves=_curves(plan), examples=examples)
