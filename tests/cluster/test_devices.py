import pytest
import torch

from kgdist.cluster.device import claim_device
from kgdist.cluster.group import require_own_gpus
from kgdist.cluster.identity import Identity
from kgdist.errors import KgdistError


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
