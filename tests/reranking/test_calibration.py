import numpy as np
import pytest
from scipy import stats

from kgdist.errors import KgdistError
from kgdist.evaluation.metrics import evaluate
from kgdist.records import Reply
from kgdist.reranking.calibration import calibrate, wrong_against_answered
from kgdist.reranking.choice import Chooser
from kgdist.reranking.nbest import Evidence, NBestRow
from kgdist.reranking.weights import Weights

USUAL = Chooser(Weights(), "No idea.", "english")


def lists(count, seed, telling=1.0):
    """Here only `heading` tells whether a row can be answered, and it does so the other way round than usual."""
    random = np.random.default_rng(seed)
    rows = []
    for number, answerable in enumerate((random.random(count) < 0.5).tolist()):
        signs = {"passage": 1.0, "passage.score": random.normal(0, 3), "passage.length": 2.0}
        signs["passage.heading"] = random.normal(telling * (2 * answerable - 1), 1)
        evidence, references = Evidence(signs, [0], "It is Rome."), ["Rome."] * answerable
        rows.append(
            NBestRow(number, ["Where?"], references, [], ["A fact."], [], False, evidence, answerable=answerable)
        )
    return rows


def figures(rows, weights):
    return evaluate(list(map(Chooser(weights, "No idea.", "english").reply, rows)))


def test_it_learns_the_signs_and_says_what_other_rows_will_give():
    weights, fresh = calibrate(lists(400, 0), USUAL), lists(2000, 1)
    found, (low, high) = figures(fresh, weights), weights.expected.intervals["accuracy"]
    assert figures(fresh, Weights()).accuracy < 50
    assert found.accuracy == pytest.approx(100 * stats.norm.cdf(1), abs=2.5)  # the best that there is
    assert low < found.accuracy < high
    assert (low, high) == pytest.approx(
        100 * np.array(stats.binomtest(round(4 * weights.expected.accuracy), 400).proportion_ci())
    )


def test_signs_that_tell_nothing_promise_nothing():
    assert np.mean([calibrate(lists(60, seed, 0), USUAL).expected.accuracy for seed in range(8)]) < 56


@pytest.mark.parametrize("seed", range(3))
def test_a_bound_on_wrong_replies_holds_on_other_rows_and_still_answers(seed):
    found = figures(lists(2000, 9), calibrate(lists(400, seed), USUAL, max_wrong=5))
    assert found.wrong < 5
    assert found.false_declines < 50


def test_too_few_rows_are_refused():
    with pytest.raises(KgdistError, match="only 5 rows"):
        calibrate(lists(5, 0), USUAL)
    with pytest.raises(KgdistError, match="--max-wrong of 7 or more"):
        calibrate(lists(50, 0), USUAL, max_wrong=1)


def test_the_curve_runs_from_answering_all_to_none():
    rows = lists(50, 0)
    curve = wrong_against_answered(rows, USUAL)
    assert (curve[0], curve[-1]) == ((100, 2 * sum(not row.answerable for row in rows)), (0, 0))


def row(reply, reference="", **fields):
    labels = {"references": [reference]} if reference else {"answerable": False}
    return Reply(id=0, context=["When does the museum open?"], reply=reply, **{"facts": []} | labels | fields)


def test_right_wrong_and_declined_by_a_worked_example():
    found = evaluate(
        [
            row("The museum is open at nine.", "At nine, each day."),
            row("Nine, but ten on Sundays.", "At nine.", gold_facts=["Sundays it is ten."]),
            row("The museum has a cafe.", "At nine."),
            row("Nine statues stand in its sunny garden.", "At nine."),
            row("No idea.", "At nine.", declined=True),
            row("No idea.", declined=True),
            row("No idea.", declined=True),
            row("At nine."),
            Reply(id=0, context=[], reply="Not labelled.", facts=[]),
        ]
    )
    assert (found.labelled, found.accuracy, found.wrong, found.false_declines) == (8, 50, 37.5, 20)
    assert found.true_declines == pytest.approx(200 / 3)
    assert found.intervals["wrong"][0] < 37.5 < found.intervals["wrong"][1]


def test_of_a_faqs_answers_only_the_very_one_is_right():
    pages = [f"See our page on {topic}." for topic in ("hours", "prices")]
    found = evaluate([row(page, pages[0], facts=[f"Why? {page}"]) for page in pages])
    assert found.wrong == 50
