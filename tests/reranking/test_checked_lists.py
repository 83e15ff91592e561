"""A trained copying model behind the check, from training to the tuned weights."""

import json

from msgspec.structs import replace

from kgdist.api import Conversation, Responder
from kgdist.cli.main import main
from kgdist.data.tokenizer import DECLINE
from kgdist.reranking.choice import rerank
from kgdist.reranking.nbest import read_header, read_rows
from kgdist.reranking.weights import read_weights
from tests import helpers

SEARCH = "--split=dev", "--set=decode.beam_size=4"


def test_it_keeps_its_answers_and_declines_the_rest_while_the_papers_model_does_neither(models, toy):
    rows = [Conversation(row.context, row.response) for row in toy.rows("grounded", "test")]
    name = toy.rows("grounded", "test")[0].entities[0]
    strange = [Conversation([f"does {name} have a helipad ?"]), Conversation(["who won the world cup ?"])]
    checked, unchecked, papers = (
        list(Responder(models(model), toy.folder, settings=own).replies([*rows, *strange]))
        for model, own in (("copy", {}), ("copy", {"decode.check": False}), ("mtask-r", {}))
    )
    assert [row.reply for row in checked[:-2]] == [row.response for row in rows]
    assert all(row.citations[0].source.split("/")[-1].startswith("facts.jsonl, line ") for row in checked[:-2])
    assert [row.declined for row in checked[-2:]] == [True, True]
    assert not any(row.citations for row in (*unchecked, *papers))
    assert not any(row.declined for row in papers)


def test_rescore_on_two_ranks_adds_what_generate_would_have(models, toy, tmp_path):
    plain, checked, added = (tmp_path / name for name in ("plain", "checked", "added"))
    command = ["generate", f"--model={models('copy')}", f"--data={toy.folder}", *SEARCH]
    main([*command, f"--out={plain}", "--set=decode.check=false"])
    main([*command, f"--out={checked}"])
    own = "--set=decode.check=true", "--set=decode.part_size=16"
    for rank in helpers.start_ranks(2, "rescore", "--nbest", plain, "--out", added, *own):
        assert rank.wait() == 0, rank.stdout.read()
    assert not any(row.evidence for row in read_rows(plain))
    assert (read_header(added), list(read_rows(added))) == (read_header(checked), list(read_rows(checked)))
    responder = Responder(models("copy"), toy.folder, settings={"decode.beam_size": 4})
    live = responder.replies(replace(row, facts=None) for row in toy.rows("grounded", "dev"))
    assert [(row.reply, row.citations) for row in rerank(added)] == [(row.reply, row.citations) for row in live]


def test_rows_that_are_not_answerable_train_as_declines_and_calibrate_the_lists(tmp_path):
    def rows(numbers):
        asked = [(n, what) for n in numbers for what in ("colour", "weight")]
        return [
            {"context": [f"what {what} is item{n} ?"], "facts": [f"its colour is shade{n % 3}"]}
            | ({"response": f"shade{n % 3}"} if what == "colour" else {"answerable": False})
            for n, what in asked
        ]

    data = helpers.prepared(tmp_path, train=rows(range(40)), dev=rows(range(40, 52)), test=rows(range(52, 54)))
    targets = data.block_reader("grounded")(data.blocks("grounded")[0]).target
    assert sum(targets[n].tolist() == [DECLINE] for n in range(len(targets))) == 40
    own = {"model.copy": True, "train.steps": 60, "train.learning_rate": 0.02, "train.validate_every": 60}
    helpers.trained(data, tmp_path / "run", own | {"train.best_by": "accuracy", "train.decline_share": 0})
    last = helpers.read_rows(tmp_path / "run/validation.jsonl")[-1]
    assert (last["accuracy"], last["wrong"], last["true_declines"]) == (100, 0, 100), json.dumps(last)
    main(["generate", f"--model={tmp_path / 'run'}", f"--data={data.folder}", f"--out={tmp_path / 'lists'}", *SEARCH])
    assert [row.declined for row in read_rows(tmp_path / "lists")] == [False, True] * 12  # by the model itself
    main(["tune", f"--nbest={tmp_path / 'lists'}", f"--out={tmp_path / 'weights.json'}"])
    weights = read_weights(tmp_path / "weights.json")
    assert (weights.checker, weights.expected.rows, weights.expected.accuracy) == ("words", 24, 100)
