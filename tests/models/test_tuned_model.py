"""Every tuned path against the plain one."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.textbook import Textbook
from kgdist.config import TrainConfig
from kgdist.data.examples import Ragged
from kgdist.kernels import loss_cpu as softmax_kernel
from kgdist.kernels.gru_cpu import library_layer, tuned_layer
from kgdist.models.batch import Packed
from kgdist.models.dropout import Dropout
from kgdist.models.scoring import score_examples
from kgdist.training.optimizer import _ELEMENTS_AT_ONCE, RowOptimizer
from kgdist.training.schedule import sample_vocabulary
from tests.helpers import random_examples, random_model


def backward_both(model, textbook, examples):
    batch = model.batch(examples)
    ours, theirs = model(batch) / len(batch.targets), textbook(examples)
    ours.backward()
    theirs.backward()
    return ours, theirs


def assert_same(model, textbook, part):
    theirs = dict(textbook.named_parameters())
    for name, parameter in model.named_parameters():
        ours, expected = part(parameter), part(theirs[Textbook.name_of(name)])
        assert (ours is None) == (expected is None), name
        if ours is not None:
            torch.testing.assert_close(ours.to_dense(), expected, atol=2e-6, rtol=1e-4, msg=name)


@pytest.mark.parametrize("facts", [True, False])
@pytest.mark.parametrize("sizes", [{}, {"combine": "concat"}, {"layers": 1}, {"layers": 3}])
def test_loss_and_gradients_equal_the_textbooks(facts, sizes):
    model = random_model(**sizes)
    textbook = Textbook(model)
    torch.testing.assert_close(*backward_both(model, textbook, random_examples(1, facts=facts)))
    assert_same(model, textbook, lambda parameter: parameter.grad)


@pytest.mark.parametrize(("kind", "plain"), [("sgd", torch.optim.SGD), ("adam", torch.optim.Adam)])
def test_weights_after_steps_that_clip_equal_the_textbooks(kind, plain):
    model, rate = random_model(), 1.0 if kind == "sgd" else 1e-3
    textbook = Textbook(model)
    ours = RowOptimizer(model, TrainConfig(optimizer=kind, learning_rate=rate, clip_norm=0.1, epsilon=1e-5))
    theirs = plain(textbook.parameters(), rate, **({"eps": 1e-5} if kind == "adam" else {}))
    for step, facts in enumerate([True, False, True]):
        backward_both(model, textbook, random_examples(step, facts=facts))
        norm = torch.nn.utils.clip_grad_norm_(textbook.parameters(), 0.1)
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
        assert ours.gradient_norm == pytest.approx(norm.item(), rel=1e-4)
        assert norm > 0.1
    assert_same(model, textbook, torch.Tensor.detach)


@pytest.mark.parametrize("copy", [False, True])
def test_the_devices_bf16_pass_is_near_the_cpus_fp32_one(device, copy):
    plain, model, examples = random_model(copy=copy), random_model(copy=copy).to(device), random_examples(3)
    expected = plain(plain.batch(examples))
    with torch.autocast(device.type, torch.bfloat16):
        loss = model(model.batch(examples))
    (expected + loss.cpu()).backward()
    ours, theirs = (torch.cat([p.grad.to_dense().flatten().cpu() for p in one.parameters()]) for one in (model, plain))
    assert loss.item() == pytest.approx(expected.item(), rel=0.01)
    assert 0 < (ours - theirs).norm() < 0.1 * theirs.norm()


def test_lazy_adam_is_dense_adam_for_a_busy_row_and_keeps_its_pace_for_a_rare_one(monkeypatch):
    monkeypatch.setitem(_ELEMENTS_AT_ONCE, "cpu", 2)
    ours, theirs = (torch.nn.Embedding.from_pretrained(torch.zeros(4, 1), False, sparse=lazy) for lazy in (True, False))
    optimizers = RowOptimizer(ours, TrainConfig(clip_norm=0)), torch.optim.Adam(theirs.parameters())
    for step in range(1, 600):
        rows = torch.tensor([1] + [2] * (step % 50 == 0) + [3] * (step == 400))
        for table, optimizer in zip((ours, theirs), optimizers):
            (table(rows) * (2 + np.sin(step))).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(ours.weight[:2], theirs.weight[:2])
    torch.testing.assert_close(ours.weight[2:], theirs.weight[2:], atol=0, rtol=0.05)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=6))
def test_the_gru_kernel_equals_torchs(lengths):
    torch.manual_seed(sum(lengths))
    packed = Packed.of(Ragged(np.arange(sum(lengths)) % 4, np.array(lengths)))
    layer, vectors, initial = (
        torch.nn.GRU(3, 5),
        torch.randn(4, 3, requires_grad=True),
        torch.randn(len(lengths), 5, requires_grad=True),
    )
    upstream, results = torch.randn(sum(lengths), 5), []
    for run in (tuned_layer, library_layer):
        states = run(layer, vectors, packed.tokens, packed.step_sizes, initial)
        results.append([states, *torch.autograd.grad(states, [vectors, initial, *layer.parameters()], upstream)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kept", [0, 20 * 256, 1 << 20])
@pytest.mark.parametrize("scale", [1, 30])
def test_the_tiled_softmax_equals_cross_entropy(monkeypatch, kept, scale):
    monkeypatch.setitem(softmax_kernel.TILE_ELEMENTS, "cpu", 1)
    monkeypatch.setattr(softmax_kernel, "KEPT_ELEMENTS", kept)
    torch.manual_seed(0)
    inputs = [
        (scale * torch.randn(20, 6)).requires_grad_(),
        torch.randn(700, 6, requires_grad=True),
        torch.randn(700, requires_grad=True),
    ]
    targets, upstream = torch.tensor([0, 255, 256, 699] * 5), torch.randn(20)
    tuned = softmax_kernel.target_log_probs(*inputs, targets)
    softmax_kernel.target_log_probs(2 * inputs[0], *inputs[1:], targets)  # it must not disturb the buffer in use
    plain = -torch.nn.functional.cross_entropy(torch.nn.functional.linear(*inputs), targets, reduction="none")
    results = [[values, *torch.autograd.grad(values, inputs, upstream)] for values in (tuned, plain)]
    torch.testing.assert_close(*results, atol=1e-4 * scale, rtol=1e-4)


def test_the_sampled_normaliser_is_unbiased():
    weights, needed = 1 / np.arange(1, 2001) ** 1.1, np.array([3, 1500])
    samples = [sample_vocabulary(needed, 2000, 200, 0, step) for step in range(300)]
    assert all(np.isin(needed, ids).all() for ids, _ in samples)
    assert np.mean([len(ids) for ids, _ in samples]) == pytest.approx(200, rel=0.05)
    assert np.mean([weights[ids] @ np.exp(logs) for ids, logs in samples]) == pytest.approx(weights.sum(), rel=0.01)


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = Dropout(0.3)(torch.ones(301, 333))
    assert (dropped == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("copy", [False, True])
def test_a_score_does_not_depend_on_the_rest_of_the_batch(copy):
    model, examples = random_model(copy=copy).eval(), random_examples(2)
    alone = [score_examples(model, examples.take(np.array([number])))[0] for number in range(len(examples))]
    np.testing.assert_allclose(score_examples(model, examples), alone, atol=1e-4)


@given(st.integers(0, 1000))
def test_sharing_prefixes_changes_no_score(seed):
    model, examples = random_model().eval(), random_examples(seed, count=20, vocabulary=7)
    np.testing.assert_allclose(score_examples(model, examples, True), score_examples(model, examples), atol=1e-4)


@pytest.mark.parametrize("copy", [False, True])
def test_forward_and_backward_never_read_a_value_on_the_host(copy):
    """On a GPU, each of these would wait for the device."""
    from torch.utils._python_dispatch import TorchDispatchMode

    called = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    model = random_model(copy=copy)
    batch = model.batch(random_examples(0))
    with Recorder():
        model(batch).backward()
    assert "index_select" in called
    assert not called & {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal"}
