"""A run's folder: what it was started with, and whether a command may continue it."""

import contextlib
import re
from pathlib import Path
from typing import Any

import msgspec

from kgdist import files
from kgdist.config import Config, Variant
from kgdist.errors import KgdistError
from kgdist.formats import Versioned, completed, read_versioned
from kgdist.settings import as_tree, differences

RECORD = "run.json"
CHECKPOINT, EVENTS = r"checkpoints/step-\d{9,}\.safetensors", r"tensorboard/events\.out\.tfevents\.\d+\.\d{9,}\.\d+"
_DAMAGED, _WEIGHTS = r"checkpoints/step-\d{9,}(\.part-\d{5,})?\.damaged", r"model/model\.safetensors"
PART, _ADAPTER = r"checkpoints/step-\d{9,}\.part-\d{5,}", r"adapter/adapter_(config\.json|model\.safetensors)"
_OTHERS = (
    r"model/tokenizer\.model|(model/)?config\.json|(metrics|validation)\.jsonl"
    r"|model/(kgdist|kgdist-tokenizer|generation_config|tokenizer|tokenizer_config|special_tokens_map)\.json"
    r"|model/(chat_template\.jinja|spiece\.model|sentencepiece\.bpe\.model)"
)
_OWN_FILES = (CHECKPOINT, PART, _DAMAGED, _WEIGHTS, _ADAPTER, EVENTS, _OTHERS)
_DECODING = ("length_bonus", "max_length", "check", "checker")  # what an export keeps, and validation reads
_FOLDERS = ("checkpoints", "model", "adapter", "tensorboard")
# These say how long to train, how to lay out a batch, and what to write on the way; not what a step computes.
CHANGEABLE = (
    "steps",
    "epochs",
    "min_steps",
    "max_minutes",
    "patience",
    "accumulation",
    "cuda_graphs",
    "activation_checkpointing",
    "deterministic",
    "log_every",
    "validate_every",
    "checkpoint_every",
    "checkpoint_minutes",
    "keep_checkpoints",
    "max_skipped_steps",
    "timeout_seconds",
    "stage_to",
)


class RunRecord(Versioned, kw_only=True):
    format: str = "kgdist-run"
    version: int = 4
    settings: dict[str, Any]
    recipes: tuple[str, ...] | None = None  # the built-in ones that were named


def _record(folder: Path) -> RunRecord | None:
    if not (folder / RECORD).exists():
        return None
    record = read_versioned(folder / RECORD, RunRecord)
    record.settings["train"] = _unchangeable(record.settings["train"])
    return record


def _unchangeable(train: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in train.items() if key not in CHANGEABLE}


def _from_config(config: Config) -> dict[str, Any]:
    return {"seed": config.seed, "model": as_tree(config.model), "train": _unchangeable(as_tree(config.train))}


def _written_config(folder: Path) -> dict[str, Any]:
    """All of the config that the run last had."""
    try:
        return completed(msgspec.json.decode((folder / "config.json").read_bytes(), type=dict))
    except (OSError, msgspec.DecodeError):  # it is there for people, who may have edited it
        return {}


def stored_settings(folder: Path) -> dict[str, Any] | None:
    """Those of the run in this folder, if it has anything to continue from."""
    if not (has_results(folder) and (record := _record(folder))):
        return None
    fixed, written = record.settings, _written_config(folder)
    lengths = {key: value for key, value in written.get("train", {}).items() if key in CHANGEABLE and key != "stage_to"}
    return {key: fixed[key] for key in ("seed", "model", "variant")} | {
        "variants": {fixed["variant"]: fixed["variants"]["chosen"]},
        "train": lengths | fixed["train"],
        "decode": {key: value for key, value in written.get("decode", {}).items() if key in _DECODING},
        "recipes": as_tree(record)["recipes"],
    }


def is_same_run(folder: Path, config: Config, data: str) -> bool:
    """Whether the run in this folder has these settings, and the data with this fingerprint."""
    record = _record(folder)
    wanted = _from_config(config) | {"data": data} | ({"variant": config.variant} if config.variant else {})
    return record is not None and not differences({key: record.settings[key] for key in wanted}, wanted)


def fixed_settings(config: Config, name: str, variant: Variant, **others: Any) -> dict[str, Any]:
    return as_tree(_from_config(config) | {"variant": name, "variants": {"chosen": variant}} | others)


def is_on_data(folder: Path, data: str) -> bool:
    """False if the folder holds the results of a run on other data than that with this fingerprint."""
    record = _record(folder)
    return record is None or record.settings["data"] == data or not has_results(folder)


def warm_started(folder: Path, parent: str) -> dict[str, Any] | None:
    """The settings of a run that has checkpoints and began from this path, whatever is there now."""
    if not ((record := _record(folder)) and own_files(folder, CHECKPOINT)):
        return None
    began_from = _written_config(folder).get("paths", {}).get("init_from")
    return record.settings if began_from and Path(began_from).resolve() == Path(parent).resolve() else None


def own_files(folder: Path, *patterns: str) -> list[Path]:
    """What a run has written, by name, in order. Whatever else lies in its folder is the user's."""
    own = re.compile("|".join(patterns or _OWN_FILES))
    found = (path for inner in ("", *_FOLDERS) for path in (folder / inner).glob("*"))
    return sorted(path for path in found if own.fullmatch(path.relative_to(folder).as_posix()))


def has_results(folder: Path) -> bool:
    return bool(own_files(folder, CHECKPOINT, _DAMAGED, _WEIGHTS))


def clear_run(folder: Path) -> None:
    """The weights go first, so that a kill leaves no export that looks whole."""
    for path in (*own_files(folder, _WEIGHTS), *own_files(folder)):
        path.unlink(missing_ok=True)
    for export in ("model", "adapter"):
        with contextlib.suppress(OSError):
            (folder / export).rmdir()


def changed_settings(stored: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    """A run that has not recorded its backbone's fingerprint takes the one that it finds."""
    return differences(stored | {"backbone": stored.get("backbone") or settings["backbone"]}, settings)


def open_run(folder: Path, settings: dict[str, Any], config: Config) -> None:
    """Start a run in a locked folder, or check that it is the same run.

    `overwrite` replaces only a different run. A requeued job repeats its flags, and must not start from zero.
    """
    if not (record := _record(folder)):
        if taken := own_files(folder) or [folder / name for name in _FOLDERS if (folder / name).is_file()]:
            raise KgdistError(
                f"{folder} is not a kgdist run, yet holds {taken[0].relative_to(folder)}; choose another --out"
            )
    elif changed := changed_settings(record.settings, settings):
        if not config.overwrite and has_results(folder):
            if not changed_settings(record.settings | {"backbone": ""}, settings):
                raise KgdistError(
                    f"the backbone {settings['model']['backbone']} has changed since {folder} began: its weights or "
                    "its config.json differ. Restore it, choose another --out, or pass --overwrite"
                )
            raise KgdistError(
                f"{folder} was started with other settings: {'; '.join(changed)}. "
                "Restore them, choose another --out (with --init-from, to build on this run), or pass --overwrite"
            )
        clear_run(folder)
    for inner in (folder, folder / "checkpoints", folder / "model", folder / "adapter"):
        files.sweep(inner)
    files.write_json(folder / RECORD, RunRecord(settings=settings, recipes=config.recipes))
    files.write_json(folder / "config.json", config)
