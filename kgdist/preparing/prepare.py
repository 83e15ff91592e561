"""Conversations and facts in, a data set out: the order of the stages, and what is kept between them."""

import contextlib
import functools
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
from kgdist.config import Config, TokenizerConfig, as_tree, differences
from kgdist.data.dataset import FACTS, MANIFEST, SHEET, TOKENIZER, Dataset, InputReport
from kgdist.data.shards import BLOCK
from kgdist.data.tokenizer import Tokenizer, train_tokenizer
from kgdist.errors import KgdistError
from kgdist.inputs import readers, sources
from kgdist.knowledge.index import build_index
from kgdist.preparing import finishing, selection, stages
from kgdist.preparing.holdout import TRAINING_INPUTS, Fate, Planner
from kgdist.preparing.stages import CONVERSATIONS, CORPUS_OF, Encoded, Piece, SplitPiece, Workspace
from kgdist.progress import notice


def _recipe(config: Config, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Everything that the result depends on."""
    recipe = {
        name: as_tree(config)[name] for name in ("seed", "reader", "knowledge", "prepare", "holdout", "tokenizer")
    }
    del recipe["prepare"]["workers"]
    recipe["inputs"] = {"tokenizer": tokenizer and tokenizer.fingerprint}
    for name in (*CONVERSATIONS, "facts", "answers"):
        paths = sources.expand(getattr(config.paths, name))
        if pipes := [path for path in paths if not path.is_file()]:
            raise KgdistError(f"{pipes[0]} is not a regular file; prepare reads its inputs more than once")
        recipe["inputs"][name] = [files.checksum(path) for path in paths]
    return recipe


def _already_done(out: Path, recipe: dict[str, Any], overwrite: bool) -> bool:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return False
    if not (out / MANIFEST).is_file():
        raise KgdistError(f"{out} exists and is not prepared data; choose a new or empty folder for --out")
    manifest = Dataset(out).manifest
    if not overwrite:
        if changed := differences(manifest.recipe, recipe):
            raise KgdistError(
                f"{out} was prepared differently: {'; '.join(changed)}. Choose another --out, or pass --overwrite"
            )
        for name, stored in manifest.files.items():
            try:
                if name != SHEET:  # judges may have filled it in
                    files.verify(out / name, stored.checksum)
            except KgdistError as error:
                raise KgdistError(f"{error}; pass --overwrite to prepare the data again") from None
        return True
    if (
        SHEET in manifest.files
        and (out / SHEET).exists()
        and files.checksum(out / SHEET) != manifest.files[SHEET].checksum
    ):
        raise KgdistError(f"--overwrite would delete {out / SHEET}, which has been edited; move it first")
    for path in out.rglob("*"):
        if not path.is_dir() and path.relative_to(out).as_posix() not in (MANIFEST, *manifest.files):
            raise KgdistError(f"--overwrite would delete {path}, which prepare did not write; move it first")
    return False


class _Preparation:
    def __init__(self, space: Workspace, workers: WorkerPool, given_tokenizer: Tokenizer | None) -> None:
        self.space, self.config, self.workers, self.given_tokenizer = space, space.config, workers, given_tokenizer

    def _on_leader(self, name: str, kind: Any, work: Any) -> Any:
        return self.workers.on_leader(lambda: self.space.once(name, kind, work))

    def run(self, recipe: dict[str, Any]) -> None:
        space, workers = self.space, self.workers
        report = {"facts": self._on_leader("facts", InputReport, self._index_facts)}
        surveyed = workers.map("reading", functools.partial(stages.survey, space), enumerate(self._chunks()))
        pieces = self._numbered(surveyed)
        unseen, sample = self._on_leader("plan", tuple[list[int], list[int]], lambda: self._plan(pieces))
        word_share = self.config.tokenizer.sample_rows / sum(piece.rows for piece in pieces)
        split = workers.map(
            "splitting", functools.partial(stages.apply_split, space, word_share, unseen, sample), pieces
        )
        shards = self._shard_counts(pieces, split)
        tokenizer, vocabulary = self._on_leader(
            "tokenizer", tuple[TokenizerConfig, int], lambda: self._tokenizer(pieces, unseen)
        )
        jobs = [(piece, shards[piece.input]) for piece in pieces if piece.input in TRAINING_INPUTS]
        results = workers.map("encoding", functools.partial(stages.encode, space, tokenizer), jobs)
        encoded = [(piece, result) for (piece, _), result in zip(jobs, results)]
        blocks = {CORPUS_OF[name]: self._write_shards(name, count, encoded) for name, count in shards.items()}

        def finish() -> None:
            for name in dict.fromkeys(piece.input for piece in surveyed):
                report[name] = finishing.report_on(name, surveyed, list(zip(pieces, split)), encoded)
            finishing.write_sheet(space, sample, split)
            held_out = finishing.write_held_out(space, pieces, split)
            finishing.write_manifest(space, recipe, tokenizer, vocabulary, blocks, held_out, report)

        workers.on_leader(finish)

    def _index_facts(self) -> InputReport:
        index = build_index(readers.read_facts(self.config.paths.facts, self.config.reader), self.config.knowledge)
        if self.config.paths.facts and not len(index):
            raise KgdistError(f"no fact of {', '.join(self.config.paths.facts)} is usable: {index.dropped}")
        files.remove(self.space.out / FACTS)
        with files.staged(self.space.out / FACTS) as folder:
            index.save(folder)
        return InputReport(
            len(index) + sum(index.dropped.values()), len(index), index.dropped, {"entities": len(index.names)}
        )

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

    def _plan(self, pieces: list[Piece]) -> tuple[list[int], list[int]]:
        space, config = self.space, self.config
        inputs = {
            piece.input: [other for other in pieces if other.input == piece.input]
            for piece in pieces
            if not piece.first
        }
        plan = Planner(
            {name: functools.partial(map, space.keys, own) for name, own in inputs.items()},
            {name: space.links(own) for name, own in inputs.items() if name != "general"},
            selection.read_votes(config.paths.answers)[0] if config.paths.answers else None,
            config.holdout,
            config.seed,
        ).plan()
        for name, fates in plan.fates.items():
            files.write_bytes(space.path("plan", name), stages.array_bytes(fates))
        return plan.unseen_entities, plan.sample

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
        tokenizer, config = self.given_tokenizer, self.config.tokenizer
        if tokenizer is None:
            words: Counter[str] = Counter()
            for piece in pieces:
                words.update(msgspec.msgpack.decode(self.space.path("words", piece.number).read_bytes()))
            if config.type != "word":  # the paper's vocabulary comes from conversations alone
                index = stages.grounder_of(self.space).index
                seen = np.flatnonzero(~np.isin(np.arange(len(index.names)), unseen).repeat(np.diff(index.first_fact)))
                for fact in seen[:: 1 + len(seen) // config.sample_rows].tolist():
                    words.update(index.text(fact).split())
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


def prepare(config: Config, tokenizer: Tokenizer | None = None, alone: bool = False) -> Dataset:
    """Build `paths.out`, or continue a build that was killed. `tokenizer` is used in place of training one."""
    paths, workers = config.paths, WorkerPool(config.prepare.workers, alone)
    if not paths.general and not paths.train:
        raise KgdistError("prepare needs conversations: pass --train, --general or both")
    if paths.answers and (config.holdout.method != "informative" or (paths.dev and paths.test)):
        raise KgdistError(
            "--answers chooses dev and test rows: it needs holdout.method=informative, and no --dev or --test"
        )
    out = Path(paths.out).resolve()
    folder = out.with_name(f".{out.name}.partial")
    recipe = workers.on_leader(lambda: _recipe(config, tokenizer))
    if workers.on_leader(lambda: _already_done(out, recipe, config.overwrite)):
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
            if out.exists():
                out.rename(work / "replaced")
            (work / "out").rename(out)
            clear()

        work = workers.on_leader(claim)
        try:
            _Preparation(Workspace(work, config, uuid.uuid4().hex), workers, tokenizer).run(recipe)
        except KgdistError as error:
            if not isinstance(error.__cause__, OSError):  # after a full disk, the finished pieces are worth keeping
                workers.on_leader(clear)
            raise
        workers.on_leader(publish)
    return Dataset(paths.out)
