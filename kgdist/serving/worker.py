"""The one thread that runs the model for a server. It answers together whatever is waiting."""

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
        self._responder, self._max_batch = responder, max_batch
        self._queue: queue.Queue[_Job] = queue.Queue(max_queue)
        self._clients = deque([1], 4)  # how many requests were in hand when each of the last batches ended
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def waiting(self) -> int:
        return self._queue.qsize()

    def submit(self, row: Conversation) -> Future[Reply]:
        """Raises `queue.Full` at once if there is no room."""
        future: Future[Reply] = Future()
        self._queue.put_nowait((row, future))
        return future

    def _next_batch(self, patience: float) -> list[_Job]:
        """Without a wait, busy clients would split into two small batches that take turns. A lone one never waits."""
        jobs = [self._queue.get()]
        deadline = time.monotonic() + patience
        while len(jobs) < self._max_batch:
            try:
                wait = deadline - time.monotonic() if len(jobs) < max(self._clients) else 0
                jobs.append(self._queue.get(timeout=max(wait, 0)))
            except queue.Empty:
                break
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
