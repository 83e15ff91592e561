"""The paper's Tables 1 and 2, and two on the use of facts and on right replies, as Markdown and LaTeX."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kgdist.experiment.results import Result, Results

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}"}
_LATEX |= {">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$"} | {
    sign: f"\\{sign}" for sign in "&%$#_{}"
}


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]


# The columns of Tables 2 to 4, by figure: the heading, and what it means.
COLUMNS = {
    "bleu": (
        "BLEU",
        "Overlap of word sequences with what a person replied. Higher is better, but it hides wrong facts.",
    ),
    "chrf": ("chrF", "Overlap of letter sequences with that reply."),
    "rouge_1": ("ROUGE-1", "Overlap of single words with that reply."),
    "rouge_2": ("ROUGE-2", "Overlap of word pairs with that reply."),
    "rouge_l": ("ROUGE-L", "The longest run of words, gaps allowed, that it shares with that reply."),
    "distinct_1": ("Distinct-1 %", "Different words, as a share of all that the system said. Low means repetitive."),
    "distinct_2": ("Distinct-2 %", "The same for word pairs."),
    "knowledge_f1": ("Knowledge F1", "Word overlap with the nearest fact. Repeating a fact scores 100, right or not."),
    "faithfulness": ("Faithful %", "Numbers in the replies that are in their facts or conversation."),
    "number_recall": ("Number recall %", "Numbers in the person's reply that the system said too."),
    "number_precision": ("Number precision %", "Numbers that the system said and the person did too."),
    "declined": ("Declined %", "Replies in which the system said that it does not know."),
    "accuracy": (
        "Accuracy %",
        "Right replies and right declines. Words decide what is right, so read the replies too.",
    ),
    "wrong": ("Wrong %", "Rows with a reply that is not right. A wrong reply is worse than none."),
    "true_declines": ("True declines %", "Of the questions that the facts do not answer, those that it declined."),
    "false_declines": ("False declines %", "Of the questions that they do answer, those that it declined."),
    "length": ("Words", "The mean length of a reply."),
}
_OVERLAP = ("chrf", "rouge_1", "rouge_2", "rouge_l", "distinct_1", "distinct_2")
_GROUNDING = ("knowledge_f1", "faithfulness", "number_recall", "number_precision", "declined", "length")
_OUTCOMES = ("accuracy", "wrong", "true_declines", "false_declines")


def rounded(value: float, digits: int, like: float | None = None) -> str:
    """Large figures lose their decimals, and huge ones all but two digits. A spread is written `like` its mean."""
    size = abs(value if like is None else like)
    return f"{value:.1e}" if size >= 1e5 else f"{value:,.{0 if size >= 1e3 else digits}f}"


def figure_cell(value: float | None, digits: int, seeds: Sequence[float], interval: Sequence[float] = ()) -> str:
    if value is None:
        return "-"
    if len(seeds) > 1:
        return f"{rounded(value, digits)} ± {rounded(float(np.std(seeds, ddof=1)), digits, value)}"
    return rounded(value, digits) + (
        " ({} to {})".format(*(rounded(end, digits, value) for end in interval)) if interval else ""
    )


def _name(result: Result) -> str:
    return f"Control: {result.title}" if result.control else result.title


def _perplexity_row(result: Result, kind: str) -> list[str]:
    cells = [_name(result)]
    for corpus in ("general", "grounded"):
        one, seeds = result.perplexity.get(corpus), result.by_seed.get(f"{kind}/{corpus}", ())
        cells.append(
            figure_cell(getattr(one, kind), 2, seeds, one.interval if kind == "perplexity" else ()) if one else "-"
        )
    return cells


def _cells(result: Result, names: Sequence[str], intervals: Mapping[str, Sequence[float]] = {}) -> list[str]:
    return [
        figure_cell(getattr(result.figures, name), 1, result.by_seed.get(name, ()), intervals.get(name, ()))
        for name in names
    ]


def _overlap_row(result: Result) -> list[str]:
    figures, test = result.figures, result.figures.against_baseline.get("bleu")
    bleu = figure_cell(figures.bleu, 2, result.by_seed.get("bleu", ()), figures.intervals.get("bleu", ()))
    p_value = "-" if test is None else "<0.001" if test.p_value < 0.0005 else f"{test.p_value:.3f}"
    return [_name(result), bleu, p_value, *_cells(result, _OVERLAP)]


def make_tables(results: Results) -> list[Table]:
    data = "Synthetic toy data" if results.synthetic else f"Data: {results.data}"
    systems, first, seeds = results.systems, results.systems[0].figures, len(results.seeds)
    spread = (
        f"Mean ± standard deviation over {seeds} seeds"
        if seeds > 1
        else "One seed; brackets hold 95% intervals over rows"
    )
    test = "paired t-test of BLEU over rows and seeds" if seeds > 1 else "paired bootstrap of BLEU over rows"
    by_token = len(
        {(corpus, one.tokens) for row in systems if not row.control for corpus, one in row.perplexity.items()}
    ) <= len(systems[0].perplexity)
    kind, unit = ("perplexity", "token") if by_token else ("word_perplexity", "word, since the tokenizers differ")
    judged = [result for result in systems if result.name != "missing-facts"]  # its references are no longer right
    return [
        Table(
            "Table 1: perplexity",
            f"{data}. Per {unit}, on the test rows. {spread}.",
            ["Model", "General data", "Grounded data"],
            [_perplexity_row(result, kind) for result in systems if result.perplexity],
        ),
        Table(
            "Table 2: overlap with people's replies, and diversity",
            f"{data}. {first.replies} test replies ({first.with_references} with references), reranked with weights "
            f"tuned on dev. {spread}. p: two-sided {test}, against {results.baseline}. BLEU: {first.bleu_signature}",
            ["Model", "BLEU", "p", *(COLUMNS[name][0] for name in _OVERLAP)],
            list(map(_overlap_row, systems)),
        ),
        Table(
            "Table 3: use of the facts",
            f"{data}. The replies of Table 2." + f" {spread}." * (seeds > 1),
            ["Model", *(COLUMNS[name][0] for name in _GROUNDING)],
            [[_name(result), *_cells(result, _GROUNDING)] for result in systems],
        ),
        Table(
            "Table 4: right, wrong and declined",
            f"{data}. The replies of Table 2. {spread}.",
            ["Model", *(COLUMNS[name][0] for name in _OUTCOMES)],
            [[_name(result), *_cells(result, _OUTCOMES, result.figures.intervals)] for result in judged],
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
