import functools

import numpy as np
import pytest
import torch
from torch.nn.attention import varlen

from kgdist.kernels import attention
from kgdist.kernels.attention import Scoring, Spans, attention_in_turn, checked_varlen, padded_attention
from kgdist.kernels.norm import normalised
from kgdist.models.batch import to_device

QUERIES, KEYS = np.array([7, 1, 3, 9]), np.array([7, 12, 5, 10])
CPU = torch.device("cpu")


def textbook(query, key, value, spans, scoring):
    """One query at a time."""
    outputs, group = [], query.shape[1] // key.shape[1]
    for queries, keys, values in zip(query.split(spans.queries), key.split(spans.keys), value.split(spans.keys)):
        for end, one in enumerate(queries, len(keys) - len(queries) + 1):
            seen = slice(max(0, end - (scoring.window or end)), end)
            scores = torch.einsum("hd,khd->hk", one, keys[seen].repeat_interleave(group, 1)) * scoring.scale
            weights = (scoring.cap * torch.tanh(scores / scoring.cap) if scoring.cap else scores).softmax(1)
            outputs.append(torch.einsum("hk,khd->hd", weights, values[seen].repeat_interleave(group, 1)))
    return torch.stack(outputs)


def error(form, scoring, dtype, device):
    random, results = torch.Generator().manual_seed(0), []
    upstream, *inputs = (
        torch.randn(n.sum(), heads, 16, generator=random) for n, heads in [(QUERIES, 6)] * 2 + [(KEYS, 2)] * 2
    )
    for function, place, kind in ((form, device, dtype), (textbook, CPU, torch.float32)):
        own = [part.clone().requires_grad_() for part in inputs]
        output = function(*(part.to(place, kind) for part in own), to_device(Spans.of(QUERIES, KEYS), place), scoring)
        results.append([output.float().cpu(), *torch.autograd.grad(output, own, upstream.to(output))])
    return max((found - expected).norm() / expected.norm() for found, expected in zip(*results))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("scoring", [Scoring(0.3), Scoring(0.3, window=4), Scoring(0.3, window=6, cap=1.0)])
def test_each_form_is_the_textbooks(device, monkeypatch, scoring, dtype, tolerance):
    monkeypatch.setattr(attention, "QUERIES_AT_ONCE", 4)
    monkeypatch.setattr(attention, "SHAPE_STEP", 2)
    chosen = attention.attention_for(device, dtype, (6, 2, 16), scoring.cap is not None)
    for form, place in {(padded_attention, device), (attention_in_turn, CPU), (chosen, device)}:
        assert error(form, scoring, dtype, place) < tolerance, form.__name__


def as_torch_documents_it(query, key, value, starts, key_starts, most, most_keys, *, scale, window_size, extra=0):
    """`varlen_attn` before it took groups of heads. `extra` keys in the window make it wrong."""
    spans = Spans.of(starts.diff().numpy(), key_starts.diff().numpy())
    assert (most, most_keys, window_size[1], key.shape[1]) == (max(spans.queries), max(spans.keys), 0, query.shape[1])
    return textbook(
        query, key, value, spans, Scoring(scale, window_size[0] + 1 + extra if window_size[0] > 0 else None)
    )


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (as_torch_documents_it, ""),
        (functools.partial(as_torch_documents_it, extra=1), "its results are not the plain form's"),
        (varlen.varlen_attn, "_flash_attention_forward"),  # a CPU has none
    ],
)
def test_the_variable_length_form_is_used_only_if_it_agrees_with_the_plain_one(monkeypatch, capsys, kernel, said):
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    with torch.inference_mode():
        chosen = checked_varlen.__wrapped__(CPU, torch.bfloat16, 4, 2, 8)
    assert chosen is (padded_attention if said else attention.varlen_attention)
    printed = capsys.readouterr().err
    assert said in printed if said else not printed


def test_normalised_states_and_their_gradient_are_torchs(device):
    states, upstream = torch.randn(5, 3, 8, device=device, requires_grad=True), torch.randn(5, 3, 8, device=device)
    outputs = normalised(states, 0.1), torch.nn.functional.rms_norm(states, (8,), eps=0.1)
    torch.testing.assert_close(*([one, *torch.autograd.grad(one, states, upstream)] for one in outputs))
