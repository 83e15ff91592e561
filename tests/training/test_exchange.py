"""Gradients added over ranks while the backward pass goes on."""

import sys

from tests.helpers import finish, start_ranks

PROGRAM = """if True:
    import torch
    from kgdist.cluster.group import join
    from kgdist.training.engines import exchange, protocol

    group, events, start = join(60, "cpu"), [], exchange.start_adding
    rank, weights = group.me.rank, torch.nn.ParameterList(torch.ones(size) for size in (1, 1, 1, 1 << 18))
    settings = {"train_micro_batch_size_per_gpu": 1}
    protocol._initialise(weights, torch.optim.SGD(weights), settings, group)
    exchange._BUCKET_ELEMENTS = 1
    exchange.start_adding = lambda *given: events.append("sent") or start(*given)
    first = weights[0] * (rank + 1)
    first.register_hook(lambda _: events.append("first layer"))
    with exchange.adding_during_backward(list(weights), torch.float32):
        ((first * weights[1] if rank else first) * weights[2] * weights[3]).mean().backward()
    print([round(float(weight.grad.sum()), 3) for weight in weights], events[0])"""


def test_the_last_layers_travel_before_the_first_have_gradients_even_if_ranks_use_different_layers():
    for output in finish(start_ranks(2, program=[sys.executable, "-c", PROGRAM])):
        assert "[3.0, 2.0, 3.0, 3.0] sent" in output
