"""The paper's Tables 1 and 2, as Markdown and LaTeX."""

import re
from dataclasses import dataclass

from kgdist.experiment.results import Result, Results

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}"}
_LATEX |= {">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"} | {
    sign: f"\\{sign}" for sign in "&%$#_{}"
}


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]


def _figure(value: float | None, digits: int, interval: tuple[float, float] | None = None) -> str:
    if value is None:
        return "-"
    return f"{value:.{digits}f}" + (f" ({interval[0]:.{digits}f}-{interval[1]:.{digits}f})" if interval else "")


def _name(result: Result) -> str:
    return f"Control: {result.title}" if result.control else result.title


def _perplexity_row(result: Result) -> list[str]:
    measured = (result.perplexity.get(corpus) for corpus in ("general", "grounded"))
    return [_name(result), *(_figure(one.perplexity, 2, one.interval) if one else "-" for one in measured)]


def _reply_row(result: Result) -> list[str]:
    figures, test = result.figures, result.figures.against_baseline.get("bleu")
    others = (
        figures.distinct_1,
        figures.distinct_2,
        figures.knowledge_f1,
        figures.faithfulness,
        figures.number_recall,
        figures.number_precision,
        figures.declined,
        figures.length,
    )
    bleu = _figure(figures.bleu, 2, figures.intervals.get("bleu"))
    return [_name(result), bleu, _figure(test.p_value if test else None, 3), *(_figure(value, 1) for value in others)]


def make_tables(results: Results) -> list[Table]:
    data = "Synthetic toy data" if results.synthetic else f"Data: {results.data}"
    first = results.systems[0].figures
    return [
        Table(
            "Table 1: perplexity",
            f"{data}. Per token, on the test rows, with 95% bootstrap intervals.",
            ["Model", "General data", "Grounded data"],
            [_perplexity_row(result) for result in results.systems if result.perplexity],
        ),
        Table(
            "Table 2: BLEU-4, diversity and grounding",
            f"{data}. {first.replies} test replies ({first.with_references} with references), "
            "reranked with weights tuned on dev. "
            f"p: paired bootstrap of BLEU against {results.baseline}. BLEU: {first.bleu_signature}",
            ["Model", "BLEU", "p", "Distinct-1 %", "Distinct-2 %", "Knowledge F1", "Faithful %"]
            + ["Number recall %", "Number precision %", "Declined %", "Words"],
            list(map(_reply_row, results.systems)),
        ),
    ]


def markdown(tables: list[Table]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))

    parts = []
    for table in tables:
        cells = [list(map(escaped, row)) for row in (table.header, *table.rows)]
        widths = [max(3, *map(len, column)) for column in zip(*cells)]
        cells.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
        lines = (
            "| " + " | ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) + " |" for row in cells
        )
        parts += [f"## {table.title}", "\n".join(lines), escaped(table.note)]
    return "\n\n".join(parts) + "\n"


def latex(tables: list[Table]) -> str:
    def escaped(text: str) -> str:
        return " ".join(text.split()).translate(str.maketrans(_LATEX))

    lines = []
    for table in tables:
        header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in (table.header, *table.rows))
        lines += [
            r"\begin{table*}",
            r"\centering\footnotesize",
            rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
        ]
        lines += [r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
        lines += [rf"\caption{{{escaped(table.title.partition(': ')[2])}. {escaped(table.note)}}}", r"\end{table*}", ""]
    return "\n".join(lines)
