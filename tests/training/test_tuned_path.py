"""The tuned path, as far as a CPU can run it: all but the capture itself. tests/gpu/ has the rest."""

import itertools
import json
import sys
import threading
import weakref
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from benchmarks.textbook import Textbook
from kgdist.cluster.identity import Identity
from kgdist.kernels import tiling
from kgdist.models.batch import tensors_of
from kgdist.models.dropout import Dropout
from kgdist.models.export import load_export
from kgdist.models.storage import load_tensors
from kgdist.settings import build_config
from kgdist.training.batches.tasks import choose_variant, draw_tasks
from kgdist.training.engines import protocol as engine
from kgdist.training.engines.optimizer import LossScale
from kgdist.training.engines.recurrent import paths
from kgdist.training.engines.recurrent.capacities import Capacities
from kgdist.training.engines.recurrent.graphs import Program, Recorder
from kgdist.training.engines.recurrent.lazy_adam import RowOptimizer
from kgdist.training.engines.recurrent.paths import TunedPath
from kgdist.training.run import checkpoints
from kgdist.training.run.start import new_model
from tests.helpers import TINY, finish, kgdist, logged_steps, losses, prepared, sets, start_ranks, trained, wait_until

TUNED = {"train.cuda_graphs": True}
SHORT = {"train.steps": 2, "train.batch_size": 4, "model.layers": 1}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Enough words that a batch of 12 names few of them. Half of the rows have facts, up to twelve."""
    rows = [
        {"context": [f"a{n} b{n % 7}", f"c{n % 9} " * (1 + n % 4)], "response": f"d{n} " + "b1 " * (n % 5)}
        | {"facts": [f"d{n + k} c{k}" for k in range(n % 2 * (n % 13))]}
        for n in range(200)
    ]
    return prepared(tmp_path_factory.mktemp("wide"), {"knowledge.top_k": 12}, train=rows, general=rows[::2])


def model_and_sampler(data, *layers, rank=0, ranks=1):
    config = build_config(TINY, *layers)
    return new_model(config, data, choose_variant(config, data)[1], Identity(rank=rank, size=ranks))


@pytest.mark.parametrize(
    ("ranks", "batch", "passes"),
    [
        (1, 12, 1),
        (2, 12, 2),
        *(pytest.param(*one, marks=pytest.mark.slow) for one in ((1, 12, 2), (3, 13, 1), (3, 40, 1))),
    ],
)
def test_training_equals_the_textbook_models(wide, tmp_path, ranks, batch, passes):
    settings = {"train.optimizer": "adam", "train.epsilon": 1e-5, "train.clip_norm": 0.3, "train.learning_rate": 0.01}
    settings |= {"variant": "mtask-rf", "train.batch_size": batch, "train.accumulation": passes} | TUNED
    settings |= {"train.validate_every": 100}
    outputs = finish(start_ranks(ranks, "train", "--data", wide.folder, "--out", tmp_path, *sets(TINY, settings)))
    assert "steps take the tuned path" in outputs[0]

    (model, sampler), expected = model_and_sampler(wide, settings), []
    textbook = Textbook(model)
    optimizer = torch.optim.Adam(textbook.parameters(), 0.01, eps=1e-5)
    for entry, earlier in itertools.islice(draw_tasks([stream.mix for stream in sampler.streams], 0), 12):
        (loss := textbook(sampler.streams[entry].read(earlier * batch, batch))).backward()
        torch.nn.utils.clip_grad_norm_(textbook.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert losses(tmp_path) == pytest.approx(expected, abs=1e-4)
    torch.testing.assert_close(
        Textbook(load_export(tmp_path).model).state_dict(), textbook.state_dict(), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"model.copy": True, "train.softmax_samples": 9, "train.accumulation": 2}, 1e-4),
        ({"train.softmax_samples": 9, "train.accumulation": 3, "model.combine": "concat"}, 1e-4),
        ({"variant": "reverse", "train.precision": "fp16"}, 2e-3),
    ],
)
def test_it_gives_the_plain_paths_losses(wide, tmp_path, capsys, settings, tolerance):
    trained(wide, tmp_path / "plain", settings)
    trained(wide, tmp_path / "tuned", settings, TUNED)
    assert "steps take the tuned path" in capsys.readouterr().err
    assert losses(tmp_path / "tuned") == pytest.approx(losses(tmp_path / "plain"), abs=tolerance)


@pytest.mark.parametrize("copy", [False, True])
def test_so_it_does_with_the_triton_kernels(wide, tmp_path, capsys, interpreter, copy):
    settings = SHORT | {"model.copy": copy, "variant": "facts", "train.learning_rate": 0.05}
    trained(wide, tmp_path / "plain", settings)
    trained(wide, tmp_path / "tuned", settings, TUNED)
    assert "steps take the tuned path" in capsys.readouterr().err
    assert losses(tmp_path / "tuned") == pytest.approx(losses(tmp_path / "plain"), abs=1e-4)


def test_a_deterministic_run_with_dropout_resumes_bit_for_bit(wide, tmp_path):
    settings = TUNED | {"model.dropout": 0.3, "train.deterministic": True, "train.precision": "fp16"}
    trained(wide, tmp_path / "unbroken", settings)
    for steps in (6, 12):
        trained(wide, tmp_path / "broken", settings, {"train.steps": steps})
    assert losses(tmp_path / "broken") == losses(tmp_path / "unbroken")
    assert not torch.are_deterministic_algorithms_enabled()


def test_shapes_are_few_follow_from_the_step_alone_and_agree_between_ranks_where_they_must(wide):
    models, samplers = zip(*(model_and_sampler(wide, rank=rank, ranks=2) for rank in range(2)))
    capacities, seen = list(map(Capacities, models, samplers)), set()
    for steps in itertools.islice(zip(*(sampler.steps(0) for sampler in samplers)), 200):
        [first], [second] = (own.pack(step) for own, step in zip(capacities, steps))
        common = [[entry for entry in packed.shapes if "global_rows" in entry[0]] for packed in (first, second)]
        assert common[0] == common[1] != []
        seen.add(first.shapes)
    assert 2 <= len(seen) < 10
    [resumed] = Capacities(models[0], samplers[0]).pack(next(samplers[0].steps(199)))
    assert resumed.shapes == first.shapes
    torch.testing.assert_close(*(tensors_of(one.unpack(one.buffer)) for one in (resumed, first)), atol=0, rtol=0)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.made.append((str(function), tree_map_only(torch.Tensor, lambda tensor: tensor.shape, (args, kwargs))))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model.copy": True},
        {"model.copy": True, "train.softmax_samples": 9, "train.precision": "fp16", "train.weight_decay": 0.1},
        {"train.softmax_samples": 9, "train.accumulation": 2, "model.combine": "concat", "train.optimizer": "sgd"},
        {"train.batch_size": 40, "train.accumulation": 2, "train.optimizer": "adam"},
    ],
)
def test_a_step_makes_only_calls_that_a_graph_can_hold_and_the_same_ones_for_any_batch(
    wide, monkeypatch, interpreter, settings
):
    from kgdist.kernels import gru_triton, loss_triton

    # As on a GPU, where a launch is no torch call and dropout is one.
    for module, name in ((gru_triton, "_forward"), (gru_triton, "_backward"), (loss_triton, "_log_prob_and_gradient")):
        monkeypatch.setattr(module, name, MagicMock())
    monkeypatch.setattr(Dropout, "forward", lambda self, inputs: torch.native_dropout(inputs, self.p, True)[0])
    (model, sampler), fp16 = model_and_sampler(wide, settings, {"model.dropout": 0.1}), "train.precision" in settings
    optimizer = RowOptimizer(model.trained_parameters(), sampler.config, LossScale(fp16, torch.device("cpu")))
    path = TunedPath(model, optimizer, torch.float16 if fp16 else torch.bfloat16, Capacities(model, sampler))
    by_shape = {}
    for step in itertools.islice(sampler.steps(0), 8):
        packed = path.prepare(step)[0]
        path.compute(packed)
        with Calls() as calls:
            path.update(path.compute(packed))
        assert calls.made == by_shape.setdefault(packed.shapes, calls.made)
    assert 1 < len(by_shape) < 8
    lines = Path(__file__).with_name("captured-calls.txt").read_text().splitlines()
    assert {name for made in by_shape.values() for name, _ in made} <= {line.partition(" ")[0] for line in lines}


def fail(error):
    return MagicMock(side_effect=error)


@pytest.mark.parametrize("fault", ["build", "fit", "capture", "loss", "gradient", "update", "asked", "scheduler"])
def test_each_fallback_takes_the_plain_path_and_says_why(wide, tmp_path, monkeypatch, capsys, interpreter, fault):
    from kgdist.kernels import gru_triton, loss_triton

    settings, log_probs, product = TUNED, loss_triton.TargetLogProbs.apply, gru_triton.product_fp32
    if fault == "build":
        monkeypatch.setitem(sys.modules, "kgdist.kernels.gru_triton", None)
    elif fault == "fit":
        monkeypatch.setattr(gru_triton, "tiling_on", lambda _, width: tiling.choose_tiling(width, 1024, 80))
    elif fault == "capture":
        monkeypatch.setattr(Recorder, "record", fail(RuntimeError("operation not permitted when stream is capturing")))
    elif fault == "loss":
        monkeypatch.setattr(loss_triton.TargetLogProbs, "apply", lambda *given: log_probs(*given) - 1)
    elif fault == "gradient":
        monkeypatch.setattr(gru_triton, "product_fp32", lambda *given: -product(*given))
    elif fault == "update":
        monkeypatch.setattr(Recorder, "record", lambda _, program: Program(program.compute, lambda _: None))
    elif fault == "asked":
        settings = {"train.cuda_graphs": False}
    else:
        cycle = {"type": "OneCycle", "params": {"cycle_min_lr": 0.001, "cycle_max_lr": 0.001}}
        (tmp_path / "ds.json").write_text(json.dumps({"scheduler": cycle}))
        settings = TUNED | {"paths.deepspeed_config": str(tmp_path / "ds.json")}
    trained(wide, tmp_path / "fallen", SHORT, settings)
    [note] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("steps take the plain path")]
    causes = {"build": "gru_triton", "fit": "width 16 does not fit", "capture": "not permitted", "loss": "its loss is"}
    causes |= {"gradient": "weight_hh_l0 is 200% off", "asked": "cuda_graphs=false", "scheduler": "OneCycle"}
    causes["update"] = "its optimizer does not move"
    assert causes[fault] in note
    trained(wide, tmp_path / "plain", SHORT)
    assert losses(tmp_path / "fallen") == losses(tmp_path / "plain")


@pytest.mark.parametrize("part", ["warm_up", "record"])
def test_a_new_shape_that_runs_out_of_memory_in_mid_run_costs_only_the_graphs(
    wide, tmp_path, monkeypatch, capsys, part
):
    trained(wide, tmp_path / "plain")
    shapes, own = itertools.count(), getattr(Recorder, part)  # the check at the start has one for each of two streams
    out_of_memory = fail(torch.OutOfMemoryError("out of memory"))
    monkeypatch.setattr(Recorder, part, lambda *given: own(*given) if next(shapes) < 3 else out_of_memory())
    trained(wide, tmp_path / "tuned", TUNED)
    assert capsys.readouterr().err.count("going on without CUDA graphs") == 1
    assert losses(tmp_path / "tuned") == pytest.approx(losses(tmp_path / "plain"), abs=1e-4)


def test_an_old_shapes_graphs_are_freed_before_a_new_one_warms_up(wide, tmp_path, monkeypatch):
    programs, alive, warm_up = [], [], Recorder.warm_up

    def counting(recorder, program):
        alive.append(sum(earlier() is not None for earlier in programs))
        programs.append(weakref.ref(program))
        return warm_up(recorder, program)

    monkeypatch.setattr(paths, "_KEPT_PROGRAMS", 1)
    monkeypatch.setattr(Recorder, "warm_up", counting)
    trained(wide, tmp_path, TUNED)
    assert len(alive) > 3
    assert not any(alive)


@pytest.mark.slow
def test_one_ranks_trouble_puts_all_on_the_plain_path_and_doctor_says_so(wide, tmp_path):
    program = """if True:
        import os
        from kgdist.cli.main import main
        from kgdist.training.engines.recurrent.graphs import Recorder
        if os.environ["RANK"] == "1":
            Recorder.record = lambda *_: 1 / 0
        main()"""
    for command, verb in (("train", "take"), ("doctor", "will take")):
        arguments = [command, "--data", wide.folder, "--out", tmp_path, *sets(TINY, TUNED)]
        output = finish(start_ranks(2, *arguments, program=[sys.executable, "-c", program]))[0]
        assert f"steps {verb} the plain path, which is slower: on rank 1 of 2" in output
    assert len(losses(tmp_path)) == 12
    assert "steps will take the tuned path" in kgdist("doctor", *sets(TINY, TUNED)).stdout


def test_the_host_reads_a_step_only_once_the_next_has_begun(wide, tmp_path, monkeypatch):
    events, train_on, read = [], engine.Engine.train_on, engine.PendingOutcome.read
    monkeypatch.setattr(engine.Engine, "train_on", lambda *given: events.append("step") or train_on(*given))
    monkeypatch.setattr(engine.PendingOutcome, "read", lambda self: events.append("read") or read(self))
    trained(wide, tmp_path, TUNED, {"train.steps": 6, "train.validate_every": 3})
    assert events == ["step", "step", "read", "step", "read", "read"] * 2


def test_a_signal_that_is_read_late_still_saves_the_last_step_taken(wide, tmp_path):
    endless = sets(TINY, TUNED, {"train.steps": 10**6, "train.validate_every": 10**6})
    ranks = start_ranks(2, "train", "--data", wide.folder, "--out", tmp_path / "stopped", *endless)
    wait_until(lambda: logged_steps(tmp_path / "stopped") > 3)
    ranks[1].terminate()
    finish(ranks, 75)
    for name in ("stopped", "unbroken"):
        trained(wide, tmp_path / name, {"train.steps": len(losses(tmp_path / "stopped")) + 2 * (name == "stopped")})
    assert losses(tmp_path / "stopped") == pytest.approx(losses(tmp_path / "unbroken"), abs=1e-4)


def test_training_goes_on_while_a_checkpoint_is_written_and_that_holds_its_own_step(wide, tmp_path, monkeypatch):
    trained(wide, tmp_path / "short", {"train.steps": 6})
    save = checkpoints.save_tensors

    def slow(path, tensors, progress):
        if progress.step == 6:
            assert threading.current_thread() is not threading.main_thread()
            wait_until(lambda: logged_steps(tmp_path / "long") > 10, 20)
        save(path, tensors, progress)

    monkeypatch.setattr(checkpoints, "save_tensors", slow)
    trained(wide, tmp_path / "long")
    saved = (load_tensors(tmp_path / run / "checkpoints/step-000000006.safetensors") for run in ("short", "long"))
    torch.testing.assert_close(*(tensors for tensors, _, _ in saved), atol=0, rtol=0)
