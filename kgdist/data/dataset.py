"""A prepared folder: its manifest, and checked access to what the manifest lists."""

import contextlib
import functools
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from kgdist.config import Corpus, KnowledgeConfig, Split, TokenizerConfig
from kgdist.data.backbone_tokenizer import BackboneTokenizer, StoredBackbone
from kgdist.data.examples import Examples
from kgdist.data.remote import Mirror, Remote, is_url
from kgdist.data.shards import block_in, read_block
from kgdist.data.tokenizer import Tokenizer
from kgdist.data.trained_tokenizer import TrainedTokenizer
from kgdist.data.verbatim_tokenizer import VerbatimTokenizer
from kgdist.errors import KgdistError
from kgdist.files import verify
from kgdist.formats import Versioned, decode_versioned, read_versioned
from kgdist.knowledge.index import FactIndex
from kgdist.records import Conversation
from kgdist.settings import as_tree

MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.model"
FACTS = "facts"
SHEET = "selection-sheet.csv"


class StoredFile(msgspec.Struct):
    bytes: int
    checksum: str


class InputReport(msgspec.Struct):
    read: int
    kept: int
    dropped: dict[str, int]
    notes: dict[str, int]


class Manifest(Versioned, kw_only=True):
    format: str = "kgdist-data"
    version: int = 4
    fingerprint: str  # of the content
    recipe: dict  # the settings and the input files' checksums
    recipes: list[str] | None = None  # the built-in ones that were named
    tokenizer: TokenizerConfig
    knowledge: KnowledgeConfig
    vocabulary: int
    holdout: str  # how dev and test were chosen
    shards: dict[str, list[str]]  # by corpus
    streams: dict[str, int]  # examples, by "corpus/task"
    held_out: dict[str, int]  # rows, by "corpus/split"
    report: dict[str, InputReport]  # by input
    files: dict[str, StoredFile]
    ordinary_words: str = ""  # for the linker, with spaces between
    facts_fit: bool = True  # whether long facts are stored in pieces that a model can read whole


@dataclass(frozen=True)
class Vocabulary:
    """What new data takes over from the model that it is to warm-start."""

    tokenizer: Tokenizer
    ordinary_words: str


def load_tokenizer(model: bytes, config: TokenizerConfig) -> Tokenizer:
    if config.type != "backbone":
        return TrainedTokenizer(model, config)
    has_template = msgspec.json.decode(model, type=StoredBackbone).template
    return (VerbatimTokenizer if has_template else BackboneTokenizer)(model, config)


class Dataset:
    def __init__(self, location: str | Path, cache: Path | None = None) -> None:
        """A folder, or a URL whose files are kept under `cache`, by default in the node's temporary folder."""
        self.location, self._mirror = str(location), None
        if is_url(self.location):
            remote = Remote(self.location)
            self.manifest = manifest = decode_versioned(remote.whole(MANIFEST), Manifest, remote.url(MANIFEST))
            checksums = {name: stored.checksum for name, stored in manifest.files.items()}
            self._mirror = Mirror(remote, checksums, manifest.fingerprint, cache)
            self.folder = self._mirror.folder
            return
        self.folder = Path(location)
        if not (self.folder / MANIFEST).is_file():
            raise KgdistError(f"{location} is not prepared data: it has no {MANIFEST}; run `kgdist prepare` first")
        self.manifest = read_versioned(self.folder / MANIFEST, Manifest)

    @property
    def settings(self) -> dict[str, Any]:
        """The sections of the config that `prepare` has fixed."""
        manifest = self.manifest
        return {"tokenizer": as_tree(manifest.tokenizer)} | {
            name: manifest.recipe[name] for name in ("knowledge", "holdout")
        }

    def _checked(self, name: str) -> Path:
        if self._mirror:
            return self._mirror.fetch(name, again=True)
        verify(self.folder / name, self.manifest.files[name].checksum)
        return self.folder / name

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._checked(TOKENIZER).read_bytes(), self.manifest.tokenizer)

    def fact_index(self, device: str = "auto") -> FactIndex:
        for name in self.manifest.files:
            if name.startswith(f"{FACTS}/"):
                self._checked(name)
        return FactIndex.load(self.folder / FACTS, self.manifest.knowledge, device)

    def blocks(self, corpus: Corpus) -> np.ndarray:
        return np.load(self._checked(f"{corpus}/blocks.npy"), allow_pickle=False)

    def shards(self, corpus: Corpus) -> list[Path]:
        """Sizes are checked now, since a cut tar would just end; blocks are checked as they are read."""
        for name in () if self._mirror else self.manifest.shards[corpus]:
            path, size = self.folder / name, self.manifest.files[name].bytes
            if not path.is_file():
                raise KgdistError(f"the shard {path} is missing")
            if path.stat().st_size != size:
                raise KgdistError(f"the shard {path} is damaged: it has {path.stat().st_size} bytes, not {size}")
        return [self.folder / name for name in self.manifest.shards[corpus]]

    def block_reader(self, corpus: Corpus) -> Callable[[np.void], Examples]:
        """It takes rows of `blocks`. From a URL, blocks come one by one until their whole shard has arrived."""
        paths, names, mirror = self.shards(corpus), self.manifest.shards[corpus], self._mirror
        if mirror is None:
            return lambda entry: read_block(paths[entry["shard"]], entry)
        index = self.blocks(corpus)
        mirror.fetch_in_background(names)

        def read(entry: np.void) -> Examples:
            mirror.raise_failure()
            name, start = names[entry["shard"]], int(entry["offset"])
            if mirror.remote.has_ranges and not paths[entry["shard"]].exists():
                later = index["offset"][(index["shard"] == entry["shard"]) & (index["offset"] > start)]
                span = range(start, int(later.min(initial=self.manifest.files[name].bytes)))
                member = mirror.remote.tried(name, lambda: mirror.remote.read(name, span))
                if examples := block_in(io.BytesIO(member), entry):
                    return examples
            with contextlib.suppress(KgdistError):
                return read_block(paths[entry["shard"]], entry)
            return read_block(mirror.fetch(name, again=True), entry)

        return read

    def has(self, corpus: Corpus, split: Split) -> bool:
        return f"{corpus}/{split}" in self.manifest.held_out

    def main_corpus(self, asked: str = "") -> Corpus:
        """The corpus that evaluation means: the one asked for, or else the grounded one if there is one."""
        return "grounded" if asked == "grounded" or (not asked and "grounded" in self.manifest.shards) else "general"

    def rows(self, corpus: Corpus, split: Split) -> list[Conversation]:
        """Held-out rows as text, with their retrieved facts."""
        if not self.has(corpus, split):
            raise KgdistError(
                f"{self.location} has no {corpus} {split} rows; prepare it with --{split} or more dialogues"
            )
        return msgspec.json.Decoder(Conversation).decode_lines(self._checked(f"{corpus}/{split}.jsonl").read_bytes())


def stored_settings(folder: Path) -> dict[str, Any] | None:
    """Those that the data in this folder was prepared with, if there is any."""
    if not (folder / MANIFEST).is_file():
        return None
    manifest = Dataset(folder).manifest
    return {name: value for name, value in manifest.recipe.items() if name != "inputs"} | {"recipes": manifest.recipes}
