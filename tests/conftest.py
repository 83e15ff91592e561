import os

import pytest
from hypothesis import settings

from kgdist.config import build_config, read_recipe
from kgdist.preparing.prepare import prepare
from kgdist.preparing.toy import write_toy_corpus
from tests.helpers import trained

os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.backends.cudnn.allow_tf32 = False  # or fp32 would not be fp32
    return torch.device(request.param, 0 if request.param == "cuda" else None)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_toy_corpus(tmp_path_factory.mktemp("corpus"), venues=600)


@pytest.fixture(scope="session")
def toy(corpus, tmp_path_factory):
    paths = corpus | {"out": str(tmp_path_factory.mktemp("toy") / "data")}
    return prepare(build_config(read_recipe("demo"), {"paths": paths, "prepare.workers": 1}))


@pytest.fixture(scope="session")
def models(toy, tmp_path_factory):
    """Runs by name, each trained when it is first asked for."""
    folder = tmp_path_factory.mktemp("runs")
    longer = {
        "train": {"steps": 250, "batch_size": 32, "learning_rate": 0.01, "validate_every": 250},
        "model.hidden_size": 32,
    }
    recipes = {
        "mtask-r": longer,
        "copy": longer | {"model.copy": True},
        "reverse": {"variant": "reverse"},
        "mtask": {"variant": "mtask"},
    }

    def run(name):
        if not (folder / name).exists():
            trained(toy, folder / name, recipes[name])
        return folder / name

    return run
