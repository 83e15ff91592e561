"""Every judgement here is simulated."""

import csv
import json
import random

import pytest
from scipy.stats import ttest_1samp

from kgdist.errors import KgdistError
from kgdist.evaluation.human import Key, judge
from kgdist.formats import read_versioned
from tests.helpers import kgdist, write_rows


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    for name, text in (("ours", "=1+{}"), ("theirs", "plain {}")):
        write_rows(
            folder / f"{name}.jsonl", [{"id": n, "context": [f"q{n}"], "reply": text.format(n)} for n in range(60)]
        )
    files = ["--replies", folder / "ours.jsonl", "--baseline", folder / "theirs.jsonl", "--key", folder / "key.json"]
    for _ in range(2):  # the same seed gives the same sheet, or the second call would refuse to replace it
        kgdist("pairs", *files, "--out", folder / "sheet.csv", "--set", "evaluate.pairs=40")
    return folder


def pairs(study):
    with (study / "sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_sheet_is_blind_balanced_and_holds_no_formula(study):
    assert "ours" not in (study / "sheet.csv").read_text()
    assert sorted(row["reply #1"][:3] for row in pairs(study)) == ["'=1"] * 20 + ["pla"] * 20


def test_means_tests_and_the_variance_rule_on_simulated_judges(study, tmp_path):
    rng, lines, scores = random.Random(0), ["Simulated judgements", "ID;Judge;Appropriate;Informative"], []
    for row in pairs(study):
        side, votes = 1 if row["reply #1"].startswith("'") else 2, [rng.random() < 0.5 for _ in range(7)]
        scores.append(0.5 + 0.25 * sum(votes) / 7)
        lines += [
            f"{row['id']};j{n};about the same;{f'MAYBE #{side}' if vote else 'About the Same'}"
            for n, vote in enumerate(votes)
        ]
        lines.append(f"{row['id']};wild;Clearly #{rng.choice('12')};Clearly #{rng.choice('12')}")
    (tmp_path / "answers.csv").write_text("\r\n".join(lines))
    done = kgdist(
        "judgements",
        "--answers",
        tmp_path / "answers.csv",
        "--key",
        study / "key.json",
        "--out",
        tmp_path / "votes.png",
        "--json",
    )
    verdict, expected = json.loads(done.stdout), ttest_1samp(scores, 0.5)
    informative, (low, high) = verdict["questions"]["informative"], expected.confidence_interval()
    assert verdict["dropped_judges"] == ["wild"]
    assert (informative["mean"], informative["margin"]) == pytest.approx(((low + high) / 2, (high - low) / 2))
    assert informative["p_value"] == pytest.approx(expected.pvalue, rel=1e-6, abs=0)
    assert verdict["questions"]["appropriate"]["votes"] == {"system": {"4": 40}, "baseline": {"4": 40}}
    assert (tmp_path / "votes.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("pair0,,", "line 2: unknown id 'pair0'"),
        ("{},2,", "unknown label '2'"),
        ("{0},Maybe #1,\n{0},Maybe #1,", "already judged"),
        ("{},,", "no answer"),
    ],
)
def test_bad_sheets_are_named(study, tmp_path, rows, message):
    (tmp_path / "answers.csv").write_text("id,appropriate,informative\n" + rows.format(pairs(study)[0]["id"]))
    with pytest.raises(KgdistError, match=message):
        judge([tmp_path / "answers.csv"], read_versioned(study / "key.json", Key))
