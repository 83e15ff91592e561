"""Whether a job may take the tuned path: it must agree with the plain one on each stream's first batch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from kgdist.cluster.group import Group
from kgdist.config import TrainConfig
from kgdist.errors import KgdistError, first_line
from kgdist.kernels.forms import without_tf32
from kgdist.models.batch import map_tensors, to_device
from kgdist.models.recurrent.network import RecurrentModel
from kgdist.training.batches.sampler import BatchSampler, Step
from kgdist.training.engines.deepspeed_config import DeepSpeedFile
from kgdist.training.engines.optimizer import LossScale
from kgdist.training.engines.recurrent.capacities import Capacities
from kgdist.training.engines.recurrent.gradients import Gradient, Gradients, compute_gradients
from kgdist.training.engines.recurrent.layout import lay_out
from kgdist.training.engines.recurrent.lazy_adam import RowOptimizer
from kgdist.training.engines.recurrent.paths import PlainPath, TunedPath

# Rounding to bf16 moves a new model's gradients by up to 6%. A wrong kernel moves some of them by their whole size.
_LOSS_TOLERANCE, _OWN_TOLERANCE, _OVERALL_TOLERANCE = 0.02, 0.25, 0.02
_MOVE_TOLERANCE = 1e-3  # at a rate of 1, at which Adam's first step moves a weight by 1
_LOSS_SCALE = 2.0**10  # fp16 neither overflows nor underflows at it


@contextmanager
def _without_dropout(model: RecurrentModel) -> Iterator[None]:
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


def _on_copies(
    model: RecurrentModel, config: TrainConfig, dtype: torch.dtype
) -> tuple[RowOptimizer, dict[str, Tensor]]:
    """An optimizer that moves copies of the weights, and those."""
    loss_scale = LossScale(dtype == torch.float16, model.device)
    loss_scale.value.fill_(_LOSS_SCALE)
    weights = {name: weight.detach().clone() for name, weight in model.trained_parameters().items()}
    return RowOptimizer(weights, replace(config, learning_rate=1.0), loss_scale), weights


def _dry_run(model: RecurrentModel, step: Step, capacities: Capacities, dtype: torch.dtype) -> str:
    """Capture and replay both halves of a step. Says how they differ from the plain ones, if they do."""
    (tuned, moved), (plain, expected) = (_on_copies(model, step.sampler.config, dtype) for _ in range(2))
    first = to_device(lay_out(model, step, longest_first=True)[0], model.device)
    exact = compute_gradients(model, first, torch.float32, plain.loss_scale.value)
    _buffer, program = TunedPath(model, tuned, dtype, capacities).build(capacities.pack(step)[0])
    if found := disagreement(gradients := program.compute(), exact):
        return found
    PlainPath(model, plain, dtype).update(map_tensors(lambda _, tensor: tensor.clone(), gradients))
    program.update(gradients)
    wrong = [name for name in moved if not torch.allclose(moved[name], expected[name], atol=_MOVE_TOLERANCE)]
    return f"its optimizer does not move {wrong[0]} as the plain step's does" if wrong else ""


def _problem(model: RecurrentModel, sampler: BatchSampler, capacities: Capacities, dtype: torch.dtype) -> str:
    for stream in sampler.streams:
        step = Step(sampler, stream, 0, 1)
        try:
            with _without_dropout(model), without_tf32(model.device):
                if found := _dry_run(model, step, capacities, dtype):
                    return f"the tuned step is wrong on {stream.mix.stream}: {found}"
        except KgdistError:
            raise
        except Exception as error:  # whatever Triton, its compiler, the driver or a capture may raise
            return f"the tuned step does not run here: {first_line(error)}"
    return ""


def choose_path(
    model: RecurrentModel,
    sampler: BatchSampler,
    optimizer: RowOptimizer,
    dtype: torch.dtype,
    group: Group,
    file: DeepSpeedFile,
) -> tuple[PlainPath, str]:
    """The path that all ranks take, and what to tell the user. The model is new, so a resume chooses alike."""
    plain, asked, on_gpu = PlainPath(model, optimizer, dtype), sampler.config.cuda_graphs, group.device.type == "cuda"
    if asked is None and not on_gpu:
        return plain, "the CPU path"
    if asked is False:
        return plain, "the plain path, as train.cuda_graphs=false asks"
    if on_gpu and dtype == torch.float32:
        return plain, "the plain path, since the tuned one needs bf16 or fp16"
    if file.needs_plain_path:
        return plain, f"the plain path, since {file.needs_plain_path}"
    problem = _problem(model, sampler, capacities := Capacities(model, sampler), dtype)
    if on_gpu:
        torch.cuda.empty_cache()
    if problems := list(filter(None, group.gather(problem and f"on {group.me}, {problem}"))):
        return plain, f"the plain path, which is slower: {problems[0]}"
    means = "CUDA graphs and Triton kernels" if on_gpu else "without graphs"
    return TunedPath(model, optimizer, dtype, capacities), f"the tuned path: fixed shapes, {means}"
