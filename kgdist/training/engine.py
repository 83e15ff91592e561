"""The DeepSpeed engine, and one optimizer step on it."""

import contextlib
import logging
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kgdist.cluster.device import choose_precision
from kgdist.cluster.group import Group
from kgdist.cluster.identity import deepspeed_variables
from kgdist.config import Config
from kgdist.errors import KgdistError
from kgdist.models.network import ConversationModel
from kgdist.training.deepspeed_config import DeepSpeedFile
from kgdist.training.exchange import Exchange
from kgdist.training.graphs import GraphedModel
from kgdist.training.loader import Step
from kgdist.training.optimizer import RowOptimizer
from kgdist.training.schedule import learning_rate


@dataclass(frozen=True)
class Outcome:
    loss: float  # the mean over all target tokens of the global batch
    gradient_norm: float
    learning_rate: float
    news: list[float]  # summed over ranks

    @property
    def applied(self) -> bool:
        return math.isfinite(self.gradient_norm)


def _initialise(model: torch.nn.Module, optimizer: RowOptimizer, settings: dict[str, Any], group: Group) -> Any:
    # DeepSpeed's logger keeps the stream that it finds on import, and standard output is for results.
    with contextlib.redirect_stdout(sys.stderr), deepspeed_variables(group.me, group.device.index or 0):
        logging.disable(logging.WARNING)
        try:
            import deepspeed
        finally:
            logging.disable(logging.NOTSET)
        # On a CPU it would otherwise compile, for 40 s, a shared-memory op that only inference uses.
        deepspeed.ops.__compatible_ops__ = {}
        torch.sparse.check_sparse_tensor_invariants.disable()  # the default, which torch warns of until it is chosen
        deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]


class Engine:
    def __init__(self, model: ConversationModel, config: Config, group: Group, users: DeepSpeedFile) -> None:
        train = config.train
        self.model, self._config, self._group = model.to(group.device), config, group
        self.precision = choose_precision(train.precision, group.device, config.model.hidden_size)
        if train.cuda_graphs and (config.model.copy or self.precision == "fp16"):
            raise KgdistError("train.cuda_graphs works neither with model.copy nor with fp16's loss scaling")
        self.optimizer = RowOptimizer(model, train)
        settings = users.passed_on | {
            "train_micro_batch_size_per_gpu": math.ceil(train.batch_size / group.me.size / train.accumulation),
            "gradient_accumulation_steps": train.accumulation,
            "gradient_clipping": 0.0,  # the optimizer clips; DeepSpeed's default is 1.0, not off
            "zero_optimization": {"stage": 0},
        }
        if self.precision != "fp32":  # the weights stay fp32, so there are no master copies to fall out of step
            settings["torch_autocast"] = {
                "enabled": True,
                "dtype": {"bf16": "bfloat16", "fp16": "float16"}[self.precision],
            }
        try:
            self._engine = _initialise(
                GraphedModel(model) if train.cuda_graphs else model, self.optimizer, settings, group
            )
        except (ValueError, TypeError, AssertionError) as error:
            if not users.passed_on:
                raise
            raise KgdistError(f"DeepSpeed refuses {config.paths.deepspeed_config}: {error}") from error
        self._exchange = Exchange(model, self._engine, group, overlap="communication_data_type" not in users.passed_on)
        self.loss_scaling = self.loss_scaling | users.loss_scaling

    @property
    def loss_scaling(self) -> dict[str, Any]:
        """The state of fp16's dynamic loss scale; empty in other precisions."""
        scaler = self._engine.torch_autocast_z0_gradscaler
        return scaler.state_dict() if scaler else {}

    @loss_scaling.setter
    def loss_scaling(self, state: dict[str, Any]) -> None:
        if state and (scaler := self._engine.torch_autocast_z0_gradscaler):
            scaler.load_state_dict(state)

    def _set_learning_rate(self, step: int) -> float:
        if self._engine.lr_scheduler:
            self._engine.lr_scheduler.step(step - 1)
        else:
            self.optimizer.param_groups[0]["lr"] = learning_rate(self._config.train, step)
        return self.optimizer.param_groups[0]["lr"]

    def _seed_dropout(self, step: int) -> None:
        """Seeded afresh each step, the generator has no state that a checkpoint would have to hold."""
        device = self._group.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(
            int(np.random.SeedSequence([self._config.seed, step, self._group.me.rank]).generate_state(1)[0])
        )

    def train_on(self, step: Step, news: Sequence[float] = ()) -> Outcome:
        """One optimizer step. `news` is summed along with the loss, so that ranks agree on it at no further cost."""
        rate = self._set_learning_rate(step.number)
        self._seed_dropout(step.number)
        if self.model.facts_encoder:  # DeepSpeed would give idle parameters dense zero gradients and reduce those
            self.model.facts_encoder.requires_grad_(step.grounded)
        self.optimizer.gradient_norm = math.nan  # it stays so if fp16 overflows
        losses: list[torch.Tensor] = []
        for batch in step.batches:
            if losses:
                self._engine.step()  # between accumulations this only counts
            losses.append(self._engine(batch) / step.tokens)
            # DeepSpeed averages over ranks, where these shares of one mean must be added.
            self._engine.backward(losses[-1] * self._group.me.size, scale_wrt_gas=False)
        loss, *agreed = self._exchange.finish([sum(share.item() for share in losses), *news])
        self._engine.step()
        return Outcome(loss, self.optimizer.gradient_norm, rate, agreed)
