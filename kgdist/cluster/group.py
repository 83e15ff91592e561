"""The process group of a training job, and the few collectives that kgdist itself calls."""

import atexit
import json
import os
import socket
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
from kgdist.cluster.rendezvous import interface_towards, rendezvous, resolved
from kgdist.errors import KgdistError
from kgdist.progress import notice

T = TypeVar("T")
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_SIGNS_OF_DEATH = ("closed by", "reset by peer", "broken pipe", "pair closure", "remote process exited")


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

    def on_each(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank does the work, and gets all the results, or the first error."""
        try:
            own = work()
        except KgdistError as error:
            own = error
        for outcome in (outcomes := self.gather(own)):
            if isinstance(outcome, KgdistError):
                raise outcome
        return outcomes

    def on_leader(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work; every rank gets its result, or its error."""
        return self.on_each(work if self.leader else lambda: None)[0]


def require_own_gpus(places: list[list[str]]) -> None:
    """From each rank's host and GPU. NCCL would refuse two ranks on one card too, but not in these words."""
    cards_by_host: dict[str, list[str]] = defaultdict(list)
    for host, card in places:
        cards_by_host[host] += [card] if card else []
    for cards in cards_by_host.values():
        if len(set(cards)) < len(cards):
            raise too_few_gpus(len(cards), len(set(cards)))


_group: Group | None = None


def _meet(me: identity.Identity, device: torch.device, timeout: timedelta) -> dist.Store:
    """Find the other ranks, and choose the interface to talk over, unless the user has."""
    place = rendezvous(me)
    descriptor = place.listener.detach() if place.listener else None
    patience = max(timeout, timedelta(seconds=60))  # ranks finish their imports at different times
    shared = dist.TCPStore(
        place.address, place.port, me.size, descriptor is not None, patience, master_listen_fd=descriptor
    )
    store = dist.PrefixStore(f"kgdist/{identity.attempt()}", shared)
    card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    store.set(f"here/{me.rank}", json.dumps([identity.host(), card, resolved(place.address)]))
    everyone = [json.loads(entry) for entry in store.multi_get([f"here/{rank}" for rank in range(me.size)])]
    require_own_gpus([entry[:2] for entry in everyone])
    if place.loopback:
        _prefer_interface(_LOOPBACK, "GLOO", "NCCL")
    elif not resolved(socket.gethostname()):  # as on Debian; gloo would then offer the others a loopback address
        _prefer_interface(interface_towards(entry[2] for entry in everyone), "GLOO")
    return store


def _prefer_interface(name: str, *libraries: str) -> None:
    for library in libraries if name else ():
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", name)


def join(timeout_seconds: float, wanted_device: str = "auto") -> Group:
    """Join the job's process group, once per process."""
    global _group
    if _group is not None:
        return _group
    me, timeout = identity.identify(), timedelta(seconds=timeout_seconds)
    if me.rank == 0 and (note := identity.hidden_gpus_note(me)):
        notice(note)
    device = claim_device(me, wanted_device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    try:
        if me.one_host:
            _prefer_interface(_LOOPBACK, "GLOO", "NCCL")
        store = _meet(me, device, timeout) if me.size > 1 else dist.HashStore()
        dist.init_process_group(backend, store=store, rank=me.rank, world_size=me.size, timeout=timeout)
        control = dist.new_group(backend="gloo", timeout=timeout) if backend == "nccl" else None
        if me.size > 1:  # NCCL connects only now
            dist.all_reduce(count := torch.ones(1, device=device))
            count.item()
    except (RuntimeError, ValueError, OSError) as error:
        settings = (f"{name}={os.environ.get(name, 'unset')}" for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"))
        raise KgdistError(
            f"{me} could not join the other ranks: {_library_words(error)}. Check that all of them have started, and "
            f"that they reach each other over the chosen interfaces ({', '.join(settings)})"
        ) from error
    atexit.register(dist.destroy_process_group)
    _group = Group(me, device, control)
    return _group


def _library_words(error: BaseException) -> str:
    """NCCL's cause is in its last lines, so all are kept, up to a C++ stack."""
    return " ".join(str(error).partition("Exception raised from")[0].split()).rstrip(".")[:800]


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
            cause = (
                f"another rank did not answer within train.timeout_seconds ({timeout_seconds:g}); "
                "it has stalled, or the link to it is cut"
            )
        elif any(sign in text for sign in _SIGNS_OF_DEATH):
            cause = "another rank has ended; its own message, or the scheduler's log, has the cause"
        else:
            cause = "an exchange between the ranks has failed"
        advice = f"Run the same command to continue. The library says: {_library_words(error)}"
        raise KgdistError(f"{identity.identify()}: {cause}. {advice}") from error
