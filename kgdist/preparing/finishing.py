"""The last files of a data set: its held-out rows, the judges' sheet, and the manifest with its report."""

from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from kgdist import files
from kgdist.config import Corpus, TokenizerConfig
from kgdist.data.dataset import FACTS, MANIFEST, SHEET, InputReport, Manifest, StoredFile
from kgdist.errors import KgdistError
from kgdist.knowledge.store import SOURCE_FILES
from kgdist.preparing import selection, stages
from kgdist.preparing.holdout import REASONS, TRAINING_INPUTS, Fate
from kgdist.preparing.leaks import IN_FACTS, responses_in_facts
from kgdist.preparing.stages import CONVERSATIONS, CORPUS_OF, Encoded, Piece, SplitPiece, Workspace
from kgdist.records import Conversation


def write_held_out(
    space: Workspace,
    tokenizer: TokenizerConfig,
    split: list[tuple[Piece, SplitPiece]],
    report: dict[str, InputReport],
) -> dict[str, int]:
    """With their facts. How many of their gold facts those hold is added to the report."""
    splits: dict[str, list] = {}
    given, grounder = "grounded" if space.config.paths.train else "general", stages.grounder_of(space, tokenizer)
    for piece, result in split:
        for fate, rows in result.held_out.items():
            if piece.input != "general":
                rows, notes = grounder.ground_all(rows), report[piece.input].notes
                notes |= {name: notes.get(name, 0) + count for name, count in stages.gold_notes(grounder, rows).items()}
            splits.setdefault(f"{CORPUS_OF.get(piece.input, given)}/{Fate(fate).name.lower()}", []).extend(rows)
    splits = {name: rows for name, rows in sorted(splits.items()) if rows}
    held_out = [row for name, rows in splits.items() if name.startswith("grounded/") for row in rows]
    if count := responses_in_facts(held_out, stages.subjects_of(space).store):
        report["train"].notes[IN_FACTS] = count
    for name, rows in splits.items():
        numbered = (
            replace(row, id=f"{Path(name).name}-{n}") if row.id in (None, "") else row for n, row in enumerate(rows)
        )
        files.write_bytes(space.out / f"{name}.jsonl", files.json_lines(numbered))
    return {name: len(rows) for name, rows in splits.items()}


def write_sheet(space: Workspace, sample: list[int], split: list[SplitPiece]) -> None:
    rows = dict(entry for result in split for entry in result.sampled)
    if space.config.paths.answers:
        known = {selection.sheet_id(number, row) for number, row in rows.items()}
        for name, where in selection.read_votes(space.config.paths.answers, space.config.reader.encoding)[1].items():
            if name not in known:
                raise KgdistError(f"{where}: unknown id {name!r}; the sheet was made from other conversations")
    if sample:
        files.write_bytes(space.out / SHEET, selection.selection_sheet((n, rows[n]) for n in sample))


def _without_sources(held_out: Path) -> str:
    rows = msgspec.json.Decoder(Conversation).decode_lines(held_out.read_bytes())
    return files.fingerprint(
        [replace(row, origins=[replace(one, source="") for one in row.origins or ()]) for row in rows]
    )


def write_manifest(
    space: Workspace,
    recipe: dict[str, Any],
    tokenizer: TokenizerConfig,
    vocabulary: int,
    blocks: dict[Corpus, np.ndarray],
    held_out: dict[str, int],
    report: dict[str, InputReport],
) -> None:
    out, config = space.out, space.config
    streams: dict[str, int] = {}
    shards: dict[str, list[str]] = {}
    for corpus, index in sorted(blocks.items()):
        files.write_bytes(out / corpus / "blocks.npy", stages.array_bytes(index))
        shards[corpus] = [stages.shard_name(corpus, number) for number in range(index["shard"].max() + 1)]
        examples, facts = int(index["examples"].sum()), int(index["facts"].sum())
        streams |= {f"{corpus}/nofacts": examples, f"{corpus}/reverse": examples}
        if facts:
            streams |= {f"{corpus}/facts": examples, f"{corpus}/autoencoder": facts}
    for folder in (out, *(out / corpus for corpus in blocks)):
        files.sweep(folder)
    stored = {
        path.relative_to(out).as_posix(): StoredFile(path.stat().st_size, files.checksum(path))
        for path in sorted(out.rglob("*"))
        if path.is_file() and path != out / MANIFEST
    }
    # The same facts are the same data, whatever their files were called.
    content: dict[str, Any] = {
        name: file for name, file in stored.items() if not name.startswith(f"{FACTS}/{SOURCE_FILES}")
    }
    content |= {f"{name}.jsonl": _without_sources(out / f"{name}.jsonl") for name in held_out}
    holdout: str = config.holdout.method
    if holdout == "informative":
        holdout += ", by judges' answers" if config.paths.answers else ", by scores alone (no judges)"
    if config.paths.dev and config.paths.test and holdout != "unseen":
        holdout = "given files"
    manifest = Manifest(
        fingerprint=files.fingerprint([content, tokenizer]),
        recipe=recipe,
        recipes=list(config.recipes or ()),
        tokenizer=tokenizer,
        knowledge=config.knowledge,
        vocabulary=vocabulary,
        holdout=holdout,
        shards=shards,
        streams=streams,
        held_out=held_out,
        report={name: report[name] for name in (*CONVERSATIONS, "facts") if name in report and report[name].read},
        files=stored,
        ordinary_words=space.path("facts", "ordinary").read_text("utf-8"),
    )
    files.write_json(out / MANIFEST, manifest)


def report_on(
    name: str, surveyed: list[Piece], split: list[tuple[Piece, SplitPiece]], encoded: list[tuple[Piece, Encoded]]
) -> InputReport:
    own = [piece for piece in surveyed if piece.input == name]
    dropped = sum((Counter(piece.dropped) for piece in own), Counter[str]())
    read = sum(piece.rows for piece in own) + dropped.total()
    notes = sum((Counter(piece.notes) for piece in own), Counter[str]())
    notes = sum((Counter(result.notes) for piece, result in encoded if piece.input == name), notes)
    for fate in Fate:
        rows = sum(result.fates[fate] for piece, result in split if piece.input == name)
        if rows and fate in REASONS:
            dropped[REASONS[fate]] += rows
        elif rows and fate != Fate.TRAIN and name in TRAINING_INPUTS:
            notes[f"held out for {fate.name.lower()}"] += rows
    return InputReport(read, read - dropped.total(), dict(sorted(dropped.items())), dict(sorted(notes.items())))
