"""Each form of each kernel against the library call that it stands for. On a CPU, Triton's run in its interpreter."""

import contextlib
import functools
import threading
from unittest.mock import MagicMock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, linear

from kgdist.data.tokenizer import EOS
from kgdist.kernels import loss_cpu
from kgdist.kernels.bags import bags_of_words
from kgdist.kernels.forms import using, without_tf32
from kgdist.kernels.gru import gru
from kgdist.kernels.logits import BLOCK, OutputLayer, Scorer
from kgdist.kernels.loss import target_log_probs


@pytest.fixture(params=["plain", "cpu", "triton"])
def form(request, device, interpreter):
    if request.param == "cpu" and device.type == "cuda":
        pytest.skip("a form for CPUs")
    with using(request.param), without_tf32(device):
        yield request.param


def mixed(device):
    """On a GPU the kernels are for half precision, and are held to its rounding."""
    return torch.autocast(device.type, torch.float16, device.type == "cuda")


def assert_near(got, expected, device):
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.float() - theirs).norm() <= (5e-3 if device.type == "cuda" else 2e-5) * theirs.norm()


def check_gru(device, width, lengths, filler):
    torch.manual_seed(sum(lengths))
    layers = [torch.nn.GRU(size, width).to(device) for size in (3, width)]
    tokens = torch.randint(4, (sum(lengths) + filler,), device=device)
    vectors = torch.randn(4, 3, device=device, requires_grad=True)
    initial = torch.randn(2, len(lengths) + filler, width, device=device, requires_grad=True)
    with mixed(device):
        states, finals = gru(layers, vectors, tokens, torch.tensor(lengths + [0] * filler, device=device), initial)

    tops, lasts = [], []
    for number, own in enumerate(tokens[: sum(lengths)].split(lengths)):
        lower, lower_last = layers[0](vectors[own], initial[0, number, None])
        upper, upper_last = layers[1](lower, initial[1, number, None])
        tops.append(upper)
        lasts.append(torch.cat([lower_last, upper_last], 1))
    expected = torch.cat([*tops, torch.zeros(filler, width, device=device)]), torch.cat(lasts)
    leaves, upstream = [vectors, initial, *(p for layer in layers for p in layer.parameters())], None
    results = []
    for outputs in ((states.float(), finals[: len(lengths)]), expected):
        upstream = upstream or [torch.randn_like(part) for part in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, upstream)])
    assert_near(*results, device)


@pytest.mark.parametrize(("width", "lengths", "filler"), [(5, [1], 0), (24, [3, 1, 4], 2), (16, [2, 1] * 9, 15)])
def test_the_gru_equals_torchs(device, form, width, lengths, filler):
    check_gru(device, width, lengths, filler)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "sequences"), [(128, 320), (160, 32), (512, 128)])
def test_the_triton_gru_at_real_sizes(width, sequences):
    with using("triton"), without_tf32(device := torch.device("cuda", 0)):
        check_gru(device, width, [1 + n * 7 % 40 for n in range(sequences)], 8)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=6), st.integers(0, 2))
def test_the_cpus_gru_on_any_lengths(lengths, filler):
    check_gru(torch.device("cpu"), 5, lengths, filler)


def check_loss(device, words, scale=1):
    torch.manual_seed(0)
    inputs = [scale * torch.randn(20, 8), torch.randn(words, 8), torch.randn(words)]
    inputs = [tensor.to(device).requires_grad_() for tensor in inputs]
    targets, upstream = torch.tensor([0, 255, 256, words - 1] * 5, device=device), torch.randn(20, device=device)
    with mixed(device):
        tuned = target_log_probs(*inputs, targets)
        target_log_probs(2 * inputs[0], *inputs[1:], targets)  # it must not disturb a buffer in use
    plain = -cross_entropy(linear(*inputs), targets, reduction="none")
    assert_near(*([values, *torch.autograd.grad(values, inputs, upstream)] for values in (tuned, plain)), device)


@pytest.mark.parametrize("words", [700, 8_300])
def test_the_loss_equals_cross_entropy(device, form, words):
    check_loss(device, words)


@pytest.mark.parametrize("kept", [0, 20 * 256, 1 << 20])
@pytest.mark.parametrize("scale", [1, 30])
def test_the_cpus_loss_in_small_tiles(monkeypatch, kept, scale):
    monkeypatch.setattr(loss_cpu, "TILE_ELEMENTS", 1)
    monkeypatch.setattr(loss_cpu, "KEPT_ELEMENTS", kept)
    check_loss(torch.device("cpu"), 700, scale)


def test_bags_sum_their_words_rows(device, form):
    table, tokens = torch.randn(4, 3, device=device), torch.tensor([1, 1, 2, 3, 0, 2, 0, 0], device=device)
    with mixed(device):
        sums = bags_of_words(tokens, torch.tensor([[3, 0], [1, 2], [0, 0]], device=device), 4)(table)
    none = 0 * table[0]
    expected = torch.stack([2 * table[1] + table[2], none, table[3], table[0] + table[2], none, none])
    assert_near([sums], [expected.view(3, 2, 3)], device)


def scored(device, dtype, hypotheses, words, shift=0):
    """A step's scores, and what they should be: log-probabilities, and those with the rules applied."""
    weight, bias, hidden = (torch.randn(n, device=device) / 2 for n in ((words, 12), (words,), (2, hypotheses, 12)))
    kinds = torch.nn.functional.pad(2 ** torch.randint(3, (words,)), (0, -words % BLOCK)).to(device, torch.int16)
    allowed = torch.randint(1, 8, (2, hypotheses)).to(device, torch.int16)
    scores = Scorer(OutputLayer(weight, bias + shift, kinds, dtype))(hidden, allowed, None, None)
    expected = linear(hidden, weight, bias).log_softmax(2)
    return scores, expected, expected.masked_fill(kinds[:words] & allowed[..., None] == 0, -torch.inf)


@pytest.mark.parametrize(
    ("dtype", "shift", "tolerance"),
    [*((torch.float32, n, 1e-4) for n in (-200, 0, 200)), (torch.bfloat16, 0, 0.06), (torch.float16, 0, 0.01)],
)
def test_a_searchs_scores_equal_log_softmax(monkeypatch, device, form, dtype, shift, tolerance):
    monkeypatch.setattr(loss_cpu, "TILE_ELEMENTS", 1)
    torch.manual_seed(0)
    scores, expected, permitted = scored(device, dtype, 3, 4_200, shift)
    ours = (scores.permitted() + scores.offsets[..., None])[..., :4_200], scores.specials[..., EOS] + scores.offsets
    torch.testing.assert_close(ours, (permitted, expected[..., EOS]), atol=tolerance, rtol=0)


@pytest.mark.parametrize(("hypotheses", "words", "k"), [(1, 100, 1), (4, 600, 40), (2, 129, 7), (3, 300, 12)])
def test_block_maxima_find_the_flat_top(device, form, hypotheses, words, k):
    torch.manual_seed(k)
    (scores, _, permitted), so_far = scored(device, torch.float32, hypotheses, words), torch.randn(2, hypotheses)
    sums, parents, chosen = scores.best(so_far.to(device), k)
    expected = (permitted + so_far.to(device)[..., None]).flatten(1).topk(k)
    torch.testing.assert_close((sums, parents * words + chosen), tuple(expected))


def test_a_layer_of_columns_takes_its_inputs_for_logits(device, form):
    torch.manual_seed(0)
    logits, columns, bias = (one.to(device) for one in (torch.randn(2, 3, 90), torch.randperm(90), torch.randn(90)))
    kinds, allowed = (torch.ones(size, dtype=torch.int16, device=device) for size in (BLOCK, (2, 3)))
    scores = Scorer(OutputLayer(columns, bias, kinds, torch.float32))(logits, allowed, None, None)
    found = (scores.permitted() + scores.offsets[..., None])[..., :90]
    torch.testing.assert_close(found, (logits[..., columns] + bias).log_softmax(2))


def test_each_triton_kernel_is_launched_with_its_tensors_device_as_the_current_one(monkeypatch, interpreter):
    from kgdist.kernels import gru_triton, logits_triton, loss_triton

    current, launches = [], {}

    @contextlib.contextmanager
    def device_of(tensor):
        current.append(tensor.device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    kernels = {"_forward": gru_triton, "_backward": gru_triton, "_summarise": logits_triton}
    for name, module in (kernels | {"_log_prob_and_gradient": loss_triton}).items():
        monkeypatch.setattr(module, name, kernel := MagicMock())
        kernel[0].side_effect = lambda first, *_, name=name, **__: launches.update({name: current == [first.device]})
    with using("triton"):
        one = torch.ones(1, dtype=torch.int64)
        states, _ = gru([torch.nn.GRU(4, 4)], torch.ones(2, 4), one, one, [torch.zeros(1, 4)])
        target_log_probs(states, torch.ones(2, 4), torch.ones(2), one).sum().backward()
        scored(torch.device("cpu"), torch.float32, 1, 100)
    assert list(launches.values()) == [True] * 4


def test_tf32_stays_off_until_the_last_thread_has_left(request):
    flags, gpu = (torch.backends.cudnn, torch.backends.cuda.matmul), torch.device("cuda")
    for own in flags:
        request.addfinalizer(functools.partial(setattr, own, "allow_tf32", own.allow_tf32))
        own.allow_tf32 = True
    entered, may_leave = threading.Event(), threading.Event()

    def search():
        with without_tf32(gpu):
            entered.set()
            may_leave.wait(10)

    (other := threading.Thread(target=search)).start()
    entered.wait(10)
    with without_tf32(gpu):
        may_leave.set()
        other.join()
        assert not any(own.allow_tf32 for own in flags)
    assert all(own.allow_tf32 for own in flags)
