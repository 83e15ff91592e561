"""Checkpoints: one file each, the same for any number of ranks, whole or absent."""

import copy
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kgdist.errors import KgdistError
from kgdist.formats import Versioned, decode_versioned
from kgdist.models.storage import load_tensors, save_tensors
from kgdist.progress import notice
from kgdist.training.engines.protocol import Engine
from kgdist.training.run.folder import CHECKPOINT, own_files

Exporter = Callable[[Mapping[str, Tensor], int], None]  # of the weights and their step
_MODEL, _OPTIMIZER = "model/", "optimizer/"


class Progress(Versioned, kw_only=True):
    """All of a run's state but its tensors. The data's position and the random state follow from `step`."""

    format: str = "kgdist-checkpoint"
    version: int = 3
    step: int = 0
    seconds: float = 0.0
    best_step: int = 0
    best_loss: float | None = None
    best_figure: float | None = None  # that of `train.best_by`, unless it is the perplexity
    stale_validations: int = 0
    skipped_in_a_row: int = 0
    decay_end: int = 0  # these two are the learning rate's `Schedule`
    extension: tuple[int, int] = (0, 0)
    task_steps: dict[str, int] = {}  # noqa: RUF012 (msgspec copies defaults)
    loss_scaling: dict[str, Any] = {}  # noqa: RUF012
    log_sizes: dict[str, int] = {}  # noqa: RUF012

    def improves(self, loss: float, figure: float | None) -> bool:
        """By a higher figure, and where that is the same or there is none, by a lower loss."""
        return self.best_loss is None or (figure or 0.0, -loss) > (self.best_figure or 0.0, -self.best_loss)


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder, keep
        self._writer, self._pinned = ThreadPoolExecutor(1), dict[str, Tensor]()
        self._writing: Future[None] | None = None

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:09d}.safetensors"

    def _newest_first(self) -> list[Path]:
        return own_files(self._folder.parent, CHECKPOINT)[::-1]

    def _snapshot(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Copies on the host. From a GPU they go to pinned buffers, which are slow to make and so are kept."""
        copies = {}
        for name, tensor in tensors.items():
            if tensor.is_cuda and name not in self._pinned:
                self._pinned[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            copies[name] = self._pinned[name].copy_(tensor) if tensor.is_cuda else tensor.clone()
        return copies

    def save(
        self, engine: Engine, optimizer: Mapping[str, Tensor], progress: Progress, export: Exporter | None, last: bool
    ) -> None:
        """Write a checkpoint and then `export` its weights, while training goes on unless it is the `last`."""
        self.wait()
        progress.loss_scaling = engine.optimizer.loss_scale.state()
        tensors = {_MODEL + name: value for name, value in engine.model.weights().items()}
        tensors |= {_OPTIMIZER + name: value for name, value in optimizer.items()}
        if last:
            self._write(tensors, progress, export)
        else:
            self._writing = self._writer.submit(self._write, self._snapshot(tensors), copy.deepcopy(progress), export)

    def _write(self, tensors: Mapping[str, Tensor], progress: Progress, export: Exporter | None) -> None:
        """Older checkpoints go only once the new one is on disk, and the best never does."""
        save_tensors(self.path(progress.step), tensors, progress)
        for old in self._newest_first()[self._keep :]:
            if old != self.path(progress.best_step):
                old.unlink()
        if export:
            weights = {name.removeprefix(_MODEL): value for name, value in tensors.items() if name.startswith(_MODEL)}
            export(weights, progress.step)

    @property
    def failed(self) -> bool:
        """Whether `wait` would raise."""
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self._writer.shutdown()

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
        return load_tensors(self.path(step), verify, _MODEL)[0]

    def restore(self, engine: Engine, progress: Progress) -> None:
        """Load what `newest_good` has checked."""
        engine.model.load_weights(self.weights(progress.step, verify=False))
        engine.optimizer.load_tensors(load_tensors(self.path(progress.step), False, _OPTIMIZER)[0])
        engine.optimizer.loss_scale.load(progress.loss_scaling)
