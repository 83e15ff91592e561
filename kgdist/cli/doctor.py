"""Checks that a machine, or an allocation, can run a training job."""

import contextlib
import importlib.metadata
import platform
import socket
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist

from kgdist import __version__, files
from kgdist.cluster.device import choose_precision
from kgdist.cluster.group import Group, explained_failures, join
from kgdist.cluster.identity import hidden_gpus_note
from kgdist.config import Config
from kgdist.data.dataset import Dataset
from kgdist.errors import KgdistError
from kgdist.experiment.demo import toy_data
from kgdist.files import nearest_existing
from kgdist.models.families import is_recurrent
from kgdist.training.batches.tasks import choose_variant
from kgdist.training.engines.deepspeed_config import read_deepspeed_file
from kgdist.training.run.start import new_engine

_PACKAGES = ("torch", "deepspeed", "webdataset", "sentencepiece", "tensorboard", "mpi4py")
_REDUCED_ELEMENTS = 4 << 20
_SHARE_IT = "put it on a file system that all nodes share"


class Finding(msgspec.Struct):
    check: str
    ok: bool
    detail: str


def _same_everywhere(group: Group, value: str, advice: str) -> str:
    values = group.gather(value)
    if other := next((rank for rank, theirs in enumerate(values) if theirs != values[0]), None):
        raise KgdistError(f"rank 0 has {values[0]}, but rank {other} has {values[other]}; {advice}")
    return value


def _on_every_rank(group: Group, work: Callable[[], str], advice: str) -> str:
    try:
        result, problem = work(), ""
    except (KgdistError, OSError, ImportError) as error:
        result, problem = "", f"{group.me}: {error}"
    if problems := list(filter(None, group.gather(problem))):
        raise KgdistError(f"{problems[0]}; {advice}")
    return result


def _versions(group: Group) -> str:
    def installed() -> str:
        packages = (f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
        return ", ".join([f"kgdist {__version__}", f"python {platform.python_version()}", *packages])

    return _same_everywhere(group, _on_every_rank(group, installed, "install kgdist again"), "use one environment")


def _devices(group: Group) -> str:
    name = (
        torch.cuda.get_device_name(group.device)
        if group.device.type == "cuda"
        else f"cpu, {torch.get_num_threads()} threads"
    )
    lines = group.gather(f"{group.me} ({group.me.launcher}): {name}")
    return "\n".join(filter(None, [*lines, hidden_gpus_note(group.me)]))


def _all_reduce(group: Group) -> str:
    if group.me.size == 1:
        return "one rank: nothing to exchange"
    seconds = []
    for _ in range(3):
        values = torch.ones(_REDUCED_ELEMENTS, device=group.device)
        group.sum(0)
        began = time.perf_counter()
        dist.all_reduce(values)
        correct = bool((values == group.me.size).all())
        seconds.append(time.perf_counter() - began)
        if group.sum(not correct)[0]:
            raise KgdistError("the sum came back wrong; check the interconnect, with NCCL_DEBUG=INFO on GPUs")
    return f"{4 * _REDUCED_ELEMENTS >> 20} MiB in {1000 * min(seconds):.1f} ms over {dist.get_backend()}"


def _data(group: Group, folder: str) -> str:
    def fingerprint() -> str:
        dataset = Dataset(folder)
        shards = [path for corpus in dataset.manifest.shards for path in dataset.shards(corpus)]  # type: ignore[arg-type]
        return f"data {dataset.manifest.fingerprint} in {len(shards)} shards"

    return _same_everywhere(group, _on_every_rank(group, fingerprint, f"if it exists, {_SHARE_IT}"), _SHARE_IT)


def _run_folder(group: Group, folder: str) -> str:
    home = nearest_existing(Path(folder))
    token = home / group.gather(f".doctor-{uuid.uuid4().hex}")[0]

    def write() -> str:
        if group.leader:
            token.write_text("seen")
        return ""

    _on_every_rank(group, write, "choose an --out that you may write to")
    try:
        _on_every_rank(group, token.read_text, _SHARE_IT)
    finally:
        if group.leader:
            token.unlink()
    return f"rank 0 can write to {home}, and every rank sees what it writes"


def _locking(group: Group, folder: str) -> str:
    """Some file systems lock within each node only. So while rank 0 holds a lock, every other rank tries to take it."""
    home, name = nearest_existing(Path(folder)), group.gather(f".doctor-{uuid.uuid4().hex}.lock")[0]

    def hold() -> str:
        if group.leader:
            held.callback((home / name).unlink, missing_ok=True)
            held.enter_context(files.locked(home, name=name))
        return ""

    def intrude() -> str:
        with contextlib.suppress(files.Busy), files.locked(home, name=name):
            raise KgdistError(f"it could take a lock in {home} that rank 0 holds")
        return ""

    with contextlib.ExitStack() as held:
        _on_every_rank(group, hold, "kgdist does not run there")
        _on_every_rank(group, intrude, "mount it with `flock`, not `localflock` or `nolock`")
    hosts = len(set(group.gather(socket.gethostname())))
    return f"a lock of rank 0's keeps out {group.me.size} ranks on {hosts} hosts"


def _step(group: Group, config: Config) -> str:
    """The trainer's own check, on the job's data or else on the toy corpus."""
    if config.train.cuda_graphs is None and group.device.type == "cpu":
        return "steps will take the CPU path"
    if not (config.paths.data or is_recurrent(config.model)):  # the toy corpus is not in a backbone's tokens
        return "steps will take the plain path; with --data, the backbone is loaded too"
    with tempfile.TemporaryDirectory() as scratch:
        dataset = Dataset(config.paths.data or toy_data(Path(scratch)))
        deepspeed_file = read_deepspeed_file(config.paths.deepspeed_config, group.me.size)
        engine, _ = new_engine(config, dataset, choose_variant(config, dataset)[1], group, deepspeed_file)
        return f"steps will take {engine.path_note}"


def diagnose(config: Config) -> list[Finding]:
    """All ranks call this together, and all get the findings."""
    with explained_failures(config.train.timeout_seconds):
        group = join(config.train.timeout_seconds, config.device)
        precision = choose_precision(config.train.precision, group.device, config.model.hidden_size)
        checks: dict[str, Callable[[], str]] = {
            "versions": lambda: _versions(group),
            "ranks": lambda: _devices(group),
            "precision": lambda: _same_everywhere(group, precision, "set train.precision, or use like nodes"),
            "all-reduce": lambda: _all_reduce(group),
        }
        if config.paths.data:
            checks["data"] = lambda: _data(group, config.paths.data)
        if config.paths.out:
            checks["run folder"] = lambda: _run_folder(group, config.paths.out)
            checks["locking"] = lambda: _locking(group, config.paths.out)
        checks["step"] = lambda: _step(group, config)
        findings: list[Finding] = []
        for name, check in checks.items():
            if name == "step" and not all(finding.ok for finding in findings):
                continue  # it needs every rank to get as far as the others
            try:
                findings.append(Finding(name, True, check()))
            except KgdistError as error:
                findings.append(Finding(name, False, str(error)))
        return findings
