"""Each family against a plain reference of its own."""

from dataclasses import astuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.textbook import Textbook
from kgdist.kernels.forms import using
from kgdist.models.batch import map_tensors
from kgdist.models.dropout import Dropout
from kgdist.models.recurrent.batch import Sample
from kgdist.models.scoring import score_examples
from kgdist.training.engines.recurrent.layout import sample_vocabulary
from tests.helpers import gradients_of, random_examples, random_model, whole_gradients
from tests.models.copying_reference import CopyingReference


def assert_gradients(model, gradients, expected):
    expected = {name: gradient for name, gradient in expected.items() if gradient is not None}
    torch.testing.assert_close(whole_gradients(model, gradients), expected, atol=5e-6, rtol=1e-4)


@pytest.mark.parametrize("facts", [True, False])
@pytest.mark.parametrize("sizes", [{}, {"combine": "concat"}, {"layers": 1, "scale_attention": False}, {"layers": 3}])
def test_the_papers_model_equals_the_textbooks(facts, sizes):
    model, examples = random_model(**sizes), random_examples(1, facts=facts)
    textbook, gradients = Textbook(model), gradients_of(model, model.batch(examples))
    (loss := textbook(examples)).backward()
    torch.testing.assert_close(gradients.loss, loss.detach())
    expected = {name: textbook.get_parameter(Textbook.name_of(name)).grad for name, _ in model.named_parameters()}
    assert_gradients(model, gradients, expected)


@pytest.mark.parametrize("facts", [True, False])
@pytest.mark.parametrize("sizes", [{}, {"layers": 1, "hops": 1, "heads": 3, "long_runs": False}])
def test_the_copying_model_equals_its_reference(facts, sizes):
    model = random_model(copy=True, **sizes)
    examples = random_examples(1, count=12, vocabulary=8, facts=facts, lowest=4)  # with turns, and many runs
    reference, gradients = CopyingReference(model), gradients_of(model, model.batch(examples))
    (loss := reference.loss(examples)).backward()
    torch.testing.assert_close(gradients.loss, loss.detach())
    assert_gradients(model, gradients, {name: weight.grad for name, weight in reference.weights.items()})


@given(st.integers(0, 1000), st.booleans(), st.booleans(), st.booleans(), st.sampled_from(["cpu", "plain"]))
def test_filler_changes_no_loss_or_gradient(seed, copy, facts, sampled, form):
    model, examples = random_model(copy=copy), random_examples(seed, count=4, facts=facts, lowest=4)
    sample = sample_vocabulary(examples.target.append(3).values, 40, 3, 0, seed) if sampled else None
    batch = model.lay_out(examples, grounded=True, sample=sample)

    def longer(_, tensor):
        return torch.nn.functional.pad(tensor, [n for size in reversed(tensor.shape) for n in (0, 1 + size % 3)])

    with using(form):
        expected, padded = gradients_of(model, batch), gradients_of(model, map_tensors(longer, batch))
    torch.testing.assert_close(padded.loss, expected.loss)
    assert_gradients(model, padded, whole_gradients(model, expected))


@pytest.mark.parametrize("copy", [False, True])
def test_the_devices_bf16_pass_is_near_the_cpus_fp32_one(device, copy):
    plain, model, examples = random_model(copy=copy), random_model(copy=copy).to(device), random_examples(3)
    expected = gradients_of(plain, plain.batch(examples))
    got = gradients_of(model, model.batch(examples), torch.bfloat16)
    ours, theirs = (torch.cat([tensor.flatten().cpu() for tensor in one.tensors]) for one in (got, expected))
    assert got.loss.item() == pytest.approx(expected.loss.item(), rel=0.01)
    assert 0 < (ours - theirs).norm() < 0.1 * theirs.norm()


def test_a_sample_of_all_words_is_the_exact_softmax_and_the_normaliser_is_unbiased():
    model, examples = random_model(), random_examples(0)
    sampled = gradients_of(model, model.lay_out(examples, True, sample=Sample(np.arange(40), np.ones(40))))
    assert_gradients(model, sampled, whole_gradients(model, gradients_of(model, model.batch(examples))))
    mass, needed = 1 / np.arange(1, 2001) ** 1.1, np.array([3, 1500])
    samples = [astuple(sample_vocabulary(needed, 2000, 200, 0, step)) for step in range(300)]
    assert all(np.isin(needed, ids).all() for ids, _ in samples)
    assert np.mean([len(ids) for ids, _ in samples]) == pytest.approx(200, rel=0.05)
    assert np.mean([mass[ids] @ weights for ids, weights in samples]) == pytest.approx(mass.sum(), rel=0.01)


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = Dropout(0.3)(torch.ones(301, 333))
    assert (dropped == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("copy", [False, True])
def test_scores_and_fact_weights_do_not_depend_on_the_rest_of_the_batch(device, copy):
    model, examples = random_model(copy=copy).to(device).eval(), random_examples(2)
    alone = [examples.take(np.array([number])) for number in range(len(examples))]
    np.testing.assert_allclose(score_examples(model, examples), [score_examples(model, x)[0] for x in alone], atol=1e-4)
    for weights, one in zip(model.fact_weights(examples), alone, strict=True):
        assert len(weights) == len(one.facts)
        assert weights == pytest.approx(model.fact_weights(one)[0], abs=1e-4 if device.type == "cpu" else 1e-2)


@given(st.integers(0, 1000))
def test_sharing_prefixes_changes_no_score(seed):
    model, examples = random_model().eval(), random_examples(seed, count=20, vocabulary=7)
    np.testing.assert_allclose(score_examples(model, examples, True), score_examples(model, examples), atol=1e-4)
