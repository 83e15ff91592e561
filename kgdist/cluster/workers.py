"""Independent jobs spread over MPI ranks, and over each rank's cores."""

import itertools
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from kgdist.cluster.identity import Identity, identify, mpi_world
from kgdist.errors import KgdistError
from kgdist.progress import progress_bar

Job = TypeVar("Job")
T = TypeVar("T")


def _follow_parent(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


class WorkerPool:
    def __init__(self, workers: int = 0, alone: bool = False) -> None:
        """`alone` ignores the launcher, for a process that works by itself within a larger job."""
        self.me = Identity() if alone else identify()
        self.workers = workers or self.me.cores
        self.leader = self.me.rank == 0
        if self.me.size > 1 and self.me.launcher not in ("mpi", "slurm"):
            raise KgdistError(f"prepare spreads over nodes with mpiexec or srun, not with {self.me.launcher}")
        self._world = mpi_world(self.me) if self.me.size > 1 else None

    def _everywhere(self, work: Callable[[], T]) -> list[T]:
        """Each rank's result. An error on one rank is raised on all, or the others would wait for ever."""
        if self._world is None:
            return [work()]
        outcome: Any
        try:
            outcome = work()
        except Exception as error:
            outcome = error
        arrived = self._world.Ibarrier()
        while not arrived.Test():  # a blocking collective would spin on a core that another rank needs
            time.sleep(0.005)
        outcomes = self._world.allgather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def on_leader(self, work: Callable[[], T]) -> T:
        return self._everywhere(work if self.leader else lambda: None)[0]  # type: ignore[return-value]

    def map(self, name: str, work: Callable[[Job], T], jobs: Iterable[Job]) -> list[T]:
        """`work` on every job, results in order on every rank. All ranks must pass the same jobs."""

        def my_share() -> list[T]:
            total = len(jobs[self.me.rank :: self.me.size]) if isinstance(jobs, list) else None
            with progress_bar(name, "pieces", total, self.leader) as bar:
                results = []
                for result in self._local(work, itertools.islice(jobs, self.me.rank, None, self.me.size)):
                    results.append(result)
                    bar.update()
                return results

        shares = self._everywhere(my_share)
        return [shares[index % len(shares)][index // len(shares)] for index in range(sum(map(len, shares)))]

    def _local(self, work: Callable[[Job], T], jobs: Iterator[Job]) -> Iterator[T]:
        if self.workers == 1:
            yield from map(work, jobs)
            return
        # Forked workers need no main-module guard in the caller's script, and start at once.
        context = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(self.workers, context, _follow_parent, (os.getpid(),))
        pending: deque[Future[T]] = deque()
        try:
            for job in jobs:
                pending.append(pool.submit(work, job))
                if len(pending) > 2 * self.workers:  # bounds the memory of jobs that carry their input
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except BrokenProcessPool:
            raise ChildProcessError(
                "a worker was killed, often for lack of memory; run again to continue, "
                "with a lower prepare.workers if it recurs"
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)
