"""Checkpoints: one file each, the same for any number of ranks, whole or absent."""

import math
from pathlib import Path
from typing import Any

from torch import Tensor

from kgdist.errors import KgdistError
from kgdist.formats import Versioned, decode_versioned
from kgdist.models.storage import load_tensors, save_tensors
from kgdist.progress import notice
from kgdist.training.engine import Engine


class Progress(Versioned, kw_only=True):
    """All of a run's state but its tensors. The data's position and the random state follow from `step`."""

    format: str = "kgdist-checkpoint"
    version: int = 1
    step: int = 0
    seconds: float = 0.0
    best_step: int = 0
    best_loss: float | None = None
    stale_validations: int = 0
    skipped_in_a_row: int = 0
    task_steps: dict[str, int] = {}  # noqa: RUF012 (msgspec copies defaults)
    loss_scaling: dict[str, Any] = {}  # noqa: RUF012
    log_sizes: dict[str, int] = {}  # noqa: RUF012

    def improves(self, loss: float) -> bool:
        return loss < (math.inf if self.best_loss is None else self.best_loss)


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder, keep

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:09d}.safetensors"

    def _newest_first(self) -> list[Path]:
        return sorted(self._folder.glob("step-*.safetensors"), reverse=True)

    def save(self, engine: Engine, progress: Progress) -> None:
        """Older checkpoints go only once the new one is on disk, and the best never does."""
        progress.loss_scaling = engine.loss_scaling
        tensors = {f"model/{name}": value for name, value in engine.model.state_dict().items()}
        tensors |= {f"optimizer/{name}": value for name, value in engine.optimizer.tensors().items()}
        save_tensors(self.path(progress.step), tensors, progress)
        for old in self._newest_first()[self._keep :]:
            if old != self.path(progress.best_step):
                old.unlink()

    def newest_good(self) -> Progress | None:
        """Damaged ones are reported and set aside, so that they never count among those kept."""
        damaged: list[Path] = []
        for path in self._newest_first():
            try:
                note = load_tensors(path)[1]
            except KgdistError as error:
                notice(f"kgdist: {error}; trying the checkpoint before it")
                damaged.append(path)
                continue
            progress = decode_versioned(note, Progress, path)
            for broken in damaged:
                broken.replace(broken.with_suffix(".damaged"))
            return progress
        return None

    def weights(self, step: int, verify: bool = True) -> dict[str, Tensor]:
        return load_tensors(self.path(step), verify, "model/")[0]

    def restore(self, engine: Engine, progress: Progress) -> None:
        """Load what `newest_good` has checked."""
        engine.model.load_state_dict(self.weights(progress.step, verify=False))
        engine.optimizer.load_tensors(load_tensors(self.path(progress.step), False, "optimizer/")[0])
        engine.loss_scaling = progress.loss_scaling
