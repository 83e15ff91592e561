"""A run taken up where its folder left it: at a checkpoint, at its parent's weights, or at the start."""

import contextlib
import functools
from pathlib import Path

import msgspec

from kgdist import files
from kgdist.cluster.group import Group
from kgdist.config import Config
from kgdist.data.dataset import Dataset
from kgdist.errors import KgdistError
from kgdist.models.card import WEIGHTS, ModelCard
from kgdist.models.export import save_export
from kgdist.models.storage import load_tensors
from kgdist.settings import differences
from kgdist.training.engines.protocol import Engine
from kgdist.training.run.checkpoints import Checkpoints, Progress
from kgdist.training.run.folder import clear_run, has_results, open_run, warm_started
from kgdist.training.run.start import warm_start


class RunState:
    def __init__(self, config: Config, group: Group, dataset: Dataset, card: ModelCard, engine: Engine) -> None:
        self.config, self._group, self._dataset, self._engine = config, group, dataset, engine
        self.folder, self.progress = Path(config.paths.out), Progress()
        self.checkpoints = Checkpoints(self.folder / "checkpoints", config.train.keep_checkpoints)
        self.export = functools.partial(save_export, self.folder / "model", card, dataset.tokenizer, engine.model)

    def resume(self, settings: dict, stack: contextlib.ExitStack) -> Progress:
        """Lock the folder, hold it to these settings, and load its newest state. All ranks call this together."""
        # A run that continues needs nothing of its parent, which may have moved or trained on.
        started = self._group.on_leader(lambda: warm_started(self.folder, self.config.paths.init_from))
        continues = started is not None and not differences(started, settings | {"init_from": started["init_from"]})
        parent = started["init_from"] if started and continues else self._warm_start()
        self.progress = self._group.on_leader(lambda: self._open(settings | {"init_from": parent}, stack))
        if self.progress.step:
            self.checkpoints.restore(self._engine, self.progress)
        elif continues:
            self._warm_start()
        return self.progress

    def _warm_start(self) -> str:
        """The parent's fingerprint, or nothing."""
        parent = self.config.paths.init_from
        return parent and warm_start(self._engine.model, parent, self.folder, self._dataset, self._group.leader)

    def _open(self, settings: dict, stack: contextlib.ExitStack) -> Progress:
        stack.enter_context(files.locked(self.folder))
        stack.callback(self.checkpoints.close)  # a write in the background ends before the lock does
        open_run(self.folder, settings, self.config)
        progress = self.checkpoints.newest_good()
        if progress is None and has_results(self.folder):
            if not self.config.overwrite:
                raise KgdistError(
                    f"every checkpoint of {self.folder} is damaged or missing; "
                    "restore one, choose another --out, or start again with --overwrite"
                )
            clear_run(self.folder)
        if progress and progress.best_step:
            self._mend_export(progress.best_step)
        return progress or Progress()

    def _mend_export(self, best_step: int) -> None:
        """A job may die between saving its best checkpoint and exporting it. A later export is a better one."""
        with contextlib.suppress(KgdistError):
            if msgspec.json.decode(load_tensors(self.folder / "model" / WEIGHTS)[1])["step"] >= best_step:
                return
        self.export(self.checkpoints.weights(best_step), best_step)
