"""Indexes of large facts files, kept between runs so that only the first start has to build one."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from kgdist import __version__, files
from kgdist.config import KnowledgeConfig, ReaderConfig
from kgdist.errors import KgdistError
from kgdist.inputs import readers
from kgdist.knowledge.index import FactIndex
from kgdist.knowledge.store import FactStore, build_store
from kgdist.progress import notice

CACHED_FROM_BYTES = 2 << 20
_KEPT = 4

Builder = Callable[[FactStore], FactIndex]


def _digest(folder: Path) -> str:
    return files.fingerprint({path.name: files.checksum(path) for path in folder.iterdir() if path.suffix})


def index_facts(
    patterns: Sequence[str | Path], knowledge: KnowledgeConfig, reader: ReaderConfig, build: Builder, model: str
) -> FactIndex:
    """The cache is keyed by the files' content, so an edited file is never answered from its old index.

    `model` names whatever else `build` depends on.
    """
    paths = readers.fact_files(patterns)

    def built() -> FactIndex:
        if not len(store := build_store(readers.read_facts(paths, reader), knowledge)):
            raise KgdistError(f"no fact of {', '.join(map(str, patterns))} is usable: {store.dropped}")
        return build(store)

    least = CACHED_FROM_BYTES // (100 if knowledge.retriever == "dense" else 1)
    if not all(map(Path.is_file, paths)) or sum(path.stat().st_size for path in paths) < least:
        return built()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kgdist"
    contents = [(os.fsencode(path), files.checksum(path)) for path in paths]
    folder = cache / files.fingerprint([__version__, contents, knowledge, reader, model])
    if (folder / "digest").is_file() and (folder / "digest").read_bytes() == _digest(folder).encode():
        return FactIndex.load(folder, knowledge)
    notice(f"indexing the facts; later starts will find the index in {cache}")
    index = built()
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
