"""The variant `checker`: its made-up examples, its training, and its place in the check."""

import json

import numpy as np
import pytest
import torch
import transformers

from kgdist.api import Conversation, Responder
from kgdist.cli.main import main
from kgdist.config import CROSS_ENCODER, Mix
from kgdist.data.streams import Stream
from kgdist.models.checker.claims import Claim
from kgdist.models.checker.judge import Judge
from kgdist.reranking.nbest import read_header
from kgdist.reranking.nbest import read_rows as read_lists
from kgdist.training.batches.claims import ClaimMaker
from tests.helpers import finish, from_hub, losses, prepared, read_rows, refused, sets, start_ranks, write_rows

HOTELS = "Alder", "Birch", "Cedar", "Damson", "Elm", "Fir"
SAID = {
    "Yes, the rooms at {} are clean.": "The rooms at {} were clean, all 14 of them.",
    "Guests say that {} has 14 dusty rooms.": "All 14 rooms at {} were dusty.",
    "Some found the rooms at {} tidy, but others found stains.": "Our rooms at {} were tidy, and theirs had stains.",
}
ROWS = [
    {
        "context": ["Are the rooms clean?"],
        "response": reply.format(name),
        "facts": [fact.format(name), f"Parking lies behind {name}."],
    }
    for name in HOTELS
    for reply, fact in SAID.items()
] + [{"context": ["Is there a lift?"], "answerable": False, "facts": ["Parking is free."]}]


@pytest.fixture(scope="module")
def hotels(tmp_path_factory):
    held = [row | {"context": ["Were the rooms clean?"]} for row in ROWS[:6]]
    return prepared(
        tmp_path_factory.mktemp("hotels"), {"tokenizer.type": "bpe"}, train=ROWS, dev=held[:3], test=held[3:]
    )


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder, tokenizer = (
        tmp_path_factory.mktemp("encoder"),
        transformers.AutoTokenizer.from_pretrained(from_hub(CROSS_ENCODER)),
    )
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    labels = dict(enumerate(("contradiction", "entailment", "neutral")))
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(tokenizer), **sizes, id2label=labels, initializer_range=0.3)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    own = f'model.backbone = "{folder}"\n[train]\nsteps = 40\nlearning_rate = 0.01\nwarmup_steps = 0\nlog_every = 1'
    (folder / "checker.toml").write_text(own)
    return folder / "checker.toml"


def training(data, recipe, out, *more):
    return [
        "train",
        "--config=copy",
        f"--config={recipe}",
        "--variant=checker",
        f"--data={data.folder}",
        f"--out={out}",
        *more,
    ]


@pytest.fixture(scope="module")
def checker(hotels, recipe, tmp_path_factory):
    main(training(hotels, recipe, out := tmp_path_factory.mktemp("checker")))
    return out


def test_each_kind_of_bad_claim_is_made_and_none_is_a_good_one(hotels):
    examples = Stream(hotels, Mix("grounded", "facts"), 0).read(0, len(ROWS))
    maker, good, bad = ClaimMaker(examples, hotels.tokenizer, "english"), set(), set()
    for seeds in np.arange(60 * len(ROWS)).reshape(60, -1):
        for claim, holds in (made := maker.claims(examples, seeds)):
            (good if holds else bad).add((claim.reply, *sorted(claim.facts)))
    assert made[-len(last := maker.claims(examples.take(np.array([len(ROWS) - 1])), seeds[-1:])) :] == last
    assert {one[0] for one in good} == {row.get("response", "") for row in ROWS} and good.isdisjoint(bad)
    clean, dusty = ({one[0] for one in bad if ROWS[n]["facts"][0] in one} for n in (0, 1))
    assert {"Guests say that Alder has 14 dusty rooms.", "No, the rooms at Alder are dirty."} <= clean
    assert any(f"Yes, the rooms at {name} are clean." in clean for name in HOTELS[1:])
    assert any("disagree" in one or "mixed" in one for one in clean)
    assert any(one.endswith(" dusty rooms.") and "Alder" in one and " 14 " not in one for one in dusty)
    assert ("", "Parking is free.") in bad
    assert any(reply == ROWS[0]["response"] and "rooms" not in str(facts) for reply, *facts in bad)


def test_long_facts_keep_the_sentences_that_bear_on_the_claim():
    premise, said = Claim(
        ["Nothing here matters. " * 200 + "The lift is slow."], "Any lift?", "It is slow. Book it?"
    ).pair
    assert premise.endswith("The lift is slow.") and len(premise.split()) < 160 and said == "It is slow."


def test_it_learns_and_two_ranks_continue_with_one_ranks_losses(checker, hotels, recipe, tmp_path):
    assert np.mean(losses(checker)[-10:]) < np.mean(losses(checker)[:10])
    main(training(hotels, recipe, tmp_path, "--set=train.steps=2"))
    finish(start_ranks(2, "train", "--data", hotels.folder, "--out", tmp_path, "--set=train.steps=5"))
    assert losses(tmp_path) == pytest.approx(losses(checker)[:5], rel=1e-3)


def test_its_export_is_transformers_own_and_it_writes_no_replies(checker):
    claim, folder = Claim(ROWS[0]["facts"], "Is it clean?", "It is clean."), checker / "model"
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*claim.pair, return_tensors="pt")
    logits = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits
    assert Judge(str(checker), "cpu")([claim]) == pytest.approx([logits.softmax(1)[0, 1].item()], abs=1e-5)
    assert "pass it as --checker" in refused("chat", "--model", checker, input="")


def test_it_judges_live_replies_lists_and_files_of_replies(checker, models, toy, tmp_path, capsys):
    judge, row = Judge(str(checker), "cpu"), toy.rows("grounded", "dev")[0]
    search = {"decode.checker": str(checker), "decode.beam_size": 2}
    [live] = Responder(models("copy"), toy.folder, settings=search).lists([Conversation(row.context)])
    claims = [Claim(live.facts, row.context[-1], reply) for reply in ("", live.hypotheses[0].said)]
    found = [(1 + live.evidence.signs["checker.answers"]) / 2, live.hypotheses[0].support]
    assert found == pytest.approx(judge(claims), abs=1e-3)

    plain, judged = tmp_path / "plain", tmp_path / "judged"
    main(
        [
            "generate",
            f"--model={models('copy')}",
            f"--data={toy.folder}",
            "--split=dev",
            f"--out={plain}",
            "--set=decode.beam_size=2",
        ]
    )
    main(["rescore", f"--nbest={plain}", f"--checker={checker}", f"--out={judged}"])
    assert read_header(judged).checker and next(read_lists(judged)).hypotheses[0].support == live.hypotheses[0].support

    rows = [one | {"reply": other["response"]} for one in ROWS[:3] for other in ROWS[:6]]
    capsys.readouterr()
    main(["evaluate", f"--replies={write_rows(tmp_path / 'replies', rows)}", f"--checker={checker}", "--json"])
    chances = judge([Claim(one["facts"], one["context"][-1], one["reply"]) for one in rows])
    assert json.loads(capsys.readouterr().out)["supported"] == pytest.approx(100 * np.mean(np.array(chances) > 0.5))


@pytest.mark.slow
def test_an_experiment_trains_it_and_checks_its_systems_with_it(hotels, recipe, tmp_path):
    own = {"experiment.systems": ["copy", "checker"], "experiment.recipes.checker": str(recipe)}
    own |= {"model.hidden_size": 8, "train.steps": 2, "decode.beam_size": 2, "decode.max_length": 3}
    main(["experiment", f"--data={hotels.folder}", f"--out={tmp_path}", *sets(own)])
    assert read_header(tmp_path / "nbest/copy.test.jsonl").decode.checker == str(tmp_path / "runs/checker")
    assert len(losses(tmp_path / "runs/checker")) == 40 and read_rows(tmp_path / "replies/quotes.jsonl")
