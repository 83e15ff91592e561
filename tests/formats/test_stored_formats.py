"""Files written at each released format version must go on opening, whole. Never regenerate a released folder."""

import json
import re
import shutil
from pathlib import Path

import pytest

from kgdist import settings
from kgdist.api import Responder
from kgdist.cli.main import main
from kgdist.config import Config
from kgdist.data.dataset import Dataset, Manifest
from kgdist.evaluation.human import Key
from kgdist.experiment.results import Results
from kgdist.formats import completed, decode_versioned, read_versioned, upgraded
from kgdist.inputs.readers import read_replies
from kgdist.models.card import ModelCard, read_card
from kgdist.models.storage import load_tensors
from kgdist.reranking.choice import rerank
from kgdist.reranking.nbest import Header, read_rows
from kgdist.reranking.weights import read_weights
from kgdist.settings import as_tree, continued, flatten, load_config
from kgdist.training.run.checkpoints import Progress
from kgdist.training.run.folder import CHANGEABLE, RunRecord, stored_settings
from kgdist.training.trainer import train
from tests.helpers import losses

HERE = Path(__file__).parent


class Stored:
    """What a release left after the commands in its commands.json, which name built-in recipes."""

    def __init__(self, release, place, monkeypatch):
        for name in {release, "v1-recipes"}:
            shutil.copytree(HERE / name, place / name)
        self.folder = place / release
        monkeypatch.chdir(self.folder)
        self.commands, self.losses = (
            json.loads(Path(f"{n}.json").read_text()) for n in ("commands", "continued-losses")
        )

    def run(self, name, *more):
        main([*self.commands[name].split(), *more])


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(HERE / "v1", tmp_path / "stored")


@pytest.fixture
def release(tmp_path, monkeypatch):
    return lambda name: Stored(name, tmp_path, monkeypatch)


@pytest.fixture
def other_defaults(tmp_path, monkeypatch):
    """As in a later release: other defaults, and other values in each built-in recipe."""
    presets = shutil.copytree(settings.PRESETS, tmp_path / "presets")
    monkeypatch.setattr(settings, "PRESETS", presets)
    changed = "seed = 5\nholdout.share = 0.2\ntrain.betas = [0.5, 0.6]\ndecode.min_length = 2\n"
    defaults = presets / "builtin/variants.toml"
    defaults.write_text(changed + defaults.read_text().replace("ratio = 3", "ratio = 1"))
    for recipe in presets.glob("*.toml"):
        text = re.sub(r"(learning_rate|length_bonus) = \S+", r"\1 = 0.02", recipe.read_text())
        recipe.write_text(re.sub(r"(layers|top_k|epochs|warmup_steps) = \S+", r"\1 = 3", text))
    assert (config := load_config(["copy"])).seed == 5 and config.train.learning_rate == 0.02


RUNS = [(version, name) for version in ("v1-recipes", "v2", "v3") for name in ("copy", "laptop")]


@pytest.mark.parametrize(("version", "name"), [*RUNS, ("v1-recipes", "warm"), ("v3", "lora")])
def test_a_run_continues_under_its_own_command_whatever_the_defaults(release, other_defaults, capsys, version, name):
    old = release(version)
    for steps, flags in ((6, ["--overwrite"]), (8, [])):  # the second time, from files that this release wrote
        old.run(name, "--set", f"train.steps={steps}", *flags)
        assert f"resuming from step {steps - 2}" in capsys.readouterr().err
    is_fp16 = "fp16" in old.commands[name]
    assert losses(Path(name)) == pytest.approx(old.losses[name], abs=2e-3 if is_fp16 else 2e-5)


def test_a_run_needs_none_of_its_settings_again(release):
    old = release("v3")
    for steps in (6, 8):
        main(["train", "--data=data", "--out=copy", f"--set=train.steps={steps}"])
    assert losses(Path("copy")) == pytest.approx(old.losses["copy"], abs=2e-5)
    assert read_card("copy").length_bonus == 0.8


def test_what_is_typed_is_compared_and_another_run_gets_todays_defaults(release, capsys):
    old = release("v1-recipes")
    Path("mine.toml").write_text("train.learning_rate = 0.5")
    for typed, named in (("--set=seed=1", "seed (0 -> 1)"), ("--config=mine.toml", "learning_rate (0.003 -> 0.5)")):
        with pytest.raises(SystemExit):
            old.run("copy", typed)
        assert f"{named}. Restore" in capsys.readouterr().err
    old.run("copy", "--set=seed=1", "--set=train.steps=1", "--overwrite")
    assert read_card("copy").model.long_runs
    with pytest.raises(SystemExit):  # to name another recipe is to type its settings
        main(["train", "--config=laptop", "--data=data", "--out=copy"])
    assert "model.copy (True -> False)" in capsys.readouterr().err


@pytest.mark.parametrize(("version", "suffix"), [("v2", ""), ("v3", ""), ("v3", "-lora")])
def test_data_and_lists_are_found_done_and_exports_keep_their_scores(release, other_defaults, capsys, version, suffix):
    old = release(version)
    old.run(f"prepare{suffix}")
    assert "up to date" in capsys.readouterr().err
    lists = Path("lora-lists" if suffix else "lists")
    before = lists.read_bytes()
    old.run(f"generate{suffix}")
    assert lists.read_bytes() == before
    old.run(f"generate{suffix}", "--out=again", "--set=decode.min_length=1")
    for ours, theirs in zip(read_rows(Path("again")), read_rows(lists), strict=True):
        scores = [one.log_prob for one in theirs.hypotheses]
        assert [one.log_prob for one in ours.hypotheses] == pytest.approx(scores, abs=1e-3)


def test_begun_lists_are_continued(release, other_defaults, capsys):
    begun = (old := release("v1-recipes")).folder
    old.run("prepare")
    assert "up to date" in capsys.readouterr().err
    old.run("generate")
    assert "1 of 2 parts" in capsys.readouterr().err
    for ours, theirs in zip(read_rows(begun / "lists"), read_rows(begun / "lists.whole"), strict=True):
        assert [one.text for one in ours.hypotheses] == [one.text for one in theirs.hypotheses]
    assert len(read_versioned(begun / "tables.json", Results).systems) == 4


def test_an_upgrade_leaves_no_key_to_todays_defaults():
    """If this fails, a key was added: give it a neutral value in formats.py."""
    begun = HERE / "v1-recipes"

    def keys(tree):
        return set(dict(flatten(tree)))

    checkpoint = load_tensors(begun / "copy/checkpoints/step-000000004.safetensors")[1]
    documents = [
        (Manifest, (begun / "data/manifest.json").read_bytes()),
        (ModelCard, (begun / "copy/model/config.json").read_bytes()),
        (Header, (begun / "lists.parts/header.json").read_bytes()),
        (Header, (HERE / "v1/run.nbest").read_bytes().splitlines()[0]),
        (Progress, checkpoint),
        (RunRecord, (begun / "copy/run.json").read_bytes()),
    ]
    for kind, content in documents:
        document = upgraded(json.loads(content))
        assert as_tree(decode_versioned(content, kind, begun)) == document
    written = json.loads((begun / "copy/config.json").read_text())
    new = keys(as_tree(Config())) - keys(completed(written))
    stored_sections = ("reader.", "knowledge.", "prepare.", "holdout.", "tokenizer.", "model.", "train.", "decode.")
    assert {key for key in new if key.startswith(stored_sections)} <= {f"train.{key}" for key in CHANGEABLE}


def test_a_run_continues_on_its_shards(stored):
    own = [f"paths.data={stored / 'data'}", "train.steps=4"]
    for name in ("run", "fresh"):
        config = load_config([stored / "recipe.toml"], [*own, f"paths.out={stored / name}"])
        train(continued(config, stored_settings(stored / "run"), {"train.steps"}))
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
