"""Indexes of large facts files, kept between runs so that only the first start has to build one."""

import functools
import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from kgdist import __version__, files
from kgdist.config import KnowledgeConfig, ReaderConfig
from kgdist.errors import KgdistError
from kgdist.inputs import readers
from kgdist.knowledge.dense import Encoder, encoder_of
from kgdist.knowledge.index import FactIndex
from kgdist.knowledge.store import FactStore, build_store
from kgdist.progress import notice

CACHED_FROM_BYTES = 2 << 20
_KEPT = 4

Builder = Callable[[FactStore], FactIndex]


def _digest(folder: Path) -> str:
    return files.fingerprint({path.name: files.checksum(path) for path in folder.iterdir() if path.suffix})


@functools.lru_cache(maxsize=1)
def _weights(loaded: Encoder, name: str) -> list[tuple[str, str]]:
    """The checksums of an encoder's files. They are taken once for each that is loaded, since that one stays in use."""
    folder = Path(name)
    if not folder.is_dir():
        from huggingface_hub import try_to_load_from_cache

        names = [name] if "/" in name else [f"sentence-transformers/{name}", name]
        place = os.environ.get("SENTENCE_TRANSFORMERS_HOME")
        found = (try_to_load_from_cache(one, file, place) for one in names for file in ("modules.json", "config.json"))
        if not (file := next((one for one in found if isinstance(one, str)), None)):
            return [(name, uuid.uuid4().hex)]  # unknown weights match no index
        folder = Path(file).parent
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and ".git" not in path.parts)
    return [(str(path.relative_to(folder)), files.checksum(path)) for path in paths]


def _stamps(paths: Sequence[Path]) -> list[tuple[Path, int, int, int]]:
    """No edit leaves these as they were, even one that is undone."""
    return [(path, (stat := path.stat()).st_ino, stat.st_size, stat.st_ctime_ns) for path in paths]


def _contents(paths: Sequence[Path]) -> list[tuple[bytes, str]]:
    """With the names, which are the facts' sources."""
    return [(os.fsencode(path), files.checksum(path)) for path in paths]


def index_facts(
    patterns: Sequence[str | Path],
    knowledge: KnowledgeConfig,
    reader: ReaderConfig,
    build: Builder,
    model: str,
    device: str = "auto",
) -> FactIndex:
    """The cache is keyed by the files' content, so an edited file is never answered from its old index.

    `model` names whatever else `build` depends on.
    """
    paths, is_dense = readers.fact_files(patterns), knowledge.retriever == "dense"

    def read() -> FactStore:
        if not len(store := build_store(readers.read_facts(patterns, reader), knowledge)):
            raise KgdistError(f"no fact of {', '.join(map(str, patterns))} is usable: {store.dropped or 'no text'}")
        return store

    least = CACHED_FROM_BYTES // (100 if is_dense else 1)
    if not all(map(Path.is_file, paths)) or sum(path.stat().st_size for path in paths) < least:
        return build(read())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kgdist"
    weights = _weights(encoder_of(knowledge.encoder, device), knowledge.encoder) if is_dense else []
    stamps, contents = _stamps(paths), _contents(paths)
    folder = cache / files.fingerprint([__version__, contents, knowledge, reader, model, weights])
    if (folder / "digest").is_file() and (folder / "digest").read_bytes() == _digest(folder).encode():
        return FactIndex.load(folder, knowledge, device)
    notice(f"indexing the facts; later starts will find the index in {cache}")
    store = read()
    try:
        is_steady = _contents(paths) == contents and _stamps(readers.fact_files(patterns)) == stamps
    except (OSError, KgdistError):
        is_steady = False
    index = build(store)
    if not is_steady:
        notice("the facts changed while they were read, so their index is not kept")
        return index
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        files.discard(folder)
        with files.staged(folder) as scratch:
            index.save(scratch)
            (scratch / "digest").write_text(_digest(scratch))
        for old in sorted(cache.glob("*/digest"), key=os.path.getmtime)[:-_KEPT]:
            files.discard(old.parent)
    except (OSError, KgdistError) as error:
        notice(f"the index could not be kept ({error})")
    return index
