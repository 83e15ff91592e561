"""The process group of a training job, and the few collectives that kgdist itself calls."""

import atexit
import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from kgdist.cluster import identity
from kgdist.cluster.device import claim_device, too_few_gpus
from kgdist.errors import KgdistError

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    me: identity.Identity
    device: torch.device
    control: Any  # a gloo group, so that flags and counts never wait for a GPU

    @property
    def leader(self) -> bool:
        return self.me.rank == 0

    def sum(self, *values: float) -> list[float]:
        if self.me.size == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total, group=self.control)
        return total.tolist()

    def gather(self, value: T) -> list[T]:
        values = [value] * self.me.size
        if self.me.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def on_leader(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work; every rank gets its result, or its error."""
        outcome: Any = None
        if self.leader:
            try:
                outcome = work()
            except KgdistError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, KgdistError):
            raise outcome
        return outcome


def require_own_gpus(places: list[list[str]]) -> None:
    """From each rank's host and GPU. NCCL would refuse two ranks on one card too, but not in these words."""
    cards_by_host: dict[str, list[str]] = defaultdict(list)
    for host, card in places:
        cards_by_host[host] += [card] if card else []
    for cards in cards_by_host.values():
        if len(set(cards)) < len(cards):
            raise too_few_gpus(len(cards), len(set(cards)))


_group: Group | None = None


def join(timeout_seconds: float) -> Group:
    """Join the job's process group, once per process."""
    global _group
    if _group is not None:
        return _group
    me, timeout = identity.identify(), timedelta(seconds=timeout_seconds)
    device = claim_device(me)
    loopback = me.one_host
    store: dist.Store = dist.HashStore()
    if me.size > 1:
        place = identity.rendezvous(me)
        loopback |= place.loopback
        descriptor = place.listener.detach() if place.listener else None
        patience = max(timeout, timedelta(seconds=60))  # ranks finish their imports at different times
        store = dist.TCPStore(
            place.address, place.port, me.size, descriptor is not None, patience, master_listen_fd=descriptor
        )
        store = dist.PrefixStore(f"kgdist/{identity.attempt()}", store)
        card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
        store.set(f"here/{me.rank}", json.dumps([identity.host(), card]))
        require_own_gpus([json.loads(entry) for entry in store.multi_get([f"here/{rank}" for rank in range(me.size)])])
    if loopback:
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=me.rank, world_size=me.size, timeout=timeout)
    control = dist.new_group(backend="gloo", timeout=timeout) if backend == "nccl" else None
    atexit.register(dist.destroy_process_group)
    _group = Group(me, device, control)
    return _group


@contextmanager
def explained_failures(timeout_seconds: float) -> Iterator[None]:
    """Say what a failed collective means. Gloo raises plain RuntimeErrors, known only by their text."""
    try:
        yield
    except RuntimeError as error:
        text = str(error).lower()
        if not isinstance(error, dist.DistError) and "gloo" not in text and "pair closure" not in text:
            raise
        if "timed out" in text or "timeout" in text:
            cause = f"another rank did not answer within train.timeout_seconds ({timeout_seconds:g}); it has stalled"
        else:
            cause = "another rank has ended; its own message, or the scheduler's log, has the cause"
        raise KgdistError(f"{identity.identify()}: {cause}. Run the same command to continue.") from error
