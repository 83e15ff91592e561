"""Several ranks, in real processes, under each launcher."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch

from kgdist.data.dataset import Dataset, StoredFile
from kgdist.data.shards import read_block, write_shard
from kgdist.files import checksum, write_json
from kgdist.models.export import load_export
from tests.helpers import (
    BIN,
    KGDIST,
    ROOT,
    TINY,
    finish,
    free_port,
    losses,
    prepared,
    read_rows,
    run,
    sets,
    start_ranks,
    trained,
)


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """Most rows have no facts, so a rank's share often has none. One shard a corpus; dev has 7 rows and 1."""
    facts = [{"entity": "e", "text": f"tip w{n}"} for n in range(3)]
    rows = [
        {
            "context": f"q{n % 5} w{n % 7} w{n % 3}",
            "response": f"w{n % 11} " * (1 + n % 4),
            "entities": ["e"] * (n % 5 == 0),
        }
        for n in range(72)
    ]
    general = [{"context": f"w{n % 11} q{n % 5}", "response": f"w{n % 7}"} for n in range(58)]
    return prepared(
        tmp_path_factory.mktemp("sparse"),
        {"holdout.rows": 1},
        general=general,
        train=rows[:58],
        dev=rows[58:65],
        test=rows[65:],
        facts=facts,
    )


def assert_same_run(run_folder, expected):
    assert losses(run_folder) == pytest.approx(losses(expected), abs=1e-4)
    ours, theirs = (read_rows(folder / "validation.jsonl") for folder in (run_folder, expected))
    assert [row["tokens"] for row in ours] == [row["tokens"] for row in theirs]
    assert [row["loss"] for row in ours] == pytest.approx([row["loss"] for row in theirs], abs=1e-4)
    torch.testing.assert_close(
        *(load_export(folder).model.state_dict() for folder in (run_folder, expected)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, {}),
        pytest.param(3, {"variant": "mtask-rf", "train.batch_size": 40}, marks=pytest.mark.slow),
        (
            2,
            {
                "train.optimizer": "sgd",
                "train.learning_rate": 1.0,
                "train.clip_norm": 0.1,
                "train.accumulation": 2,
                "train.softmax_samples": 5,
            },
        ),
        (3, {"model.copy": True, "train.batch_size": 7, "train.epsilon": 1e-5}),
    ],
)
def test_any_number_of_ranks_gives_the_one_process_run(sparse, tmp_path, ranks, settings):
    assert sparse.manifest.held_out["general/dev"] == 1
    trained(sparse, tmp_path / "one", settings)
    finish(start_ranks(ranks, "train", "--data", sparse.folder, "--out", tmp_path / "many", *sets(TINY, settings)))
    assert_same_run(tmp_path / "many", tmp_path / "one")


@pytest.mark.slow
def test_shards_of_50_7_and_1_examples_feed_three_ranks(sparse, tmp_path):
    data = Dataset(shutil.copytree(sparse.folder, tmp_path / "data"))
    examples = read_block(data.shards("grounded")[0], data.blocks("grounded")[0])
    names = data.manifest.shards["grounded"] = [f"grounded/{number}.tar" for number in range(3)]
    shares = enumerate(np.split(np.arange(58), [50, 57]))
    index = [write_shard(data.folder / names[number], number, [examples.take(share)]) for number, share in shares]
    np.save(data.folder / "grounded/blocks.npy", np.concatenate(index))
    for name in (*names, "grounded/blocks.npy"):
        data.manifest.files[name] = StoredFile((data.folder / name).stat().st_size, checksum(data.folder / name))
    write_json(data.folder / "manifest.json", data.manifest)
    trained(data, tmp_path / "one")
    finish(start_ranks(3, "train", "--data", data.folder, "--out", tmp_path / "three", *sets(TINY)))
    assert_same_run(tmp_path / "three", tmp_path / "one")


@pytest.mark.parametrize(
    "launcher",
    ["deepspeed", pytest.param("torchrun", marks=pytest.mark.slow), pytest.param("mpiexec", marks=pytest.mark.slow)],
)
def test_each_launcher(sparse, tmp_path, launcher):
    command = {
        "deepspeed": [BIN / "deepspeed", "--num_gpus", 2, "--master_port", free_port(), ROOT / "kgdist/train.py"],
        "torchrun": [BIN / "torchrun", "--nproc-per-node", 2, "--master-port", free_port(), ROOT / "kgdist/train.py"],
        "mpiexec": [ROOT / "launch/mpiexec.sh", 2],
    }[launcher]
    trained(sparse, tmp_path / "one")
    done = run(*command, "--data", sparse.folder, "--out", tmp_path / "two", *sets(TINY))
    assert "rank 1 of 2" in done.stderr
    assert_same_run(tmp_path / "two", tmp_path / "one")


def test_bare_train_py_uses_the_toy_corpus_and_says_so(tmp_path):
    assert "synthetic" in run(sys.executable, ROOT / "kgdist/train.py", "--set", "train.steps=3", cwd=tmp_path).stderr
    assert load_export(tmp_path / "runs/toy").card.variant == "mtask-r"


def test_saved_on_two_ranks_it_continues_on_one_and_on_three(sparse, tmp_path):
    arguments = ["train", "--data", sparse.folder, *sets(TINY)]
    trained(sparse, tmp_path / "unbroken")
    finish(start_ranks(2, *arguments, "--out", tmp_path / "one", "--set", "train.steps=6"))
    shutil.copytree(tmp_path / "one", tmp_path / "three")
    trained(sparse, tmp_path / "one")
    finish(start_ranks(3, *arguments, "--out", tmp_path / "three", "--stage-to", tmp_path / "local"))
    for name in ("one", "three"):
        assert_same_run(tmp_path / name, tmp_path / "unbroken")
    assert len(list(tmp_path.glob("local/*/*/*.tar"))) == 2


def test_a_nan_on_one_rank_makes_all_skip_the_step(sparse, tmp_path):
    program = """if True:
        import itertools, os
        from kgdist.cli.main import main
        from kgdist.models.recurrent.memory.network import MemoryModel as Model
        forward, calls = Model.forward, itertools.count(1)
        if os.environ["RANK"] == "1":
            Model.forward = lambda *given: forward(*given) * (float("nan") if next(calls) == 4 else 1)
        main()"""
    finish(
        start_ranks(
            2, "train", "--data", sparse.folder, "--out", tmp_path, *sets(TINY), program=[sys.executable, "-c", program]
        )
    )
    assert [step for step, loss in enumerate(losses(tmp_path), 1) if loss is None] == [4]


def test_gradients_can_travel_in_half_precision(sparse, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"communication_data_type": "bf16"}))
    arguments = ["--data", sparse.folder, "--out", tmp_path / "two", "--deepspeed_config", tmp_path / "ds.json"]
    finish(start_ranks(2, "train", *arguments, *sets(TINY)))
    trained(sparse, tmp_path / "one")
    norms = [read_rows(tmp_path / name / "metrics.jsonl")[0]["gradient_norm"] for name in ("one", "two")]
    assert 1e-6 < abs(norms[0] / norms[1] - 1) < 1e-2
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-3)


def test_doctor(sparse, tmp_path):
    output = finish(start_ranks(2, "doctor", "--data", sparse.folder, "--out", tmp_path / "run", "--json"))[0]
    findings = {finding["check"]: finding for finding in json.loads(output.splitlines()[-1])["findings"]}
    assert [finding["ok"] for finding in findings.values()] == [True] * 8
    assert "rank 1 of 2" in findings["ranks"]["detail"]
    assert "ms over" in findings["all-reduce"]["detail"]
    assert "kgdist prepare" in run(*KGDIST, "doctor", "--data", tmp_path / "nothing", ok=False).stdout
