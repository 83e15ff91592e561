"""Tokenised conversations as flat arrays: what shards store and batches are cut from."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kgdist.config import Task
from kgdist.data.tokenizer import DECLINE, SEP, Tokenizer
from kgdist.knowledge.retrieval import joined_ranges
from kgdist.knowledge.store import offsets
from kgdist.records import Conversation

_LONGEST_NAME = 16  # tokens


@dataclass(frozen=True)
class Ragged:
    """Sequences of different lengths, end to end."""

    values: np.ndarray  # [total]
    lengths: np.ndarray  # [sequences]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.starts[index] : self.starts[index] + self.lengths[index]]

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return offsets(self.lengths)[:-1]

    @property
    def owners(self) -> np.ndarray:
        """For each value, the number of its sequence."""
        return np.arange(len(self)).repeat(self.lengths)

    @property
    def places(self) -> np.ndarray:
        """For each value, its position in its sequence."""
        return np.arange(len(self.values)) - self.starts.repeat(self.lengths)

    def take(self, indices: np.ndarray) -> "Ragged":
        lengths = self.lengths[indices]
        return Ragged(self.values.take(joined_ranges(self.starts[indices], lengths)), lengths)

    def _with_one_more(self, value: int, first: bool) -> "Ragged":
        lengths = self.lengths + 1
        is_old = np.ones(len(self.values) + len(self), bool)
        is_old[offsets(lengths)[:-1] + (0 if first else self.lengths)] = False
        values = np.full(len(is_old), value, self.values.dtype)
        values[is_old] = self.values
        return Ragged(values, lengths)

    def prepend(self, value: int) -> "Ragged":
        return self._with_one_more(value, first=True)

    def append(self, value: int) -> "Ragged":
        return self._with_one_more(value, first=False)

    def lengths_after_last(self, value: int) -> np.ndarray:
        """How much of each sequence lies behind its last `value`."""
        ends, cuts = self.starts + self.lengths, np.append(0, np.flatnonzero(self.values == value) + 1)
        return np.minimum(self.lengths, ends - cuts[cuts.searchsorted(ends, side="right") - 1]).astype(np.int32)

    def tails(self, lengths: np.ndarray) -> "Ragged":
        """The last so many values of each sequence."""
        return Ragged(self.values[joined_ranges(self.starts + self.lengths - lengths, lengths)], lengths)

    def after_last(self, value: int) -> "Ragged":
        return self.tails(self.lengths_after_last(value))

    @staticmethod
    def join(parts: Sequence["Ragged"]) -> "Ragged":
        return Ragged(np.concatenate([part.values for part in parts]), np.concatenate([part.lengths for part in parts]))

    @staticmethod
    def unpack(packed: Sequence[bytes], dtype: np.dtype) -> "Ragged":
        lengths = np.fromiter(map(len, packed), np.int32, len(packed)) // dtype.itemsize
        return Ragged(np.frombuffer(b"".join(packed), dtype), lengths)


def _takes_last_part(task: Task, reverse_target: str) -> bool:
    """Whether a target is what follows the last SEP: a fact without its entity's name, or a context's last turn."""
    return task == "autoencoder" or (task == "reverse" and reverse_target == "message")


@dataclass(frozen=True)
class Examples:
    """Sequences are stored bare; batches add BOS and EOS."""

    source: Ragged  # turns joined by SEP
    target: Ragged
    facts: Ragged  # those of all examples, in order
    fact_counts: np.ndarray  # [examples]

    def __len__(self) -> int:
        return len(self.source)

    @functools.cached_property
    def fact_numbers(self) -> Ragged:
        """For each example, which of `facts` are its own."""
        return Ragged(np.arange(len(self.facts)), self.fact_counts)

    def take(self, indices: np.ndarray) -> "Examples":
        facts = self.fact_numbers.take(indices)
        return Examples(
            self.source.take(indices), self.target.take(indices), self.facts.take(facts.values), facts.lengths
        )

    def without_facts(self) -> "Examples":
        return replace(self, facts=self.facts.take(np.empty(0, int)), fact_counts=np.zeros(len(self), np.int32))

    def task_size(self, task: Task) -> int:
        """AUTOENCODER has an example for each fact of each conversation."""
        return len(self.facts) if task == "autoencoder" else len(self)

    def _target_source(self, task: Task) -> Ragged:
        return {"autoencoder": self.facts, "reverse": self.source}.get(task, self.target)

    def task_targets(self, task: Task, indices: np.ndarray, reverse_target: str = "message") -> Ragged:
        targets = self._target_source(task).take(indices)
        return targets.after_last(SEP) if _takes_last_part(task, reverse_target) else targets

    def task_target_lengths(self, task: Task, reverse_target: str = "message") -> np.ndarray:
        """Of all the task's examples, without copying a token."""
        targets = self._target_source(task)
        return targets.lengths_after_last(SEP) if _takes_last_part(task, reverse_target) else targets.lengths

    def for_task(self, task: Task, indices: np.ndarray, reverse_target: str = "message") -> "Examples":
        """Some of the `task_size(task)` examples that a task makes of these conversations."""
        if task == "facts":
            return self.take(indices)
        target = self.task_targets(task, indices, reverse_target)
        if task == "autoencoder":
            owners = np.searchsorted(self.fact_numbers.starts, indices, side="right") - 1
            return replace(self.take(owners), target=target)
        source = (self.target if task == "reverse" else self.source).take(indices)
        no_facts = Ragged(self.facts.values[:0], self.facts.lengths[:0])
        return Examples(source, target, no_facts, np.zeros(len(indices), np.int32))

    @staticmethod
    def join(parts: Sequence["Examples"]) -> "Examples":
        return Examples(
            Ragged.join([part.source for part in parts]),
            Ragged.join([part.target for part in parts]),
            Ragged.join([part.facts for part in parts]),
            np.concatenate([part.fact_counts for part in parts]),
        )

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {"fact_counts": self.fact_counts}
        for name, ragged in (("source", self.source), ("target", self.target), ("facts", self.facts)):
            arrays |= {name: ragged.values, f"{name}_lengths": ragged.lengths}
        return arrays

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray]) -> "Examples":
        source, target, facts = (
            Ragged(arrays[name], arrays[f"{name}_lengths"]) for name in ("source", "target", "facts")
        )
        return Examples(source, target, facts, arrays["fact_counts"])


def encode_rows(rows: Sequence[Conversation], tokenizer: Tokenizer, truncated: Counter[str] | None = None) -> Examples:
    """Long sources lose their oldest tokens. A fact whose entity must be told follows that name and SEP.

    Rows for training pass `truncated` to count the cuts, and only they have their targets cut:
    a perplexity or a score is always of the whole response. Those that are not answerable teach DECLINE.
    """
    pack, dtype, limits = tokenizer.pack, tokenizer.dtype, tokenizer.config
    separator, decline = (np.array(token, dtype).tobytes() for token in (SEP, DECLINE))
    trains = truncated is not None
    tally = Counter() if truncated is None else truncated

    def fit(name: str, packed: list[bytes], tokens: int, keep_end: bool = False) -> Ragged:
        size = tokens * dtype.itemsize
        tally[name] += sum(len(ids) > size for ids in packed)
        return Ragged.unpack([ids[-size:] if keep_end else ids[:size] for ids in packed], dtype)

    sources = [separator.join(map(pack, row.context)) for row in rows]
    targets = [decline if row.answerable is False and trains else pack(row.response or "") for row in rows]
    texts = (fact for row in rows if row.facts for fact in row.facts)
    facts = fit("facts", list(map(functools.cache(pack), texts)), limits.max_fact_tokens)  # rows share their facts
    if any(row.fact_entities for row in rows):
        names = (name for row in rows for name in row.fact_entities or [""] * len(row.facts or ()))
        labels = [pack(name)[: _LONGEST_NAME * dtype.itemsize] + separator if name else b"" for name in names]
        facts = Ragged.unpack([label + facts[number].tobytes() for number, label in enumerate(labels)], dtype)
    return Examples(
        fit("sources", sources, limits.max_source_tokens, keep_end=True),
        Ragged.unpack(targets, dtype) if truncated is None else fit("targets", targets, limits.max_target_tokens),
        facts,
        np.array([len(row.facts or ()) for row in rows], np.int32),
    )
