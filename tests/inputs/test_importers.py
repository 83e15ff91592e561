import json
import os

import pytest

from kgdist.errors import KgdistError
from kgdist.inputs.importers.convert import convert
from kgdist.settings import build_config
from tests.helpers import kgdist, prepared, read_rows, refused, write_rows


def imported(folder, kind, contents, **settings):
    for name, content in contents.items():
        (folder / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    result = convert(
        kind, [str(folder / name) for name in contents], build_config({"paths.out": str(folder / "out")}, settings)
    )
    facts = folder / "out/facts.jsonl"
    return read_rows(folder / "out/conversations.jsonl"), read_rows(facts) if facts.exists() else [], result.left_out


def test_the_knowledge_tracks(tmp_path):
    knowledge = {
        "hotel": {
            "1": {
                "name": "Ash",
                "reviews": {"0": {"sentences": {"0": "Quiet."}}},
                "faqs": {"0": {"question": "Pets?", "answer": "No."}},
            },
            "2": {"name": "ASH", "docs": {"0": {"title": "Pool?", "body": "Yes."}}},
        },
        "taxi": {"*": {"name": None, "docs": {"0": {"title": "Cash?", "body": "Yes."}}}},
    }
    logs = [[{"speaker": "U", "text": "hi"}], [{"speaker": "U", "text": "pool?"}]]
    labels = [
        {"target": False},
        {"target": True, "response": "Yes", "knowledge": [{"domain": "hotel", "entity_id": 2}]},
    ]
    rows, facts, left_out = imported(
        tmp_path, "dstc11", {"labels.json": labels, "knowledge.json": knowledge, "logs.json": logs}
    )
    assert [(row["context"], row["response"], row["entities"]) for row in rows] == [
        (["pool?"], "Yes", ["ASH (hotel 2)"])
    ]
    assert [(fact["entity"], fact["text"]) for fact in facts][1:] == [
        ("Ash (hotel 1)", "Pets? No."),
        ("ASH (hotel 2)", "Pool? Yes."),
        ("taxi", "Cash? Yes."),
    ]
    assert list(left_out.values()) == [1]


def test_dstc7_there_and_back(tmp_path):
    convos = "h1\tcats\tt1\t5\t2\tSTART EOS owls hoot EOS do they ?\tyes\r\n"
    convos += 'h2\tcats\tt2\t1\t1\t... "so"\t__UNDISCLOSED__\r\n'
    pages = "x\tcats\tt1\tw.org\t<p> Owls hoot. They hunt. </p>\nx\tcats\tt2\tw.org\t<title> so </title>\n"
    rows, *_ = imported(
        tmp_path, "dstc7", {"convos.txt": convos, "facts.txt": pages}, **{"knowledge.split_sentences": True}
    )
    data = prepared(tmp_path, train=[rows[0] | {"response": "no"}], test=rows, facts=tmp_path / "out/facts.jsonl")
    first, second = data.rows("grounded", "test")
    assert (first.context, first.facts) == (["owls hoot", "do they ?"], ["Owls hoot.", "They hunt."])
    assert (second.facts, second.all_references) == (["so"], [])
    replies = write_rows(tmp_path / "replies.jsonl", [{"id": "h2", "reply": "a\tb\nc"}, {"id": "h1", "reply": "yes"}])
    kgdist("submission", "--replies", replies, "--input", tmp_path / "convos.txt", "--out", tmp_path / "submission.txt")
    assert (tmp_path / "submission.txt").read_text() == convos.replace("__UNDISCLOSED__", "a b c").replace("\r", "")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff1 your persona: i ski.\n2 hi\thello\t\ta|b\n\n3 hobby?\tskiing\n1 __SILENCE__\tyo\n2 bye\tciao\n",
        "text:your persona: i ski.\\nhi\tlabels:hello\ntext:hobby?\tlabels:skiing\tepisode_done:True\n"
        "text:__SILENCE__\tlabels:yo\ntext:bye\teval_labels:ciao\tepisode_done:True",
    ],
)
def test_parlais_two_formats(tmp_path, text):
    rows, _, left_out = imported(tmp_path, "parlai", {"a.txt": text})
    assert [(row["context"], row["response"], row.get("facts")) for row in rows] == [
        (["hi"], "hello", ["i ski."]),
        (["hi", "hello", "hobby?"], "skiing", ["i ski."]),
        (["yo", "bye"], "ciao", None),
    ]
    assert rows[0]["dialogue_id"] == rows[1]["dialogue_id"] != rows[2]["dialogue_id"]
    assert sum(left_out.values()) == 1


def test_chat_messages(tmp_path):
    turns = [
        ("system", "Be brief."),
        ("tool", "We open at 9."),
        ("User", [{"type": "text", "text": "When?"}]),
        ("assistant", "At 9."),
        ("user", "Thanks"),
    ]
    rows, _, left_out = imported(
        tmp_path, "messages", {"a.jsonl": {"messages": [{"role": r, "content": c} for r, c in turns]}}
    )
    assert [(row["context"], row["response"], row["facts"], row["system"]) for row in rows] == [
        (["When?"], "At 9.", ["We open at 9."], "Be brief.")
    ]
    assert left_out == {"last turn without an answer": 1}


def test_aligned_lines(tmp_path):
    rows, *_ = imported(tmp_path, "lines", {"s": "a\tb\nc\u2028d\n\n", "r": "x\ny", "f": "f1\tf2\n\n"})
    assert rows == [
        {"context": ["a", "b"], "response": "x", "facts": ["f1", "f2"]},
        {"context": ["c\u2028d"], "response": "y"},
    ]


@pytest.mark.parametrize(
    ("kind", "contents", "message"),
    [
        ("lines", {"s": "a\nb\n", "r": "x\n"}, "r has no line 2"),
        ("dstc7", {"f": "a\tb\tc\td\te\n", "c": ""}, "line 1 has 5 tab-separated columns"),
        ("messages", {"m": '\n{"messages": 3}'}, "m, line 2"),
        ("parlai", {"p": "hello"}, "neither of ParlAI's formats"),
        ("parlai", {"p": ""}, "no conversation found"),
        ("xml", {"p": ""}, "unknown format"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, kind, contents, message):
    with pytest.raises(KgdistError, match=message):
        imported(tmp_path, kind, contents)
    assert sorted(os.listdir(tmp_path)) == sorted(contents)


def test_a_knowledge_tracks_test_set_there_and_back(tmp_path, models):
    long = " ".join(f"Sentence {number} is on pools." for number in range(30))
    reviews = {"4": {"sentences": {"0": "Nice pool.", "1": long}}}
    knowledge = {
        "hotel": {"7": {"name": "Ash", "reviews": reviews, "faqs": {"2": {"question": "Pets?", "answer": "No."}}}},
        "taxi": {"*": {"name": None, "docs": {"3": {"title": "Cash?", "body": "Yes."}}}},
    }
    logs = [[{"speaker": "U", "text": text}] for text in ("Has Ash a nice pool?", "Bye", "Cash in the taxi?")]
    rows, *_ = imported(tmp_path, "dstc11", {"logs.json": logs, "knowledge.json": knowledge})
    asked, replies = write_rows(tmp_path / "asked.jsonl", [rows[2], rows[0]]), tmp_path / "replies.jsonl"
    facts = ["--facts", tmp_path / "out/facts.jsonl"]
    kgdist("respond", "--model", models("mtask-r"), *facts, "--input", asked, "--out", replies)
    command = ["submission", "--replies", replies, "--input", tmp_path / "logs.json", "--out", tmp_path / "entry.json"]
    assert "needs --knowledge" in refused(*command)
    kgdist(*command, "--knowledge", tmp_path / "knowledge.json")
    first, second, third = json.loads((tmp_path / "entry.json").read_text())
    hotel, (of_taxi, of_hotel) = {"domain": "hotel", "entity_id": 7}, read_rows(replies)
    assert (first["target"], first["response"], second) == (True, of_hotel["reply"], {"target": False})
    assert first["knowledge"] == [
        *(hotel | {"doc_type": "review", "doc_id": 4, "sent_id": number} for number in (0, 1)),
        hotel | {"doc_type": "faq", "doc_id": 2},
    ]
    assert third["knowledge"] == [{"domain": "taxi", "entity_id": "*", "doc_id": 3}]
    write_rows(replies, [of_taxi | {"id": 1}])
    assert "not the one answer to that instance" in refused(*command, "--knowledge", tmp_path / "knowledge.json")
