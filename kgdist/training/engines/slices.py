"""Weights at ZeRO stage 3, where each rank keeps one slice of each: cutting them, and using them outside a step."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kgdist.cluster.device import return_freed_memory
from kgdist.cluster.group import Group
from kgdist.errors import KgdistError
from kgdist.models.sharding import SHARDER
from kgdist.training.engines.protocol import started_deepspeed

_HELD = -1  # as the id of a module that uses a weight; DeepSpeed then does not free it


def is_cut(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_tensor")


def own_range(parameter: Any, rank: int) -> tuple[int, int]:
    """Of its flat elements. The last ranks' slices are padded beyond that."""
    size = parameter.ds_tensor.numel()
    return min(rank * size, parameter.ds_numel), min((rank + 1) * size, parameter.ds_numel)


def blocks_of(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in blocks_of(child)]


class _Turns:
    """Gives each rank the block that it asks for. Every rank helps to gather each, so all say what they want first."""

    def __init__(self, blocks: list[list[Any]], group: Group, device: str | None) -> None:
        self._blocks, self._group, self._device = blocks, group, device
        self._current: int | None = None

    @torch.inference_mode(False)
    @torch.no_grad()
    def hold(self, parameters: list[Any]) -> None:
        if absent := [one for one in parameters if one.ds_status.name == "NOT_AVAILABLE"]:
            absent[0].all_gather_coalesced(absent).wait()
        for one in parameters:
            one.ds_active_sub_modules.add(_HELD)
            one.data = one.data.to(self._device or one.device)

    @torch.inference_mode(False)
    def release(self, parameters: list[Any]) -> None:
        for one in parameters:
            one.ds_active_sub_modules.discard(_HELD)
            one.partition()

    def take(self, wanted: int | None) -> None:
        """With None, help the others until they want nothing either. The earliest block goes first, so ranks meet."""
        if self._current is not None:
            if wanted == self._current:
                return
            self.release(self._blocks[self._current])
        self._current = None
        while asked := [number for number in self._group.gather(wanted) if number is not None]:
            self.hold(self._blocks[min(asked)])
            if min(asked) == wanted:
                self._current = wanted
                return
            self.release(self._blocks[min(asked)])


class Slices:
    def __init__(self, group: Group, on_host: bool) -> None:
        self._group = group
        if group.me.size > 1:
            return_freed_memory()
        # DeepSpeed calls both by names that torch has deprecated.
        warnings.filterwarnings(
            "ignore", r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor`", FutureWarning
        )
        with started_deepspeed(group) as deepspeed:
            self._cutter = deepspeed.zero.Init(
                dtype=torch.float32, remote_device="cpu" if on_host else None, pin_memory=on_host
            )

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """In here a backbone's weights are cut as they are read."""
        token = SHARDER.set(self)
        try:
            yield
        finally:
            SHARDER.reset(token)

    def cut(self, parameters: Iterable[nn.Parameter]) -> None:
        self._cutter._convert_to_zero_parameters(parameters)

    @contextlib.contextmanager
    def gathering(self, network: nn.Module, device: str | None = None) -> Iterator[Callable[[Tensor], Tensor]]:
        """In here each rank may use the network as much as it likes, without gradients and without other collectives.

        A rank holds what lies outside the blocks, such as the word tables, and one block. All ranks enter together.
        The result gives any weight whole.
        """
        blocks, numbers = blocks_of(network), dict[Tensor, int]()
        turns = _Turns([list(block.parameters()) for block in blocks], self._group, device)
        for number, block in enumerate(blocks):
            numbers |= dict.fromkeys(block.parameters(), number)
        others = [one for one in network.parameters() if one not in numbers]

        def whole(weight: Tensor) -> Tensor:
            if weight in numbers:
                turns.take(numbers[weight])
            return weight.detach()

        def leave() -> None:
            turns.take(None)
            turns.release(others)

        turns.hold(others)
        with contextlib.ExitStack() as hooks:
            for number, block in enumerate(blocks):
                for layer in block.modules():
                    hook = layer.register_forward_pre_hook(lambda *_, own=number: turns.take(own), prepend=True)
                    hooks.enter_context(hook)
            try:
                yield whole
            except KgdistError:  # the others must get to hear of it
                leave()
                raise
            leave()
