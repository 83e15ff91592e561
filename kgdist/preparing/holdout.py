"""Which rows are held out for dev and test, and which must leave training so that none of those leaks."""

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from kgdist.config import HoldoutConfig
from kgdist.data.examples import Ragged
from kgdist.data.hashing import among, scramble
from kgdist.preparing.rowkeys import RowKeys, dialogue_keys
from kgdist.preparing.selection import judged_sample, most_informative, paper_sample

# An exchange that ends more rows than this ("thanks", "you're welcome") belongs to the language, not to a
# dialogue. It is never chosen for holding out, which would take a common pattern out of training.
STOCK_REPEATS = 5
TRAINING_INPUTS = ("general", "train")


class Fate(enum.IntEnum):
    TRAIN = 0
    DEV = 1
    TEST = 2
    SAME_DIALOGUE = 3
    LEAK = 4
    UNSEEN_ENTITY = 5


REASONS = {
    Fate.SAME_DIALOGUE: "in a held-out dialogue",
    Fate.LEAK: "holds a held-out exchange",
    Fate.UNSEEN_ENTITY: "mentions a held-out entity",
}


@dataclass(frozen=True)
class Links:
    """What the grounded inputs add to their rows' keys."""

    entities: Ragged
    scores: np.ndarray  # [rows, 2]: perplexity and chi-square, if the selection needs them


@dataclass
class Plan:
    fates: dict[str, np.ndarray]  # by training input
    unseen_entities: list[int] = field(default_factory=list)
    stock_kept: dict[str, int] = field(default_factory=dict)  # training rows that hold a held-out stock exchange
    sample: list[int] = field(default_factory=list)  # the rows of `train` for the judges


def _lowest(keys: np.ndarray, eligible: np.ndarray, rows: int) -> np.ndarray:
    """About so many eligible rows, those with the lowest keys. Rows with one key stay together; some are left."""
    candidates = keys[eligible]
    if not 0 < rows < len(candidates):
        return np.zeros(len(keys), bool)
    chosen = eligible & (keys <= np.partition(candidates, rows - 1)[rows - 1])
    return chosen & (chosen.sum() < len(candidates))


@dataclass(frozen=True)
class _Summary:
    """Of each row of an input."""

    ids: np.ndarray
    continues: np.ndarray
    seniority: np.ndarray
    exchanges: np.ndarray  # its last

    @staticmethod
    def of(pieces: Iterable[RowKeys]) -> "_Summary":
        columns, response = [], np.uint64(0)
        for keys in pieces:
            continues, response = keys.continue_previous(response)
            columns.append((keys.dialogue_ids, continues, keys.seniority(), keys.last_exchanges()))
        return _Summary(*map(np.concatenate, zip(*columns)))

    def dialogues(self, stock: np.ndarray) -> np.ndarray:
        """Many dialogues open with the same stock exchange, so such a row names one only if it has no other."""
        self.seniority[among(self.exchanges, stock)] |= np.uint64(1 << 63)
        return dialogue_keys(self.ids, self.continues, self.seniority)


def _stock(exchanges: Iterable[np.ndarray]) -> np.ndarray:
    ordered = np.concatenate(list(exchanges))
    ordered.sort()
    return np.unique(ordered[STOCK_REPEATS:][ordered[STOCK_REPEATS:] == ordered[:-STOCK_REPEATS]])


class Planner:
    def __init__(
        self,
        keys: Mapping[str, Callable[[], Iterable[RowKeys]]],
        links: Mapping[str, Links],
        votes: Mapping[int, float] | None,
        config: HoldoutConfig,
        entity_keys: np.ndarray,
    ) -> None:
        """`keys` reads each input's rows afresh, piece by piece; `votes` are the judges' answers, by row.

        `entity_keys` are hashes of the entities' names, which unlike their numbers do not follow the facts' order.
        """
        self._entity_keys = entity_keys
        self._keys, self._links, self._votes, self._config, self._seed = keys, links, votes, config, config.seed
        summaries = {name: _Summary.of(keys[name]()) for name in TRAINING_INPUTS if name in keys}
        self._exchanges = {name: summary.exchanges for name, summary in summaries.items()}
        self._stock = _stock(self._exchanges.values())
        self._dialogues = {name: summaries.pop(name).dialogues(self._stock) for name in self._exchanges}
        self._plan = Plan({name: np.zeros(len(rows), np.int8) for name, rows in self._dialogues.items()})

    def plan(self) -> Plan:
        for name in reversed(self._plan.fates):
            self._choose(name)
            self._close_dialogues()
        self._stop_leaks()
        return self._plan

    def _choose(self, name: str) -> None:
        fates, config = self._plan.fates[name], self._config
        grounded = name == "train"
        # Without grounded training rows, given dev and test files belong to the general corpus.
        given = self._keys if grounded or "train" not in self._keys else ()
        wanted = [fate for fate in (Fate.TEST, Fate.DEV) if fate.name.lower() not in given]
        rows = min(config.rows, int(config.share * len(fates)))
        eligible = (fates == Fate.TRAIN) & ~among(self._exchanges[name], self._stock)
        order = scramble(self._dialogues[name], self._seed)

        if grounded and config.method == "informative" and wanted:
            scores = self._links[name].scores
            sample = judged_sample(self._votes, len(fates)) if self._votes else None
            if sample is None:
                sample = paper_sample(scores, eligible, config, scramble(self._exchanges[name], self._seed))
            self._plan.sample = sample.tolist()
            eligible = np.zeros(len(fates), bool)
            eligible[most_informative(sample, scores, self._votes, rows * len(wanted))] = True
            if len(wanted) == 2:
                fates[_lowest(order, eligible, eligible.sum() // 2)] = wanted.pop(0)
            fates[eligible & (fates == Fate.TRAIN)] = wanted[0]
            return

        if grounded and config.method == "unseen":
            entities = self._links[name].entities
            eligible &= entities.lengths > 0
            order = np.zeros(len(fates), np.uint64)  # a row is held out once all of its entities are
            np.maximum.at(order, entities.owners, scramble(self._entity_keys[entities.values], self._seed))
        for fate in wanted:
            chosen = _lowest(order, eligible, rows)
            fates[chosen] = fate
            eligible &= ~among(self._dialogues[name], np.unique(self._dialogues[name][chosen]))
        if grounded and config.method == "unseen":
            held = [entities.take(np.flatnonzero(fates != Fate.TRAIN)).values]
            held += [self._links[split].entities.values for split in ("dev", "test") if split in self._links]
            self._plan.unseen_entities = np.unique(np.concatenate(held)).tolist()

    def _held_out(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """The sorted values of the rows chosen so far."""
        plan = self._plan.fates.items()
        return np.unique(
            np.concatenate([values[name][(fates == Fate.DEV) | (fates == Fate.TEST)] for name, fates in plan])
        )

    def _close_dialogues(self) -> None:
        held = self._held_out(self._dialogues)
        for name, fates in self._plan.fates.items():
            fates[(fates == Fate.TRAIN) & among(self._dialogues[name], held)] = Fate.SAME_DIALOGUE

    def _stop_leaks(self) -> None:
        """Given files may end rows in stock exchanges; of those, only whole copies leave training."""
        given = [keys for split in ("dev", "test") if split in self._keys for keys in self._keys[split]()]
        exchanges = np.unique(np.concatenate([self._held_out(self._exchanges), *(k.last_exchanges() for k in given)]))
        exchanges, stock = exchanges[~among(exchanges, self._stock)], exchanges[among(exchanges, self._stock)]
        wholes = np.unique(np.concatenate([exchanges[:0], *(keys.wholes() for keys in given)]))
        for name, fates in self._plan.fates.items():
            leaks = np.concatenate(
                [keys.hold_any(exchanges) | among(keys.wholes(), wholes) for keys in self._keys[name]()]
            )
            fates[leaks & (fates == Fate.TRAIN)] = Fate.LEAK
            if len(stock):
                holds_stock = np.concatenate([keys.hold_any(stock) for keys in self._keys[name]()])
                self._plan.stock_kept[name] = int((holds_stock & (fates == Fate.TRAIN)).sum())
