"""Files written at each released format version must go on opening, whole. Never regenerate a released folder."""

import shutil
from pathlib import Path

import pytest

from kgdist.api import Responder
from kgdist.config import load_config
from kgdist.data.dataset import Dataset
from kgdist.data.readers import read_replies
from kgdist.decoding.nbest import read_rows
from kgdist.decoding.rerank import read_weights, rerank
from kgdist.evaluation.human import Key
from kgdist.files import read_versioned
from kgdist.training.trainer import train
from tests.helpers import losses


@pytest.fixture(params=["v1"])
def stored(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / request.param, tmp_path / "stored")


def test_a_run_continues_on_its_shards(stored):
    for name in ("run", "fresh"):
        train(
            load_config(
                [stored / "recipe.toml"],
                [f"paths.data={stored / 'data'}", f"paths.out={stored / name}", "train.steps=4"],
            )
        )
    assert losses(stored / "run") == pytest.approx(losses(stored / "fresh"), abs=1e-4)
    assert len(Dataset(stored / "data").fact_index()) == 3


@pytest.mark.parametrize("name", ["run", "copy"])
def test_an_export_gives_the_scores_in_its_lists(stored, name):
    responder = Responder(stored / name, stored / "data")
    for row in read_rows(stored / f"{name}.nbest"):
        scores = responder.scores(row.context, [one.text for one in row.hypotheses])
        assert scores == pytest.approx([one.log_prob for one in row.hypotheses], abs=1e-4)


def test_weights_and_keys(stored):
    assert rerank(stored / "run.nbest", read_weights(stored / "weights.json")) == read_replies(stored / "replies.jsonl")
    assert len(read_versioned(stored / "key.json", Key).pairs) == 2
