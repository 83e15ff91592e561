"""A run's folder: what it was started with, and whether a command may continue it."""

from pathlib import Path
from typing import Any

from kgdist import files
from kgdist.config import Config, Variant, as_tree, differences
from kgdist.errors import KgdistError

RECORD = "run.json"
_OWNED = ("checkpoints", "model", "tensorboard", "metrics.jsonl", "validation.jsonl", "config.json")
# These say how long to train, how to lay out a batch, and what to write on the way; not what a step computes.
CHANGEABLE = (
    "steps",
    "max_minutes",
    "patience",
    "accumulation",
    "cuda_graphs",
    "log_every",
    "validate_every",
    "checkpoint_every",
    "checkpoint_minutes",
    "keep_checkpoints",
    "max_skipped_steps",
    "timeout_seconds",
    "stage_to",
)


class RunRecord(files.Versioned, kw_only=True):
    format: str = "kgdist-run"
    version: int = 1
    settings: dict[str, Any]


def fixed_settings(config: Config, name: str, variant: Variant, **others: Any) -> dict[str, Any]:
    train = {key: value for key, value in as_tree(config.train).items() if key not in CHANGEABLE}
    return as_tree(
        {"seed": config.seed, "variant": name, "variants": {"chosen": variant}, "model": config.model, "train": train}
        | others
    )


def has_results(folder: Path) -> bool:
    return any(folder.glob("checkpoints/step-*")) or (folder / "model").exists()


def clear_run(folder: Path) -> None:
    for name in _OWNED:
        files.discard(folder / name)


def open_run(folder: Path, settings: dict[str, Any], config: Config) -> None:
    """Start a run in a locked folder, or check that it is the same run.

    `overwrite` replaces only a different run. A requeued job repeats its flags, and must not start from zero.
    """
    record = folder / RECORD
    if not record.exists():
        if taken := [name for name in _OWNED if (folder / name).exists()]:
            raise KgdistError(f"{folder} is not a kgdist run, yet holds {taken[0]}; choose another --out")
    elif changed := differences(files.read_versioned(record, RunRecord).settings, settings):
        if not config.overwrite and has_results(folder):
            raise KgdistError(
                f"{folder} was started with other settings: {'; '.join(changed)}. "
                "Restore them, choose another --out (with --init-from, to build on this run), or pass --overwrite"
            )
        clear_run(folder)
    for inner in (folder, folder / "checkpoints", folder / "model"):
        files.sweep(inner)
    files.write_json(record, RunRecord(settings=settings))
    files.write_json(folder / "config.json", config)
