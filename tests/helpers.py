"""Small corpora, and kgdist in real processes."""

import functools
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from kgdist.config import ModelConfig
from kgdist.data.examples import Examples, Ragged
from kgdist.preparing.prepare import prepare
from kgdist.settings import build_config

# The card is hidden from the tests of what is promised on a CPU. Those that need one run apart, with this variable.
ON_GPU = os.environ.get("KGDIST_TEST_GPU") == "1"
os.environ |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if ON_GPU else {"CUDA_VISIBLE_DEVICES": ""}

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
KGDIST = [sys.executable, "-m", "kgdist"]
ENV = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
TINY = {
    "model.hidden_size": 16,
    "train.batch_size": 12,
    "train.steps": 12,
    "train.log_every": 1,
    "train.validate_every": 6,
}


def lacks(what):
    """Skip a test that needs something which this machine has not. In CI it fails."""
    (pytest.fail if os.environ.get("KGDIST_REQUIRE_ALL") else pytest.skip)(f"for want of {what}")


def tool(name):
    """A program that .ci/run takes from conda-forge."""
    path = ROOT / ".venv-tools/bin" / name
    return path if path.exists() else lacks(f"{name}, which .ci/run installs")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def prepared(folder, settings=(), **inputs):
    """Each input is a list of rows, or a file."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {
        name: [str(rows if isinstance(rows, Path) else write_rows(folder / f"{name}.jsonl", rows))]
        for name, rows in inputs.items()
    }
    defaults = {"tokenizer.type": "word", "prepare.workers": 1, "paths": paths | {"out": str(folder / "data")}}
    return prepare(build_config(defaults, dict(settings)))


def numbered(count, start=0, **fields):
    return [{"context": [f"ask n{n}"], "response": f"say n{n}", **fields} for n in range(start, start + count)]


def sets(*layers):
    merged = {key: value for layer in layers for key, value in layer.items()}
    return [word for key, value in merged.items() for word in ("--set", f"{key}={json.dumps(value)}")]


def run(*command, ok=True, env=(), **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=400, env=ENV | dict(env), **options
    )
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    return done


def kgdist(*arguments, **options):
    return run(*KGDIST, *arguments, **options)


def refused(*arguments, **options):
    """The message of a command that must fail cleanly."""
    done = kgdist(*arguments, ok=False, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done.stderr


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_ranks(size, *arguments, program=KGDIST):
    """One process for each rank, with the variables that a launcher would set."""
    shared = ENV | {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = list(map(str, [*program, *arguments]))
    environments = (shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size))
    return [
        subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for env in environments
    ]


def finish(processes, status=0):
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [status] * len(processes), "\n".join(outputs)
    assert "Traceback" not in "".join(outputs), "\n".join(outputs)
    return outputs


def wait_until(condition, seconds=120, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return result


def logged_steps(run_folder):
    path = run_folder / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def losses(run_folder):
    rows = read_rows(run_folder / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    return [row["loss"] for row in rows]


def trained(data, out, *layers):
    from kgdist.training.trainer import train

    return train(build_config(TINY, {"paths.data": str(data.folder), "paths.out": str(out)}, *layers))


def random_examples(seed, count=7, vocabulary=40, facts=True, lowest=5):
    random = np.random.default_rng(seed)

    def sequences(number, shortest):
        lengths = random.integers(shortest, 9, number).astype(np.int32)
        return Ragged(random.integers(lowest, vocabulary, lengths.sum()).astype(np.uint16), lengths)

    counts = (random.permutation(count) % 4 * facts).astype(np.int32)  # some examples have none
    return Examples(sequences(count, 0), sequences(count, 0), sequences(counts.sum(), 1), counts)


def random_model(seed=0, vocabulary=40, **sizes):
    import torch

    from kgdist.models.families import build_model

    model = build_model(
        ModelConfig(**{"hidden_size": 12, "embedding_size": 10} | sizes), range(vocabulary), reads_facts=True
    )
    model.initialise(seed)
    torch.manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)  # biases too
    return model


def gradients_of(model, batch, dtype=None):
    import torch

    from kgdist.training.engines.recurrent.gradients import compute_gradients
    from kgdist.training.engines.recurrent.layout import MicroBatch

    share = MicroBatch(batch, (batch.targets != 0).sum())
    return compute_gradients(model, share, dtype or torch.float32, torch.ones((), device=model.device))


def whole_gradients(model, gradients):
    """By name, each in its parameter's shape."""
    return {
        name: own.values
        if own.rows is None
        else (0 * model.get_parameter(name).detach()).index_add(0, own.rows, own.values)
        for name, own in gradients.by_name.items()
    }


@functools.cache
def _cannot_fetch(name):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(
            name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"], ignore_patterns="*/*"
        )
    except Exception as error:
        return f"a network, from which to fetch {name} ({type(error).__name__})"
    return ""


def from_hub(*names):
    """The name of the first of these pretrained models that can be had, once it is on this machine."""
    return next((name for name in names if not _cannot_fetch(name)), None) or lacks(_cannot_fetch(names[0]))
