"""Files written at each released format version must go on opening, whole. Never regenerate a released folder."""

import json
import shutil
from pathlib import Path

import pytest

from kgdist.api import Responder
from kgdist.cli.main import main
from kgdist.config import EDITION, Config
from kgdist.data.dataset import Dataset, Manifest
from kgdist.evaluation.human import Key
from kgdist.experiment.results import Results
from kgdist.formats import decode_versioned, read_versioned, upgraded
from kgdist.inputs.readers import read_replies
from kgdist.models.card import ModelCard
from kgdist.models.storage import load_tensors
from kgdist.reranking.nbest import Header, read_rows
from kgdist.reranking.rerank import read_weights, rerank
from kgdist.settings import as_tree, flatten, former_edition, load_config
from kgdist.training.run.checkpoints import Progress
from kgdist.training.run.folder import CHANGEABLE, RunRecord, stored_edition
from kgdist.training.trainer import train
from tests.helpers import ROOT, losses

HERE = Path(__file__).parent
COMMANDS = {name: line.split() for name, line in json.loads((HERE / "v1-recipes/commands.json").read_text()).items()}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(HERE / "v1", tmp_path / "stored")


@pytest.fixture
def begun(tmp_path, monkeypatch):
    """What release 0.1 left after the commands in commands.json, which name built-in recipes."""
    monkeypatch.chdir(shutil.copytree(HERE / "v1-recipes", tmp_path / "begun"))
    return tmp_path / "begun"


@pytest.mark.parametrize("name", ["copy", "laptop", "warm"])
@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_run_continues_under_its_own_command_as_its_release_would_have(begun, capsys, name, flags):
    for steps in (6, 8):  # the second time, from files that this release wrote
        main([*COMMANDS[name], "--set", f"train.steps={steps}", *flags])
        assert f"resuming from step {steps - 2}" in capsys.readouterr().err
    expected = json.loads((begun / "continued-losses.json").read_text())[name]
    assert losses(begun / name) == pytest.approx(expected, abs=2e-3 if name == "laptop" else 2e-5)  # fp16, or fp32


def test_another_run_in_its_place_gets_todays_defaults(begun):
    with pytest.raises(SystemExit):
        main([*COMMANDS["copy"], "--set", "seed=1"])
    main([*COMMANDS["copy"], "--set", "seed=1", "--set", "train.steps=1", "--overwrite"])
    assert stored_edition(begun / "copy") == EDITION


def test_data_and_lists_are_found_done_or_continued(begun, capsys):
    main(COMMANDS["prepare"])
    assert "up to date" in capsys.readouterr().err
    main(COMMANDS["generate"])
    assert "1 of 2 parts" in capsys.readouterr().err
    for ours, theirs in zip(read_rows(begun / "lists"), read_rows(begun / "lists.whole"), strict=True):
        assert [one.text for one in ours.hypotheses] == [one.text for one in theirs.hypotheses]
    assert len(read_versioned(begun / "tables.json", Results).systems) == 4


def test_an_upgrade_leaves_no_key_to_todays_defaults(begun):
    """If this fails, a key was added: say in presets/builtin/edition-1.toml what release 0.1 did without it."""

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
    new = keys(as_tree(Config())) - keys(written) - keys(former_edition(1)["defaults"])
    stored_sections = ("reader.", "knowledge.", "prepare.", "holdout.", "tokenizer.", "model.", "train.", "decode.")
    assert {key for key in new if key.startswith(stored_sections)} <= {f"train.{key}" for key in CHANGEABLE}


def test_edition_1_gives_every_setting_that_release_0_1_recorded(begun):
    written = dict(flatten(json.loads((begun / "copy/config.json").read_text())))
    own = [
        "edition=1",
        "model.hidden_size=4",
        "train.log_every=1",
        "train.steps=4",
        "paths.data=data",
        "paths.out=copy",
    ]
    for recipe in ("copy", ROOT / "launch/copy.toml"):
        ours = dict(flatten(as_tree(load_config([recipe], own))))
        assert {key for key, value in written.items() if ours[key] != value} <= {"train.cuda_graphs"}


def test_a_run_continues_on_its_shards(stored):
    for name in ("run", "fresh"):
        train(
            load_config(
                [stored / "recipe.toml"],
                [f"paths.data={stored / 'data'}", f"paths.out={stored / name}", "train.steps=4", "edition=1"],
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


def test_what_release_0_2_stored_opens_and_continues(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(HERE / "v2", tmp_path / "stored"))
    sources = [f"--{name}={HERE}/v1-recipes/{name}.jsonl" for name in ("general", "train", "facts")]
    main(["prepare", "--config=copy", *sources, "--out=data", "--set=tokenizer.vocab_size=300"])
    assert "up to date" in capsys.readouterr().err
    main([*COMMANDS["generate"], "--set=decode.part_size=64", "--out=again"])
    for ours, theirs in zip(read_rows(Path("again")), read_rows(Path("lists")), strict=True):
        assert [one.log_prob for one in ours.hypotheses] == pytest.approx(
            [one.log_prob for one in theirs.hypotheses], abs=1e-4
        )
    main([*COMMANDS["copy"], "--set=train.steps=6"])
    assert "resuming from step 4" in capsys.readouterr().err
    expected = [json.loads(line)["loss"] for line in Path("continued-metrics.jsonl").read_text().splitlines()]
    assert losses(Path("copy")) == pytest.approx(expected, abs=2e-5)
