"""Rows that are changed as they are read, and the models that learn from them."""

import json
import random
import re
from collections import Counter

import numpy as np
import pytest

from kgdist.api import Fact, Responder
from kgdist.cli.main import main
from kgdist.config import KnowledgeConfig, TokenizerConfig
from kgdist.data.examples import encode_rows
from kgdist.data.hashing import scramble
from kgdist.data.tokenizer import DECLINE
from kgdist.data.trained_tokenizer import train_tokenizer
from kgdist.records import Conversation
from kgdist.training.batches.augmentation import Augmenter
from tests.helpers import prepared, read_rows, trained

FACTS = ["It is on Maple Street.", "The phone number is 555-0101.", "They serve thai food.", "Call 555-0101, 24 hours."]
ROWS = [
    Conversation(["A table for 2.", "And the phone?"], "It is 555-0101, for 2.", facts=FACTS),
    Conversation(["Where is it, and what food?"], "On Maple Street, and Thai.", facts=FACTS),
    Conversation(["Thanks, bye."], "It is a pleasure.", facts=FACTS),
    Conversation(["The fax?"], "It is 555-7788.", facts=FACTS),
]
WORDS = Counter(" ".join([*FACTS, "Oak Elm Ash", *(f"{row.context} {row.response}" for row in ROWS)]).split())
TOKENIZER = train_tokenizer(WORDS, TokenizerConfig("bpe", 420))


def changed(row, vary, decline, count=200):
    examples = encode_rows([row] * count, TOKENIZER)
    examples = Augmenter(TOKENIZER, KnowledgeConfig(), vary, decline)(examples, scramble(np.arange(count)))
    for number in range(count):
        target, facts = examples.target[number].tolist(), examples.fact_numbers[number]
        texts = [TOKENIZER.decode(examples.facts[fact].tolist()) for fact in facts]
        yield (
            TOKENIZER.decode(examples.source[number].tolist()),
            None if target == [DECLINE] else TOKENIZER.decode(target),
            texts,
        )


def test_shared_numbers_and_names_change_everywhere_and_nothing_else_does():
    numbers, streets = Counter(), Counter()
    for source, target, facts in changed(ROWS[0], 0.5, 0):
        [number] = re.findall(r"\d{3}-\d{4}", target)
        numbers[number] += 1
        assert [source, target, *facts] == [
            text.replace("555-0101", number) for text in (" ".join(ROWS[0].context), ROWS[0].response, *FACTS)
        ]
    for _, target, facts in changed(ROWS[1], 1, 0):
        streets[street := target.removeprefix("On ").partition(",")[0]] += 1
        assert facts[0] == f"It is on {street}."
    assert 80 < numbers["555-0101"] < 120 < len(numbers) + 40
    assert 80 < streets["Maple Street"] < 130


def test_a_row_declines_only_when_facts_that_it_rests_on_are_gone():
    lost = Counter((target, *sorted(set(FACTS) - set(facts))) for _, target, facts in changed(ROWS[0], 0, 0.5))
    assert set(lost) == {(ROWS[0].response,), (None, FACTS[3], FACTS[1]), (None, *sorted(FACTS))}
    assert 80 < lost[(ROWS[0].response,)] < 120
    lost = {tuple(set(FACTS) - set(facts)) for _, target, facts in changed(ROWS[1], 0, 0.9) if target is None and facts}
    assert lost == {(FACTS[0],), (FACTS[2],)}
    assert {(target, *facts) for _, target, facts in changed(ROWS[2], 0, 0.9)} == {(ROWS[2].response, *FACTS)}
    assert {target for _, target, _ in changed(ROWS[3], 0, 0.01)} == {None}  # its number comes from nowhere


def test_a_rows_changes_do_not_depend_on_its_neighbours():
    examples, seeds = encode_rows(ROWS * 10, TOKENIZER), scramble(np.arange(40))
    augment, some = Augmenter(TOKENIZER, KnowledgeConfig(), 0.7, 0.5), np.arange(1, 40, 3)
    np.testing.assert_equal(
        augment(examples, seeds).take(some).arrays(), augment(examples.take(some), seeds[some]).arrays()
    )


@pytest.fixture(scope="module")
def receptionist(tmp_path_factory):
    """It has seen only ten phone numbers, and never a question that its facts could not answer."""
    draw, folder, rows = random.Random(0), tmp_path_factory.mktemp("receptionist"), []
    for n in range(600):
        number, street = f"55{n % 10}-{1000 + 731 * (n % 10)}", f"{draw.randrange(10, 999)} Mill Road"
        facts = draw.sample([f"The phone is {number}.", f"The address is {street}.", "They serve tea."], 3)
        exchanges = (
            ("What is the phone?", f"Call {number} now."),
            ("Where is it?", f"At {street}."),
            ("Thanks, bye.", "Bye!"),
        )
        rows.append(
            {
                "context": [f"hi {'abcdefghijklmnopqrst'[n % 20]}", exchanges[n % 3][0]],
                "response": exchanges[n % 3][1],
                "facts": facts,
            }
        )
    data = prepared(
        folder, {"tokenizer.type": "bpe", "holdout.rows": 10}, train=rows[:570], dev=rows[570:585], test=rows[585:]
    )
    settings = {
        "steps": 350,
        "batch_size": 32,
        "learning_rate": 0.01,
        "warmup_steps": 10,
        "decay_steps": 350,
        "validate_every": 350,
    }
    trained(data, folder / "run", {"model": {"copy": True, "hidden_size": 32, "layers": 1}, "train": settings})
    return folder


def test_it_copies_new_numbers_whole_and_declines_without_them(receptionist):
    responder, others = Responder(receptionist / "run"), ["The address is 288 Mill Road.", "They serve tea."]
    for number in ("000-0000", "121-2121", "907-7734", "551-1732"):
        answer = responder.reply("What is the phone?", facts=[*others, f"The phone is {number}."])
        assert (answer.text, answer.declined) == (f"Call {number} now.", False)
    answer = Responder(receptionist / "run", settings={"decode.fallback": "Pass."}).reply(
        "What is the phone?", facts=others
    )
    assert (answer.text, answer.declined) == ("Pass.", True)
    assert [responder.reply("Thanks, bye.", facts=facts).text for facts in (others, [])] == ["Bye!"] * 2


def test_the_controls_and_figures_show_it(receptionist, tmp_path, capsys):
    def kgdist(*arguments):
        main(list(map(str, arguments)))
        return capsys.readouterr().out

    figures = {}
    for control in ("changed-facts", "missing-facts"):
        inputs = ["--model", receptionist / "run", "--data", receptionist / "data", "--set", "decode.beam_size=3"]
        kgdist("generate", *inputs, "--control", control, "--out", tmp_path / control)
        kgdist("rerank", "--nbest", tmp_path / control, "--out", replies := tmp_path / f"{control}.jsonl")
        figures[control] = json.loads(kgdist("evaluate", "--replies", replies, "--json"))
    original = " ".join(row["response"] for row in read_rows(receptionist / "test.jsonl"))
    assert not [
        row
        for row in read_rows(tmp_path / "changed-facts.jsonl")
        if "Call" in row["reply"] and row["reply"] in original
    ]
    assert (figures["changed-facts"]["number_precision"], figures["changed-facts"]["declined"]) == (100, 0)
    assert figures["missing-facts"]["declined"] == pytest.approx(100 * 2 / 3)


def test_a_long_fact_reaches_the_model_whole(receptionist, capsys):
    fact = "They serve tea and " * 12 + "the phone is 012 987654"
    responder = Responder(receptionist / "run", [Fact("Zed", fact)])
    for facts in (responder.reply("Zed?").facts, responder.reply("Zed?", facts=[fact]).facts):
        assert len(facts) > 1
        assert " ".join(facts) == fact
        assert all(len(responder.export.tokenizer.encode(piece)) <= 64 for piece in facts)
    assert "are cut into pieces" in capsys.readouterr().err


@pytest.mark.parametrize(("response", "shares"), [("Try Maple Oak.", (1, 1)), ("It is a pleasure.", (0.35, 0.65))])
def test_only_a_row_that_does_not_say_its_entitys_name_may_lose_it(response, shares):
    row = Conversation(["Where?"], response, facts=FACTS[1:3], fact_entities=["the maple oak"] * 2)
    examples = encode_rows([row] * 200, TOKENIZER)
    examples = Augmenter(TOKENIZER, KnowledgeConfig(name_facts=True), 0, 0)(examples, scramble(np.arange(200)))
    facts = [TOKENIZER.decode(examples.facts[number].tolist()) for number in range(400)]
    assert [fact.removeprefix("the maple oak ") for fact in facts] == FACTS[1:3] * 200
    assert shares[0] <= np.mean([fact.startswith("the maple") for fact in facts]) <= shares[1]


def test_a_thinned_row_keeps_the_facts_that_its_target_rests_on_in_their_order():
    examples = Augmenter(TOKENIZER, KnowledgeConfig(), 0, 0, 1)(
        encode_rows([ROWS[1]] * 50, TOKENIZER), scramble(np.arange(50))
    )
    kept = {
        tuple(FACTS.index(TOKENIZER.decode(examples.facts[fact].tolist())) for fact in examples.fact_numbers[number])
        for number in range(50)
    }
    assert kept == {(0, 2), (0, 1, 2)}
