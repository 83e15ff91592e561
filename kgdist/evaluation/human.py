"""The paper's human evaluation: blind pairs out, five-point answers in (Table 3, Figures 4 and 5)."""

import io
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import msgspec
import numpy as np

from kgdist.errors import KgdistError
from kgdist.evaluation.bootstrap import t_test
from kgdist.evaluation.metrics import paired
from kgdist.files import fingerprint
from kgdist.formats import Versioned
from kgdist.inputs.sheets import read_sheet, sheet_bytes
from kgdist.records import Name, Reply

QUESTIONS = ("appropriate", "informative")
ANSWERS = {"Clearly #1": 1.0, "Maybe #1": 0.75, "About the same": 0.5, "Maybe #2": 0.25, "Clearly #2": 0.0}


class Pair(msgspec.Struct):
    row: Name
    system_first: bool


class Key(Versioned, kw_only=True):
    """What the judges must not see."""

    format: str = "kgdist-pairs-key"
    version: int = 1
    system: str
    baseline: str
    pairs: dict[str, Pair]


class Preference(msgspec.Struct):
    """The system's mean score; the baseline's is 1 minus it."""

    mean: float
    margin: float | None  # half the 95% interval
    p_value: float | None
    pairs: int
    votes: dict[str, dict[int, int]]  # for the system and the baseline: how many pairs got each number of votes


class Verdict(msgspec.Struct):
    system: str
    baseline: str
    judges: int
    dropped_judges: list[str]
    blank_answers: int
    questions: dict[str, Preference]


def blind_pairs(
    system: Sequence[Reply], baseline: Sequence[Reply], names: tuple[str, str], count: int, seed: int
) -> tuple[bytes, Key]:
    """The judges' sheet and its key. Each system is on the left in half of the pairs."""
    paired(system, baseline)
    random = np.random.default_rng(seed)
    chosen = random.permutation(len(system))[:count].tolist()
    sides = random.permutation(len(chosen)) % 2 == random.integers(2)
    rows, pairs = [], {}
    for number, (row, first) in enumerate(zip(chosen, sides.tolist()), 1):
        replies = [system[row].reply, baseline[row].reply][:: 1 if first else -1]
        name = f"pair{number}-{fingerprint([system[row].context, replies])[:6]}"  # no other sheet's id fits this key
        rows.append((name, "\n".join(system[row].context), *replies, "", "", ""))
        pairs[name] = Pair(system[row].id, first)
    sheet = sheet_bytes(("id", "context", "reply #1", "reply #2", *QUESTIONS, "judge"), rows)
    return sheet, Key(system=names[0], baseline=names[1], pairs=pairs)


def _squashed(label: str) -> str:
    return re.sub(r"[\s#]", "", label.casefold())


def _read_scores(
    sheets: Sequence[str | Path], key: Key, encoding: str
) -> tuple[dict[str, dict[tuple[str, str], float]], int]:
    """By judge, the system's score for each (question, pair); and the number of blank answers."""
    values = {_squashed(label): value for label, value in ANSWERS.items()}
    scores: dict[str, dict[tuple[str, str], float]] = defaultdict(dict)
    blank = 0
    for path, where, cells in read_sheet(sheets, encoding, ("id", *QUESTIONS), ("judge",)):
        name, judge = cells["id"].casefold(), cells.get("judge", "").casefold() or str(path)
        if name not in key.pairs:
            raise KgdistError(f"{where}: unknown id {cells['id']!r}; the key has no such pair")
        for question in QUESTIONS:
            if not (label := _squashed(cells[question])):
                blank += 1
            elif label not in values:
                raise KgdistError(f"{where}: unknown label {cells[question]!r}; write one of {', '.join(ANSWERS)}")
            elif (question, name) in scores[judge]:
                raise KgdistError(
                    f"{where}: {judge} has already judged {name}; give each judge a file, or a name under `judge`"
                )
            else:
                scores[judge][question, name] = values[label] if key.pairs[name].system_first else 1 - values[label]
    return scores, blank


def _preference(by_pair: list[list[float]]) -> Preference:
    means = np.array(list(map(fmean, by_pair)))
    margin = p_value = None
    if len(means) > 1:  # the pair is the unit, since its judges see the same replies
        error = float(means.std(ddof=1)) / math.sqrt(len(means))
        (low, high), p_value = t_test(float(means.mean()) - 0.5, error, len(means) - 1)
        margin = (high - low) / 2
    votes = {  # partial votes are rounded up for both systems, as in the paper
        "system": Counter(math.ceil(sum(scores)) for scores in by_pair),
        "baseline": Counter(math.ceil(len(scores) - sum(scores)) for scores in by_pair),
    }
    return Preference(
        float(means.mean()), margin, p_value, len(means), {who: dict(sorted(n.items())) for who, n in votes.items()}
    )


def judge(sheets: Sequence[str | Path], key: Key, encoding: str = "utf-8") -> Verdict:
    """Judges whose variance lies more than two standard deviations from the mean variance are dropped."""
    scores, blank = _read_scores(sheets, key, encoding)
    if not scores:
        raise KgdistError(f"the sheets hold no answer in the columns {' and '.join(QUESTIONS)}")
    variances = np.array([np.var(list(own.values())) for own in scores.values()])
    outlying = np.abs(variances - variances.mean()) > 2 * variances.std() + 1e-12
    dropped = [name for name, out in zip(scores, outlying) if out]
    kept: dict[str, dict[str, list[float]]] = {question: defaultdict(list) for question in QUESTIONS}
    for name, own in scores.items():
        for (question, pair), score in own.items() if name not in dropped else ():
            kept[question][pair].append(score)
    questions = {question: _preference(list(pairs.values())) for question, pairs in kept.items() if pairs}
    return Verdict(key.system, key.baseline, len(scores), dropped, blank, questions)


def vote_histograms(verdict: Verdict) -> bytes:
    """A PNG with the bins from a unanimous vote down to a bare majority; the rest mirror them."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5 * len(verdict.questions), 3.8), layout="constrained")
    for axes, (question, preference) in zip(
        figure.subplots(1, len(verdict.questions), squeeze=False)[0], verdict.questions.items()
    ):
        most = max(max(counts) for counts in preference.votes.values())
        bins = np.arange(most, most // 2, -1)
        for shift, who in ((-0.2, "system"), (0.2, "baseline")):
            axes.bar(np.arange(len(bins)) + shift, [preference.votes[who].get(int(votes), 0) for votes in bins], 0.4)
        axes.set_xticks(range(len(bins)), map(str, bins))
        axes.set(title=f"Which reply is more {question}?", xlabel="judges who preferred it", ylabel="pairs")
    legend = figure.legend(
        axes.containers, [f" {verdict.system}", f" {verdict.baseline}"], loc="outside lower center", ncols=2
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120)
    return image.getvalue()
