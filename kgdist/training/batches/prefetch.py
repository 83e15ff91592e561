"""Steps prepared in a thread while earlier ones train."""

import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")
_READ_AHEAD = 4


@contextmanager
def read_ahead(source: Iterator[T], device: torch.device) -> Iterator[Iterator[T]]:
    """An error is raised at the step that it belongs to."""
    ready: queue.Queue[T | Exception] = queue.Queue(_READ_AHEAD)
    closed = threading.Event()

    def produce() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)  # a new thread would pin memory through GPU 0
            while not closed.is_set():
                ready.put(next(source))
        except Exception as error:
            ready.put(error)

    def consume() -> Iterator[T]:
        while not isinstance(item := ready.get(), Exception):
            yield item
        raise item

    thread = threading.Thread(target=produce, daemon=True)
    thread.start()
    try:
        yield consume()
    finally:
        closed.set()
        while not ready.empty():
            ready.get()
        thread.join(5)
