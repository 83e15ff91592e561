"""The rest of kgdist, with a backbone."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from msgspec.structs import replace

from kgdist.api import Responder
from kgdist.cli.main import main
from kgdist.config import ModelConfig
from kgdist.data.examples import encode_rows
from kgdist.errors import KgdistError
from kgdist.models.export import load_export, save_export
from kgdist.models.families import build_model
from kgdist.models.pretrained.weights import load_network
from kgdist.models.scoring import score_examples
from kgdist.training.run.checkpoints import Checkpoints
from tests.helpers import ROOT, from_hub, kgdist, losses, read_rows, refused, run, sets, trained, write_rows
from tests.pretrained.backbones import T5, theirs
from tests.pretrained.test_against_transformers import PROMPTS, ROWS, their_log_prob

FEW = {"train.steps": 4, "train.batch_size": 4, "train.validate_every": 4, "train.validation_rows": 4}


@pytest.mark.parametrize(
    ("name", "rank"), [pytest.param(T5, 0, marks=pytest.mark.slow), ("t5", 2), ("bart", 0), ("gpt2", 2), ("llama", 0)]
)
@torch.no_grad()
def test_an_export_stands_alone_and_loads_with_from_pretrained(backbone, data_for, tmp_path, device, name, rank):
    source = backbone(name) if name == T5 else str(shutil.copytree(backbone(name), tmp_path / "backbone"))
    own = {"model.backbone": source, "model.lora_rank": rank, "train.learning_rate": 1e-4 if name == T5 else 0.02}
    with torch.enable_grad():
        trained(data := data_for(name), tmp_path / "run", FEW, own)
    as_trained = build_model(ModelConfig(backbone=source, lora_rank=rank), data.tokenizer, True)
    as_trained.initialise(0)
    examples, first = (
        encode_rows(ROWS, data.tokenizer),
        {key: value.clone() for key, value in as_trained.weights().items()},
    )
    before = score_examples(as_trained, examples)
    as_trained.load_weights(Checkpoints(tmp_path / "run/checkpoints", 2).weights(4))
    expected = score_examples(as_trained, examples)
    assert expected != pytest.approx(before, abs=0.01)
    moved = {"lora" in key for key, value in as_trained.weights().items() if not torch.equal(value, first[key])}
    assert moved == {bool(rank)}

    shutil.rmtree(tmp_path / "backbone", ignore_errors=True)
    export = shutil.move(tmp_path / "run/model", tmp_path / "elsewhere")
    assert score_examples(load_export(export).model, examples) == pytest.approx(expected, abs=2e-3)
    network, tokenizer = theirs(export), transformers.AutoTokenizer.from_pretrained(export)
    replies = [tokenizer(f" {row.response}", add_special_tokens=False).input_ids for row in ROWS]
    assert [float(their_log_prob(network, tokenizer, *pair)) for pair in zip(PROMPTS, replies)] == pytest.approx(
        expected, abs=2e-3
    )
    assert network.generate(**tokenizer(PROMPTS[0], return_tensors="pt"), max_new_tokens=2).shape[1] > 1
    shutil.rmtree(tmp_path)


def test_an_earlier_export_that_is_written_again_keeps_its_prompt_and_loses_its_misnamed_file(tmp_path):
    folder = shutil.copytree(ROOT / "tests/formats/v3/lora/model", tmp_path / "model")
    old = load_export(folder)
    save_export(folder, old.card, old.tokenizer, old.model, old.model.weights(), 4)
    rows = [replace(row, system="Be brief.", context=["Q fact: x", *row.context]) for row in ROWS[:2]]
    new = load_export(folder)
    assert score_examples(new.model, encode_rows(rows, new.tokenizer)) == pytest.approx(
        score_examples(old.model, encode_rows([replace(row, system=None) for row in rows], old.tokenizer))
    )
    assert not (folder / "tokenizer.model").exists() and not (folder / "chat_template.jinja").exists()


def test_checkpointed_activations_give_the_same_run_and_keep_less(backbone, data_for, tmp_path, device):
    kept = {}
    for again in (False, True):
        own = {"model.backbone": backbone("t5"), "model.dropout": 0.1, "train.activation_checkpointing": again}
        sizes = kept[again] = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda one, sizes=sizes: sizes.append(one.numel()) or one, lambda one: one
        ):
            trained(data_for("t5"), tmp_path / str(again), FEW, own, {"variant": "mtask-rf"})
    assert losses(tmp_path / "True") == pytest.approx(
        losses(tmp_path / "False"), rel=1e-5 if device.type == "cpu" else 1e-2
    )
    assert len(kept[True]) < len(kept[False]) / 3


def test_it_learns_to_decline_and_warm_starts_another_run(backbone, data_for, tmp_path, device):
    data, own = (
        data_for("llama"),
        {"model.backbone": backbone("llama"), "variant": "facts", "train.learning_rate": 0.03},
    )
    trained(
        data, tmp_path / "first", FEW, own, {"train.steps": 40, "train.validate_every": 40, "train.decline_share": 0.99}
    )
    row = data.rows("grounded", "test")[0]
    assert Responder(tmp_path / "first", data.folder).reply(row.context).declined
    never = {"decode.decline_above": 1, "decode.check": False}
    answer = Responder(tmp_path / "first", data.folder, settings=never).reply(row.context)
    assert not answer.declined and answer.text != "Sorry, I don't know."
    warm = {"paths.init_from": str(tmp_path / "first"), "model.lora_rank": 2, "train.decline_share": 0.99}
    trained(data, tmp_path / "second", FEW, own, warm)
    assert losses(tmp_path / "second")[0] < losses(tmp_path / "first")[0] / 2


@pytest.mark.slow
def test_it_has_a_row_in_the_experiment_with_data_of_its_own(backbone, corpus, toy, tmp_path, capsys):
    inputs = [word for name, paths in corpus.items() for word in (f"--{name}", *paths)]
    own = {"model.backbone": backbone("t5"), "knowledge.retriever": "lexical", "holdout.rows": 100}
    kgdist("prepare", "--config", "pretrained", *inputs, "--out", tmp_path / "data", *sets(own))
    systems = {"experiment.systems": ["mtask-r", "pretrained"], "experiment.data.pretrained": str(tmp_path / "data")}
    small = {"model.hidden_size": 8, "decode.beam_size": 2, "decode.max_length": 2, "model.backbone": backbone("t5")}
    main(["experiment", "--data", str(toy.folder), "--out", str(tmp_path / "out"), *sets(FEW, systems, small)])
    tables = capsys.readouterr().out
    assert "Control: PRETRAINED, missing facts" in tables
    assert "Per word, since the tokenizers differ" in tables
    assert "Control: PRETRAINED, only prompted" in tables and "Control: Quoting" in tables
    assert "only prompted, training PRETRAINED took" in (tmp_path / "out/report.html").read_text()
    runs = {path.parent.name: json.loads(path.read_text()) for path in tmp_path.glob("out/runs/*/config.json")}
    assert [name for name, config in runs.items() if config["model"]["backbone"]] == ["pretrained"]
    assert len(read_rows(tmp_path / "out/replies/pretrained.jsonl")) == toy.manifest.held_out["grounded/test"]
    said = kgdist("chat", "--model", tmp_path / "out/runs/pretrained", "--facts", *corpus["facts"], input="Hello\n")
    assert "bot> " in said.stdout


def test_doctor_checks_the_recipe_with_data_and_without(backbone, data_for, device, capsys):
    own = sets({"model.backbone": backbone("t5")} | ({"train.cuda_graphs": True} if device.type == "cpu" else {}))
    main(["doctor", "--config", "pretrained", *own])
    assert "with --data, the backbone is loaded too" in capsys.readouterr().out
    main(["doctor", "--config", "pretrained", "--data", str(data_for("t5").folder), *own])
    assert "the plain path, at ZeRO stage 0" in capsys.readouterr().out


def test_training_in_bf16_differs_from_fp32_only_by_rounding(backbone, data_for, tmp_path, device):
    for precision in ("fp32", "bf16"):
        trained(
            data_for("t5"), tmp_path / precision, FEW, {"model.backbone": backbone("t5"), "train.precision": precision}
        )
    assert losses(tmp_path / "fp32") != losses(tmp_path / "bf16") == pytest.approx(losses(tmp_path / "fp32"), rel=0.02)


def test_data_with_another_tokenizer_is_refused(backbone, data_for, toy, tmp_path):
    for data in (toy, data_for("gpt2")):
        with pytest.raises(KgdistError, match="not prepared with the tokenizer of"):
            trained(data, tmp_path, {"model.backbone": backbone("t5")})


def test_no_pickle_is_loaded_no_code_is_run_and_an_encoder_is_refused(backbone, tmp_path):
    folder = shutil.copytree(backbone("gpt2"), tmp_path / "pickled")
    torch.save(theirs(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(KgdistError, match=r"model\.safetensors"):
        load_network(folder)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}))
    with pytest.raises(KgdistError, match="code of its own"):
        load_network(folder)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(KgdistError, match=r"neither an encoder-decoder nor|has no weights for"):
        load_network(from_hub("sentence-transformers/all-MiniLM-L6-v2"))


WITHOUT = "import sys\nsys.modules |= dict.fromkeys({})\nimport kgdist.__main__".format(
    ["transformers", "tokenizers", "peft", "sentence_transformers", "starlette", "uvicorn"]
)


def test_without_the_extras_their_settings_say_what_to_install_and_all_else_works(corpus, toy, tmp_path):
    def without(*arguments, ok=False):
        return run(sys.executable, "-c", WITHOUT, *arguments, ok=ok).stderr

    without("train", "--data", toy.folder, "--out", tmp_path / "run", *sets(FEW), ok=True)
    answering = ["--model", tmp_path / "run", "--facts", *corpus["facts"]]
    without("respond", *answering, "--input", toy.folder / "grounded/dev.jsonl", "--out", tmp_path / "replies", ok=True)
    for arguments in (
        ["prepare", "--config", "pretrained", "--train", *corpus["train"], "--out", tmp_path / "data"],
        ["train", "--config", "pretrained", "--data", toy.folder, "--out", tmp_path / "other"],
        ["perplexity", "--model", T5, "--data", toy.folder],
    ):
        assert without(*arguments).endswith("pip install '.[pretrained]'\n")
    assert without("serve", *answering).endswith("pip install '.[serve]'\n")


def test_prepare_says_what_a_model_will_not_read_or_cannot_write(backbone, tmp_path, capsys):
    rows = write_rows(tmp_path / "rows", [{"context": "Who?", "response": "这是一只猫", "system": "Be brief."}])
    for name, own in (("own", {}), ("t5", {"model.backbone": backbone("t5")})):
        main(["prepare", "--general", str(rows), "--out", str(tmp_path / name), *sets(own, {"prepare.workers": 1})])
        said = capsys.readouterr().err
        assert ("cannot write" in said, "only a pretrained model reads" in said) == (bool(own), not own)


def test_a_backbone_that_is_not_there_is_named(corpus, tmp_path):
    own = sets({"model.backbone": str(tmp_path / "nowhere")})
    assert "model.backbone: cannot load" in refused(
        "prepare", "--train", *corpus["train"], "--out", tmp_path / "data", *own
    )
