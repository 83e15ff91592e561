"""The Python API, `respond` and `chat`."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kgdist.api import Conversation, Fact, KgdistError, Responder
from kgdist.knowledge import fact_cache
from tests.helpers import kgdist, lacks, numbered, prepared, read_rows, run, write_rows

DENSE = {"knowledge.retriever": "dense", "knowledge.top_k": 1}


def dense_or_skip(build):
    try:
        return build()
    except KgdistError as error:
        if "knowledge.encoder: cannot load" not in str(error):
            raise
        return lacks(f"a network: {error}")


def facts(dish, name="Zed's"):
    texts = [
        f"the kitchen is known for {dish}",
        "regulars come for the cider",
        "the entrance is on mill street",
        "the doors close at 9",
    ]
    return [{"entity": name, "text": text} for text in texts]


@pytest.mark.parametrize("dish", ["ramen", "tacos", "hiking"])  # in training, the last was never a dish
def test_changing_a_fact_in_the_file_changes_the_reply(models, tmp_path, dish):
    responder = Responder(models("copy"), write_rows(tmp_path / "facts.jsonl", facts(dish)))
    answer = responder.reply("what should i eat at Zed's ?")
    assert (answer.text, answer.entities) == (f"{dish} is the dish to order there", ["Zed's"])
    assert answer.log_prob == pytest.approx(
        responder.scores(["what should i eat at Zed's ?"], [answer.text])[0], abs=1e-4
    )
    assert dish in answer.facts[answer.fact_weights.index(max(answer.fact_weights))]


def test_the_memory_networks_weights_sum_to_one(models):
    responder = Responder(models("mtask-r"), [Fact(**fact) for fact in facts("curry")], reverse=models("reverse"))
    assert sum(responder.reply("where is Zed's ?").fact_weights) == pytest.approx(1)
    assert responder.reply("hello").facts == []


def test_it_needs_neither_deepspeed_nor_a_process_group(models):
    program = f"""if True:
        import sys, torch
        from kgdist.api import Responder
        answer = Responder({str(models("copy"))!r}).reply("hi")
        print(bool(answer.text), "deepspeed" in sys.modules, torch.distributed.is_initialized())"""
    assert run(sys.executable, "-c", program).stdout.split() == ["True", "False", "False"]


def test_respond_answers_every_row_in_order(models, tmp_path):
    rows = [
        {"id": "a", "context": "where is Zed's ?", "response": "there"},
        {"context": ""},
        {"id": 7, "context": ["hi"]},
    ]
    inputs = [
        "--facts",
        write_rows(tmp_path / "facts.jsonl", facts("curry")),
        "--input",
        write_rows(tmp_path / "in.jsonl", rows),
    ]
    done = kgdist("respond", "--model", models("copy"), *inputs, "--out", tmp_path / "out.jsonl")
    replies = read_rows(tmp_path / "out.jsonl")
    assert [(row["id"], bool(row["reply"]), len(row["facts"])) for row in replies] == [
        ("a", True, 4),
        (1, True, 0),
        (7, True, 0),
    ]
    assert (replies[0]["reply"].split()[0], replies[0]["references"]) == ("mill", ["there"])
    assert "2 of 3 contexts" in done.stderr


def test_chat_keeps_its_subject_until_another_is_named(models, tmp_path):
    path = write_rows(tmp_path / "facts.jsonl", facts("curry") + facts("sushi", "Umi\x1b[2J"))
    said = "hello\nwhere is Zed's ?\nand then ?\numi 2j ?\n/reset\nand then ?\n"
    output = kgdist("chat", "--model", models("copy"), "--facts", path, "--method", "top-k", input=said).stdout
    subjects = [line.strip() for line in output.splitlines() if "entit" in line]
    none = "no entity found; answering without facts"
    assert subjects == [none, "entities: Zed's", "entities: Zed's", "entities: Umi [2J", none]
    assert output.count("bot> ") == 5


def test_the_cached_index_follows_the_file_and_survives_damage(models, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(fact_cache, "CACHED_FROM_BYTES", 0)
    responder = Responder(models("copy"))

    def use(dish):
        responder.use_facts(write_rows(tmp_path / "facts.jsonl", facts(dish)))
        assert f"the kitchen is known for {dish}" in responder.reply("Zed's").facts
        return "indexing" in capsys.readouterr().err

    assert [use("curry"), use("curry"), use("sushi")] == [True, False, True]
    for path in tmp_path.glob("kgdist/*/key.npy"):
        os.truncate(path, 10)
    assert use("sushi")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.model"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 50)])
def test_a_damaged_export_is_named(models, tmp_path, name, damage):
    damage(shutil.copytree(models("mtask") / "model", tmp_path / "export") / name)
    with pytest.raises(KgdistError, match=name):
        Responder(tmp_path / "export")


def test_an_empty_facts_file_is_named(models, tmp_path):
    with pytest.raises(KgdistError, match=r"facts\.jsonl is empty"):
        Responder(models("mtask"), write_rows(tmp_path / "facts.jsonl", []))


@pytest.mark.parametrize("name", ["mtask-r", "copy"])
def test_threads_may_share_a_responder(toy, models, name):
    responder, contexts = (
        Responder(models(name), toy.folder),
        [row.context for row in toy.rows("grounded", "test")[:24]],
    )
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(responder.reply, contexts)) == list(map(responder.reply, contexts))


def test_half_an_emoji_is_dropped_and_a_wrong_type_is_named(models):
    responder = Responder(models("copy"), [Fact("Zed\ud83d", "tea \udc00")])
    assert responder.reply("Zed \ud83d") == responder.reply("Zed ")
    assert next(responder.replies([Conversation(["Zed \ud83d"], id="\ud83d1")])).facts == ["tea"]
    with pytest.raises(KgdistError, match="context"):
        responder.reply([5])


def test_dense_retrieval_needs_no_shared_word(models, tmp_path):
    texts = {"Is the internet fast?": "The wifi kept dropping.", "Where can I leave my car?": "Parking is free."}
    responder = dense_or_skip(
        lambda: Responder(models("copy"), [Fact("Zed", text) for text in texts.values()], settings=DENSE)
    )
    rows = [{"context": ["Zed", question], "response": "ok"} for question in texts]
    facts = [{"entity": "Zed", "text": text} for text in texts.values()]
    data = prepared(tmp_path, DENSE, train=numbered(9), dev=rows[:1], test=rows[1:], facts=facts)
    assert [row.facts for split in ("dev", "test") for row in data.rows("grounded", split)] == [
        [x] for x in texts.values()
    ]
    for question, fact in texts.items():
        assert responder.reply(question).facts == responder.reply(question, facts=texts.values()).facts == [fact]


def test_without_the_extra_dense_says_what_to_install(models):
    program = f"""if True:
        import sys
        from kgdist.api import Responder
        Responder({str(models("copy"))!r})
        print("transformers" in sys.modules)
        sys.modules["sentence_transformers"] = None
        Responder({str(models("copy"))!r}, settings={DENSE})"""
    done = run(sys.executable, "-c", program, ok=False)
    assert (done.stdout, "[pretrained]" in done.stderr) == ("False\n", True)


def test_a_model_can_be_made_to_decline_whenever_it_has_no_facts(models):
    for needs in (False, True):
        responder = Responder(models("mtask-r"), settings={"decode.needs_facts": needs})
        rows = [Conversation(["hello"]), Conversation(["hello"], facts=["the doors close at 5"])]
        assert [reply.declined for reply in responder.replies(rows)] == [needs, False]
