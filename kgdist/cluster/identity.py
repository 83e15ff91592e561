"""Who am I? The only module that reads launchers' variables."""

import importlib.metadata
import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

from kgdist.errors import KgdistError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Identity:
    launcher: Literal["python", "deepspeed", "torchrun", "mpi", "slurm"] = "python"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def one_host(self) -> bool:
        return self.local_size == self.size

    @property
    def cores(self) -> int:
        """This rank's share of the cores that it may run on."""
        machine = os.cpu_count() or 1
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
        if self.launcher == "slurm" and "SLURM_CPUS_PER_TASK" in os.environ:
            allowed = min(allowed, _number("SLURM_CPUS_PER_TASK"))
        return max(1, min(allowed, machine // self.local_size))

    def __str__(self) -> str:
        node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        return f"rank {self.rank} of {self.size} on {node}"


def _number(name: str, default: int | None = None) -> int:
    try:
        return int(os.environ[name] if default is None else os.environ.get(name, default))
    except (KeyError, ValueError):
        raise KgdistError(f"the launcher's variable {name} is missing or is not a number") from None


def _slurm_tasks_here() -> int:
    counts: list[int] = []
    for entry in os.environ["SLURM_STEP_TASKS_PER_NODE"].split(","):  # such as "4(x2),3"
        tasks, _, repeats = entry.rstrip(")").partition("(x")
        counts += [int(tasks)] * int(repeats or 1)
    return counts[_number("SLURM_NODEID")]


def identify() -> Identity:
    """The innermost launcher wins: `torchrun` or `mpiexec` inside a SLURM job is not `srun`."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        size = _number("WORLD_SIZE")
        local_size = _number("LOCAL_WORLD_SIZE", _number("LOCAL_SIZE", size if _is_loopback() else 1))
        launcher: Any = "torchrun" if "TORCHELASTIC_RUN_ID" in env else "deepspeed"
        return Identity(launcher, _number("RANK"), size, _number("LOCAL_RANK", 0), local_size)
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in env:
        names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        return Identity("mpi", *(_number(f"OMPI_COMM_WORLD_{name}") for name in names))
    if "MPI_LOCALNRANKS" in env:
        return Identity("mpi", *map(_number, ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")))
    if "SLURM_STEP_NUM_TASKS" in env:  # set by srun, not by sbatch
        rank, size, local_rank = map(_number, ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"))
        return Identity("slurm", rank, size, local_rank, _slurm_tasks_here())
    return Identity()


def may_have_own_gpu(me: Identity) -> bool:
    """Whether a rank that sees one GPU may have been shown only its own, by SLURM or by a wrapper script."""
    return me.launcher in ("slurm", "mpi") or "NCCL_HOSTID" in os.environ


def host() -> str:
    """As NCCL tells hosts apart."""
    return os.environ.get("NCCL_HOSTID") or socket.gethostname()


def work_share(me: Identity) -> tuple[int, int]:
    """(index, count) among all workers of a job that needs no collectives: ranks times SLURM array tasks."""
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        return me.rank, me.size
    first, last, tasks = (_number(f"SLURM_ARRAY_TASK_{name}") for name in ("MIN", "MAX", "COUNT"))
    step = _number("SLURM_ARRAY_TASK_STEP", 1)
    if (last - first) // step + 1 != tasks:
        raise KgdistError("the SLURM array has gaps; submit a range such as --array=0-7 (finished parts are kept)")
    return (_number("SLURM_ARRAY_TASK_ID") - first) // step * me.size + me.rank, tasks * me.size


def mpi_world(me: Identity) -> Any:
    if me.launcher == "slurm" and any(importlib.metadata.distributions(name="mpich")):
        # That wheel's default transport, UCX, announces itself in lines that are now and then too long for SLURM's PMI.
        os.environ.setdefault("MPIR_CVAR_CH4_NETMOD", "ofi")
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise KgdistError(f"mpi4py found no MPI library; load one, or `pip install mpich` ({error})") from None
    if MPI.COMM_WORLD.Get_size() != me.size:
        raise KgdistError(
            f"{me.size} tasks were started, but MPI sees {MPI.COMM_WORLD.Get_size()}; "
            "start them with `srun --mpi=pmi2`, or with the mpiexec of the library that mpi4py uses"
        )
    return MPI.COMM_WORLD


def _is_loopback(address: str | None = None) -> bool:
    address = address or os.environ.get("MASTER_ADDR", "")
    return address == "localhost" or address.startswith("127.")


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
        return socket.create_server((LOOPBACK if _is_loopback(address) else "", port), backlog=4096)
    except OSError as error:
        raise KgdistError(f"cannot listen on port {port} ({error.strerror}); choose another MASTER_PORT") from None


@dataclass(frozen=True)
class Rendezvous:
    address: str
    port: int
    listener: socket.socket | None  # rank 0's, unless torchrun's agent already serves the store

    @property
    def loopback(self) -> bool:
        return _is_loopback(self.address)


def rendezvous(me: Identity) -> Rendezvous:
    """Where the ranks meet. A job on one host meets on loopback."""
    env = os.environ
    if me.launcher == "mpi":
        address = LOOPBACK if me.one_host else env.get("MASTER_ADDR", socket.gethostname())
        listener = _listen(address, _number("MASTER_PORT", 0)) if me.rank == 0 else None
        address, port = mpi_world(me).bcast(listener and (address, listener.getsockname()[1]))
        return Rendezvous(address, port, listener)
    if me.launcher == "slurm":
        # Jobs and steps that share a node get different ports, below the ephemeral range.
        port = _number("MASTER_PORT", 20_000 + (_number("SLURM_JOB_ID") + 4_099 * _number("SLURM_STEP_ID")) % 9_000)
        address = LOOPBACK if me.one_host else env.get("MASTER_ADDR") or _first_slurm_node()
    else:
        port, address = _number("MASTER_PORT"), env.get("MASTER_ADDR", LOOPBACK)
        if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            return Rendezvous(address, port, None)
        address = LOOPBACK if me.one_host else address
    return Rendezvous(address, port, _listen(address, port) if me.rank == 0 else None)


def attempt() -> str:
    """Differs between the restarts of one `torchrun`, whose store outlives them."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


@contextmanager
def deepspeed_variables(me: Identity, device_index: int) -> Iterator[None]:
    """What DeepSpeed reads while it builds an engine. Left set, they would mislead child processes."""
    wanted = {"RANK": me.rank, "WORLD_SIZE": me.size, "LOCAL_RANK": device_index}
    before = {name: os.environ.get(name) for name in wanted}
    os.environ.update({name: str(value) for name, value in wanted.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def report_stop(signal_name: str) -> None:
    """Tell `slurm/job.sh` why the job stopped: srun does not pass exit statuses on."""
    if "KGDIST_STOP_FILE" in os.environ:
        # Every rank appends, since srun kills the others as soon as one has exited.
        with suppress(OSError), open(os.environ["KGDIST_STOP_FILE"], "a") as file:
            print(signal_name, file=file)
