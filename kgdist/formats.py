"""Versioned documents, and the steps that bring those of earlier releases up to date as they are read.

Several formats embed sections of the config. A key that an old file lacks must mean what the old release did, never
today's default, so an upgrade fills it in from edition 1 of the defaults, where each later key has the value that
changes nothing.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kgdist.compression import read_bytes
from kgdist.errors import KgdistError
from kgdist.settings import former_edition, merged

T = TypeVar("T")
Document = dict[str, Any]


class Versioned(msgspec.Struct, kw_only=True):
    """The head of everything that users store. Subclasses give both fields their defaults."""

    format: str
    version: int


def _completed(holder: Document, *sections: str) -> Document:
    """With these embedded sections of the config, as far as it has them, completed from edition 1."""
    defaults = former_edition(1)["defaults"]
    return holder | {name: merged(defaults.get(name, {}), holder[name]) for name in sections if name in holder}


def _data_2(manifest: Document) -> Document:
    recipe = _completed(manifest["recipe"], "reader", "knowledge", "prepare", "holdout", "tokenizer")
    return _completed(manifest, "tokenizer", "knowledge") | {"recipe": recipe}


def _data_1(manifest: Document) -> Document:
    return manifest | {"edition": 1, "ordinary_words": ""}


def _run_2(record: Document) -> Document:
    return record | {"settings": _completed(record["settings"], "model", "train")}


def _run_1(record: Document) -> Document:
    return record | {"edition": 1}


def _model_2(card: Document) -> Document:
    return _completed(card, "model", "tokenizer", "knowledge") | {"search": {}}


def _model_1(card: Document) -> Document:
    return card | {"max_length": 30, "ordinary_words": ""}


def _checkpoint_2(progress: Document) -> Document:
    return progress | {"best_figure": None}


def _checkpoint_1(progress: Document) -> Document:
    return progress | {"decay_end": 0, "extension": [0, 0]}


def _results(results: Document) -> Document:
    return results  # the figures that came later are null


def _nbest_1(header: Document) -> Document:
    return header | {"edition": 1}


def _nbest_2(header: Document) -> Document:
    return _completed(header, "decode")


# For each format, the step from version 1 to 2, then from 2 to 3, and so on.
_UPGRADES: dict[str, list[Callable[[Document], Document]]] = {
    "kgdist-data": [_data_1, _data_2],
    "kgdist-run": [_run_1, _run_2],
    "kgdist-checkpoint": [_checkpoint_1, _checkpoint_2],
    "kgdist-results": [_results, _results],
    "kgdist-model": [_model_1, _model_2],
    "kgdist-nbest": [_nbest_1, _nbest_2],
}


def upgraded(document: Document) -> Document:
    for step in _UPGRADES.get(document["format"], [])[document["version"] - 1 :]:
        document = step(document) | {"version": document["version"] + 1}
    return document


def decode_versioned(content: bytes, kind: type[T], path: Path | str) -> T:
    """Decode a `Versioned` document, refusing other formats and later versions by name."""
    expected = {field.name: field.default for field in msgspec.structs.fields(kind)}  # type: ignore[arg-type]
    try:
        document = msgspec.json.decode(content)
        head = msgspec.convert(document, Versioned)
        if head.format != expected["format"]:
            raise KgdistError(f"{path} is a {head.format} file, where a {expected['format']} file is needed")
        if not 1 <= head.version <= expected["version"]:
            raise KgdistError(
                f"{path} has format version {head.version}, and this kgdist reads up to version "
                f"{expected['version']}; upgrade kgdist"
            )
        return msgspec.convert(upgraded(document), kind)
    except (msgspec.DecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError) as error:
        raise KgdistError(f"{path} is damaged or is not a {expected['format']} file: {error}") from None


def read_versioned(path: Path, kind: type[T]) -> T:
    if not path.is_file():
        raise KgdistError(f"{path} is missing")
    return decode_versioned(read_bytes(path), kind, path)
