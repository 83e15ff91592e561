"""Whether a job may take the tuned path: it must agree with the plain one on each stream's first batch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from kgdist.cluster.group import Group
from kgdist.errors import KgdistError, first_line
from kgdist.kernels.forms import without_tf32
from kgdist.models.batch import to_device
from kgdist.models.protocol import Model
from kgdist.training.batches.sampler import BatchSampler
from kgdist.training.engines.deepspeed_config import DeepSpeedFile
from kgdist.training.engines.optimizer import RowOptimizer
from kgdist.training.engines.recurrent.capacities import Capacities
from kgdist.training.engines.recurrent.gradients import Gradient, Gradients, compute_gradients
from kgdist.training.engines.recurrent.paths import PlainPath, StepPath, TunedPath

# Rounding to bf16 moves a new model's gradients by up to 6%. A wrong kernel moves some of them by their whole size.
_LOSS_TOLERANCE, _OWN_TOLERANCE, _OVERALL_TOLERANCE = 0.02, 0.25, 0.02
_LOSS_SCALE = 2.0**10  # fp16 neither overflows nor underflows at it


@contextmanager
def _without_dropout(model: Model) -> Iterator[None]:
    """Not `eval`, under which cuDNN has no backward pass."""
    dropouts = nn.ModuleList(module for module in model.modules() if isinstance(module, nn.Dropout)).eval()
    try:
        yield
    finally:
        dropouts.train()


def _error(got: Gradient, expected: Gradient) -> Tensor:
    """The two differ only in filler rows at the end, which must be zero."""
    real, filler = got.values.split([len(expected.values), len(got.values) - len(expected.values)])
    return (real - expected.values).norm() + filler.norm()


def disagreement(got: Gradients, expected: Gradients) -> str:
    if not abs(got.loss - expected.loss) <= _LOSS_TOLERANCE * expected.loss:
        return f"its loss is {float(got.loss):.4g}, and the plain step's {float(expected.loss):.4g}"
    overall = torch.stack([tensor.norm() for tensor in expected.tensors]).norm()
    for name, gradient in expected.by_name.items():
        error, size = _error(got.by_name[name], gradient), gradient.values.norm()
        if not error <= _OWN_TOLERANCE * size + _OVERALL_TOLERANCE * overall:
            return f"its gradient of {name} is {float(error / size):.0%} off the plain step's"
    return ""


def _problem(path: TunedPath, sampler: BatchSampler) -> str:
    model = sampler.model
    loss_scale = torch.tensor(_LOSS_SCALE, device=model.device)
    for stream in sampler.streams:
        step = sampler.step(stream, 0, 1, longest_first=True)
        try:
            with _without_dropout(model), without_tf32(model.device):
                share = to_device(step.shares[0], model.device)
                expected = compute_gradients(model, share, torch.float32, loss_scale)
                got, _memory = path.rehearse(path.prepare(step)[0], loss_scale)
                if found := disagreement(got, expected):
                    return f"the tuned step is wrong on {stream.mix.stream}: {found}"
        except KgdistError:
            raise
        except Exception as error:  # whatever Triton, its compiler, the driver or a capture may raise
            return f"the tuned step does not run here: {first_line(error)}"
    return ""


def choose_path(
    sampler: BatchSampler, optimizer: RowOptimizer, dtype: torch.dtype, group: Group, users: DeepSpeedFile
) -> tuple[StepPath, str]:
    """The path that all ranks take, and what to tell the user. The model is new, so a resume chooses alike."""
    plain, asked, on_gpu = (
        PlainPath(sampler.model, optimizer, dtype),
        sampler.config.cuda_graphs,
        group.device.type == "cuda",
    )
    if asked is None and not on_gpu:
        return plain, "the CPU path"
    if not sampler.model.has_fixed_shapes:
        return plain, "the plain path, since this model's batches have no fixed shapes"
    if asked is False:
        return plain, "the plain path, as train.cuda_graphs=false asks"
    if on_gpu and dtype == torch.float32:
        return plain, "the plain path, since the tuned one needs bf16 or fp16"
    if users.needs_plain_path:
        return plain, f"the plain path, since {users.needs_plain_path}"
    tuned = TunedPath(sampler.model, optimizer, dtype, Capacities(sampler))
    problem = _problem(tuned, sampler)
    if on_gpu:
        torch.cuda.empty_cache()
    if problems := list(filter(None, group.gather(problem and f"on {group.me}, {problem}"))):
        return plain, f"the plain path, which is slower: {problems[0]}"
    return tuned, "the tuned path: fixed shapes" + (
        ", CUDA graphs and Triton kernels" if on_gpu else ", without graphs"
    )
