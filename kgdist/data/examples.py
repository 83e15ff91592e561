"""Tokenised conversations as flat arrays: what shards store and batches are cut from."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kgdist.config import Task
from kgdist.data.tokenizer import EOS, SEP, Tokenizer
from kgdist.data.turns import alternating, with_its_question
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

    def parts(self, index: int, separator: int) -> list[list[int]]:
        """What lies between the separators of one sequence."""
        values = self[index]
        ends = np.flatnonzero(values == separator).tolist()
        return [values[start + 1 : end].tolist() for start, end in zip([-1, *ends], [*ends, len(values)])]

    def _with_one_more(self, value: int | np.ndarray, first: bool) -> "Ragged":
        lengths = self.lengths + 1
        is_old = np.ones(len(self.values) + len(self), bool)
        is_old[offsets(lengths)[:-1] + (0 if first else self.lengths)] = False
        values = np.empty(len(is_old), self.values.dtype)
        values[is_old], values[~is_old] = self.values, value
        return Ragged(values, lengths)

    def prepend(self, value: int) -> "Ragged":
        return self._with_one_more(value, first=True)

    def append(self, value: int | np.ndarray) -> "Ragged":
        """One value for all sequences, or one for each."""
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


def _empty(count: int, dtype: np.dtype) -> Ragged:
    return Ragged(np.empty(0, dtype), np.zeros(count, np.int32))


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
    system: Ragged | None = None  # each one's system prompt, if any has one
    endings: np.ndarray | None = None  # [examples], if any target is cut: EOS, or the token that it went on with

    def __len__(self) -> int:
        return len(self.source)

    @functools.cached_property
    def fact_numbers(self) -> Ragged:
        """For each example, which of `facts` are its own."""
        return Ragged(np.arange(len(self.facts)), self.fact_counts)

    @property
    def labels(self) -> Ragged:
        """What a model is to predict: each target and one token more. A cut target teaches no stop."""
        return self.target.append(EOS if self.endings is None else self.endings)

    def take(self, indices: np.ndarray, with_facts: bool = True) -> "Examples":
        facts = self.fact_numbers.take(indices) if with_facts else _empty(len(indices), np.dtype(int))
        return Examples(
            self.source.take(indices),
            self.target.take(indices),
            self.facts.take(facts.values),
            facts.lengths,
            None if self.system is None else self.system.take(indices),
            None if self.endings is None else self.endings[indices],
        )

    def with_target(self, tokens: Sequence[int], chosen: np.ndarray) -> "Examples":
        """These tokens become the whole target of the examples that `chosen` flags."""
        own = Ragged(np.array(tokens, self.target.values.dtype), np.array([len(tokens)], np.int32))
        targets = Ragged.join([self.target, own]).take(np.where(chosen, len(self), np.arange(len(self))))
        endings = None if self.endings is None else np.where(chosen, EOS, self.endings)
        return replace(self, target=targets, endings=endings)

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
        if task in ("facts", "nofacts"):
            return self.take(indices, with_facts=task == "facts")
        target = self.task_targets(task, indices, reverse_target)
        if task == "autoencoder":
            owners = np.searchsorted(self.fact_numbers.starts, indices, side="right") - 1
            return replace(self.take(owners), target=target, endings=None)
        no_facts = _empty(0, self.facts.values.dtype)
        return Examples(self.target.take(indices), target, no_facts, np.zeros(len(indices), np.int32))

    @staticmethod
    def join(parts: Sequence["Examples"]) -> "Examples":
        dtype, system, endings = parts[0].target.values.dtype, None, None
        if any(part.system for part in parts):
            system = Ragged.join([part.system or _empty(len(part), dtype) for part in parts])
        if any(part.endings is not None for part in parts):
            own = [np.full(len(part), EOS, dtype) if part.endings is None else part.endings for part in parts]
            endings = np.concatenate(own)
        return Examples(
            Ragged.join([part.source for part in parts]),
            Ragged.join([part.target for part in parts]),
            Ragged.join([part.facts for part in parts]),
            np.concatenate([part.fact_counts for part in parts]),
            system,
            endings,
        )

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {"fact_counts": self.fact_counts}
        for name in ("source", "target", "facts", "system"):
            if (ragged := getattr(self, name)) is not None and (name != "system" or len(ragged.values)):
                arrays |= {name: ragged.values, f"{name}_lengths": ragged.lengths}
        return arrays if self.endings is None or (self.endings == EOS).all() else arrays | {"endings": self.endings}

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray]) -> "Examples":
        source, target, facts = (
            Ragged(arrays[name], arrays[f"{name}_lengths"]) for name in ("source", "target", "facts")
        )
        system = Ragged(arrays["system"], arrays["system_lengths"]) if "system" in arrays else None
        return Examples(source, target, facts, arrays["fact_counts"], system, arrays.get("endings"))


def encode_rows(rows: Sequence[Conversation], tokenizer: Tokenizer, truncated: Counter[str] | None = None) -> Examples:
    """Long sources lose their oldest tokens. A fact whose entity must be told follows that name and SEP.

    Rows for training pass `truncated` to count the cuts, and only they have their targets cut:
    a perplexity or a score is always of the whole response. Those that are not answerable teach to decline.
    Only a backbone is told roles and system prompts.
    """
    pack, dtype, limits = tokenizer.pack, tokenizer.dtype, tokenizer.config
    separator, decline = (np.array(token, dtype).tobytes() for token in (SEP, tokenizer.declining))
    trains = truncated is not None
    tally = Counter() if truncated is None else truncated

    def fit(name: str, packed: list[bytes], tokens: int, keep_end: bool = False) -> Ragged:
        size = tokens * dtype.itemsize
        tally[name] += sum(len(ids) > size for ids in packed)
        return Ragged.unpack([ids[-size:] if keep_end else ids[:size] for ids in packed], dtype)

    def context(row: Conversation) -> bytes:
        if not (tokenizer.is_verbatim and row.context):
            return separator.join(map(pack, row.context))
        *earlier, last = alternating(row)
        if len(packed := pack(last)) > (size := limits.max_source_tokens * dtype.itemsize):
            tally["sources"] += 1
            return pack(with_its_question(last, tokenizer, limits.max_source_tokens))
        while earlier and len(packed) <= size:
            packed = pack(earlier.pop()) + separator + packed
        return packed

    sources = list(map(context, rows))
    targets = [decline if row.answerable is False and trains else pack(row.response or "") for row in rows]
    texts = (fact for row in rows if row.facts for fact in row.facts)
    facts = fit("facts", list(map(functools.cache(pack), texts)), limits.max_fact_tokens)  # rows share their facts
    if any(row.fact_entities for row in rows):
        names = (name for row in rows for name in row.fact_entities or [""] * len(row.facts or ()))
        labels = [pack(name)[: _LONGEST_NAME * dtype.itemsize] + separator if name else b"" for name in names]
        facts = Ragged.unpack([label + facts[number].tobytes() for number, label in enumerate(labels)], dtype)
    system, endings, longest = None, None, limits.max_target_tokens * dtype.itemsize
    if tokenizer.is_verbatim and any(row.system for row in rows):
        system = Ragged.unpack(list(map(functools.cache(pack), (row.system or "" for row in rows))), dtype)
    if trains and any(len(ids) > longest for ids in targets):
        end = np.array(EOS, dtype).tobytes()
        endings = np.frombuffer(b"".join(ids[longest : longest + dtype.itemsize] or end for ids in targets), dtype)
    return Examples(
        fit("sources", sources, limits.max_source_tokens, keep_end=True),
        Ragged.unpack(targets, dtype) if truncated is None else fit("targets", targets, limits.max_target_tokens),
        facts,
        np.array([len(row.facts or ()) for row in rows], np.int32),
        system,
        endings,
    )
