"""The batch scripts on a real SLURM of two nodes, on loopback."""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.helpers import (
    ROOT,
    TINY,
    free_port,
    kgdist,
    logged_steps,
    losses,
    read_rows,
    run,
    sets,
    start_ranks,
    wait_until,
)
from tests.helpers import finish as finish_ranks

TWO_NODES = ["--nodes=2", "--ntasks-per-node=1"]


@pytest.fixture(scope="module")
def slurm():
    if not all(
        shutil.which(tool, path=f"{os.environ['PATH']}:/usr/sbin")
        for tool in ("slurmctld", "slurmd", "munged", "sbatch")
    ):
        (pytest.fail if os.environ.get("KGDIST_REQUIRE_SLURM") else pytest.skip)(
            "SLURM is not installed (slurmctld slurmd slurm-client munge)"
        )
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        env = {"SLURM_CONF": f"{folder}/slurm.conf", "SLURM_LOCAL_PORT": str(10_000 + free_port() % 9_000)}
        env |= {"KGDIST_PYTHON": sys.executable, "KGDIST_HOME": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
        env |= {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}  # MPI on loopback too
        run(ROOT / "slurm/local-cluster.sh", "up", folder, env=env)
        try:
            yield lambda *command, **options: run(*command, env=env, **options).stdout.strip()
        finally:
            run(ROOT / "slurm/local-cluster.sh", "down", folder, env=env)


def outcome(slurm, job):
    wait_until(lambda: not slurm("squeue", "-h"), 300, pause=0.5)
    return dict(field.partition("=")[::2] for field in slurm("scontrol", "show", "job", job).split())


def submit(slurm, folder, script, flags, *arguments):
    return slurm("sbatch", "--parsable", *flags, ROOT / "slurm" / script, *arguments, cwd=folder)


def test_the_pipeline_goes_from_raw_files_to_the_tables_on_two_nodes(slurm, corpus, toy, tmp_path):
    out = tmp_path / "an experiment"
    inputs = [word for name, paths in corpus.items() for word in (f"--{name}", *paths)]
    own = sets({"train.steps": 10, "experiment.systems": ["mtask", "mtask-r"], "decode.part_size": 16})
    jobs = slurm(
        ROOT / "slurm/pipeline.sh",
        *TWO_NODES,
        "--gpus-per-node=1",
        "--",
        *inputs,
        "--out",
        out,
        "--config",
        "demo",
        *own,
        cwd=tmp_path,
    )
    state = outcome(slurm, jobs.split()[-1])["JobState"]
    logs = {path.name.partition("-")[0]: path.read_text() for path in (out / "logs").iterdir()}
    assert state == "COMPLETED", logs
    for stage in ("train", "generate"):
        assert set(re.findall(r"rank \d of \d on \w+", logs[stage])) == {"rank 0 of 2 on n1", "rank 1 of 2 on n2"}
    assert json.loads((out / "data/manifest.json").read_text())["fingerprint"] == toy.manifest.fingerprint
    assert "MTASK-R" in (out / "tables.md").read_text()

    alone = tmp_path / "alone.jsonl"
    kgdist(
        "generate",
        "--model",
        out / "runs/mtask-r",
        "--reverse",
        out / "runs/reverse",
        "--data",
        toy.folder,
        "--out",
        alone,
        "--config",
        "demo",
        *own,
    )
    assert read_rows(alone) == read_rows(out / "nbest/mtask-r.test.jsonl")


def test_an_array_shares_the_parts(slurm, toy, models, tmp_path):
    arguments = [
        "--model",
        models("mtask"),
        "--data",
        toy.folder,
        *sets({"decode.beam_size": 3, "decode.part_size": 8}),
    ]
    outcome(slurm, submit(slurm, tmp_path, "generate.sh", ["--array=1-5:2"], *arguments, "--out", "nbest.jsonl"))
    assert sorted(re.search(r"(\d+) of 10 parts", log.read_text())[1] for log in tmp_path.glob("slurm-*.out")) == [
        "3",
        "3",
        "4",
    ]
    assert [row["id"] for row in read_rows(tmp_path / "nbest.jsonl")[1:]] == [
        row.id for row in toy.rows("grounded", "test")
    ]


def test_a_signalled_job_is_requeued_and_a_cancelled_one_is_not(slurm, toy, tmp_path):
    arguments = [
        "--data",
        toy.folder,
        *sets(TINY, {"train.steps": 200, "train.validate_every": 100, "model.dropout": 0.1}),
    ]
    jobs = {
        name: submit(slurm, tmp_path, "train.sh", TWO_NODES, *arguments, "--out", name)
        for name in ("signalled", "cancelled")
    }
    pending = {"signalled": ["--signal=USR1"], "cancelled": []}
    while pending:  # the two jobs share both nodes, and so must not share a port
        name = wait_until(lambda: next((name for name in pending if logged_steps(tmp_path / name) > 3), None))
        slurm("scancel", *pending.pop(name), jobs[name])
    finish_ranks(start_ranks(2, "train", *arguments, "--out", tmp_path / "unbroken"))
    ends = {name: outcome(slurm, job) for name, job in jobs.items()}
    assert [(end["JobState"], end["Restarts"]) for end in ends.values()] == [("COMPLETED", "1"), ("CANCELLED", "0")]
    assert "resuming from step" in Path(ends["signalled"]["StdOut"]).read_text()
    assert losses(tmp_path / "signalled") == losses(tmp_path / "unbroken")


def test_tasks_that_mpi_does_not_join_are_refused(slurm, corpus, tmp_path):
    command = [sys.executable, "-m", "kgdist", "prepare", "--general", *corpus["general"], "--out", tmp_path / "data"]
    slurm("srun", "--ntasks=2", f"--output={tmp_path}/log", *command, ok=False)
    assert "--mpi=pmi2" in (tmp_path / "log").read_text()
