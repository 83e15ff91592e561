"""ZeRO stage 3 in real processes. Every run is compared with that of one rank at stage 0."""

import functools
import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from kgdist.cli.main import main
from tests.helpers import finish, logged_steps, losses, read_rows, sets, start_ranks, wait_until

SHORT = {"train.steps": 6, "train.batch_size": 6, "train.log_every": 1, "train.precision": "fp32"}
SHORT |= {"train.warmup_steps": 0, "train.learning_rate": 0.01, "train.decay_steps": 60, "train.epsilon": 1e-4}
# The ranks get unequal numbers of rows to score and to reply to.
SHORT |= {"train.validate_every": 2, "train.validation_rows": 3, "train.decode_rows": 1, "train.patience": 0}
SHORT |= {"decode.check": False, "decode.max_length": 1}
# Without the first, DeepSpeed would keep all of a tiny model gathered. The second makes several groups of slices.
CUT_ALL = {"stage3_param_persistence_threshold": 0, "sub_group_size": 1000}
OFFLOAD = {key: {"device": "cpu", "pin_memory": True} for key in ("offload_optimizer", "offload_param")}
IN_TURN = """
import json, sys
from kgdist.cli import main as cli
leave, cli._leave_job = cli._leave_job, lambda status: status and leave(status)
for command in json.loads(sys.argv[1]):
    cli.main(command)
leave(0)
"""


def on_ranks(size, *commands):
    """One after another in the same processes, which are slow to start."""
    return finish(start_ranks(size, json.dumps(commands), program=[sys.executable, "-c", IN_TURN]))[0]


@pytest.fixture(scope="module")
def command(backbone, data_for, tmp_path_factory):
    def arguments(name, out, stage, *layers, zero=(), fp16=()):
        file = tmp_path_factory.mktemp("deepspeed") / "zero.json"
        own = {"stage": stage} | (CUT_ALL | dict(zero) if stage == 3 else {})
        file.write_text(json.dumps({"zero_optimization": own, "fp16": dict(fp16)}))
        paths = [f"--data={data_for(name).folder}", f"--out={out}", f"--deepspeed_config={file}"]
        return ["train", "--config=pretrained", *paths, *sets({"model.backbone": backbone(name)}, SHORT, *layers)]

    return arguments


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    @functools.cache
    def run(name, **settings):
        main(command(name, out := tmp_path_factory.mktemp("unbroken"), 0, settings))
        return out

    return run


def assert_same_run(ours, theirs, rel=2e-4):
    for log, keys in (("metrics", ("loss", "gradient_norm")), ("validation", ("loss", "length"))):
        rows, expected = (read_rows(run / f"{log}.jsonl") for run in (ours, theirs))
        assert [row[key] for row in rows for key in keys] == pytest.approx(
            [row[key] for row in expected for key in keys], rel=rel
        )
    exports = (load_file(run / "model/model.safetensors") for run in (ours, theirs))
    torch.testing.assert_close(*exports, atol=10 * rel, rtol=0)


def test_two_ranks_give_one_ranks_run_and_another_stage_continues_it(command, unbroken, tmp_path):
    lora, passes = {"model.lora_rank": 2}, {"train.accumulation": 2, "train.activation_checkpointing": True}
    main(command("llama", tmp_path / "llama", 0, {"train.steps": 2}))
    output = on_ranks(
        2,
        command("llama", tmp_path / "llama", 3, {"train.steps": 4}),
        command("t5", tmp_path / "t5", 3, lora, passes, zero=OFFLOAD),
    )
    assert "Warning" not in output
    assert "resuming from step 2" in output and "stage 3, with offload_optimizer, with offload_param" in output
    halves = [load_file(tmp_path / f"llama/checkpoints/step-000000004.part-0000{rank}") for rank in (0, 1)]
    whole = load_file(unbroken("llama") / "model/model.safetensors")
    assert [sum(map(torch.numel, half.values())) for half in halves] == [
        1.5 * sum(map(torch.numel, whole.values()))
    ] * 2
    shutil.rmtree(tmp_path / "llama/model")  # it is made again from the parts
    main(command("llama", tmp_path / "llama", 0))
    assert_same_run(tmp_path / "llama", unbroken("llama"))
    assert_same_run(tmp_path / "t5", unbroken("t5", **lora))


@pytest.mark.slow
def test_a_run_goes_through_a_kill_and_every_stage_on_one_two_and_three_ranks(command, unbroken, tmp_path):
    longer = {"train.steps": 20}
    ranks = start_ranks(3, *command("llama", tmp_path, 3, longer))
    try:
        wait_until(lambda: list(tmp_path.glob("checkpoints/*4.part-*")) or ranks[0].poll() is not None, 200)
    finally:
        for rank in ranks:
            rank.kill()
    assert "ZeRO stage 3" in "".join(rank.communicate()[0] for rank in ranks) and logged_steps(tmp_path) < 6
    for size, stages in ((2, {6: 3, 8: 2, 10: 3}), (3, {12: 1, 14: 0, 16: 3}), (1, {18: 3, 20: 2})):
        output = on_ranks(size, *(command("llama", tmp_path, own, {"train.steps": n}) for n, own in stages.items()))
        assert output.count("resuming from") == len(stages)
    assert_same_run(tmp_path, unbroken("llama", **longer))
    kept = {path.stem for path in tmp_path.glob("checkpoints/*.safetensors")}
    assert {path.stem for path in tmp_path.glob("checkpoints/*")} == kept


@pytest.mark.slow
def test_other_architectures_and_a_warm_start_on_two_ranks(command, unbroken, tmp_path):
    runs = {"gemma2": {"model.prompt_gradient": False, "train.activation_checkpointing": True}, "mixtral": {}}
    runs |= {"llama": {"paths.init_from": str(unbroken("llama")), "model.lora_rank": 2}, "mamba": {}, "gpt2": {}}
    runs = {name: own | {"train.steps": 3, "train.validate_every": 3} for name, own in runs.items()}
    on_ranks(2, *(command(name, tmp_path / name, 3, own) for name, own in runs.items()))
    for name, own in runs.items():
        assert_same_run(tmp_path / name, unbroken(name, **own))


def test_a_checkpoint_with_a_damaged_or_missing_part_is_passed_over(command, unbroken, tmp_path, capsys):
    main(command("llama", tmp_path, 3, {"train.keep_checkpoints": 3, "train.checkpoint_every": 2}))
    (tmp_path / "checkpoints/step-000000006.part-00000").unlink()
    part = tmp_path / "checkpoints/step-000000004.part-00000"
    part.write_bytes(part.read_bytes()[:-4] + b"rot!")
    (unfinished := tmp_path / "checkpoints/step-000000005.part-00001").touch()
    main(command("llama", tmp_path, 3))
    said = capsys.readouterr().err
    assert "6.part-00000 is missing" in said and "4.part-00000 is damaged" in said and "resuming from step 2" in said
    assert not unfinished.exists() and (tmp_path / "checkpoints/step-000000004.part-00000.damaged").exists()
    assert_same_run(tmp_path, unbroken("llama"))


def test_a_step_that_overflows_is_skipped_as_at_stage_0(command, tmp_path):
    own = {"train.precision": "fp16", "train.validate_every": 6}
    for stage in (0, 3):
        main(command("gpt2", tmp_path / str(stage), stage, own, fp16={"enabled": True, "initial_scale_power": 21}))
    expected, rows = (read_rows(tmp_path / stage / "metrics.jsonl") for stage in "03")
    assert (expected[0]["skipped"], expected[-2]["skipped"]) == (True, False)
    assert [row["skipped"] for row in rows] == [row["skipped"] for row in expected]
    assert [row["loss"] for row in rows] == pytest.approx([row["loss"] for row in expected], rel=1e-3)


@pytest.mark.parametrize("rank", [0, 2])
def test_some_blocks_are_always_cut_up_in_bf16_too(command, unbroken, tmp_path, rank):
    """In loading, in steps and in validation."""
    layers, shares = set(), []

    def count(layer, *_):
        if isinstance(layer, torch.nn.Linear):
            layers.add(layer)
            # To ask for a weight by name would make DeepSpeed gather it.
            shares.append(sum(next(one.parameters()).numel() > 0 for one in layers))

    own = {"model.lora_rank": rank, "train.steps": 3}
    with torch.nn.modules.module.register_module_forward_hook(count):
        main(command("llama", tmp_path, 3, own, {"train.precision": "bf16"}, zero={"stage3_max_live_parameters": 1}))
    assert max(shares) <= len(layers) // 2 + 1  # one of two blocks, and the output layer
    assert losses(tmp_path) == pytest.approx(losses(unbroken("llama", **own)), rel=0.01)
