"""What only a GPU can show. Its sums are unordered and in half precision, so the tolerances are its own."""

import sys

import pytest
import torch

from kgdist.api import Responder
from kgdist.models.export import load_export
from tests.gpu.one_card import AS_HOSTS, SAME_CARD
from tests.helpers import KGDIST, TINY, finish, kgdist, losses, sets, start_ranks, trained

pytestmark = pytest.mark.gpu
LONGER = {"train.steps": 30, "train.validate_every": 15, "model.hidden_size": 64, "train.batch_size": 24}


@pytest.mark.parametrize(
    "settings",
    [
        {"variant": "mtask-rf"},
        {"model.copy": True},
        {"train.precision": "fp16", "train.accumulation": 2, "train.softmax_samples": 20, "model.combine": "concat"},
    ],
)
def test_the_default_is_the_tuned_path_and_it_gives_the_plain_ones_losses(toy, tmp_path, capsys, settings):
    trained(toy, tmp_path / "tuned", LONGER, settings)
    notes = capsys.readouterr().err
    assert "CUDA graphs and Triton kernels" in notes
    assert "without CUDA graphs" not in notes
    trained(toy, tmp_path / "plain", LONGER, settings, {"train.cuda_graphs": False})
    assert losses(tmp_path / "tuned") == pytest.approx(losses(tmp_path / "plain"), abs=0.05)


@pytest.mark.parametrize("copy", [False, True])
def test_a_deterministic_run_resumes_bit_for_bit(toy, tmp_path, copy):
    settings = LONGER | {"train.deterministic": True, "model.dropout": 0.2, "model.copy": copy}
    trained(toy, tmp_path / "unbroken", settings)
    for steps in (15, 30):
        trained(toy, tmp_path / "broken", settings, {"train.steps": steps})
    assert losses(tmp_path / "broken") == losses(tmp_path / "unbroken")
    assert load_export(tmp_path / "broken").fingerprint == load_export(tmp_path / "unbroken").fingerprint


def test_two_nccl_ranks_on_one_card_are_refused_unless_each_has_a_host_id(toy, tmp_path):
    arguments = ["train", "--data", toy.folder, "--out", tmp_path / "two", *sets(TINY, LONGER)]
    refusals = finish(start_ranks(2, *arguments, program=[*SAME_CARD, *KGDIST]), 1)
    assert all("2 ranks on one node share 1 GPU" in output for output in refusals)
    assert "CUDA graphs and Triton kernels" in finish(start_ranks(2, *arguments, program=AS_HOSTS))[0]
    trained(toy, tmp_path / "one", LONGER)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=0.02)


def test_after_a_real_capture_has_failed_the_plain_path_trains_with_dropout(toy, tmp_path):
    program = """if True:
        from kgdist.cli.main import main
        from kgdist.training.engines.recurrent import paths
        compute = paths.compute_gradients
        paths.compute_gradients = lambda *given: (found := compute(*given), found.loss.item())[0]
        main()"""
    arguments = ["train", "--data", toy.folder, "--out", tmp_path, *sets(TINY, {"model.dropout": 0.2})]
    assert (
        "the plain path, which is slower"
        in finish(start_ranks(1, *arguments, program=[sys.executable, "-c", program]))[0]
    )
    assert len(losses(tmp_path)) == 12


@pytest.mark.parametrize("name", ["mtask-r", "copy"])
def test_search_in_fp16_gives_mostly_the_cpus_replies_and_in_fp32_all(toy, models, capsys, name):
    def replies(device, precision):
        responder = Responder(models(name), toy.folder, device=device, settings={"decode.precision": precision})
        return [reply.reply for reply in responder.replies(toy.rows("grounded", "test"))]

    exact = replies("cpu", "fp32")
    assert replies("cuda", "fp32") == exact
    assert sum(map(str.__eq__, replies("cuda", "auto"), exact)) >= 0.9 * len(exact)
    assert "without the Triton kernel" not in capsys.readouterr().err


def test_a_search_on_the_second_gpu_gives_the_firsts_replies(toy, models, capsys):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    responders = (Responder(models("copy"), toy.folder, device=f"cuda:{number}") for number in range(2))
    first, second = ([one.reply for one in own.replies(toy.rows("grounded", "test"))] for own in responders)
    assert first == second
    assert "without the Triton kernel" not in capsys.readouterr().err


def test_doctor_reports_the_tuned_path():
    assert "steps will take the tuned path" in kgdist("doctor").stdout
