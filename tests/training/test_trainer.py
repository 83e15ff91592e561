"""The trainer on the real DeepSpeed engine, in this process."""

import itertools
import json
import math
import os
import resource
import shutil
import signal

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from kgdist.cli.main import main
from kgdist.errors import KgdistError
from kgdist.evaluation.perplexity import perplexity
from kgdist.files import locked
from kgdist.models.export import load_export
from kgdist.models.recurrent.memory.network import MemoryModel
from kgdist.models.storage import load_tensors
from kgdist.settings import build_config
from kgdist.training.engines.deepspeed_config import read_deepspeed_file
from tests.helpers import ROOT, TINY, kgdist, losses, numbered, prepared, read_rows, refused, sets, trained


def checkpoints(run):
    return sorted((run / "checkpoints").glob("*.safetensors"))


def events(run):
    return EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload()


@pytest.mark.parametrize("variant", [name for name in build_config().variants if name != "checker"])
def test_each_variant_trains_its_tasks(toy, tmp_path, variant):
    trained(
        toy,
        tmp_path,
        {"variant": variant, "train.steps": 24, "train.learning_rate": 0.01, "train.unigram_start": False},
    )
    streams = {mix.stream for mix in build_config().variants[variant].mix}
    assert {f"{row['corpus']}/{row['task']}" for row in read_rows(tmp_path / "metrics.jsonl")} == streams
    assert {row["stream"] for row in read_rows(tmp_path / "validation.jsonl")} == streams
    assert losses(tmp_path)[-1] < losses(tmp_path)[0] - 0.5


@pytest.mark.parametrize("name", ["mtask-r", "copy"])
def test_a_grounded_model_reads_its_facts(toy, models, name):
    export, rows = load_export(models(name)), toy.rows("grounded", "test")
    right, wrong, none = (
        perplexity(export, rows, control).perplexity for control in ("none", "wrong-facts", "no-facts")
    )
    assert 1.25 * right < min(wrong, none)


@pytest.mark.parametrize(
    "settings",
    [{"train.precision": "fp32"}, {"train.precision": "fp16"}, {"model.copy": True}, {"train.softmax_samples": 20}],
)
def test_a_resumed_run_equals_an_unbroken_one(toy, tmp_path, settings):
    settings |= {"model.dropout": 0.2, "train.checkpoint_every": 1, "train.keep_checkpoints": 4}
    trained(toy, tmp_path / "unbroken", settings)
    trained(toy, tmp_path / "broken", settings, {"train.steps": 10})
    for newest in checkpoints(tmp_path / "broken")[-2:]:  # the logs now run ahead of the checkpoints, as after a kill
        newest.unlink()
    trained(toy, tmp_path / "broken", settings)
    assert losses(tmp_path / "broken") == losses(tmp_path / "unbroken")
    assert load_export(tmp_path / "broken").fingerprint == load_export(tmp_path / "unbroken").fingerprint
    assert [event.step for event in events(tmp_path / "broken").Scalars("optimizer/learning_rate")] == list(
        range(1, 13)
    )


def test_accumulation_changes_nothing(toy, tmp_path):
    trained(toy, tmp_path / "whole")
    trained(toy, tmp_path / "split", {"train.accumulation": 5})
    assert losses(tmp_path / "split") == pytest.approx(losses(tmp_path / "whole"), abs=1e-4)


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_trains_as_fp32_does(toy, tmp_path, precision, copy):
    settings = {"train.steps": 30, "train.learning_rate": 0.01, "model.copy": copy}
    full, mixed = (
        trained(toy, tmp_path / name, settings, {"train.precision": name}).dev_perplexity
        for name in ("fp32", precision)
    )
    assert mixed != full
    assert mixed == pytest.approx(full, rel=0.15)
    assert math.log(mixed) < losses(tmp_path / precision)[0] - 0.5


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_warm_start_keeps_the_dev_loss(toy, models, tmp_path, precision):
    settings = {
        "paths.init_from": str(models("mtask-r")),
        "model.hidden_size": 32,
        "train.steps": 1,
        "train.learning_rate": 1e-12,
    }
    before = perplexity(load_export(models("mtask-r")), toy.rows("grounded", "dev")).perplexity
    assert trained(toy, tmp_path, settings, {"train.precision": precision}).dev_perplexity == pytest.approx(
        before, rel=1e-5
    )


def test_a_warm_start_takes_its_sizes_along_and_checks_the_vocabulary(toy, models, tmp_path, capsys):
    main(
        [
            "train",
            f"--data={toy.folder}",
            f"--out={tmp_path}/run",
            f"--init-from={models('mtask')}",
            "--set=train.steps=1",
        ]
    )
    assert "new: facts_encoder" in capsys.readouterr().err
    with pytest.raises(KgdistError, match="--tokenizer"):
        trained(prepared(tmp_path, general=numbered(30)), tmp_path / "other", {"paths.init_from": str(models("mtask"))})


def test_a_nofacts_step_leaves_the_memory_alone(toy, tmp_path):
    trained(
        toy,
        tmp_path,
        {
            "train.checkpoint_every": 1,
            "train.keep_checkpoints": 20,
            "train.optimizer": "adam",
            "train.weight_decay": 0.1,
        },
    )
    tasks = [row["task"] for row in read_rows(tmp_path / "metrics.jsonl")][1:]
    tables = [load_tensors(path)[0]["model/facts_encoder.C"] for path in checkpoints(tmp_path)]
    assert {"facts", "nofacts"} == set(tasks)
    assert [not torch.equal(*pair) for pair in itertools.pairwise(tables)] == [task == "facts" for task in tasks]


def test_nan_steps_are_skipped_and_a_run_of_them_ends_the_job(toy, tmp_path, monkeypatch):
    forward, calls, bad = MemoryModel.forward, itertools.count(1), {3, 8, 9, 10}
    monkeypatch.setattr(
        MemoryModel,
        "forward",
        lambda model, *given: forward(model, *given) * (math.nan if model.training and next(calls) in bad else 1),
    )
    with pytest.raises(KgdistError, match="diverged at step 10"):
        trained(toy, tmp_path, {"train.max_skipped_steps": 3, "train.checkpoint_every": 1})
    assert [row["step"] for row in read_rows(tmp_path / "metrics.jsonl") if row["skipped"]] == [3, 8, 9]
    assert checkpoints(tmp_path)[-1].name == "step-000000007.safetensors"
    assert all(tensor.isfinite().all() for tensor in load_tensors(checkpoints(tmp_path)[-1])[0].values())


def test_early_stopping_exports_and_keeps_the_best(tmp_path):
    data = prepared(
        tmp_path, train=numbered(40), dev=[{"context": "ask n1", "response": "n2 n3 ask"}], test=numbered(1, 90)
    )
    settings = {
        "train": {"steps": 500, "learning_rate": 0.05, "validate_every": 2, "patience": 4, "checkpoint_every": 1}
    }
    result, run = trained(data, tmp_path / "run", settings), tmp_path / "run"
    assert result.steps == result.best_step + 8
    assert [int(path.stem[5:]) for path in checkpoints(run)] == [result.best_step, result.steps - 1, result.steps]
    shutil.rmtree(run / "model")
    assert trained(data, run, settings) == result
    best = min(row["perplexity"] for row in read_rows(run / "validation.jsonl"))
    assert perplexity(load_export(run), data.rows("grounded", "dev")).perplexity == pytest.approx(best)


def test_overwrite_replaces_a_different_run_but_continues_the_same_one(toy, tmp_path, capsys):
    trained(toy, tmp_path, {"train.steps": 6})
    trained(toy, tmp_path, {"overwrite": True})
    assert "resuming from step 6" in capsys.readouterr().err
    trained(toy, tmp_path, {"overwrite": True, "seed": 1, "train.steps": 2})
    assert len(losses(tmp_path)) == 2


def test_checkpoints_by_time(toy, tmp_path):
    trained(toy, tmp_path, {"train.checkpoint_minutes": 1e-9, "train.keep_checkpoints": 20})
    assert len(checkpoints(tmp_path)) == 12


def test_a_damaged_checkpoint_gives_way_to_the_one_before(toy, tmp_path, capsys):
    trained(toy, tmp_path)
    expected, newest = losses(tmp_path), checkpoints(tmp_path)[-1]
    newest.write_bytes(newest.read_bytes()[:-1] + b"?")
    trained(toy, tmp_path)
    assert f"{newest} is damaged" in capsys.readouterr().err
    assert losses(tmp_path) == expected
    for path in checkpoints(tmp_path):
        os.truncate(path, 100)
    with pytest.raises(KgdistError, match=r"every checkpoint .* is damaged"):
        trained(toy, tmp_path)


def test_a_full_disk_leaves_the_last_checkpoint_whole(toy, tmp_path):
    trained(toy, tmp_path, {"train.steps": 6})
    before = {path: path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()}

    def no_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    assert "cannot write" in refused("train", "--data", toy.folder, "--out", tmp_path, *sets(TINY), preexec_fn=no_room)
    assert {path: path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()} == before
    assert trained(toy, tmp_path).steps == 12


def test_what_cannot_continue_is_refused_by_name(toy, tmp_path):
    run, other = tmp_path / "run", prepared(tmp_path, train=numbered(30))
    trained(toy, run)
    with pytest.raises(KgdistError, match=r"train.learning_rate \(0.001 -> 0.5\)"):
        trained(toy, run, {"train.learning_rate": 0.5})
    with pytest.raises(KgdistError, match=r"data \("):
        trained(other, run)
    with locked(run), pytest.raises(KgdistError, match="another job is writing"):
        trained(toy, run)
    with pytest.raises(KgdistError, match="mtask-r needs the stream general/nofacts"):
        trained(other, tmp_path / "new", {"variant": "mtask-r"})
    assert not (tmp_path / "new").exists()


def test_tensorboard_has_what_the_docs_promise(models):
    board = events(models("mtask-r"))
    by_stream = {
        f"{kind}/{stream}"
        for kind in ("loss", "dev_perplexity", "task_mix")
        for stream in ("general/nofacts", "grounded/facts")
    }
    others = {
        "optimizer/gradient_norm",
        "optimizer/learning_rate",
        "speed/tokens_per_second",
        "speed/data_wait_share",
        "memory/host_gb",
    }
    assert set(board.Tags()["scalars"]) >= by_stream | others
    assert b"<td>fact</td>" in board.Tensors("samples/1/text_summary")[0].tensor_proto.string_val[0]
    assert b"model.hidden_size" in board.Tensors("config/text_summary")[0].tensor_proto.string_val[0]


def test_a_deepspeed_file_is_honoured(toy, tmp_path):
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.04, "warmup_num_steps": 4, "warmup_type": "linear"}}
    document = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": True},
        "scheduler": scheduler,
    }
    (tmp_path / "ds.json").write_text(json.dumps(document))
    own = sets({"train.steps": 5, "train.log_every": 1, "model.hidden_size": 8})
    done = kgdist(
        "train",
        "--data",
        toy.folder,
        "--out",
        tmp_path / "run",
        "--deepspeed_config",
        tmp_path / "ds.json",
        "--json",
        *own,
    )
    assert "bf16" in done.stderr
    assert json.loads(done.stdout)["steps"] == 5
    assert json.loads((tmp_path / "run/config.json").read_text())["train"]["batch_size"] == 6
    assert [row["learning_rate"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == pytest.approx(
        [0, 0.01, 0.02, 0.03, 0.04]
    )
    assert read_deepspeed_file(ROOT / "launch/deepspeed.json", 8).settings["train.clip_norm"] == 5


def test_auto_in_a_scheduler_is_left_to_kgdist(toy, tmp_path):
    automatic = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    scheduler = {
        "type": "WarmupDecayLR",
        "params": automatic | {"warmup_type": "linear", "last_batch_iteration": "auto"},
    }
    (tmp_path / "ds.json").write_text(json.dumps({"scheduler": scheduler}))
    own = {"steps": 6, "learning_rate": 0.04, "warmup_steps": 2}
    trained(toy, tmp_path / "run", {"paths.deepspeed_config": str(tmp_path / "ds.json"), "train": own})
    rates = [row["learning_rate"] for row in read_rows(tmp_path / "run/metrics.jsonl")]
    assert rates == pytest.approx([0, 0.02, 0.04, 0.03, 0.02, 0.01])


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"zero_optimization": {"stage": 4}}, "stages are 0, 1, 2 and 3"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "offloads only to cpu"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, "zero_quantized_weights is not supp"),
        ({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}, "offloads at stage 3"),
        ({"gradient_cliping": 1}, "gradient_cliping"),
        ({"optimizer": {"type": "Lamb"}}, "Lamb"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "both enabled"),
        ({"train_batch_size": 9, "train_micro_batch_size_per_gpu": 2}, "train_batch_size"),
        ({"fp16": True}, "wrong type"),
    ],
)
def test_what_a_deepspeed_file_cannot_have_is_refused(tmp_path, document, message):
    (tmp_path / "ds.json").write_text(json.dumps(document))
    with pytest.raises(KgdistError, match=message):
        read_deepspeed_file(tmp_path / "ds.json", 2)
