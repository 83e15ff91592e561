"""Replies without a model, by words alone and with the usual encoder and cross-encoder."""

import json

import pytest

from kgdist.api import Conversation, Fact, KgdistError, Responder
from kgdist.cli.main import main
from kgdist.config import CROSS_ENCODER, KnowledgeConfig
from kgdist.knowledge import cross_encoder, dense, hub
from kgdist.knowledge.words import language_of
from tests.helpers import ROOT, from_hub, kgdist, read_rows, refused, sets, write_rows

BY_WORDS = {"decode.checker": "words", "knowledge.retriever": "lexical"}
FILLER = "The workshop was founded by two sisters, who had raced for years and wanted a place of their own. " * 2
MANUAL = f"""# Shipping

## Germany

Shipping costs $9.

## France

Shipping costs $14.

# Classes

{FILLER}A repair class is held on the first Monday of each month. Tea is served afterwards in the yard.

A repair class costs $30.

# Warranty

The warranty does not cover:

- worn brake pads
- water damage
"""


@pytest.fixture(scope="module", params=["words", "models"])
def responder(request):
    if request.param == "models":
        from_hub(CROSS_ENCODER), from_hub(KnowledgeConfig().encoder)
    return Responder(settings=BY_WORDS if request.param == "words" else {})


@pytest.fixture
def manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/shop.md").write_text(MANUAL)
    return "docs"


def test_it_quotes_the_sentence_that_answers_with_its_source(responder, manual):
    responder.use_facts(manual)
    answer = responder.reply("When is the repair class held?")
    assert answer.text == "A repair class is held on the first Monday of each month."
    assert [(one.text, one.fact, one.source) for one in answer.citations] == [(answer.text, 0, "docs/shop.md, line 13")]
    assert responder.reply("What does shipping to France cost?").text == "Shipping costs $14."
    assert responder.reply("Does the warranty cover water damage?").text.endswith("does not cover: water damage")


def test_it_declines_what_no_fact_answers_and_is_polite(responder, manual):
    responder.use_facts(manual)
    turns = "Who won the world cup?", "Do you sell skis?", "Hello", "thanks, bye!"
    replies = list(responder.replies(Conversation([turn]) for turn in turns))
    assert [(row.declined, row.citations) for row in replies] == [(True, [])] * 2 + [(False, [])] * 2


def test_a_follow_up_keeps_its_topic_and_a_new_question_does_not(responder, manual):
    responder.use_facts(manual)
    before = ["Do you run a repair class?", "Yes, each month."]
    assert responder.reply([*before, "What does that cost?"]).text == "A repair class costs $30."
    assert responder.reply([*before, "What does shipping to Germany cost?"]).text == "Shipping costs $9."


def test_a_name_that_no_fact_knows_gets_nobodys_facts(responder):
    facts = [("Nopa", "The phone number is 415-864-8643."), ("Nopa", "The address is 560 Divisadero Street.")]
    responder.use_facts([Fact(*fact) for fact in (*facts, ("Zuni", "The address is 1658 Market Street."))])
    turns = ["What is the phone number of Nopa?", facts[0][1], "What's the phone number of Burger Galaxy?"]
    assert responder.reply(turns[0]).text == facts[0][1]
    assert responder.link(turns) == []
    assert responder.reply(turns).declined
    assert responder.reply([*turns, "Sorry.", "And their address?"]).declined
    assert responder.reply([*turns[:2], "And their address?"]).text == facts[1][1]


def test_facts_that_come_with_a_question_are_about_what_it_names(responder):
    facts = ["The address is 18 Alder Street.", "The phone number is 555-201-7744."]
    assert responder.reply("What is the phone number of Luna Verde?", facts=facts).text == facts[1]
    assert responder.reply("Does Luna Verde have a helipad?", facts=facts).declined


def test_a_sheet_gives_the_answers_cell_whole_and_alone(responder, tmp_path):
    answer = "Two ways:\n1. By post.\n2. In the shop. " + "Keep the receipt. " * 80 + "That is all."
    rows = [(question, answer) for question in ("How do I return an item?", "Can I send something back?")]
    write_rows(tmp_path / "faq.jsonl", [{"question": q, "answer": a} for q, a in (*rows, ("Any jobs?", "None now."))])
    responder.use_facts(tmp_path / "faq.jsonl")
    found = responder.reply("can i send somthing back")
    assert (found.text, found.citations[0].source) == (answer, f"{tmp_path}/faq.jsonl, line 1")


def test_words_that_turn_a_meaning_count():
    responder = Responder(
        facts=[Fact("", f"Parcels {word} 20 kg go by {how}.") for word, how in (("over", "van"), ("under", "post"))],
        settings=BY_WORDS,
    )
    assert [responder.reply(f"How do parcels {word} 20 kg go?").text[-5:] for word in ("under", "over")] == [
        "post.",
        " van.",
    ]
    assert language_of("english").terms("It isn't off") == ["not", "off"]


def test_no_threshold_holds_for_one_encoder_alone(manual):
    name = from_hub("intfloat/e5-small-v2")
    responder = Responder(facts=manual, settings={"knowledge.encoder": name, "decode.checker": "words"})
    assert dense.encoder_of(name, "auto")._model.prompts["query"] == "query: "
    assert responder.reply("What does shipping to France cost?").text == "Shipping costs $14."
    assert responder.reply("What is the boiling point of nitrogen?").facts == []


def test_the_cross_encoders_batches_give_the_librarys_scores():
    from sentence_transformers import CrossEncoder

    pairs = [("When is the class?", MANUAL[:size]) for size in (900, 20, 30, 300, 20)]
    expected = CrossEncoder(from_hub(CROSS_ENCODER), device="cpu").predict(pairs, activation_fn=lambda scores: scores)
    assert cross_encoder.cross_encoder_of(CROSS_ENCODER, "auto")(pairs) == pytest.approx(expected, abs=1e-3)
    with pytest.raises(KgdistError, match="is no cross-encoder"):
        cross_encoder.CrossEncoder(from_hub(KnowledgeConfig().encoder), "cpu")


def test_each_task_of_a_node_takes_its_own_gpu_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    for name, value in {"RANK": "2", "LOCAL_RANK": "2", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert list(map(hub.helper_device, ("auto", "cpu", "cuda:1"))) == ["cuda:2", "cpu", "cuda:1"]
    responder = Responder(
        facts=[Fact("", "Tea is free.")], settings={"device": "cpu"}
    )  # this torch has no GPU to go to
    assert responder.reply("Is tea free?").text == "Tea is free."


def test_chat_shows_the_source(manual):
    said = kgdist("chat", "--facts", manual, *sets(BY_WORDS), input="What does shipping to France cost?\n").stdout
    assert said.splitlines()[:2] == ["bot> Shipping costs $14.", "  from docs/shop.md, line 9"]
    assert "--facts" in refused("chat")


def test_calibrate_respond_and_evaluate_on_a_sheet_of_labels(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    header, *lines = (ROOT / "docs/faq.csv").read_text().splitlines()
    (tmp_path / "faq.csv").write_text("\n".join([header, *lines[::2]]))
    labels = [f"{line.split('?')[0]},,FALSE" if n % 2 else f"{line},TRUE" for n, line in enumerate(lines)]
    (tmp_path / "labels.csv").write_text("\n".join(["Context,Response,Answerable", *labels]))
    own = ["--facts=faq.csv", "--input=labels.csv", *sets(BY_WORDS)]
    main(["calibrate", *own, "--out=weights.json"])
    assert "from 40 rows" in capsys.readouterr().out
    main(["respond", *own, "--weights=weights.json", "--out=replies.jsonl"])
    main(["evaluate", "--replies=replies.jsonl", "--json"])
    figures = json.loads(capsys.readouterr().out)
    assert (figures["labelled"], figures["accuracy"], figures["true_declines"]) == (40, 100, 100)
    assert read_rows("replies.jsonl")[0]["citations"][0]["source"] == "faq.csv, row 2"
    with pytest.raises(KgdistError, match=r"calibrated for decode\.checker=words"):
        Responder(weights="weights.json", settings={"knowledge.retriever": "lexical"})
    (tmp_path / "labels.csv").write_text("context,response,answerable\nWhy?,,maybe")
    assert "line 2" in (error := refused("calibrate", *own, "--out=other.json")) and "maybe" in error
