"""Clipping, loss scaling and the optimizers against torch's."""

import numpy as np
import pytest
import torch

from benchmarks.textbook import Textbook
from kgdist.config import TrainConfig
from kgdist.training.engines.optimizer import LossScale, Optimizer
from kgdist.training.engines.recurrent import lazy_adam as module
from kgdist.training.engines.recurrent.gradients import Gradient, Gradients
from kgdist.training.engines.recurrent.lazy_adam import RowOptimizer
from tests.helpers import gradients_of, random_examples, random_model


def optimizer_of(model, device="cpu", fp16=False, **settings):
    return RowOptimizer(dict(model.named_parameters()), TrainConfig(**settings), LossScale(fp16, torch.device(device)))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("kind", "decay"), [("sgd", 0), ("adam", 0), ("adam", 0.5)])
def test_weights_after_steps_that_clip_equal_the_textbooks(kind, decay, fused):
    model, rate = random_model(), 1.0 if kind == "sgd" else 1e-3
    textbook = Textbook(model)
    ours = optimizer_of(model, optimizer=kind, learning_rate=rate, clip_norm=0.1, epsilon=1e-5, weight_decay=decay)
    plain, own = (torch.optim.SGD, {}) if kind == "sgd" else (torch.optim.AdamW, {"eps": 1e-5})
    theirs = plain(textbook.parameters(), rate, weight_decay=decay, **own)
    for number, facts in enumerate([True, False, True]):
        examples = random_examples(number, facts=facts)
        ours.apply(gradients_of(model, model.batch(examples)), fused)
        textbook(examples).backward()
        norm = torch.nn.utils.clip_grad_norm_(textbook.parameters(), 0.1)
        theirs.step()
        theirs.zero_grad()
        assert 0.1 < ours.gradient_norm.item() == pytest.approx(norm.item(), rel=1e-4)
    torch.testing.assert_close(Textbook(model).state_dict(), textbook.state_dict(), atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_lazy_adam_is_dense_adam_for_a_busy_row_and_keeps_its_pace_for_a_rare_one(monkeypatch, device, fused):
    """The table is reduced whole and has filler, so most of its gradient's rows are zero. Those must stay still."""
    monkeypatch.setattr(module, "_CPU_ELEMENTS_AT_ONCE", 2)
    ours, theirs = (torch.nn.ParameterDict({name: torch.zeros(4, 1) for name in ("table", "bias")}) for _ in range(2))
    lazy, dense = optimizer_of(ours.to(device), device, clip_norm=0), torch.optim.Adam(theirs.parameters())
    rows = torch.tensor([0, 1, 2, 3, 0, 0], device=device)
    for number in range(1, 600):
        used = torch.tensor([1, 0, number % 50 == 0, number == 400, 0, 0])[:, None] * float(2 + np.sin(number))
        before, theirs.table.grad = ours.table.detach().clone(), used[:4].clone()
        gradients = {"table": Gradient(used.to(device), rows), "bias": Gradient(torch.zeros(4, 1, device=device))}
        lazy.apply(Gradients(torch.zeros(()), gradients), fused)
        dense.step()
        assert torch.equal((ours.table != before).cpu(), theirs.table.grad != 0)
    torch.testing.assert_close(ours.table[:2].cpu(), theirs.table[:2], atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.table[2:].cpu(), theirs.table[2:], atol=0, rtol=0.05)


@pytest.mark.parametrize("kind", ["lazy_adam", "adam", "sgd"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_changes_nothing_but_halves_the_loss_scale(device, kind, bad):
    model = random_model().to(device)
    optimizer = optimizer_of(model, device, fp16=True, optimizer=kind, weight_decay=0.1)
    optimizer.loss_scale.load({"scale": 8.0, "growth_interval": 2})
    for number in range(2):
        optimizer.apply(gradients_of(model, model.batch(random_examples(number))), True)
    assert optimizer.loss_scale.state()["scale"] == 16
    before = {name: tensor.clone() for name, tensor in (model.state_dict() | optimizer.tensors()).items()}
    gradients = gradients_of(model, model.batch(random_examples(3)))
    gradients.by_name["source_table"].values[2, 3] = bad
    optimizer.apply(gradients, True)
    torch.testing.assert_close(model.state_dict() | optimizer.tensors(), before, atol=0, rtol=0)
    assert not optimizer.gradient_norm.isfinite()
    assert optimizer.loss_scale.state()["scale"] == 8


@pytest.mark.parametrize("kind", ["lazy_adam", "sgd"])
def test_the_dense_optimizer_equals_torchs_and_leaves_a_parameter_without_a_gradient_alone(device, kind):
    ours, theirs = (
        torch.nn.ParameterDict({name: torch.ones(3, 2) for name in ("used", "idle")}).to(device) for _ in range(2)
    )
    config = TrainConfig(optimizer=kind, learning_rate=0.1, clip_norm=0.5, weight_decay=0.1)
    optimizer = Optimizer(dict(ours), config, LossScale(False, device))
    plain = (torch.optim.SGD if kind == "sgd" else torch.optim.AdamW)(theirs.parameters(), 0.1, weight_decay=0.1)
    for gradient in torch.randn(3, 3, 2, generator=torch.Generator().manual_seed(0)).to(device):
        ours.used.grad, theirs.used.grad = gradient.clone(), gradient.clone()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        optimizer.step()
        plain.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
