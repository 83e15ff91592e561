"""Files as people bring them give the clean file's rows, or name the cause."""

import bz2
import gzip
import io
import json

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgdist.config import ReaderConfig
from kgdist.errors import KgdistError
from kgdist.inputs.cells import as_list
from kgdist.inputs.importers.convert import convert
from kgdist.inputs.readers import RawExchange, chunks, read_facts, read_replies
from kgdist.records import Conversation
from kgdist.settings import build_config
from tests.helpers import kgdist, read_rows, refused

ROWS = [{"context": ["Où est-ce?", 'it\'s "here"'], "response": "Là, 5"}, {"context": ["a"], "response": "b"}]
CLEAN = [Conversation(**row) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(cell=json.dumps, header="context,response"):
    cells = [(cell(row["context"]), row["response"]) for row in ROWS]
    return (
        header + "\n" + "".join(",".join('"' + text.replace('"', '""') + '"' for text in row) + "\n" for row in cells)
    )


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    return file.getvalue()


def read(folder, name, content, **settings):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [row for chunk in chunks([folder / name], RawExchange, ReaderConfig(**settings)) for row in chunk.rows()]


CELLS = [
    ["Export"],
    [],
    ["Context", "Response"],
    *([json.dumps(row["context"]), row["response"]] for row in ROWS),
    [None],
]
SAVED = {
    "array.json": json.dumps(ROWS, indent=2),
    "rows.jsonl.bz2": bz2.compress(JSONL.encode()),
    "rows.csv.zst": pyarrow.compress(table().encode(), "zstd", asbytes=True),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16.csv.gz": gzip.compress(b"\xfe\xff" + table().encode("utf-16-be")),
    "utf16.json": json.dumps(ROWS).encode("utf-16"),
    "numpy.csv": table(lambda turns: str(np.array(turns))),
    "gaps.csv": table(lambda turns: repr([*turns, None])),
    "mac.csv": table().replace("\n", "\r"),
    "prompts.csv": table(header="Prompt,Completion"),
    "prompts.jsonl": JSONL.replace("context", "prompt").replace("response", "completion"),
    "nan.jsonl": "".join(json.dumps(row | {"author": float("nan"), "rating": float("inf")}) + "\n" for row in ROWS),
    "nulls.jsonl": "".join(
        json.dumps(row | {"id": None, "facts": None, "context": [None, *row["context"]]}) + "\n" for row in ROWS
    ),
    "half-emoji.jsonl": JSONL.replace('"b"', '"b\\ud83d"'),
    "book.xlsx": workbook(notes=[["nothing"]], rows=CELLS),
    "lists.parquet": parquet(
        context=[row["context"] for row in ROWS], response=[[row["response"].encode()] for row in ROWS]
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_it_gives_the_clean_files_rows(tmp_path, name):
    assert read(tmp_path, name, SAVED[name]) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", table().encode("cp1252"), "line 2: the text is not UTF-8.*reader.encoding"),
        ("a.jsonl", JSONL.encode("utf-16")[:-1], "is not utf-16 text"),
        ("a.jsonl.zst", SAVED["rows.csv.zst"][:-9], "not a whole Zstandard file"),
        ("a.jsonl.bz2", SAVED["rows.jsonl.bz2"][:-9], "not a whole bzip2 file"),
        ("a.json", json.dumps([ROWS[0], {"context": "a"}]), "row 2: .*response"),
        ("a.json", json.dumps(ROWS)[:-1], "malformed JSON"),
        ("a.csv", "context,response\n['a' 'b' ... 'y' 'z'],c\n", r"line 2: context looks like a list.*\.\.\."),
        ("a.csv", "context,response\n[{'role': 'user'}],c\n", "line 2: context looks like a list"),
        ("a.csv", "context,response\na,['b' 'c']\n", "response holds a list of 2 texts"),
        ("a.parquet", parquet(context=["a"], response=[{"text": "b"}]), "row 1: response holds a nested value"),
        ("a.parquet", parquet(context=[[{"content": "a"}]], response=["b"]), "row 1: context holds a nested value"),
        ("a.tsv", 'context\tresponse\nwho\t"Best pie\nhow big\t12"\n', "line 2: a quotation mark joins 2 lines"),
        ("a.csv", 'context,response\nwho,"Best pie\nhow big,12"\n', "line 2: a quotation mark joins 2 lines"),
        ("a.xlsx", workbook(train=CELLS, test=CELLS), "rows in train and test.*reader.sheet"),
        ("a.xlsx", b"context,response\n", "not a readable Excel workbook"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_or_else_it_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(KgdistError, match=message):
        read(tmp_path, name, content)


def test_settings_settle_what_is_ambiguous(tmp_path):
    assert read(tmp_path, "a.csv", table().encode("cp1252"), encoding="cp1252") == CLEAN
    assert read(tmp_path, "a.xlsx", workbook(train=CELLS[:4], test=CELLS), sheet="test") == CLEAN
    stray = 'context\tresponse\nwho\t"Best pie\nhow big\t12"\n'
    assert [len(read(tmp_path, "a.tsv", stray, quotes=quotes)) for quotes in (False, True)] == [2, 1]
    assert read(tmp_path, "a.csv", 'context,response\na,"one\ntwo, three"\n')[0].response == "one\ntwo, three"
    with pytest.raises(KgdistError, match="klingon is no text encoding"):
        build_config({"reader.encoding": "klingon"})


@given(st.lists(st.text(st.characters(min_codepoint=1), min_size=1, max_size=90), max_size=5))
def test_any_list_of_texts_survives_json_python_and_numpy(texts):
    for written in (json.dumps(texts), repr(texts), str(np.array(texts, object))):
        assert as_list(written) == texts


def test_text_in_brackets_stays_text():
    for text in ("[laughs]", '["Hi"] she said', "['tis true]", "[1] see below"):
        assert as_list(text) == [text]


def test_null_is_a_blank(tmp_path):
    assert read(tmp_path, "a.jsonl", '{"context": null, "response": null}') == [Conversation([])]
    (tmp_path / "r.jsonl").write_text('{"id": null, "context": null, "reply": null, "references": [null, "a"]}')
    assert [(row.reply, row.references) for row in read_replies(tmp_path / "r.jsonl")] == [("", ["a"])]


SHAREGPT = {
    "conversations": [
        {"from": who, "value": text} for who, text in [("observation", "f"), ("human", "q"), ("gpt", "a")]
    ]
}
IPYTHON = {
    "messages": [{"role": who, "content": text} for who, text in [("user", "q"), ("ipython", "f"), ("assistant", "a")]]
}


def imported(folder, kind, *contents):
    for number, content in enumerate(contents):
        (folder / str(number)).write_bytes(content.encode())
    convert(
        kind, [str(folder / str(n)) for n in range(len(contents))], build_config({"paths.out": str(folder / "out")})
    )
    return read_rows(folder / "out/conversations.jsonl")


@pytest.mark.parametrize("chat", [SHAREGPT, IPYTHON, {"documents": [{"text": "f"}], "prompt": "q", "completion": "a"}])
def test_chats_in_each_shape(tmp_path, chat):
    [row] = imported(tmp_path, "messages", json.dumps([chat]))
    [direct] = read(tmp_path, "a.jsonl", json.dumps(chat))
    assert (
        (row["context"], row["response"], row["facts"])
        == (direct.context, direct.response, ["f"])
        == (["q"], "a", ["f"])
    )


def test_a_chat_keeps_its_roles_and_its_system_prompt_also_when_imported(tmp_path):
    said = [("assistant", "Hi"), ("user", "a"), ("developer", "In verse."), ("user", "b\nc"), ("assistant", "d")]
    chat = json.dumps({"system": "Be brief.", "messages": [{"role": who, "content": text} for who, text in said]})
    imported(tmp_path, "messages", chat)
    for name, content in (("a.jsonl", chat), ("b.jsonl", (tmp_path / "out/conversations.jsonl").read_text())):
        [row] = read(tmp_path, name, content)
        assert (row.context, row.roles) == (["Hi", "a", "b\nc"], ["assistant", "user", "user"])
        assert row.system == "Be brief.\n\nIn verse." and not row.facts
    with pytest.raises(KgdistError, match="one role for each turn"):
        read(tmp_path, "c.jsonl", '{"context": ["a", "b"], "response": "c", "roles": ["user"]}')


def test_only_a_line_feed_ends_a_line_of_aligned_files(tmp_path):
    rows = imported(tmp_path, "lines", "a\rb\r\nc\u2028d\x0ce\n", "x\ny\rz\n")
    assert [(row["context"], row["response"]) for row in rows] == [(["a\rb"], "x"), (["c\u2028d\x0ce"], "y\rz")]


def test_an_fbdialog_episode_starts_where_the_number_does_not_rise(tmp_path):
    rows = imported(tmp_path, "fbdialog", "0 a\tb\n1 c\td\n0 e\tf\n3 g\th\n3 i\tj\n")
    assert [row["context"] for row in rows] == [["a"], ["a", "b", "c"], ["e"], ["e", "f", "g"], ["i"]]


@pytest.mark.parametrize(("kind", "text"), [("fbdialog", "1 q\ta\n"), ("messages", json.dumps(SHAREGPT))])
def test_import_reads_a_pipe(tmp_path, kind, text):
    kgdist("import", kind, "/dev/stdin", "--out", tmp_path, input=text)
    assert [row["response"] for row in read_rows(tmp_path / "conversations.jsonl")] == ["a"]


def test_a_folder_of_documents_is_facts_of_no_entity(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "a.md").write_text(
        "---\ntitle: x\n---\n# Shipping\n\nIt costs **$5**,\nby [post](http://x).\n\n## Can I return it?\n- Yes.\n\n"
        "| Size | Price |\n|---|---|\n| S | $9 |\n"
    )
    (tmp_path / "inner/b.TXT").write_text("A wrapped\nparagraph.\n\nOne fact.\nAnother fact.\n")
    (tmp_path / "c.png").write_bytes(b"\x89")
    texts = ["Shipping: It costs $5, by post (http://x).", "Shipping > Can I return it? Yes."]
    texts += ["Shipping > Can I return it? Size: S, Price: $9"]
    texts += ["A wrapped paragraph.", "One fact.", "Another fact."]
    assert [fact.text for fact in read_facts([tmp_path])] == texts


def test_errors_print_no_control_codes(tmp_path):
    (path := tmp_path / "a\x1b[2J.csv").write_text("x\x1b]0;owned\x07,y\n1,2\n")
    for arguments in (["prepare", "--train", path, "--out", tmp_path / "data"], ["prepare", "--\x1b[2J"]):
        message = refused(*arguments)
        assert "\\x1b[2J" in message
        assert message.replace("\n", "").isprintable()
