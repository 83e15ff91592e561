"""The jobs of `prepare`. Each works on one piece, in any process on any node, and is done at most once."""

import functools
import gc
import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import safetensors.numpy
from msgspec.structs import replace

from kgdist import files
from kgdist.config import Config, Corpus, TokenizerConfig
from kgdist.data.dataset import FACTS, TOKENIZER, load_tokenizer
from kgdist.data.examples import Examples, Ragged, encode_rows
from kgdist.data.hashing import scramble
from kgdist.data.shards import BLOCK_EXAMPLES, write_shard
from kgdist.data.tokenizer import Tokenizer
from kgdist.data.trained_tokenizer import LINE_BREAK
from kgdist.files import write_bytes
from kgdist.inputs.readers import Chunk
from kgdist.knowledge.grounding import Grounder
from kgdist.knowledge.index import FactIndex
from kgdist.knowledge.informativeness import Informativeness
from kgdist.knowledge.linking import Linker
from kgdist.knowledge.store import FactStore
from kgdist.knowledge.stored import Stored
from kgdist.knowledge.subjects import Subjects
from kgdist.preparing.holdout import TRAINING_INPUTS, Fate, Links
from kgdist.preparing.rowkeys import RowKeys
from kgdist.preparing.token_notes import token_notes
from kgdist.records import Conversation
from kgdist.text import entity_key

T = TypeVar("T")
Tally = dict[str, int]

CONVERSATIONS = ("general", "train", "dev", "test")
GOLD_ROWS, GOLD_RECALL = "rows with gold facts", "sum of their recalls, in millionths"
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
            gc.set_threshold(200_000)  # rows are many small lists without cycles, and not worth searching so often
            write_bytes(path, msgspec.msgpack.encode(work()))
        return msgspec.msgpack.decode(path.read_bytes(), type=kind)

    def path(self, kind: str, name: int | str) -> Path:
        return self.folder / kind / str(name)

    def keep(self, name: str, value: Stored) -> None:
        files.remove(self.path("facts", name))
        with files.staged(self.path("facts", name)) as folder:
            value.save(folder)

    def rows(self, piece: Piece) -> list[Conversation]:
        return msgspec.msgpack.decode(self.path("rows", piece.number).read_bytes(), type=list[Conversation])

    def rows_by_number(self, piece: Piece) -> Callable[[int], Conversation]:
        """For a stage that looks at few of them."""
        raw = msgspec.msgpack.decode(self.path("rows", piece.number).read_bytes(), type=list[msgspec.Raw])
        decode = msgspec.msgpack.Decoder(Conversation).decode
        return lambda number: decode(raw[number])

    def keys(self, piece: Piece) -> RowKeys:
        arrays = safetensors.numpy.load(self.path("keys", piece.number).read_bytes())
        return RowKeys(Ragged(arrays["turns"], arrays["lengths"]), arrays["dialogue_ids"])

    def links(self, pieces: Sequence[Piece]) -> Links:
        parts = [safetensors.numpy.load(self.path("keys", piece.number).read_bytes()) for piece in pieces]
        entities = Ragged.join([Ragged(part["entities"], part["entity_counts"]) for part in parts])
        return Links(entities, np.concatenate([part["scores"] for part in parts]))


@functools.lru_cache(maxsize=1)
def subjects_of(space: Workspace) -> Subjects:
    """Linking comes before the vocabulary, and so before the facts are cut to fit it and indexed."""
    ordinary = frozenset(space.path("facts", "ordinary").read_text("utf-8").split())
    return Subjects(FactStore.load(space.path("facts", "store")), space.config.knowledge, ordinary)


@functools.lru_cache(maxsize=1)
def _scorer_of(space: Workspace) -> Informativeness:
    return Informativeness.load(space.path("facts", "informativeness"))


@functools.lru_cache(maxsize=1)
def tokenizer_of(space: Workspace, config: TokenizerConfig) -> Tokenizer:
    return load_tokenizer((space.out / TOKENIZER).read_bytes(), config)


@functools.lru_cache(maxsize=1)
def grounder_of(space: Workspace, config: TokenizerConfig) -> Grounder:
    knowledge = space.config.knowledge
    return Grounder(
        FactIndex.load(space.out / FACTS, knowledge, space.config.device),
        subjects_of(space),
        tokenizer_of(space, config).fits_fact,
    )


def gold_notes(grounder: Grounder, rows: Sequence[Conversation]) -> Tally:
    """Counts that add up over pieces. Each row's recall is in millionths."""
    counts = [grounder.gold_counts(row) for row in rows if row.gold_facts]
    by_row = [(1, found, gold, round(1e6 * found / gold)) for found, gold in counts]
    return dict(zip((GOLD_ROWS, "gold facts retrieved", "gold facts", GOLD_RECALL), map(sum, zip(*by_row))))


def _link_notes(row: Conversation, has_entities: bool) -> Iterator[str]:
    if row.entities is None and not row.facts:
        yield "linked by the context" if has_entities else "linked to no entity"
    if has_entities or row.facts:
        yield "with facts"
    elif row.entities:
        yield "naming an entity without facts"


def _drop_reason(row: Conversation, name: str, space: Workspace, notes: Counter[str], links: list[list[int]]) -> str:
    """Say why a training row cannot be used, or else add a grounded row's entities to `links`.

    Given dev and test rows all stay.
    """
    rules, training = space.config.prepare, name in TRAINING_INPUTS
    if not row.response and row.references:
        row.response = row.references[0]
    if training and not row.context:
        return "blank context"
    if training and row.answerable is not False and (not row.response or row.response.isspace()):
        return "blank response"
    if name == "general":
        row.entities = row.facts = row.gold_facts = None
        return ""
    subjects = subjects_of(space)
    if training and rules.drop_entity_authors and row.author and subjects.linker.knows_handle(row.author):
        return "written by a known handle"
    # A random split needs no links, and training rows are linked when they are encoded.
    is_needed = not training or rules.require_link or space.config.holdout.method != "random"
    entities = subjects.entities(row) if is_needed else []
    if not training:
        notes.update(_link_notes(row, bool(entities)))
    elif rules.require_link and not (entities or row.facts):
        return "no entity with facts"
    links.append(entities[: space.config.knowledge.top_k])
    return ""


def _link_arrays(rows: list[Conversation], entities: list[list[int]], space: Workspace) -> dict[str, np.ndarray]:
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
        rows, links = [], list[list[int]]()
        for row in chunk.rows():
            if reason := _drop_reason(row, name, space, notes, links):
                dropped[reason] += 1
            else:
                rows.append(row)
        keys = RowKeys.of(rows, f"{name} {chunk.path}")
        arrays = {"turns": keys.turns.values, "lengths": keys.turns.lengths, "dialogue_ids": keys.dialogue_ids}
        if name != "general":
            arrays |= _link_arrays(rows, links, space)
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
        row_at = space.rows_by_number(piece)
        if piece.input in TRAINING_INPUTS:
            fates = np.load(space.path("plan", piece.input), mmap_mode="r")[piece.first :][: piece.rows].copy()
        else:
            fates = np.full(piece.rows, Fate[piece.input.upper()], np.int8)
        if unseen:
            names = subjects_of(space).store.names
            linker = Linker(((name, entity) for entity in unseen for name in names[entity]), forgiving=True)
            held = {entity_key(names[entity][0]) for entity in unseen}
            for number in np.flatnonzero(fates == Fate.TRAIN).tolist():
                row = row_at(number)
                given = map(entity_key, row.entities or ())
                if held.intersection(given) or any(map(linker.mentions, [*row.context, row.response or ""])):
                    fates[number] = Fate.UNSEEN_ENTITY
        kept = np.flatnonzero(fates == Fate.TRAIN)
        words: Counter[str] = Counter()
        for number in kept[_row_keys(space, piece, kept, 1) / 2.0**64 <= word_share].tolist():
            row = row_at(number)
            own = row.facts if row.facts and space.config.tokenizer.type != "word" else ()
            words.update(" ".join([*row.context, row.response or "", *own]).split())
            if LINE_BREAK in (row.response or "").strip():
                words[LINE_BREAK] += 1
        write_bytes(space.path("words", piece.number), msgspec.msgpack.encode(words))
        write_bytes(space.path("kept", piece.number), array_bytes(kept))

        def with_entities(row: Conversation) -> Conversation:
            return replace(row, entities=subjects_of(space).names(subjects_of(space).entities(row)))

        return SplitPiece(
            np.bincount(fates, minlength=len(Fate)).tolist(),
            {int(fate): [row_at(n) for n in np.flatnonzero(fates == fate).tolist()] for fate in (Fate.DEV, Fate.TEST)},
            [
                (n, with_entities(row_at(n - piece.first)))
                for n in sample
                if piece.input == "train" and 0 <= n - piece.first < piece.rows
            ],
        )

    return space.once(f"split-{piece.number}", SplitPiece, work)


def encode(space: Workspace, tokenizer_config: TokenizerConfig, unseen: list[int], job: tuple[Piece, int]) -> Encoded:
    """Retrieve facts, tokenise, and deal the rows out to the shards at random: the first half of the shuffle."""
    piece, shards = job

    def work() -> Encoded:
        kept, everything = np.load(space.path("kept", piece.number)), space.rows(piece)
        rows = [everything[number] for number in kept.tolist()]
        notes: Tally = {}
        if piece.input != "general":
            grounder, given = grounder_of(space, tokenizer_config), rows
            rows = grounder.ground_all(given, frozenset(unseen), origins=False)
            linked = Counter(note for row, own in zip(given, rows) for note in _link_notes(row, bool(own.entities)))
            notes = gold_notes(grounder, rows) | linked
        cuts: Counter[str] = Counter()
        examples = encode_rows(rows, tokenizer := tokenizer_of(space, tokenizer_config), cuts)
        notes |= {f"truncated {name}": count for name, count in cuts.items()} | token_notes(rows, examples, tokenizer)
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
