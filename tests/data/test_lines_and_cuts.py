"""What a model of any family learns of a response's line breaks, and of one that is cut."""

import pytest

from kgdist.api import Responder
from kgdist.config import Mix
from kgdist.data.streams import Stream
from kgdist.data.tokenizer import EOS
from tests.helpers import prepared, trained

STEPS = "1. Hold key 5\n2. Press key 7\n\nDone"
LONG = "You can ride in rain but you must not charge it wet"
ROWS = [{"context": "How do I pair it?", "response": STEPS}, {"context": "Can I ride in rain?", "response": LONG}] * 8
LEARN = {"train.steps": 150, "train.validate_every": 150, "train.learning_rate": 0.01, "model.hidden_size": 32}


@pytest.mark.parametrize(("kind", "copies"), [("bpe", False), ("word", True)])
def test_a_model_replies_with_the_lines_that_it_was_trained_on(tmp_path, kind, copies):
    data = prepared(tmp_path, {"holdout.rows": 0, "tokenizer.type": kind, "tokenizer.vocab_size": 330}, general=ROWS)
    trained(data, tmp_path / "run", LEARN, {"model.copy": copies})
    lines = Responder(tmp_path / "run").reply("How do I pair it?").text
    assert lines.replace(" .", ".") == STEPS


@pytest.mark.parametrize("copies", [False, True])
def test_a_cut_response_teaches_its_next_token_and_no_stop(tmp_path, copies):
    rows = [*ROWS[1:2], {"context": "Thanks", "response": "You are welcome"}] * 8
    data = prepared(tmp_path, {"holdout.rows": 0, "tokenizer.max_target_tokens": 8}, general=rows)
    labels = Stream(data, Mix("general", "nofacts"), 0).read(0, 16).labels
    assert {tuple(labels[number]) for number in range(16)} == {
        tuple(data.tokenizer.encode("You can ride in rain but you must not")),
        (*data.tokenizer.encode("You are welcome"), EOS),
    }
    trained(data, tmp_path / "run", LEARN, {"model.copy": copies, "train.softmax_samples": 8})
    reply = Responder(tmp_path / "run", settings={"decode.method": "greedy"}).reply("Can I ride in rain?")
    assert reply.text.startswith("You can ride in rain but you must not")
