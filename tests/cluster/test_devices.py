import contextlib

import pytest
import torch

from kgdist.cluster.device import claim_device
from kgdist.cluster.group import require_own_gpus
from kgdist.cluster.identity import Identity
from kgdist.errors import KgdistError
from tests.helpers import ROOT, run


@pytest.mark.parametrize(("ranks", "gpus"), [(2, 1), (3, 2)])
def test_more_ranks_than_gpus_are_refused(monkeypatch, ranks, gpus):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(KgdistError, match=f"{ranks} ranks on one node share {gpus} GPU"):
        claim_device(Identity("torchrun", 0, ranks, 0, ranks))


def test_ranks_that_each_see_one_gpu_must_not_see_the_same():
    require_own_gpus([["a", "card 0"], ["a", "card 1"], ["b", "card 0"], ["c", ""], ["c", ""]])
    with pytest.raises(KgdistError, match="2 ranks on one node share 1 GPU"):
        require_own_gpus([["a", "card 0"], ["b", "card 0"], ["b", "card 0"]])


@pytest.mark.parametrize(("card", "usable"), [((7, 0), False), ((7, 5), True), ((8, 9), True), ((13, 0), True)])
def test_a_card_that_torch_has_no_kernels_for_is_refused(monkeypatch, card, usable):
    answers = {"is_available": True, "device_count": 1, "set_device": None, "get_device_capability": card}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_86", "sm_90a", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with (
        contextlib.nullcontext()
        if usable
        else pytest.raises(KgdistError, match=r"no kernels for this GPU, sm_70.*cu126")
    ):
        assert claim_device(Identity()).type == "cuda"


def test_make_setup_takes_the_users_torch():
    commands = run("make", "--dry-run", "setup", "TORCH=torch==2.11.0", "TORCH_INDEX=file:///wheels", cwd=ROOT).stdout
    assert "pip install --quiet --index-url 'file:///wheels' 'torch==2.11.0'" in commands
