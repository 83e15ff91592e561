"""Stop requests. A signal only sets a flag; the work reads it where stopping loses nothing."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from kgdist.errors import Stopped
from kgdist.progress import notice

SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
GRACE_SECONDS = 120  # for the last checkpoint, once the launcher is gone
_LAUNCHERS = {
    *("deepspeed", "ds", "deepspeed.launcher.launch", "deepspeed.launcher.runner"),
    *("torchrun", "torch.distributed.run"),
    *("mpiexec", "mpirun", "mpiexec.hydra", "hydra_pmi_proxy", "orted", "prted"),
}

_requested = 0


def requested() -> int:
    """The number of the first stop signal received, or 0."""
    return _requested


def check(saved: str) -> None:
    """Stop here if asked to. For work that needs no agreement between ranks."""
    if _requested:
        raise Stopped(_requested, saved)


def _request(signum: int, _frame: object = None) -> None:
    global _requested
    _requested = _requested or signum


def _launchers() -> list[psutil.Process]:
    found = []
    for parent in psutil.Process().parents():
        try:
            words = parent.cmdline()[:4]
        except psutil.Error:
            break
        if _LAUNCHERS.isdisjoint(map(os.path.basename, words)):
            break
        found.append(parent)
    return found


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _orphaned(launchers: list[psutil.Process]) -> bool:
    """Whether `deepspeed` died before this rank began, and left its inner launcher to init.

    On one host, it gives that launcher `--enable_each_rank_log` and no `--node_rank`.
    """
    with suppress(psutil.Error):
        options = {word.partition("=")[0] for word in launchers[-1].cmdline()}
        started_by_deepspeed = {"deepspeed.launcher.launch", "--enable_each_rank_log"} <= options
        return started_by_deepspeed and "--node_rank" not in options and launchers[-1].ppid() == 1
    return False


def _watch(launchers: list[psutil.Process]) -> None:
    while all(map(_alive, launchers)) and not _orphaned(launchers):
        time.sleep(0.2)
    _request(signal.SIGTERM)
    notice("kgdist: the launcher is gone; stopping")
    time.sleep(GRACE_SECONDS)
    os._exit(1)


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Turn stop signals, and the death of the launcher (`deepspeed` forwards nothing), into `requested()`."""
    global _requested
    previous = [signal.signal(signum, _request) for signum in SIGNALS]
    if launchers := _launchers():
        threading.Thread(target=_watch, args=(launchers,), daemon=True).start()
    try:
        yield
    finally:
        # After a request, a second signal must stay harmless while the process exits.
        for signum, handler in zip(SIGNALS, previous):
            signal.signal(signum, signal.SIG_IGN if _requested else handler)
        _requested = 0
