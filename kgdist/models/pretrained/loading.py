"""A backbone's weights, read one at a time, so that each can be narrowed or cut up before the next comes."""

import contextlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import transformers
import xxhash
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, hub

from kgdist.files import fingerprint
from kgdist.knowledge.hub import SAFE_WEIGHTS, loading
from kgdist.models.pretrained import frozen
from kgdist.models.pretrained.architectures import network_class, read_config
from kgdist.models.sharding import SHARDER
from kgdist.models.storage import opened, raw

_IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"  # transformers' threads would read all weights ahead


class _Unread:
    """A tensor in a file, as transformers takes it. It has a checksum once it has been read."""

    def __init__(self, stored: Any) -> None:
        self._stored, self.checksum = stored, ""

    def __getitem__(self, index: Any) -> Tensor:
        tensor = self._stored[index]
        self.checksum = xxhash.xxh3_64_hexdigest(raw(tensor))
        return tensor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stored, name)


def _files(name: str) -> list[str]:
    """None, if they have other names. transformers then finds them, or says what is wrong."""
    if whole := hub.cached_file(name, SAFE_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False):
        return [whole]
    index = hub.cached_file(name, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False)
    return hub.get_checkpoint_shard_files(name, index)[0] if index else []


@contextlib.contextmanager
def _placing(vocabulary: int, narrow: bool) -> Iterator[None]:
    """The word tables are left alone: transformers compares them at the end, to see whether they are tied."""
    sharder, before = SHARDER.get(), os.environ.get(_IN_TURN)

    def place(layer: nn.Module, name: str, weight: nn.Parameter) -> None:
        if not (weight.is_meta or isinstance(layer, nn.Embedding) or vocabulary in weight.shape[:1]):
            if narrow and frozen.is_matrix(layer, weight.shape):
                weight.data = weight.data.bfloat16()
            if sharder and weight.ndim > 1:
                sharder.cut([weight])

    os.environ[_IN_TURN] = "1"
    try:
        with nn.modules.module.register_module_parameter_registration_hook(place):
            yield
    finally:
        os.environ.pop(_IN_TURN) if before is None else os.environ.update({_IN_TURN: before})


def load_network(
    name: str | Path, dropout: float = 0.0, weights: dict[str, Any] | None = None, narrow: bool = False
) -> Any:
    """With `weights`, only the config is read. `dropout` replaces every rate in that. `narrow` keeps a base in bf16.

    The network gets a `fingerprint` of its config and of the weights that were read.
    """
    with loading("model.backbone", name), contextlib.ExitStack() as stack:
        config = read_config(name, dropout)
        kind, sharder = network_class(config), SHARDER.get()
        sources = [] if weights else [stack.enter_context(opened(Path(path))) for path in _files(str(name))]
        unread = {key: _Unread(file.get_slice(key)) for file in sources for key in file.keys()}  # noqa: SIM118
        given = weights or unread or None
        placing = _placing(config.get_text_config(decoder=True).vocab_size, narrow)
        with placing if narrow or sharder else contextlib.nullcontext():
            network, report = kind.from_pretrained(
                None if given else name, config=config, state_dict=given, output_loading_info=True, **SAFE_WEIGHTS
            )
        if report["missing_keys"]:
            raise ValueError(f"it has no weights for {min(report['missing_keys'])}")
        with contextlib.suppress(OSError):
            network.generation_config = transformers.GenerationConfig.from_pretrained(name)
        written = transformers.PreTrainedConfig.get_config_dict(name)[0]
    settings = {key: value for key, value in written.items() if key[0] != "_" and key != "transformers_version"}
    network.fingerprint = fingerprint([settings, {key: one.checksum for key, one in unread.items() if one.checksum}])
    if sharder:
        sharder.cut(network.parameters())
    frozen.widen_on_use(network)
    return network


def usable(network: nn.Module) -> AbstractContextManager[Any]:
    """In here a network that has just been loaded can be called, on the CPU."""
    sharder = SHARDER.get()
    return sharder.gathering(network, "cpu") if sharder else contextlib.nullcontext()
