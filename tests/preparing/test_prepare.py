import gzip
import json
import os
import random
import resource

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from kgdist.config import Mix
from kgdist.data.shards import read_block
from kgdist.data.streams import Stream
from kgdist.errors import KgdistError
from kgdist.inputs import sources
from kgdist.settings import read_recipe
from tests.drill import drill_prepare
from tests.helpers import KGDIST, kgdist, numbered, prepared, read_rows, refused, run, sets, write_rows

ROWS = [
    {"context": [f"hi {n}", "é, then; what?"], "response": f'say "n{n}"', "entities": [str(n % 3)]} for n in range(30)
]
FACTS = [{"entity": str(n), "text": f"fact f{n}"} for n in range(3)]


def table(separator=",", header=("context", "response", "entities"), cell=json.dumps):
    rows = [header, *((cell(row["context"]), row["response"], row["entities"][0]) for row in ROWS)]
    return "".join(separator.join('"' + text.replace('"', '""') + '"' for text in row) + "\n" for row in rows)


JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
SAVED = {
    "bom.jsonl": "\ufeff" + JSONL,
    "crlf.jsonl": JSONL.replace("\n", "\r\n\r\n"),
    "numeric.jsonl": "".join(json.dumps(row | {"entities": [int(row["entities"][0])]}) + "\n" for row in ROWS),
    "floats.jsonl": "".join(json.dumps(row | {"entities": float(row["entities"][0])}) + "\n" for row in ROWS),
    "packed.jsonl.gz": JSONL,
    "plain.csv": table(),
    "pandas.csv": table(cell=repr),
    "excel.CSV": "\ufeffExport of May;;\r\n;;\r\n"
    + table(";", (" Context", "RESPONSE", "Entities")).replace("\n", "\r\n;;\r\n"),
    "tabs.tsv.gz": table("\t"),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("clean"), train=ROWS, facts=FACTS).manifest.fingerprint


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_data(tmp_path, clean, name):
    content = SAVED[name].encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert prepared(tmp_path, train=tmp_path / name, facts=FACTS).manifest.fingerprint == clean


def test_parquet_with_a_column_mapping(tmp_path, clean):
    rows = [
        {"Q1": row["context"][0], "Q2": row["context"][1], "A": row["response"], "place": float(row["entities"][0])}
        for row in ROWS
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    mapping = {"reader.columns": {"context": ["q1", "q2"], "response": "a", "entities": "place"}}
    assert prepared(tmp_path, mapping, train=tmp_path / "rows.parquet", facts=FACTS).manifest.fingerprint == clean


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "a.jsonl is empty"),
        ("a.jsonl", b"\xef\xbb\xbf\n\n", "a.jsonl is empty"),
        ("a.jsonl", b'{"context": "a", "response": "b"}\n{"context": ', "a.jsonl, line 2"),
        ("a.jsonl", b'\n\n{"context": "a"}', "line 3: .*response"),
        ("a.jsonl", b'{"context": 5, "response": "b"}', "line 1: .*context"),
        ("a.jsonl", b'\n{"context": "caf\xe9", "response": "b"}', "line 2: the text is not UTF-8"),
        ("a.jsonl", json.dumps({"context": ["a"] * 1001, "response": "b"}).encode(), "more than 1,000 turns"),
        ("a.jsonl", b'{"context": "a", "response": " "}', "no row of --train is usable.*blank response"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "not a whole gzip file"),
        ("a.csv", b"question,answer\na,b\n", "no header with the columns context, response"),
        ("a.csv", b"context,response\na,b\nc,d,e\n", "line 3 has 3 cells"),
        ("a.csv", b'context,response\na,"b\nc,d\n', "line 2: .*reader.quotes"),
        ("a.csv", b"context,response\n", "a.csv is empty"),
        ("a.parquet", b"PAR1", "not a readable Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(KgdistError, match=message):
        prepared(tmp_path, {"prepare.workers": 2}, train=tmp_path / name)
    assert os.listdir(tmp_path) == [name]


def test_an_endless_line_is_refused_under_a_memory_cap(tmp_path):
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(1200 << 20)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20))

    assert "line 1 is longer than 16 MiB" in refused(
        "prepare", "--train", tmp_path / "huge.jsonl", "--out", tmp_path / "data", preexec_fn=cap
    )


def test_every_row_is_accounted_for(tmp_path):
    rows = [
        *numbered(20, entities=["0"]),
        *numbered(3, 20, entities=["nobody"]),
        *numbered(2, 30),
        {"context": [], "response": "x"},
    ]
    report = prepared(tmp_path, train=rows, dev=numbered(1), test=numbered(1, 99), facts=FACTS).manifest.report["train"]
    assert (report.read, report.kept, report.dropped) == (26, 24, {"blank context": 1, "holds a held-out exchange": 1})
    coverage = [report.notes[name] for name in ("with facts", "naming an entity without facts", "linked to no entity")]
    assert coverage == [19, 3, 2]  # of the rows kept


def test_a_finished_result_is_kept_unless_asked(tmp_path, capsys):
    first = prepared(tmp_path, general=numbered(50)).manifest.fingerprint
    assert prepared(tmp_path, general=numbered(50)).manifest.fingerprint == first
    assert "up to date" in capsys.readouterr().err
    with pytest.raises(KgdistError, match=r"seed \(0 -> 1\)"):
        prepared(tmp_path, {"seed": 1}, general=numbered(50))
    assert prepared(tmp_path, {"seed": 1, "overwrite": True}, general=numbered(50)).manifest.fingerprint != first
    (tmp_path / "data/notes.txt").write_text("mine")
    with pytest.raises(KgdistError, match=r"would delete .*notes\.txt"):
        prepared(tmp_path, {"overwrite": True}, general=numbered(50))


def test_the_data_does_not_depend_on_workers_or_on_how_the_input_is_cut(tmp_path, monkeypatch):
    rows, settings = (
        dialogues(60),
        {"prepare.shard_rows": 70, "tokenizer": {"type": "bpe", "vocab_size": 350, "sample_rows": 50}},
    )
    whole = prepared(tmp_path / "a", settings, general=rows)
    monkeypatch.setattr(sources, "PIECE_BYTES", 900)
    assert prepared(tmp_path / "b", settings | {"prepare.workers": 3}, general=rows).manifest == whole.manifest


def test_mpi_ranks_make_the_same_data_and_share_an_error(tmp_path, corpus, toy):
    inputs = [word for name, paths in corpus.items() for word in (f"--{name}", *paths)]
    run("mpiexec", "-n", 3, *KGDIST, "prepare", *inputs, "--config", "demo", "--out", tmp_path / "data")
    assert json.loads((tmp_path / "data/manifest.json").read_text())["fingerprint"] == toy.manifest.fingerprint
    bad = write_rows(tmp_path / "bad.jsonl", [{"context": "a"}])
    assert (
        "bad.jsonl, line 1"
        in run("mpiexec", "-n", 2, *KGDIST, "prepare", *inputs, "--dev", bad, "--out", tmp_path / "x", ok=False).stderr
    )


def test_it_continues_after_kills(tmp_path, corpus):
    drill_prepare(corpus, tmp_path, kills=3, seed=0)


def test_odd_paths_globs_and_a_reused_tokenizer(tmp_path, toy):
    folder = tmp_path / "a b#c?d;{e}[f]"
    folder.mkdir()
    for number in range(2):
        write_rows(tmp_path / f"part{number}.jsonl", numbered(10, 10 * number))
    inputs = ["--general", tmp_path / "part*.jsonl", "--general", write_rows(folder / "more.jsonl", numbered(5, 50))]
    assert "general: 25 read" in kgdist("prepare", *inputs, "--tokenizer", toy.folder, "--out", folder / "data").stdout
    assert (folder / "data/tokenizer.model").read_bytes() == toy.tokenizer.model
    shown = json.loads(kgdist("inspect", "--data", folder / "data", "--json").stdout)["general/nofacts"]
    assert (shown["examples"], shown["unknown_rate"], len(shown["shown"])) == (23, 100, 3)
    kgdist(
        "train", "--data", folder / "data", "--out", folder / "run", *sets({"train.steps": 2, "model.hidden_size": 4})
    )


def dialogues(count, name="d", **fields):
    rows = []
    for number in range(count):
        turns = [f"{name}{number} t{turn}" for turn in range(6)]
        rows += [{"context": turns[max(0, end - 3) : end], "response": turns[end], **fields} for end in range(1, 6)]
    return rows


def training_turns(data):
    for corpus in data.manifest.shards:
        stream = Stream(data, Mix(corpus, "nofacts"), 0)
        examples = stream.read(0, stream.size)
        for number in range(len(examples)):
            yield data.tokenizer.decode([*examples.source[number].tolist(), *examples.target[number].tolist()])


@pytest.mark.parametrize("shuffled", [False, True])
def test_no_held_out_exchange_occurs_in_any_training_stream(tmp_path, shuffled):
    grounded = dialogues(80, entities=["0"])
    general = dialogues(80) + dialogues(80, "g")  # the general corpus repeats the grounded dialogues
    if shuffled:
        random.Random(0).shuffle(grounded)
    data = prepared(tmp_path, {"tokenizer.type": "bpe"}, general=general, train=grounded, facts=FACTS)
    training = "\n".join(training_turns(data))
    assert len(data.manifest.held_out) == 4
    for name in data.manifest.held_out:
        for row in data.rows(*name.split("/")):
            assert f"{row.context[-1]} {row.response}" not in training
    assert training.count(" t0 ") > 200


def test_splits_are_by_dialogue_id_or_by_chains(tmp_path):
    by_id = [row | {"dialogue_id": number % 40} for number, row in enumerate(numbered(200))]
    data = prepared(tmp_path, general=dialogues(40), train=by_id)
    assert set(data.manifest.held_out.values()) == {10}
    assert len({row.dialogue_id for row in data.rows("grounded", "dev")}) == 2
    assert len({row.response.split()[0] for row in data.rows("general", "test")}) == 2


def test_stock_exchanges_stay_in_training(tmp_path):
    stock = [{"context": [f"turn {n}", "thanks"], "response": "you are welcome"} for n in range(20)]
    data = prepared(tmp_path, train=stock + numbered(5), dev=stock[:1], test=numbered(1, 50))
    assert data.manifest.report["train"].dropped == {"holds a held-out exchange": 1}


def test_unseen_entities_occur_nowhere_in_training(tmp_path):
    facts = [{"entity": f"place{n}", "text": f"secret{n}"} for n in range(40)]
    rows = [{"context": [f"about place{n % 40} q{n}"], "response": f"a{n}"} for n in range(200)]
    chatter = [{"context": [f"g{n}"], "response": f"I like place{n % 40} r{n}"} for n in range(80)]
    data = prepared(
        tmp_path, {"holdout.method": "unseen", "tokenizer.type": "bpe"}, general=chatter, train=rows, facts=facts
    )
    held = {name for split in ("dev", "test") for row in data.rows("grounded", split) for name in row.entities}
    assert len(held) == 4
    assert held.isdisjoint(" ".join(training_turns(data)).split())


def test_the_papers_rules_and_selection(tmp_path):
    facts = [
        {"entity": name, "text": f"{dish} tip{n}"}
        for name, dish, tips in [("Sino", "dumplings", 10), ("Ask", "pasta", 10), ("Tiny", "tea", 9)]
        for n in range(tips)
    ]
    rows = [
        {"context": [f"=at @sino q{n}"], "response": f"have fun w{n}" if n % 10 else f"dumplings tip1 w{n}"}
        for n in range(100)
    ]
    rows += [
        {"context": [text], "response": "x", "author": who}
        for text, who in [("#tiny", "a"), ("Sino", "b"), ("@sino", "@Ask")]
    ]
    rules = read_recipe("paper-corpus") | {"holdout": {"method": "informative", "pool": 5, "sample": 15, "rows": 3}}
    data = prepared(tmp_path / "scores", rules, train=rows, facts=facts)
    assert data.manifest.report["train"].dropped == {"no entity with facts": 2, "written by a known handle": 1}
    assert "by scores alone" in data.manifest.holdout
    assert ["dumplings" in row.response for split in ("dev", "test") for row in data.rows("grounded", split)] == [
        True
    ] * 6

    header, *lines = (data.folder / "selection-sheet.csv").read_text("utf-8-sig").splitlines()
    assert len(lines) == 15
    assert all("\"'=at" in line for line in lines)
    answers = tmp_path / "simulated.csv"
    answers.write_text("\n".join([header, *(line[:-2] + ("Yes" if "have fun" in line else "no") for line in lines)]))
    judged = prepared(tmp_path / "judged", rules, train=rows, facts=facts, answers=answers)
    assert (
        sum(
            "have fun" in row["response"]
            for split in ("dev", "test")
            for row in read_rows(judged.folder / f"grounded/{split}.jsonl")
        )
        == 5
    )
    in_place = answers.replace(data.folder / "selection-sheet.csv")
    with pytest.raises(KgdistError, match="has been edited"):
        prepared(tmp_path / "scores", rules | {"overwrite": True}, train=rows, facts=facts, answers=in_place)
    in_place.rename(answers)
    with pytest.raises(KgdistError, match="the sheet was made from other conversations"):
        prepared(tmp_path / "other", rules, train=[rows[-1], *rows[1:100], rows[0]][::-1], facts=facts, answers=answers)


def test_sorted_input_is_shuffled_across_the_whole_corpus(tmp_path):
    data = prepared(tmp_path, {"prepare.shard_rows": 100, "holdout.rows": 0}, general=numbered(1000))
    block = read_block(data.shards("general")[0], data.blocks("general")[0])
    places = np.array([int(data.tokenizer.decode(block.target[n].tolist())[5:]) for n in range(len(block))])
    assert np.histogram(places, 4, (0, 1000))[0].min() > 10
    assert abs(np.corrcoef(places, np.arange(len(places)))[0, 1]) < 0.3


def test_long_facts_are_indexed_in_pieces_and_recall_and_coverage_are_reported(tmp_path):
    facts = [{"entity": "Zed", "text": text} for text in ("la la la la la call 01223 987654", "hot soup", "cold tea")]
    rows = [*numbered(8, entities=["Zed"]), {"context": "Zed?", "response": "a"}, {"context": "Yak?", "response": "b"}]
    test = [{"context": "Soup at Zed?", "response": "c", "gold_facts": ["hot soup", "cold tea"]}]
    test += [{"context": "Can I call Zed?", "response": "d", "gold_facts": facts[0]["text"]}]
    inputs = {"train": rows, "facts": facts, "test": test, "dev": numbered(1, 70)}
    flags = [word for name, own in inputs.items() for word in (f"--{name}", write_rows(tmp_path / name, own))]
    own = sets({"tokenizer.type": "word", "tokenizer.max_fact_tokens": 5, "knowledge.top_k": 1})
    report = kgdist("prepare", *flags, "--out", tmp_path / "data", *own).stdout
    assert [row["facts"] for row in read_rows(tmp_path / "data/grounded/test.jsonl")] == [
        ["hot soup"],
        ["call 01223 987654"],
    ]
    assert "link coverage: 50.0%" in report
    assert "recall at 1 of the gold facts: 75.0%" in report
    assert "truncated facts" not in report
