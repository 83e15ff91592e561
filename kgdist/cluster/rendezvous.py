"""Where the ranks of a job meet, and over which network interface they talk."""

import ipaddress
import os
import socket
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

from kgdist.cluster.identity import LOOPBACK, Identity, is_loopback, mpi_world, number
from kgdist.errors import KgdistError


def _scontrol(*arguments: str) -> list[str]:
    try:
        return subprocess.run(["scontrol", *arguments], capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError) as error:
        raise KgdistError(f"cannot find the first node with scontrol ({error}); set MASTER_ADDR") from None


def _first_slurm_node() -> str:
    name = _scontrol("show", "hostnames", os.environ["SLURM_STEP_NODELIST"])[0]
    fields = dict(field.partition("=")[::2] for field in _scontrol("show", "node", name))
    return fields.get("NodeAddr", name)


def _listen(address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK if is_loopback(address) else "", port), backlog=4096)
    except OSError as error:
        raise KgdistError(f"cannot listen on port {port} ({error.strerror}); choose another MASTER_PORT") from None


@dataclass(frozen=True)
class Rendezvous:
    address: str
    port: int
    listener: socket.socket | None  # rank 0's, unless torchrun's agent already serves the store

    @property
    def loopback(self) -> bool:
        return is_loopback(self.address)


def rendezvous(me: Identity) -> Rendezvous:
    """Where the ranks meet. A job on one host meets on loopback."""
    env = os.environ
    if me.launcher == "mpi":
        address = LOOPBACK if me.one_host else env.get("MASTER_ADDR", socket.gethostname())
        listener = _listen(address, number("MASTER_PORT", 0)) if me.rank == 0 else None
        address, port = mpi_world(me).bcast(listener and (address, listener.getsockname()[1]))
        return Rendezvous(address, port, listener)
    if me.launcher == "slurm":
        # Jobs and steps that share a node get different ports, below the ephemeral range.
        port = number("MASTER_PORT", 20_000 + (number("SLURM_JOB_ID") + 4_099 * number("SLURM_STEP_ID")) % 9_000)
        address = LOOPBACK if me.one_host else env.get("MASTER_ADDR") or _first_slurm_node()
    else:
        port, address = number("MASTER_PORT"), env.get("MASTER_ADDR", LOOPBACK)
        if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            return Rendezvous(address, port, None)
        address = LOOPBACK if me.one_host else address
    return Rendezvous(address, port, _listen(address, port) if me.rank == 0 else None)


def resolved(name: str) -> str:
    """A host's address as this one sees it; nothing if that is unknown, or of no use to other hosts."""
    try:
        address = socket.gethostbyname(name)
    except OSError:
        return ""
    return "" if ipaddress.ip_address(address).is_loopback else address


def interface_towards(addresses: Iterable[str]) -> str:
    """The network interface that leads to the first of these that is known. Nothing is sent."""
    for address in filter(None, addresses):
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))
            own = probe.getsockname()[0]
        return next((name for name, held in psutil.net_if_addrs().items() if own in [one.address for one in held]), "")
    return ""
