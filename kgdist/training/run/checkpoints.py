"""Checkpoints: whole or absent, and good for any number of ranks and any ZeRO stage.

At stage 3 each rank writes a part. The checkpoint's own file comes last, and lists the parts' checksums.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kgdist.cluster.group import Group
from kgdist.errors import KgdistError
from kgdist.formats import Versioned, decode_versioned
from kgdist.models.storage import Lazy, save_tensors, verified
from kgdist.progress import notice
from kgdist.training.engines.protocol import Engine
from kgdist.training.run.folder import CHECKPOINT, PART, own_files
from kgdist.training.run.parts import listed_parts, part_path, save_part, saved_tensors

Exporter = Callable[[Mapping[str, Tensor], int], None]  # of the weights and their step
_MODEL, _OPTIMIZER = "model/", "optimizer/"


class Progress(Versioned, kw_only=True):
    """All of a run's state but its tensors. The data's position and the random state follow from `step`."""

    format: str = "kgdist-checkpoint"
    version: int = 4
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
    parts: tuple[str, ...] = ()  # their checksums, by rank

    def improves(self, loss: float, figure: float | None) -> bool:
        """By a higher figure, and where that is the same or there is none, by a lower loss."""
        return self.best_loss is None or (figure or 0.0, -loss) > (self.best_figure or 0.0, -self.best_loss)


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder, keep
        self._writer, self._pinned = ThreadPoolExecutor(1), dict[str, Tensor]()
        self._writing: Future[None] | None = None
        self.left_out: set[str] = set()  # frozen weights, which the backbone has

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

    def save(self, engine: Engine, group: Group, progress: Progress, export: Exporter | None, now: bool) -> None:
        """Write a checkpoint and then `export` its weights, `now` or while training goes on. All ranks call this."""
        group.on_leader(self.wait)
        progress.loss_scaling = engine.optimizer.loss_scale.state()
        slices = self._named(engine.own_slices(), engine.optimizer.own_slices())
        whole = self._named(engine.model.weights(), engine.optimizer.tensors())
        tensors = {name: value.detach() for name, value in whole.items() if name not in slices}
        path = part_path(self.path(progress.step), group.me.rank)
        progress.parts = tuple(group.on_each(lambda: save_part(path, slices))) if slices else ()
        if now:
            group.on_leader(lambda: self._write(tensors, progress, export))
        elif group.leader:
            self._writing = self._writer.submit(self._write, self._snapshot(tensors), copy.deepcopy(progress), export)

    def _named(self, weights: Mapping[str, Any], optimizer: Mapping[str, Any]) -> dict[str, Any]:
        named = {_MODEL + name: value for name, value in weights.items() if name not in self.left_out}
        return named | {_OPTIMIZER + name: value for name, value in optimizer.items()}

    def _write(self, tensors: Mapping[str, Tensor], progress: Progress, export: Exporter | None) -> None:
        """Older checkpoints go only once the new one is on disk, and the best never does."""
        save_tensors(self.path(progress.step), tensors, progress)
        for old in self._newest_first()[self._keep :]:
            if old != self.path(progress.best_step):
                old.unlink()
        self._sweep_parts()
        if export:
            weights = {name.removeprefix(_MODEL): value for name, value in tensors.items() if name.startswith(_MODEL)}
            export(weights, progress.step)

    def _sweep_parts(self) -> None:
        """Those of a checkpoint that is gone, or was never finished."""
        for part in own_files(self._folder.parent, PART):
            if not part.with_suffix(".safetensors").exists():
                part.unlink()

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

    def check(self, path: Path, group: Group) -> bytes:
        """Its note, once the ranks have checked its file and its parts between them."""
        note = group.on_leader(lambda: verified(path))[0]

        def check_parts() -> None:
            for rank, checksum in list(enumerate(listed_parts(note)))[group.me.rank :: group.me.size]:
                if verified(part := part_path(path, rank))[1] != checksum:
                    raise KgdistError(f"{part} belongs to another checkpoint")

        group.on_each(check_parts)
        return note

    def _set_aside(self, damaged: list[Path]) -> None:
        for broken in damaged:
            broken.replace(broken.with_suffix(".damaged"))
            for part in broken.parent.glob(f"{broken.stem}.part-*[0-9]"):
                part.replace(f"{part}.damaged")
        self._sweep_parts()

    def newest_good(self, group: Group) -> Progress | None:
        """Damaged ones are reported and set aside, so that they never count among those kept. All ranks call this."""
        paths = group.on_leader(self._newest_first)
        for number, path in enumerate(paths):
            try:
                note = self.check(path, group)
            except KgdistError as error:
                if group.leader:
                    notice(f"kgdist: {error}; trying the checkpoint before it")
                continue
            progress = decode_versioned(note, Progress, path)
            group.on_leader(functools.partial(self._set_aside, paths[:number]))
            return progress
        return None

    def saved_weights(self, step: int) -> AbstractContextManager[Lazy]:
        return saved_tensors(self.path(step), _MODEL)

    def weights(self, step: int) -> dict[str, Tensor]:
        with self.saved_weights(step) as weights:
            return dict(weights)

    def restore(self, engine: Engine, progress: Progress) -> None:
        """Load what `newest_good` has checked. Frozen weights that it holds are its own, and stay in later ones."""
        with self.saved_weights(progress.step) as weights:
            if unknown := set(weights) - set(engine.model.weights()):
                raise KgdistError(f"{self.path(progress.step)} holds {min(unknown)}, which the model lacks")
            self.left_out -= set(weights)
            engine.load_weights(weights)
        with saved_tensors(self.path(progress.step), _OPTIMIZER) as state:
            engine.optimizer.load_tensors(state)
        engine.optimizer.loss_scale.load(progress.loss_scaling)
