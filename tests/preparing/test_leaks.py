"""Held-out rows never reach training, also when the data is prepared again."""

import random

import pytest

from kgdist.data.dataset import Dataset
from kgdist.errors import KgdistError
from tests.helpers import kgdist, numbered, prepared, write_rows

FACTS = [{"entity": f"place{n}", "text": f"say n{n}"} for n in range(60)]


def dialogues(numbers, ids=False):
    return [
        {"context": [f"place{n % 60} d{n} t{turn}" for turn in range(end)], "response": f"place{n % 60} d{n} t{end}"}
        | ({"dialogue_id": place} if ids else {})
        for place, n in enumerate(numbers)
        for end in (1, 2)
    ]


def held_out(data, *splits):
    return {row.response for split in splits for row in data.rows("grounded", split)}


@pytest.mark.parametrize("ids", [False, True])
@pytest.mark.parametrize("method", ["random", "unseen", "informative"])
def test_the_split_follows_content_and_its_own_seed(tmp_path, ids, method):
    settings = {"holdout": {"method": method, "rows": 20, "pool": 30, "sample": 50}}
    first = prepared(tmp_path / "a", settings, train=dialogues(range(300), ids), facts=FACTS)
    numbers = [1000, *(random.Random(0).sample(range(300), 300) if method != "informative" else range(300))]
    again = prepared(tmp_path / "b", settings | {"seed": 7}, train=dialogues(numbers, ids), facts=FACTS[::-1])
    new = {row["response"] for row in dialogues([1000])}
    # The informative rows are the best by scores, and a new row can move the last of them.
    assert len(held_out(again, "test") - new - held_out(first, "test", "dev")) <= (method == "informative")
    other = prepared(tmp_path / "c", settings | {"holdout.seed": 1}, train=dialogues(range(300), ids), facts=FACTS)
    assert len(held_out(other, "test") & held_out(first, "test")) < len(held_out(first, "test")) / 2


def test_a_model_scored_on_other_data_says_so(toy, models, tmp_path):
    other = prepared(tmp_path, train=numbered(40))
    for command in (["perplexity", "--json"], ["generate", "--out", tmp_path / "lists", "--set", "decode.beam_size=2"]):
        done = kgdist(*command, "--model", models("mtask"), "--data", other.folder)
        assert "was trained on other data" in done.stderr
    own = kgdist("perplexity", "--json", "--model", models("mtask"), "--data", toy.folder)
    assert ('"own_data":true' in own.stdout, "other data" in own.stderr) == (True, False)


@pytest.mark.parametrize(
    "twin",
    [
        ("ГДЕ JOE'S CAFÉ?", "it's İyi"),
        ("где joe’s cafe\u0301", "It´s iyi!"),
        ("где\u00a0joe's\u3000café？", "it's\u200b iyi…"),
        ("где ｊｏｅ's café", "it&#39;s iyi."),
    ],
)
def test_twins_of_a_test_row_leave_training(tmp_path, twin):
    test = [{"context": "Где Joe's café?", "response": "It's iyi"}, {"context": "ok", "response": ":)"}]
    train = [{"context": twin[0], "response": twin[1]}, {"context": "ok", "response": "?"}, *numbered(5)]
    data = prepared(tmp_path, train=train, dev=numbered(1, 50), test=test)
    assert data.manifest.report["train"].dropped == {"holds a held-out exchange": 1}


def test_stock_exchanges_that_stay_are_reported(tmp_path):
    stock = [{"context": [f"turn {n}", "Thanks!"], "response": "You are welcome"} for n in range(9)]
    data = prepared(
        tmp_path, train=stock, dev=numbered(1), test=[{"context": ["x", "thanks"], "response": "you are welcome."}]
    )
    assert data.manifest.report["train"].notes["kept though they hold a held-out stock exchange"] == 9


def test_one_file_as_dev_and_test_is_refused(tmp_path):
    with pytest.raises(KgdistError, match="--dev and --test have a file in common"):
        prepared(tmp_path, train=numbered(9), dev=numbered(2, 50), test=numbered(2, 50))


def test_dialogue_ids_of_different_files_do_not_meet(tmp_path):
    general, train, more = (
        [row | {"dialogue_id": n} for n, row in enumerate(numbered(100, at))] for at in (0, 200, 400)
    )
    for name, rows in (("a", train), ("b", more)):
        write_rows(tmp_path / f"train-{name}.jsonl", rows)
    data = prepared(tmp_path, general=general, train=tmp_path / "train-*.jsonl")
    assert [report.dropped for report in data.manifest.report.values()] == [{}, {}]
    assert [row.dialogue_id for row in data.rows("grounded", "test")].count(
        data.rows("grounded", "test")[0].dialogue_id
    ) == 1


def test_prepare_says_when_held_out_responses_stand_in_the_facts(tmp_path):
    long = " ".join(f"Step {n} comes next." for n in range(60))
    sheet = write_rows(
        tmp_path / "faq.jsonl",
        [{"question": "When is tea?", "answer": "Tea is at five. Be early."}, {"question": "How?", "answer": long}],
    )
    train = write_rows(tmp_path / "train.jsonl", dialogues(range(20)))
    responses = ["tea is at five", long, "Tea is at six.", "Tea"]
    test = write_rows(tmp_path / "test.jsonl", [{"context": "When is tea?", "response": one} for one in responses])
    done = kgdist(
        "prepare",
        "--train",
        train,
        "--dev",
        write_rows(tmp_path / "dev.jsonl", dialogues([99])),
        "--test",
        test,
        "--facts",
        sheet,
        "--out",
        tmp_path / "data",
    )
    assert "2 of 6 held-out responses stand word for word in the facts" in done.stderr
    store = Dataset(tmp_path / "data").fact_index().store
    assert (store.fact(len(store) - 1).source, store.fact(0).questions) == (f"{sheet}, line 2", ("When is tea?",))
