import os
from importlib.metadata import version

import numpy as np
import pytest
from hypothesis import settings

from kgdist.preparing.prepare import prepare
from kgdist.preparing.toy import write_toy_corpus
from kgdist.settings import build_config, read_recipe
from tests.helpers import ON_GPU, trained

os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_configure():
    if not ON_GPU:
        with pytest.MonkeyPatch.context() as patch:  # Triton decides on import how its own functions will run
            patch.setenv("TRITON_INTERPRET", "1")
            import triton.language  # noqa: F401


def pytest_collection_modifyitems(items):
    """With KGDIST_TEST_GPU=1, the tests marked `gpu` and those that take a `device`. Without it, all but the marked."""
    if not ON_GPU:
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]
        return
    import torch

    items[:] = [item for item in items if item.get_closest_marker("gpu") or "device" in item.fixturenames]
    for item in () if torch.cuda.is_available() else items:
        item.add_marker(pytest.mark.skip("needs a GPU"))


@pytest.fixture
def device():
    import torch

    return torch.device("cuda", 0) if ON_GPU else torch.device("cpu")


@pytest.fixture
def interpreter(monkeypatch):
    """Without a GPU, Triton's kernels run in its interpreter."""
    if not ON_GPU:
        if version("triton").startswith("3.6") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
            pytest.skip("beside numpy 2.4, the interpreter needs Triton 3.7")
        monkeypatch.setenv("TRITON_INTERPRET", "1")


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
