"""Conversations and facts in, a data set out: the order of the stages, and what is kept between them."""

import contextlib
import functools
import itertools
import math
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from kgdist import files
from kgdist.cluster.workers import WorkerPool
from kgdist.config import Config, TokenizerConfig
from kgdist.data.dataset import FACTS, TOKENIZER, Dataset, InputReport, Vocabulary
from kgdist.data.shards import BLOCK
from kgdist.data.trained_tokenizer import train_tokenizer
from kgdist.errors import KgdistError
from kgdist.inputs import readers, sources
from kgdist.knowledge import ordinary
from kgdist.knowledge.index import FactIndex, require_retriever
from kgdist.knowledge.informativeness import Informativeness
from kgdist.knowledge.store import build_store
from kgdist.knowledge.subjects import Subjects
from kgdist.preparing import finishing, selection, stages
from kgdist.preparing.destination import Destination
from kgdist.preparing.holdout import TRAINING_INPUTS, Fate, Planner
from kgdist.preparing.stages import CONVERSATIONS, CORPUS_OF, Encoded, Piece, SplitPiece, Workspace
from kgdist.progress import notice
from kgdist.records import Conversation
from kgdist.settings import as_tree

_INPUTS = (*CONVERSATIONS, "facts", "answers")
_Planned = tuple[list[int], list[int], dict[str, int]]  # a `Plan` without its fates


def _input_files(config: Config, name: str) -> list[Path]:
    return (readers.fact_files if name == "facts" else sources.expand)(getattr(config.paths, name))


def _recipe(config: Config, parent: Vocabulary | None) -> dict[str, Any]:
    """Everything that the result depends on."""
    recipe = {
        name: as_tree(config)[name] for name in ("seed", "reader", "knowledge", "prepare", "holdout", "tokenizer")
    }
    del recipe["prepare"]["workers"]
    recipe["inputs"] = {"tokenizer": parent and parent.tokenizer.fingerprint}
    for name in _INPUTS:
        paths = _input_files(config, name)
        if pipes := [path for path in paths if not path.is_file()]:
            raise KgdistError(f"{pipes[0]} is not a regular file; prepare reads its inputs more than once")
        recipe["inputs"][name] = [files.checksum(path) for path in paths]
    if set(recipe["inputs"]["dev"]) & set(recipe["inputs"]["test"]):
        raise KgdistError("--dev and --test have a file in common, so settings would be chosen on the test rows")
    return recipe


class _Preparation:
    def __init__(self, space: Workspace, workers: WorkerPool, parent: Vocabulary | None) -> None:
        self.space, self.config, self.workers, self.parent = space, space.config, workers, parent

    def _on_leader(self, name: str, kind: Any, work: Any) -> Any:
        return self.workers.on_leader(lambda: self.space.once(name, kind, work))

    def run(self, recipe: dict[str, Any]) -> None:
        space, workers = self.space, self.workers
        report = {"facts": self._on_leader("facts", InputReport, self._read_facts)}
        surveyed = workers.map("reading", functools.partial(stages.survey, space), enumerate(self._chunks()))
        pieces = self._numbered(surveyed)
        unseen, sample, stock_kept = self._on_leader("plan", _Planned, lambda: self._plan(pieces))
        word_share = self.config.tokenizer.sample_rows / sum(piece.rows for piece in pieces)
        split = workers.map(
            "splitting", functools.partial(stages.apply_split, space, word_share, unseen, sample), pieces
        )
        shards = self._shard_counts(pieces, split)
        tokenizer, vocabulary = self._on_leader(
            "tokenizer", tuple[TokenizerConfig, int], lambda: self._tokenizer(pieces, unseen)
        )
        if pieces_added := self._on_leader("index", int, lambda: self._index_facts(tokenizer)):
            report["facts"].notes["more, from cutting long ones into pieces"] = pieces_added
        jobs = [(piece, shards[piece.input]) for piece in pieces if piece.input in TRAINING_INPUTS]
        results = workers.map("encoding", functools.partial(stages.encode, space, tokenizer, unseen), jobs)
        encoded = [(piece, result) for (piece, _), result in zip(jobs, results)]
        blocks = {CORPUS_OF[name]: self._write_shards(name, count, encoded) for name, count in shards.items()}

        def finish() -> None:
            for name in dict.fromkeys(piece.input for piece in surveyed):
                report[name] = finishing.report_on(name, surveyed, list(zip(pieces, split)), encoded)
                if stock_kept.get(name):
                    report[name].notes["kept though they hold a held-out stock exchange"] = stock_kept[name]
            finishing.write_sheet(space, sample, split)
            held_out = finishing.write_held_out(space, tokenizer, list(zip(pieces, split)), report)
            finishing.write_manifest(space, recipe, tokenizer, vocabulary, blocks, held_out, report)

        workers.on_leader(finish)

    def _read_facts(self) -> InputReport:
        config, space = self.config, self.space
        require_retriever(config.knowledge, config.device)
        store = build_store(readers.read_facts(config.paths.facts, config.reader), config.knowledge)
        if config.paths.facts and not len(store):
            raise KgdistError(f"no fact of {', '.join(config.paths.facts)} is usable: {store.dropped}")
        space.keep("store", store)
        if config.holdout.method == "informative":
            space.keep("informativeness", Informativeness.of(store))
        words = set(self.parent.ordinary_words.split()) if self.parent else set()
        if config.knowledge.turns == "latest":
            general, grounded = (self._first_rows(name) for name in TRAINING_INPUTS)
            words |= ordinary.ordinary_words(general, grounded, Subjects(store, config.knowledge))
        files.write_bytes(space.path("facts", "ordinary"), " ".join(sorted(words)).encode())
        of_no_entity = len(store.facts_of(store.entities.get("")))
        notes = {"entities": len(store.names) - bool(of_no_entity)}
        notes |= {"of no entity": of_no_entity} if of_no_entity else {}
        return InputReport(len(store) + sum(store.dropped.values()), len(store), store.dropped, notes)

    def _first_rows(self, name: str) -> Iterator[Conversation]:
        chunks = readers.chunks(getattr(self.config.paths, name), readers.RawExchange, self.config.reader)
        return itertools.islice((row for chunk in chunks for row in chunk.rows()), ordinary.ROWS)

    def _index_facts(self, tokenizer: TokenizerConfig) -> int:
        """Returns how many more facts there are, once the long ones are in pieces."""
        store, fits = stages.subjects_of(self.space).store, stages.tokenizer_of(self.space, tokenizer).fits_fact
        index = FactIndex.build(store, self.config.knowledge, fits, self.config.device)
        files.remove(self.space.out / FACTS)
        with files.staged(self.space.out / FACTS) as folder:
            index.save(folder)
        return len(index) - len(store)

    def _chunks(self) -> Iterator[tuple[str, readers.Chunk]]:
        for name in reversed(CONVERSATIONS):  # small inputs first, so that their errors come early
            for chunk in readers.chunks(getattr(self.config.paths, name), readers.RawExchange, self.config.reader):
                yield name, chunk

    def _numbered(self, surveyed: list[Piece]) -> list[Piece]:
        rows: Counter[str] = Counter()
        for piece in surveyed:
            piece.first = rows[piece.input]
            rows[piece.input] += piece.rows
        if name := next((name for name, count in rows.items() if not count), None):
            raise KgdistError(f"no row of --{name} is usable: {finishing.report_on(name, surveyed, [], []).dropped}")
        return [piece for piece in surveyed if piece.rows]

    def _plan(self, pieces: list[Piece]) -> _Planned:
        space, config = self.space, self.config
        inputs = {
            piece.input: [other for other in pieces if other.input == piece.input]
            for piece in pieces
            if not piece.first
        }
        plan = Planner(
            {name: functools.partial(map, space.keys, own) for name, own in inputs.items()},
            {name: space.links(own) for name, own in inputs.items() if name != "general"},
            selection.read_votes(config.paths.answers, config.reader.encoding)[0] if config.paths.answers else None,
            config.holdout,
            np.array([int(files.fingerprint(key), 16) for key in stages.subjects_of(space).store.entities], np.uint64),
        ).plan()
        for name, fates in plan.fates.items():
            files.write_bytes(space.path("plan", name), stages.array_bytes(fates))
        return plan.unseen_entities, plan.sample, plan.stock_kept

    def _shard_counts(self, pieces: list[Piece], split: list[SplitPiece]) -> dict[str, int]:
        rows: Counter[str] = Counter()
        for piece, result in zip(pieces, split):
            if piece.input in TRAINING_INPUTS:
                rows[piece.input] += result.fates[Fate.TRAIN]
        if name := next((name for name, count in rows.items() if not count), None):
            raise KgdistError(
                f"every row of --{name} is held out or repeats a dev or test row; none is left to train on"
            )
        return {name: math.ceil(count / self.config.prepare.shard_rows) for name, count in rows.items()}

    def _tokenizer(self, pieces: list[Piece], unseen: list[int]) -> tuple[TokenizerConfig, int]:
        tokenizer, config = self.parent.tokenizer if self.parent else None, self.config.tokenizer
        if tokenizer is None:
            words: Counter[str] = Counter()
            for piece in pieces:
                words.update(msgspec.msgpack.decode(self.space.path("words", piece.number).read_bytes()))
            if config.type != "word":  # the paper's vocabulary comes from conversations alone
                store = stages.subjects_of(self.space).store
                seen = np.flatnonzero(~np.isin(np.arange(len(store.names)), unseen).repeat(np.diff(store.first_fact)))
                for fact in seen[:: 1 + len(seen) // config.sample_rows].tolist():
                    words.update(store.text(fact).split())
            tokenizer = train_tokenizer(words, config)
        files.write_bytes(self.space.out / TOKENIZER, tokenizer.model)
        return tokenizer.config, len(tokenizer)

    def _write_shards(self, name: str, count: int, encoded: list[tuple[Piece, Encoded]]) -> np.ndarray:
        own = [(piece.number, result.offsets) for piece, result in encoded if piece.input == name]
        shares = ([(piece, at[n], at[n + 1]) for piece, at in own if at[n] < at[n + 1]] for n in range(count))
        jobs = [(CORPUS_OF[name], number, share) for number, share in enumerate(filter(None, shares))]
        import webdataset  # noqa: F401 (it loads torch: once here, not in each worker)

        indexes = self.workers.map(f"writing {CORPUS_OF[name]}", functools.partial(stages.gather, self.space), jobs)
        return np.frombuffer(b"".join(indexes), BLOCK)


def prepare(config: Config, parent: Vocabulary | None = None, alone: bool = False) -> Dataset:
    """Build `paths.out`, or continue a build that was killed. A `parent`'s tokenizer is used, not a new one."""
    processes = 1 if config.knowledge.retriever == "dense" else config.prepare.workers  # torch cannot be forked
    paths, workers = config.paths, WorkerPool(processes, alone)
    if not paths.general and not paths.train:
        raise KgdistError("prepare needs conversations: pass --train, --general or both")
    if paths.answers and (config.holdout.method != "informative" or (paths.dev and paths.test)):
        raise KgdistError(
            "--answers chooses dev and test rows: it needs holdout.method=informative, and no --dev or --test"
        )
    destination = workers.on_leader(lambda: Destination(paths.out))
    folder, inputs = destination.work, [path for name in _INPUTS for path in _input_files(config, name)]
    recipe = workers.on_leader(lambda: _recipe(config, parent))
    if workers.on_leader(lambda: destination.is_current(recipe, config.overwrite, inputs)):
        notice(f"{paths.out} is up to date")
        return Dataset(paths.out)

    with contextlib.ExitStack() as stack:

        def claim() -> Path:
            stack.enter_context(files.locked(folder))
            work = folder / files.fingerprint(recipe)
            if work.exists():
                notice(f"continuing the unfinished work in {folder}")
            for other in folder.iterdir():
                if other.is_dir() and other != work:
                    files.discard(other)
            return work

        def clear() -> None:
            stack.close()  # NFS will not delete a folder while its lock file is open
            with contextlib.suppress(OSError):
                files.discard(folder)

        def publish() -> None:
            files.discard(work / "done")  # without `out`, these would vouch for files that are gone
            destination.publish(work / "out")
            clear()

        work = workers.on_leader(claim)
        try:
            _Preparation(Workspace(work, config, uuid.uuid4().hex), workers, parent).run(recipe)
        except KgdistError as error:
            if not isinstance(error.__cause__, OSError):  # after a full disk, the finished pieces are worth keeping
                workers.on_leader(clear)
            raise
        workers.on_leader(publish)
    return Dataset(paths.out)
