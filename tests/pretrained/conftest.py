import functools

import pytest

from tests.helpers import from_hub
from tests.pretrained.backbones import ALL_TINY, GPT2, T5, prepared_for, tiny_backbone


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """The name of a real one, or the folder of a tiny one."""
    return functools.cache(
        lambda name: tiny_backbone(name, tmp_path_factory.mktemp(name)) if name in ALL_TINY else from_hub(name)
    )


@pytest.fixture(scope="session")
def data_for(corpus, tmp_path_factory):
    by_tokenizer = functools.cache(
        lambda name: prepared_for(from_hub(name), corpus, tmp_path_factory.mktemp("data") / "data")
    )
    return lambda name: by_tokenizer(name if name in (T5, GPT2) else ALL_TINY[name][0])
