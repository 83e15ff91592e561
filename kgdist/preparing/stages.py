"""The jobs of `prepare`. Each works on one piece, in any process on any node, and is done at most once."""

import functools
import io
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import safetensors.numpy

from kgdist.config import Config, Corpus, TokenizerConfig
from kgdist.data.dataset import FACTS, TOKENIZER
from kgdist.data.examples import Examples, Ragged, encode_rows
from kgdist.data.shards import BLOCK_EXAMPLES, write_shard
from kgdist.data.tokenizer import UNK, Tokenizer
from kgdist.files import write_bytes
from kgdist.inputs.readers import Chunk
from kgdist.knowledge.grounding import Grounder
from kgdist.knowledge.index import FactIndex
from kgdist.knowledge.informativeness import Informativeness
from kgdist.knowledge.linking import Linker
from kgdist.preparing.holdout import TRAINING_INPUTS, Fate, Links
from kgdist.preparing.rowkeys import RowKeys, scramble
from kgdist.records import Conversation

T = TypeVar("T")
Tally = dict[str, int]

CONVERSATIONS = ("general", "train", "dev", "test")
CORPUS_OF: dict[str, Corpus] = {"general": "general", "train": "grounded"}


class Piece(msgspec.Struct):
    """The usable rows of one chunk of one input."""

    number: int
    input: str  # general, train, dev or test
    rows: int
    dropped: Tally
    notes: Tally
    first: int = 0  # the number of its first row within its input


class SplitPiece(msgspec.Struct):
    fates: list[int]  # how many rows met each fate
    held_out: dict[int, list[Conversation]]  # by fate
    sampled: list[tuple[int, Conversation]]  # for the judges


class Encoded(msgspec.Struct):
    offsets: list[int]  # where each shard's share lies in the piece's file
    notes: Tally


def array_bytes(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@dataclass(frozen=True, eq=False)
class Workspace:
    """The folder in which a data set is built; `out` within it becomes the result."""

    folder: Path
    config: Config
    run: str  # differs between calls of `prepare`, so that nothing cached outlives one

    def __hash__(self) -> int:
        return hash(self.run)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Workspace) and other.run == self.run

    @property
    def out(self) -> Path:
        return self.folder / "out"

    def once(self, name: str, kind: type[T], work: Callable[[], T]) -> T:
        """The result of `work`, which a killed run may already have done."""
        path = self.folder / "done" / name
        if not path.exists():
            write_bytes(path, msgspec.msgpack.encode(work()))
        return msgspec.msgpack.decode(path.read_bytes(), type=kind)

    def path(self, kind: str, name: int | str) -> Path:
        return self.folder / kind / str(name)

    def rows(self, piece: Piece) -> list[Conversation]:
        return msgspec.msgpack.decode(self.path("rows", piece.number).read_bytes(), type=list[Conversation])

    def keys(self, piece: Piece) -> RowKeys:
        arrays = safetensors.numpy.load(self.path("keys", piece.number).read_bytes())
        return RowKeys(Ragged(arrays["turns"], arrays["lengths"]), arrays["dialogue_ids"])

    def links(self, pieces: Sequence[Piece]) -> Links:
        parts = [safetensors.numpy.load(self.path("keys", piece.number).read_bytes()) for piece in pieces]
        entities = Ragged.join([Ragged(part["entities"], part["entity_counts"]) for part in parts])
        return Links(entities, np.concatenate([part["scores"] for part in parts]))


@functools.lru_cache(maxsize=1)
def grounder_of(space: Workspace) -> Grounder:
    return Grounder(FactIndex.load(space.out / FACTS), space.config.knowledge)


@functools.lru_cache(maxsize=1)
def _scorer_of(space: Workspace) -> Informativeness:
    return Informativeness(grounder_of(space).index)


@functools.lru_cache(maxsize=1)
def _tokenizer_of(space: Workspace, config: TokenizerConfig) -> Tokenizer:
    return Tokenizer((space.out / TOKENIZER).read_bytes(), config)


def _drop_reason(row: Conversation, name: str, space: Workspace, notes: Counter[str]) -> str | None:
    """Link a grounded row, and say why a training row cannot be used. Given dev and test rows all stay."""
    rules, training = space.config.prepare, name in TRAINING_INPUTS
    if not row.response and row.references:
        row.response = row.references[0]
    if training and not row.context:
        return "blank context"
    if training and (not row.response or row.response.isspace()):
        return "blank response"
    if name == "general":
        row.entities = row.facts = None
        return None
    grounder = grounder_of(space)
    if training and rules.drop_entity_authors and row.author and grounder.linker.knows_handle(row.author):
        return "written by a known handle"
    named, row.entities = row.entities, grounder.names(grounder.entities(row))
    if not row.entities and not row.facts:
        if training and rules.require_link:
            return "no entity with facts"
        notes["naming an entity without facts" if named else "linked to no entity"] += 1
    else:
        notes["with facts"] += 1
    return None


def _link_arrays(rows: list[Conversation], space: Workspace) -> dict[str, np.ndarray]:
    entities = [grounder_of(space).entities(row) for row in rows]
    scores = np.full((len(rows), 2), (np.inf, 0.0))
    if space.config.holdout.method == "informative":
        for number, (row, linked) in enumerate(zip(rows, entities)):
            if linked:
                scores[number] = _scorer_of(space).score(linked[0], row.response or "")
    return {
        "entities": np.array([entity for linked in entities for entity in linked], np.int32),
        "entity_counts": np.array(list(map(len, entities)), np.int32),
        "scores": scores,
    }


def survey(space: Workspace, job: tuple[int, tuple[str, Chunk]]) -> Piece:
    """Parse, check and link a chunk; keep its rows and their keys."""
    number, (name, chunk) = job

    def work() -> Piece:
        dropped: Counter[str] = Counter()
        notes: Counter[str] = Counter()
        rows = []
        for row in chunk.rows():
            if reason := _drop_reason(row, name, space, notes):
                dropped[reason] += 1
            else:
                rows.append(row)
        keys = RowKeys.of(rows)
        arrays = {"turns": keys.turns.values, "lengths": keys.turns.lengths, "dialogue_ids": keys.dialogue_ids}
        if name != "general":
            arrays |= _link_arrays(rows, space)
        write_bytes(space.path("rows", number), msgspec.msgpack.encode(rows))
        write_bytes(space.path("keys", number), safetensors.numpy.save(arrays))
        return Piece(number, name, len(rows), dropped, notes)

    return space.once(f"survey-{number}", Piece, work)


def _row_keys(space: Workspace, piece: Piece, rows: np.ndarray, purpose: int) -> np.ndarray:
    """Random keys that depend on the rows' numbers in their input, not on how the input was cut."""
    return scramble(scramble(piece.first + rows, space.config.seed), purpose)


def apply_split(space: Workspace, word_share: float, unseen: list[int], sample: list[int], piece: Piece) -> SplitPiece:
    """Apply the plan to a piece: set its held-out rows aside, and count the words of a share of the others."""

    def work() -> SplitPiece:
        rows = space.rows(piece)
        if piece.input in TRAINING_INPUTS:
            fates = np.load(space.path("plan", piece.input), mmap_mode="r")[piece.first :][: len(rows)].copy()
        else:
            fates = np.full(len(rows), Fate[piece.input.upper()], np.int8)
        if unseen:
            names = grounder_of(space).index.names
            linker = Linker((name, entity) for entity in unseen for name in names[entity])
            held = {names[entity][0] for entity in unseen}
            for number in np.flatnonzero(fates == Fate.TRAIN):
                row = rows[number]
                if held.intersection(row.entities or ()) or linker.link([*row.context, row.response or ""]):
                    fates[number] = Fate.UNSEEN_ENTITY
        kept = np.flatnonzero(fates == Fate.TRAIN)
        words: Counter[str] = Counter()
        for number in kept[_row_keys(space, piece, kept, 1) / 2.0**64 <= word_share].tolist():
            row = rows[number]
            own = row.facts if row.facts and space.config.tokenizer.type != "word" else ()
            words.update(" ".join([*row.context, row.response or "", *own]).split())
        write_bytes(space.path("words", piece.number), msgspec.msgpack.encode(words))
        write_bytes(space.path("kept", piece.number), array_bytes(kept))

        def grounded(number: int) -> Conversation:
            return rows[number] if piece.input == "general" else grounder_of(space).ground(rows[number])

        return SplitPiece(
            np.bincount(fates, minlength=len(Fate)).tolist(),
            {int(fate): list(map(grounded, np.flatnonzero(fates == fate).tolist())) for fate in (Fate.DEV, Fate.TEST)},
            [(n, rows[n - piece.first]) for n in sample if piece.input == "train" and 0 <= n - piece.first < len(rows)],
        )

    return space.once(f"split-{piece.number}", SplitPiece, work)


def encode(space: Workspace, tokenizer_config: TokenizerConfig, job: tuple[Piece, int]) -> Encoded:
    """Retrieve facts, tokenise, and deal the rows out to the shards at random: the first half of the shuffle."""
    piece, shards = job

    def work() -> Encoded:
        kept, everything = np.load(space.path("kept", piece.number)), space.rows(piece)
        rows = [everything[number] for number in kept.tolist()]
        if piece.input != "general":
            rows = list(map(grounder_of(space).ground, rows))
        cuts: Counter[str] = Counter()
        examples = encode_rows(rows, _tokenizer_of(space, tokenizer_config), cuts)
        notes = {f"truncated {name}": count for name, count in cuts.items()}
        notes |= {
            "target tokens": len(examples.target.values),
            "unknown target tokens": int((examples.target.values == UNK).sum()),
        }
        keys = _row_keys(space, piece, kept, 2)
        shard = keys % np.uint64(shards)
        order = np.argsort(shard, kind="stable")
        shares = [
            safetensors.numpy.save(examples.take(share).arrays() | {"keys": keys[share]}) if len(share) else b""
            for share in np.split(order, shard[order].searchsorted(np.arange(1, shards, dtype=np.uint64)))
        ]
        write_bytes(space.path("encoded", piece.number), b"".join(shares))
        return Encoded(np.cumsum([0, *map(len, shares)]).tolist(), notes)

    encoded = space.once(f"encode-{piece.number}", Encoded, work)
    space.path("rows", piece.number).unlink(missing_ok=True)
    return encoded


def shard_name(corpus: Corpus, number: int) -> str:
    return f"{corpus}/train-{number:05d}.tar"


def gather(space: Workspace, job: tuple[Corpus, int, list[tuple[int, int, int]]]) -> bytes:
    """Collect a shard's share of each piece and order it by key: the second half. Returns its index."""
    corpus, number, shares = job

    def work() -> bytes:
        parts: list[dict[str, Any]] = []
        for piece, start, end in shares:
            with space.path("encoded", piece).open("rb") as file:
                file.seek(start)
                parts.append(safetensors.numpy.load(file.read(end - start)))
        order = np.argsort(np.concatenate([part["keys"] for part in parts]))
        examples = Examples.join(list(map(Examples.from_arrays, parts)))
        del parts
        blocks = (
            examples.take(order[start : start + BLOCK_EXAMPLES]) for start in range(0, len(order), BLOCK_EXAMPLES)
        )
        return write_shard(space.out / shard_name(corpus, number), number, blocks).tobytes()

    return space.once(f"gather-{corpus}-{number}", bytes, work)
