"""Tokens end to end give what transformers gives for each sequence alone."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kgdist.data.examples import Ragged
from kgdist.kernels.forms import without_tf32
from kgdist.models.batch import to_device
from kgdist.models.pretrained import stack
from kgdist.models.pretrained.backbone import Backbone
from kgdist.models.pretrained.decoders import BackboneDecoder, StackReader
from kgdist.models.pretrained.packing import pack
from tests.pretrained.backbones import STACKED, tiny_network

WORDS = 40
# Prompts that are equal, that begin alike, that are another's beginning, and that share nothing.
PROMPTS = [[3, 4, 5, 6, 7, 8, 9], [20, 21], [3, 4, 5, 6, 7, 8, 9], [3, 4, 5, 11, 12, 13, 14, 15, 16], [3, 4, 5]]
REPLIES = [[30, 31, 1], [32, 33, 34, 35, 36, 37, 1], [1], [30, 1], [6, 7, 8, 1]]


def ragged(sequences):
    return Ragged(np.concatenate(sequences), np.array([len(one) for one in sequences]))


@pytest.fixture
def pair(device):
    """A backbone, and an untouched copy of its network."""

    def make(kind):
        network = tiny_network(kind, STACKED[kind], WORDS)
        for weight in network.parameters():
            if weight.dim() == 1:  # norms and biases start as ones or zeros
                weight.data += 0.3 * torch.randn_like(weight)
        return Backbone(copy.deepcopy(network)).to(device), network.to(device)

    with without_tf32(device):
        yield make


def our_log_probs(backbone, run):
    read = ragged([prompt + reply[:-1] for prompt, reply in zip(PROMPTS, REPLIES)])
    packed, labels = pack(read, ragged(REPLIES).lengths), torch.from_numpy(ragged(REPLIES).values)
    return backbone.log_probs(run(to_device(packed, device := backbone.network.device)), labels.to(device))


def their_log_probs(network, fixed_heads=False):
    found = []
    for prompt, reply in zip(PROMPTS, REPLIES):
        tokens, cache = torch.tensor([prompt + reply], device=network.device), None
        if fixed_heads:
            with torch.no_grad():
                cache = network(tokens[:, : len(prompt) - 1], use_cache=True).cache
        logits = network(tokens[:, fixed_heads * (len(prompt) - 1) : -1], cache=cache).logits[0, -len(reply) :]
        found.append(logits.log_softmax(1).gather(1, tokens[0, len(prompt) :, None])[:, 0])
    return torch.cat(found)


def gradient(network, log_probs):
    return torch.cat(
        [own.to_dense().flatten() for own in torch.autograd.grad(log_probs.sum(), [*network.parameters()])]
    )


def test_every_kind_has_a_tiny_model():
    assert set(STACKED) == stack.KINDS


@pytest.mark.parametrize("fixed_heads", [False, True])
@pytest.mark.parametrize("kind", STACKED)
def test_losses_and_gradients_are_transformers_own(pair, kind, fixed_heads):
    backbone, network = pair(kind)
    ours = our_log_probs(backbone, backbone.stack.with_fixed_heads if fixed_heads else backbone.stack)
    theirs = their_log_probs(network, fixed_heads)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    expected = gradient(network, theirs)
    assert (gradient(backbone, ours) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("fixed_heads", [False, True])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2"])
def test_in_bf16_and_with_checkpoints_gradients_differ_only_by_rounding(pair, device, kind, fixed_heads):
    backbone, network = pair(kind)
    backbone.train().network.gradient_checkpointing_enable({"use_reentrant": False})
    with torch.autocast(device.type, torch.bfloat16):
        ours = our_log_probs(backbone, backbone.stack.with_fixed_heads if fixed_heads else backbone.stack)
    expected = gradient(network, their_log_probs(network, fixed_heads))
    assert 1e-4 < (gradient(backbone, ours) - expected).norm() / expected.norm() < 0.1


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
@pytest.mark.parametrize("kind", STACKED)
@torch.inference_mode()
def test_hypotheses_that_share_a_prompt_get_transformers_logits(pair, device, kind, dtype, tolerance):
    (whole, network), random = pair(kind), np.random.default_rng(0)
    backbone = whole.with_products_in(dtype)
    assert (backbone.network.model.layers[0].self_attn.q_proj.weight.dtype, whole.network.dtype) == (
        dtype,
        torch.float32,
    )
    reader = StackReader(backbone.stack, to_device(pack(ragged(PROMPTS), np.ones(5, int)), device))
    decoder, said = (
        BackboneDecoder(backbone, torch.arange(WORDS, device=device), reader, dtype),
        [[own] for own in PROMPTS],
    )
    tokens, errors = np.zeros((5, 1), int), []
    for sources, width in [([0, 1, 2, 3, 4], 3)] * 2 + [
        ([1, 3, 4], 2),
        ([0, 1, 2], 3),
        ([0, 2], 1),
        ([1], 2),
        ([0], 1),
    ]:
        hidden = decoder.step(torch.tensor(tokens, device=device)).hidden
        found = hidden if backbone.gives_logits else network.lm_head(hidden)
        for own, logits in zip(said, found, strict=True):
            expected = network(torch.tensor(own, device=device)).logits[:, -1]
            errors.append(float((logits - expected).norm() / expected.norm()))
        parents, tokens = (random.integers(limit, size=(len(sources), width)) for limit in (tokens.shape[1], WORDS))
        said = [
            [[*said[one][parent], token] for parent, token in zip(*own)] for one, *own in zip(sources, parents, tokens)
        ]
        decoder.reorder(torch.tensor(sources, device=device), torch.tensor(parents, device=device))
    assert np.mean(errors) < tolerance


def test_a_network_whose_layers_compute_otherwise_keeps_transformers_own_pass():
    network = tiny_network("llama", STACKED["llama"], WORDS)
    network.model.layers[0].register_forward_hook(lambda layer, inputs, states: states + 1)
    assert Backbone(network).stack is None


@given(
    st.lists(st.tuples(*[st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=5)] * 2), min_size=1, max_size=8)
)
def test_a_pack_holds_every_sequence_and_each_beginning_once(pairs):
    packed = pack(ragged([head + tail for head, tail in pairs]), np.array([len(tail) for _, tail in pairs]))
    tokens, positions = (
        torch.cat([getattr(part, name) for part in (packed.heads, packed.tails)]) for name in ("tokens", "positions")
    )
    assert len(packed.heads.tokens) == len({tuple(head[: end + 1]) for head, _ in pairs for end in range(len(head))})
    for (head, tail), places in zip(pairs, packed.tails.key_places.split(packed.tails.spans.keys), strict=True):
        assert (tokens[places].tolist(), positions[places].tolist()) == (head + tail, list(range(len(places))))
