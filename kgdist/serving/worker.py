"""A thread that runs the model for a server. It answers together whatever is waiting."""

import queue
import threading
import time
from collections import deque
from concurrent.futures import Future

from kgdist.records import Conversation, Reply
from kgdist.serving.responder import Responder

_Job = tuple[Conversation, Future[Reply]]
_PATIENCE = 0.25  # of the last batch's time: so long it waits for clients that have just had their replies
_LONGEST_WAIT = 0.05  # seconds


class Worker:
    def __init__(self, responder: Responder, max_queue: int, max_batch: int) -> None:
        self._responder, self._max_queue, self._max_batch = responder, max_queue, max_batch
        self._jobs: dict[Future[Reply], Conversation] = {}  # those that wait, the oldest first
        self._changed = threading.Condition()
        self._clients = deque([1], 4)  # how many requests were in hand when each of the last batches ended
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def waiting(self) -> int:
        return len(self._jobs)

    def submit(self, row: Conversation) -> Future[Reply]:
        """Raises `queue.Full` at once if there is no room. A job that is cancelled while it waits frees its place."""
        future: Future[Reply] = Future()
        future.add_done_callback(self._forget)
        with self._changed:
            if self.waiting >= self._max_queue:
                raise queue.Full
            self._jobs[future] = row
            self._changed.notify()
        return future

    def _forget(self, future: Future[Reply]) -> None:
        with self._changed:
            self._jobs.pop(future, None)

    def _next_batch(self, patience: float) -> list[_Job]:
        """Without a wait, busy clients would split into two small batches that take turns. A lone one never waits."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs)
            expected = min(max(self._clients), self._max_batch, self._max_queue)
            self._changed.wait_for(lambda: self.waiting >= expected, patience)
            jobs = [(self._jobs.pop(future), future) for future in list(self._jobs)[: self._max_batch]]
        return [(row, future) for row, future in jobs if future.set_running_or_notify_cancel()]

    def _outcomes(self, rows: list[Conversation]) -> list[Reply | Exception]:
        try:
            return list(self._responder.replies(rows))
        except Exception as error:  # each is tried alone, so that only the bad one fails
            return [outcome for row in rows for outcome in self._outcomes([row])] if rows[1:] else [error]

    def _run(self) -> None:
        patience = 0.0
        while True:
            jobs, began = self._next_batch(patience), time.monotonic()
            outcomes = self._outcomes([row for row, _ in jobs])
            self._clients.append(len(jobs) + self.waiting)
            patience = min(_PATIENCE * (time.monotonic() - began), _LONGEST_WAIT)
            for (_, future), outcome in zip(jobs, outcomes):
                future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)
