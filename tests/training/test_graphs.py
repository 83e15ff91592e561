"""Padded shapes and their replay. `make gpu-check` runs the CUDA cases."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from kgdist.errors import KgdistError
from kgdist.models.batch import Batch, Candidates
from kgdist.models.padding import padded
from kgdist.training.graphs import GraphedModel, shape_of
from kgdist.training.schedule import sample_vocabulary
from tests.helpers import losses, random_examples, random_model, trained


def batch_of(seed, facts, samples=0):
    batch = Batch.of(random_examples(seed, count=5, facts=facts), False, facts)
    sample = sample_vocabulary(batch.targets.numpy(), 40, samples, 0, seed) if samples else None
    return replace(batch, candidates=sample and Candidates(*map(torch.from_numpy, sample)))


@pytest.mark.parametrize(("facts", "samples", "combine"), [(False, 0, "sum"), (True, 0, "concat"), (True, 3, "sum")])
def test_replayed_padded_batches_give_the_plain_loss_and_gradients(device, facts, samples, combine):
    plain, model = random_model(combine=combine), random_model(combine=combine).to(device)
    graphed, batches = GraphedModel(model), [batch_of(seed, facts, samples) for seed in range(30)]
    assert len({shape_of(padded(batch)) for batch in batches}) < len(batches)
    for batch in batches:  # the gradients add up, as they do under accumulation
        ours, expected = graphed(padded(batch).to(device)) / 100, plain(batch) / 100
        ours.backward()
        expected.backward()
        assert ours.item() == pytest.approx(expected.item(), rel=1e-4)
    for ours, expected in zip(model.parameters(), plain.parameters()):
        assert (ours.grad is None) == (expected.grad is None)
        if ours.grad is not None:
            assert ours.grad.is_sparse == expected.grad.is_sparse
            torch.testing.assert_close(ours.grad.to_dense().cpu(), expected.grad.to_dense(), atol=1e-4, rtol=1e-3)


def test_batches_of_one_shape_make_the_same_calls():
    """A graph repeats the calls of the batch that it was captured on."""

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append((function, tree_map_only(torch.Tensor, lambda tensor: tensor.shape, (args, kwargs))))
            return function(*args, **kwargs or {})

    model, first, compared = random_model(), {}, 0
    model(padded(Batch.of(random_examples(0, count=50), False, True))).backward()  # the kept buffer is now large
    for seed in range(30):
        batch, calls = padded(batch_of(seed, True, 3)), []
        model.zero_grad()
        with Recorder():
            model(batch).backward()
        compared += shape_of(batch) in first
        assert calls == first.setdefault(shape_of(batch), calls)
    assert compared


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.05)])
def test_training_gives_the_same_losses(toy, tmp_path, device, precision, tolerance):
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("the trainer takes the GPU")
    for graphs in (False, True):
        settings = {"train.cuda_graphs": graphs, "train.precision": precision, "train.accumulation": 2}
        trained(toy, tmp_path / str(graphs), settings)
    np.testing.assert_allclose(losses(tmp_path / "True"), losses(tmp_path / "False"), atol=tolerance)


def test_the_copying_model_is_refused(toy, tmp_path):
    with pytest.raises(KgdistError, match=r"cuda_graphs.*model\.copy"):
        trained(toy, tmp_path, {"train.cuda_graphs": True, "model.copy": True})
