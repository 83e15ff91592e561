"""A run taken up where its folder left it: at a checkpoint, at its parent's weights, or at the start."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import msgspec
from torch import Tensor

from kgdist import files
from kgdist.cluster.group import Group
from kgdist.config import Config
from kgdist.data.dataset import Dataset
from kgdist.errors import KgdistError
from kgdist.models.card import WEIGHTS, ModelCard
from kgdist.models.export import save_export
from kgdist.models.sharding import BackboneModel
from kgdist.models.storage import Lazy, lazy, verified
from kgdist.training.engines.protocol import Engine
from kgdist.training.run.checkpoints import Checkpoints, Progress
from kgdist.training.run.folder import changed_settings, clear_run, has_results, open_run, warm_started
from kgdist.training.run.start import warm_start


class RunState:
    def __init__(self, config: Config, group: Group, dataset: Dataset, card: ModelCard, engine: Engine) -> None:
        self.config, self._group, self._dataset, self._engine = config, group, dataset, engine
        self.folder, self.progress = Path(config.paths.out), Progress()
        self.checkpoints = Checkpoints(self.folder / "checkpoints", config.train.keep_checkpoints)
        self._card = card
        self._adapted: BackboneModel | None = None  # the model, if its adapter is exported

    def resume(self, settings: dict, stack: contextlib.ExitStack) -> Progress:
        """Lock the folder, hold it to these settings, and load its newest state. All ranks call this together."""
        group, model = self._group, self._engine.model
        pretrained = model if isinstance(model, BackboneModel) else None
        settings = settings | {"backbone": pretrained.origin if pretrained else ""}
        # A run that continues needs nothing of its parent, which may have moved or trained on.
        started = group.on_leader(lambda: warm_started(self.folder, self.config.paths.init_from))
        continues = started and not changed_settings(started, settings | {"init_from": started["init_from"]})
        parent = started["init_from"] if started and continues else self._warm_start()
        if pretrained and not parent and (frozen := pretrained.frozen_weights()):  # a parent's are not the backbone's
            self._adapted, self.checkpoints.left_out = pretrained, frozen
        group.on_leader(lambda: self._open(settings | {"init_from": parent}, stack))
        if progress := self.checkpoints.newest_good(group):
            self.progress = progress
            self.checkpoints.restore(self._engine, progress)
            if progress.best_step and not group.on_leader(lambda: self._is_exported(progress.best_step)):
                self.checkpoints.check(self.checkpoints.path(progress.best_step), group)
                group.on_each(lambda: self._export_saved(progress.best_step))
        else:
            group.on_leader(self._start_again)
            if continues:
                self._warm_start()
        return self.progress

    def _warm_start(self) -> str:
        """The parent's fingerprint, or nothing."""
        parent = self.config.paths.init_from
        return parent and warm_start(self._engine, parent, self.folder, self._dataset, self._group.leader)

    def _open(self, settings: dict, stack: contextlib.ExitStack) -> None:
        stack.enter_context(files.locked(self.folder))
        stack.callback(self.checkpoints.close)  # a write in the background ends before the lock does
        open_run(self.folder, settings, self.config)

    def _start_again(self) -> None:
        if has_results(self.folder):
            if not self.config.overwrite:
                raise KgdistError(
                    f"every checkpoint of {self.folder} is damaged or missing; "
                    "restore one, choose another --out, or start again with --overwrite"
                )
            clear_run(self.folder)

    def _is_exported(self, best_step: int) -> bool:
        """A job may die between saving its best checkpoint and exporting it. A later export is a better one."""
        try:
            return msgspec.json.decode(verified(self.folder / "model" / WEIGHTS)[0])["step"] >= best_step
        except KgdistError:
            return False

    def save(self, last: bool) -> None:
        """A checkpoint, and the export if this step is the best. All ranks call this together."""
        engine, progress = self._engine, self.progress
        is_best, is_sharded = progress.best_step == progress.step, bool(engine.own_slices())

        def export(weights: Mapping[str, Tensor], step: int) -> None:
            self._export(weights, lazy(engine.model.weights()), step)

        self.checkpoints.save(
            engine, self._group, progress, export if is_best and not is_sharded else None, last or is_sharded
        )
        if is_best and is_sharded:
            self._group.on_each(self._export_current)

    def _export_current(self) -> None:
        with self._engine.gathering() as current:
            if self._group.leader:
                self._export({}, current, self.progress.step)

    def _export_saved(self, step: int) -> None:
        with self._engine.gathering() as current:
            if self._group.leader:
                with self.checkpoints.saved_weights(step) as saved:
                    self._export(saved, current, step)

    def _export(self, saved: Mapping[str, Tensor], current: Lazy, step: int) -> None:
        """Frozen weights come from `current`. Each of those is asked for, so that waiting ranks see signs of life."""
        weights = Lazy(current.outlines, lambda name: saved.get(name, current[name]))
        if self._adapted:  # first, since the model's step says whether both are written
            self._adapted.save_adapter(self.folder / "adapter", weights, step)
        save_export(self.folder / "model", self._card, self._dataset.tokenizer, self._engine.model, weights, step)
