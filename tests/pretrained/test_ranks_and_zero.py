"""Backbones in real processes: any number of ranks and any ZeRO stage make the same run."""

import functools
import json
import shutil

import pytest

from kgdist.cli.main import main
from kgdist.errors import KgdistError
from tests import helpers
from tests.gpu.one_card import AS_HOSTS
from tests.helpers import KGDIST, ON_GPU, finish, logged_steps, losses, read_rows, sets, wait_until
from tests.pretrained.backbones import REAL

pytestmark = pytest.mark.usefixtures("device")
start_ranks = functools.partial(helpers.start_ranks, program=AS_HOSTS if ON_GPU else KGDIST)
STEPS = 6
SHORT = {"train.steps": STEPS, "train.batch_size": 4, "train.log_every": 1, "train.precision": "fp32"}
SHORT |= {"train.warmup_steps": 0, "train.learning_rate": 1e-4, "train.validation_rows": 2, "train.decay_steps": 60}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 21}}  # the first steps overflow; --set wins over it


@pytest.fixture(scope="module")
def command(backbone, data_for, tmp_path_factory):
    files = tmp_path_factory.mktemp("deepspeed")

    def arguments(name, out, stage, *layers):
        (file := files / f"{stage}.json").write_text(json.dumps(FP16 | {"zero_optimization": {"stage": stage}}))
        own = sets({"model.backbone": backbone(name)}, SHORT, *layers)
        data = data_for(name).folder
        return ["train", "--config=pretrained", f"--data={data}", f"--out={out}", f"--deepspeed_config={file}", *own]

    return arguments


@pytest.fixture
def run(tmp_path):
    yield tmp_path / "run"
    shutil.rmtree(tmp_path)  # each checkpoint is a gigabyte


@pytest.fixture(scope="module")
def on_one_rank(command, tmp_path_factory):
    @functools.cache
    def log(name, **settings):
        out = tmp_path_factory.mktemp("alone")
        main(command(name, out, 0, settings))
        rows = read_rows(out / "metrics.jsonl")
        shutil.rmtree(out)
        return rows

    return log


def same_steps(rows):
    return pytest.approx([figure for row in rows for figure in (row["loss"], row["gradient_norm"])], rel=2e-3)


def steps_of(run):
    rows = read_rows(run / "metrics.jsonl")
    return [figure for row in rows for figure in (row["loss"], row["gradient_norm"])]


@pytest.mark.parametrize("name", REAL)
def test_two_ranks_go_through_every_stage_and_a_kill_and_give_one_ranks_run(command, on_one_rank, run, name):
    """Each launch takes over the optimizer's state from another stage."""
    ranks = start_ranks(2, *command(name, run, 2, {"train.checkpoint_every": 2}))
    try:
        wait_until(lambda: list(run.glob("checkpoints/step-*2.safetensors")) or ranks[0].poll() is not None, 200)
    finally:
        for rank in ranks:
            rank.kill()
    assert "ZeRO stage 2" in "".join(rank.communicate()[0] for rank in ranks)
    assert logged_steps(run) < STEPS
    for stage, last in ((1, 4), (0, STEPS)):
        assert (
            f"resuming from step {last - 2}"
            in finish(start_ranks(2, *command(name, run, stage, {"train.steps": last})))[0]
        )
    assert steps_of(run) == same_steps(on_one_rank(name))
    stage_2, stage_1, stage_0 = (row["optimizer_gb"] for row in read_rows(run / "metrics.jsonl")[::2])
    assert stage_2 == stage_1 == pytest.approx(0.75 * stage_0, rel=0.01)  # half of two moments and a copy, against two


@pytest.mark.parametrize(
    "launches",
    [
        [(2, 0, 3, 2), (2, 2, STEPS, 2)],
        pytest.param([(1, 0, 2, 1), (3, 2, 4, 1), (2, 1, STEPS, 2)], marks=pytest.mark.slow),
    ],
)
def test_a_lora_run_goes_on_with_other_numbers_of_ranks_and_passes(command, on_one_rank, run, launches):
    own = {"model.lora_rank": 2, "train.learning_rate": 0.01}
    for ranks, stage, last, passes in launches:
        changes = {"train.steps": last, "train.accumulation": passes, "train.activation_checkpointing": passes > 1}
        finish(start_ranks(ranks, *command("gpt2", run, stage, own, changes)))
    assert steps_of(run) == same_steps(on_one_rank("gpt2", **own))


def test_a_step_that_overflows_is_skipped_as_at_stage_0(command, on_one_rank, run):
    own = {"train.precision": "fp16", "train.learning_rate": 0.01}
    main(command("gpt2", run, 2, own))
    expected = on_one_rank("gpt2", **own)
    assert (expected[0]["skipped"], expected[-2]["skipped"]) == (True, False)
    assert [row["skipped"] for row in read_rows(run / "metrics.jsonl")] == [row["skipped"] for row in expected]
    assert losses(run) == pytest.approx([row["loss"] for row in expected], rel=1e-3)


def test_the_gru_models_refuse_zero_by_name(toy, tmp_path):
    (file := tmp_path / "zero.json").write_text('{"zero_optimization": {"stage": 2}}')
    with pytest.raises(KgdistError, match=r"Stages 1 to 3 are for model\.backbone"):
        helpers.trained(toy, tmp_path / "run", {"paths.deepspeed_config": str(file)})
