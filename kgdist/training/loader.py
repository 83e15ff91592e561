"""Batches for the step loop, read ahead in a thread."""

import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from kgdist.cluster.group import Group
from kgdist.config import Config, Mix, Variant
from kgdist.data.dataset import Dataset
from kgdist.data.streams import Stream
from kgdist.data.tokenizer import EOS
from kgdist.models.batch import Batch, Candidates
from kgdist.models.padding import padded
from kgdist.training.schedule import draw_tasks, sample_vocabulary

_READ_AHEAD = 4
_COUNTED_EXAMPLES = 16_000


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    mix: Mix
    grounded: bool  # whether any example of the global batch has facts
    tokens: int  # target tokens of the global batch
    batches: list[Batch]  # this rank's share, one for each accumulation


def target_counts(dataset: Dataset, variant: Variant, config: Config) -> np.ndarray:
    """How often each token is a target, in the first examples of each of the variant's streams."""
    streams = (Stream(dataset, mix, config.seed, config.model.reverse_target) for mix in variant.mix)
    targets = [stream.read(0, min(stream.size, _COUNTED_EXAMPLES)).target.append(EOS).values for stream in streams]
    return np.bincount(np.concatenate(targets), minlength=dataset.manifest.vocabulary)


def steps(dataset: Dataset, variant: Variant, config: Config, group: Group, done: int) -> Iterator[Step]:
    """Every rank reads the whole global batch, which is cheap, and lays out only its own share."""
    train, me = config.train, group.me
    streams = [Stream(dataset, mix, config.seed, config.model.reverse_target) for mix in variant.mix]
    passes = me.size * train.accumulation
    for number, (entry, earlier) in enumerate(draw_tasks(variant.mix, config.seed, done), done + 1):
        examples = streams[entry].read(earlier * train.batch_size, train.batch_size)
        grounded = len(examples.facts) > 0
        by_length = np.argsort(examples.target.lengths, kind="stable")  # dealt out in turn, so no rank waits long
        shares = [np.sort(by_length[first::passes]) for first in range(me.rank, passes, me.size)]
        batches = [Batch.of(examples.take(share), config.model.copy, grounded) for share in shares]
        if 0 < train.softmax_samples < dataset.manifest.vocabulary:
            needed = np.append(examples.target.values, EOS)
            sample = sample_vocabulary(needed, dataset.manifest.vocabulary, train.softmax_samples, config.seed, number)
            batches = [replace(batch, candidates=Candidates(*map(torch.from_numpy, sample))) for batch in batches]
        if train.cuda_graphs:
            batches = list(map(padded, batches))
        tokens = len(examples.target.values) + len(examples)
        yield Step(number, variant.mix[entry], grounded, tokens, [batch.to(group.device) for batch in batches])


@contextmanager
def read_ahead(source: Iterator[Step], device: torch.device) -> Iterator[Iterator[Step]]:
    """The same steps, prepared while earlier ones train. An error is raised at the step that it belongs to."""
    ready: queue.Queue[Step | Exception] = queue.Queue(_READ_AHEAD)
    closed = threading.Event()

    def produce() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)  # a new thread would pin memory through GPU 0
            while not closed.is_set():
                ready.put(next(source))
        except Exception as error:
            ready.put(error)

    def consume() -> Iterator[Step]:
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
