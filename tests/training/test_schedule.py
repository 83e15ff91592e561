"""A run's length, its learning rate, and what it takes from its data and its parent."""

import shutil

import pytest

from kgdist.cli.main import main
from kgdist.config import TrainConfig
from kgdist.models.card import read_card
from kgdist.settings import load_config
from kgdist.training.engines.schedule import Schedule
from tests.helpers import TINY, losses, numbered, prepared, read_rows, sets, trained


def rates(run):
    return [row["learning_rate"] for row in read_rows(run / "metrics.jsonl")]


def test_a_worked_schedule():
    schedule = Schedule.of(TrainConfig(steps=299, learning_rate=1, warmup_steps=10), 100, 0, 100, (0, 0))
    expected = {1: 0.1 * 0.9902, 10: 0.902, 50: 0.51, 100: 0.02, 105: 0.25 * 0.9755, 200: 0.255, 299: 0.5 * 0.0249}
    assert {step: schedule.rate(step) for step in expected} == pytest.approx(expected)
    assert Schedule.of(TrainConfig(), 0, 0, 0, (0, 0)).rate(10**6) == 0.001


@pytest.mark.parametrize(("rows", "steps"), [(60, 10), (240, 40), (12, 5)])
def test_length_and_decay_follow_the_data(tmp_path, capsys, rows, steps):
    data = prepared(tmp_path, {"holdout.rows": 0}, train=numbered(rows))
    assert trained(data, tmp_path / "run", {"train.epochs": 2, "train.min_steps": 5}).steps == steps
    assert rates(tmp_path / "run")[-1] == pytest.approx(0.02 * 0.001)
    assert f"{steps} steps make these passes: {steps * 12 / rows:g} over grounded/nofacts" in capsys.readouterr().err


def test_of_steps_and_epochs_the_last_set_wins():
    assert load_config(["copy"], ["train.steps=7"]).train.steps == 7
    assert load_config(["paper"], ["train.epochs=3"]).train.steps is load_config(["laptop"]).train.steps is None


def test_a_new_run_decays_over_the_steps_that_it_is_given_and_a_begun_one_keeps_its_decay(tmp_path):
    data, epochs = prepared(tmp_path, {"holdout.rows": 0}, train=numbered(120)), {"train.epochs": 10}
    trained(data, tmp_path / "new", epochs, {"train.steps": 8})
    assert rates(tmp_path / "new") == pytest.approx([0.001 * (1 - 0.98 * step / 8) for step in range(1, 9)])
    trained(data, tmp_path / "begun", epochs, {"train.max_minutes": 1e-9})
    assert len(rates(tmp_path / "begun")) < 8
    trained(data, tmp_path / "begun", epochs, {"train.steps": 8})
    assert rates(tmp_path / "begun") == pytest.approx([0.001 * (1 - 0.98 * step / 100) for step in range(1, 9)])


def test_a_finished_run_is_extended_at_a_useful_rate_and_resumes_within_that(tmp_path):
    data, run = prepared(tmp_path, {"holdout.rows": 0}, train=numbered(120)), tmp_path / "run"
    every = {"train.checkpoint_every": 1, "train.keep_checkpoints": 9}
    for epochs in (1, 2, 2.5):
        trained(data, run, every, {"train.epochs": epochs})
    found, expected = rates(run), losses(run)
    assert len(found) == 25
    assert min(found[10], found[20]) > 0.0004 > 0.0001 > max(found[9], found[19], found[24])
    for newest in sorted(run.glob("checkpoints/*"))[-3:]:
        newest.unlink()
    trained(data, run, every, {"train.epochs": 2.5})
    assert (rates(run), losses(run)) == (found, expected)


def test_replies_may_be_as_long_as_the_training_responses(tmp_path):
    data = prepared(tmp_path, train=[{"context": f"q{n}", "response": "la " * (20 + n % 25)} for n in range(100)])
    for name, settings, words in (("data", {}, 44), ("recipe", {"decode.max_length": 30}, 30)):
        trained(data, tmp_path / name, {"train.steps": 1}, settings)
        assert read_card(tmp_path / name).decoding(load_config().decode).max_length == words
    assert load_config(["paper"]).decode.max_length == 30


@pytest.mark.parametrize("change", ["moved", "trained on"])
def test_a_warm_started_run_resumes_without_its_parent(toy, tmp_path, change):
    def child(name, steps, *flags):
        own = sets({key: value for key, value in TINY.items() if key != "model.hidden_size"}, {"train.steps": steps})
        main(
            [
                "train",
                "--data",
                str(toy.folder),
                "--out",
                str(tmp_path / name),
                "--init-from",
                str(parent),
                *own,
                *flags,
            ]
        )

    trained(toy, parent := tmp_path / "parent", {"train.steps": 6})
    child("unbroken", 12)
    child("broken", 6)
    shutil.move(parent, tmp_path / "elsewhere") if change == "moved" else trained(toy, parent)
    child("broken", 12, "--overwrite")
    assert losses(tmp_path / "broken") == losses(tmp_path / "unbroken")
