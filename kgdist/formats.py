"""Versioned documents, and the steps that bring those of earlier releases up to date as they are read.

Several formats embed sections of the config. A key that an old file lacks must mean what the old release did, never
today's default, so an upgrade fills in its neutral value: the one that changes nothing.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kgdist.compression import read_bytes
from kgdist.errors import KgdistError

T = TypeVar("T")
Document = dict[str, Any]


class Versioned(msgspec.Struct, kw_only=True):
    """The head of everything that users store. Subclasses give both fields their defaults."""

    format: str
    version: int


# Each key that came after a format's first version, by section.
NEUTRAL: dict[str, Document] = {
    "reader": {"encoding": "utf-8", "sheet": ""},
    "knowledge": {
        "retriever": "tfidf",
        "language": "english",
        "encoder": "sentence-transformers/all-MiniLM-L6-v2",
        "rank_own_facts": False,
        "name_facts": False,
    },
    "holdout": {"seed": 0},
    "tokenizer": {"split_digits": False},
    "model": {
        "scale_attention": False,
        "long_runs": False,
        "backbone": "",
        "lora_rank": 0,
        "lora_base": "fp32",
        "prompt_gradient": True,
        "judges": False,
    },
    "train": {
        "epochs": 0.0,
        "min_steps": 1,
        "activation_checkpointing": False,
        "best_by": "perplexity",
        "decode_rows": 0,
        "vary_share": 0.0,
        "decline_share": 0.0,
        "thin_share": 0.0,
    },
    "decode": {
        "contrast": 0.0,
        "decline_above": 1.0,
        "needs_facts": False,
        "fallback": "Sorry, I don't know.",
        "shortlist": 0,
        "precision": "fp32",
        "check": False,
        "checker": "",
    },
}


_NO_HABITS: Document = {"cues": [], "idle": [], "talk": []}


def completed(holder: Document) -> Document:
    """With the neutral value of each key that its sections of the config lack."""
    return holder | {name: NEUTRAL[name] | holder[name] for name in NEUTRAL if isinstance(holder.get(name), dict)}


def _unchanged(document: Document) -> Document:
    return document


def _data_1(manifest: Document) -> Document:
    return manifest | {"ordinary_words": "", "facts_fit": False}


def _data_3(manifest: Document) -> Document:
    return {"facts_fit": True} | completed(manifest) | {"recipe": completed(manifest["recipe"]), "recipes": None}


def _run_3(record: Document) -> Document:
    return record | {"settings": completed(record["settings"]) | {"backbone": ""}, "recipes": None}


def _model_1(card: Document) -> Document:
    return card | {"max_length": 30, "ordinary_words": ""}


def _model_2(card: Document) -> Document:
    return completed(card) | {"search": {}}


def _model_3(card: Document) -> Document:
    return card | {"habits": _NO_HABITS}


def _checkpoint_1(progress: Document) -> Document:
    return progress | {"decay_end": 0, "extension": [0, 0]}


def _checkpoint_2(progress: Document) -> Document:
    return progress | {"best_figure": None}


def _checkpoint_3(progress: Document) -> Document:
    return progress | {"parts": []}


def _nbest_3(header: Document) -> Document:
    return completed(header) | {"recipes": None, "checker": "", "language": "english", "habits": _NO_HABITS}


# For each format, the step from version 1 to 2, then from 2 to 3, and so on.
_UPGRADES: dict[str, list[Callable[[Document], Document]]] = {
    "kgdist-data": [_data_1, _unchanged, _data_3],
    "kgdist-run": [_unchanged, _unchanged, _run_3],
    "kgdist-checkpoint": [_checkpoint_1, _checkpoint_2, _checkpoint_3],
    "kgdist-results": [_unchanged] * 3,  # the figures that came later are null
    "kgdist-weights": [_unchanged],  # those of the check, which came later, are the usual ones
    "kgdist-model": [_model_1, _model_2, _model_3],
    "kgdist-nbest": [_unchanged, _unchanged, _nbest_3],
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
