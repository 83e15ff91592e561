"""Figures of decoded dev replies, and the choice of the best step by one of them."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from kgdist.api import Responder
from kgdist.errors import KgdistError
from kgdist.evaluation.metrics import evaluate
from kgdist.training.run.checkpoints import Progress
from tests.helpers import finish, numbered, prepared, read_rows, sets, start_ranks, trained

LEARNING = {"train.steps": 80, "train.validate_every": 10, "train.learning_rate": 0.02, "train.patience": 0}


def charts(run):
    return set(EventAccumulator(str(run / "tensorboard")).Reload().Tags()["scalars"])


def test_the_export_is_the_step_with_the_best_figure_on_any_number_of_ranks(toy, tmp_path):
    own = LEARNING | {"model.hidden_size": 16, "variant": "mtask-f", "train.best_by": "bleu"}
    finish(start_ranks(2, "train", "--data", toy.folder, "--out", tmp_path, *sets(own)))
    logged = [row for row in read_rows(tmp_path / "validation.jsonl") if "bleu" in row]
    best = max(logged, key=lambda row: (row["bleu"], -row["loss"]))
    assert best is not min(logged, key=lambda row: row["loss"])
    responder = Responder(tmp_path, toy.folder, settings={"decode.method": "greedy"})
    figures = evaluate(list(responder.replies(toy.rows("grounded", "dev"))))
    assert (figures.knowledge_f1, figures.bleu) == pytest.approx((best["knowledge_f1"], best["bleu"]))
    assert {"dev_replies/bleu", "dev_replies/knowledge_f1"} <= charts(tmp_path)


def test_the_loss_settles_a_tie():
    best = Progress(best_loss=2.0, best_figure=100.0)
    assert [best.improves(*one) for one in ((1.9, 100.0), (2.1, 100.0), (1.0, 99.0), (1.0, None))] == [True] + [
        False
    ] * 3


def test_a_figure_that_the_dev_rows_cannot_give_is_refused_before_training(tmp_path):
    data = prepared(tmp_path, general=numbered(60))
    with pytest.raises(KgdistError, match="best_by is knowledge_f1, but the dev rows lack"):
        trained(data, tmp_path / "run", {"train.best_by": "knowledge_f1"})


def test_runs_with_and_without_facts_share_their_charts(toy, tmp_path):
    for variant in ("mtask", "mtask-r"):
        trained(toy, tmp_path / variant, {"variant": variant})
    assert {"dev_perplexity/grounded", "loss/grounded"} <= charts(tmp_path / "mtask") & charts(tmp_path / "mtask-r")
