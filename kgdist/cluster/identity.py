"""Who am I? Only this package reads launchers' variables."""

import importlib.metadata
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import psutil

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
            allowed = min(allowed, number("SLURM_CPUS_PER_TASK"))
        elif "SLURM_CPUS_ON_NODE" in os.environ:  # what the job was given, which SLURM need not enforce
            allowed = min(allowed, number("SLURM_CPUS_ON_NODE") // self.local_size)
        return max(1, min(allowed, machine // self.local_size))

    def __str__(self) -> str:
        node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        return f"rank {self.rank} of {self.size} on {node}"


def number(name: str, default: int | None = None) -> int:
    try:
        return int(os.environ[name] if default is None else os.environ.get(name, default))
    except (KeyError, ValueError):
        raise KgdistError(f"the launcher's variable {name} is missing or is not a number") from None


def _slurm_tasks_here() -> int:
    counts: list[int] = []
    for entry in os.environ["SLURM_STEP_TASKS_PER_NODE"].split(","):  # such as "4(x2),3"
        tasks, _, repeats = entry.rstrip(")").partition("(x")
        counts += [int(tasks)] * int(repeats or 1)
    return counts[number("SLURM_NODEID")]


def _typed_in_srun_shell() -> bool:
    """Under `srun -n4 --pty bash` the task is a shell, and a command typed there has no fellow ranks."""
    if "SLURM_PTY_PORT" not in os.environ:  # an srun typed in that shell hands the variable on, so look further
        return False
    try:
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        return task.pid != os.getpid() and all(word.startswith("-") for word in task.cmdline()[1:])
    except (KeyError, ValueError, psutil.Error):
        return True


def identify() -> Identity:
    """The innermost launcher wins: `torchrun` or `mpiexec` inside a SLURM job is not `srun`."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        size = number("WORLD_SIZE")
        local_size = number("LOCAL_WORLD_SIZE", number("LOCAL_SIZE", size if is_loopback() else 1))
        launcher: Any = "torchrun" if "TORCHELASTIC_RUN_ID" in env else "deepspeed"
        return Identity(launcher, number("RANK"), size, number("LOCAL_RANK", 0), local_size)
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in env:
        names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        return Identity("mpi", *(number(f"OMPI_COMM_WORLD_{name}") for name in names))
    if "MPI_LOCALNRANKS" in env:
        return Identity("mpi", *map(number, ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")))
    if "SLURM_STEP_NUM_TASKS" in env and not _typed_in_srun_shell():  # set by srun, not by sbatch
        rank, size, local_rank = map(number, ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"))
        return Identity("slurm", rank, size, local_rank, _slurm_tasks_here())
    return Identity()


def granted_gpus() -> bool:
    """Whether SLURM has given this job GPUs on this node."""
    names = ("SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
    return os.environ.get(names[0], "0") != "0" or any(map(os.environ.get, names[1:]))


def hidden_gpus_note(me: Identity) -> str:
    binding = os.environ.get("SLURM_TRES_BIND", "") + os.environ.get("SLURMD_TRES_BIND", "")
    if me.local_size == 1 or not ("SLURM_GPUS_PER_TASK" in os.environ or "gpu:per_task" in binding):
        return ""
    return (
        "--gpus-per-task hides the node's other cards from each rank, and NCCL may then fail with "
        '"invalid device ordinal"; ask for --gpus-per-node instead'
    )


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
    first, last, tasks = (number(f"SLURM_ARRAY_TASK_{name}") for name in ("MIN", "MAX", "COUNT"))
    step = number("SLURM_ARRAY_TASK_STEP", 1)
    if (last - first) // step + 1 != tasks:
        raise KgdistError("the SLURM array has gaps; submit a range such as --array=0-7 (finished parts are kept)")
    return (number("SLURM_ARRAY_TASK_ID") - first) // step * me.size + me.rank, tasks * me.size


def mpi_world(me: Identity) -> Any:
    if me.launcher == "slurm" and any(importlib.metadata.distributions(name="mpich")):
        # That wheel's default transport, UCX, announces itself in lines that are now and then too long for SLURM's PMI.
        os.environ.setdefault("MPIR_CVAR_CH4_NETMOD", "ofi")
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise KgdistError(f"mpi4py found no MPI library; load one, or `pip install mpich` ({error})") from None
    if MPI.COMM_WORLD.Get_size() != me.size:
        library = MPI.get_vendor()[0]
        raise KgdistError(
            f"{me.size} tasks were started, but MPI sees {MPI.COMM_WORLD.Get_size()}. mpi4py has loaded {library}: "
            f"start them with `srun --mpi={'pmix' if library == 'Open MPI' else 'pmi2'}` (SLURM_MPI_TYPE, for the "
            "scripts) or with that library's mpiexec, or name another library in MPI4PY_LIBMPI"
        )
    return MPI.COMM_WORLD


def is_loopback(address: str | None = None) -> bool:
    address = address or os.environ.get("MASTER_ADDR", "")
    return address == "localhost" or address.startswith("127.")


def attempt() -> str:
    """Differs between the restarts of one `torchrun`, whose store outlives them."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


@contextmanager
def deepspeed_variables(me: Identity, gpu: int | None) -> Iterator[None]:
    """What DeepSpeed reads while it builds an engine. Left set, they would mislead child processes."""
    wanted: dict[str, object] = {"RANK": me.rank, "WORLD_SIZE": me.size, "LOCAL_RANK": gpu or 0}
    wanted["OMPI_COMM_WORLD_LOCAL_RANK"] = gpu or 0  # it takes both for the GPU's number, and they must agree
    wanted["DS_ACCELERATOR"] = "cpu" if gpu is None else "cuda"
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
        # Every rank writes, since srun kills the others as soon as one has exited. A cancelled script has removed
        # the file by now, and it must not come back.
        with suppress(OSError), open(os.environ["KGDIST_STOP_FILE"], "r+") as file:
            print(signal_name, file=file)
