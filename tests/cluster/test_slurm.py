"""The batch scripts on a real SLURM of two nodes."""

import contextlib
import json
import re
import shlex
from pathlib import Path

import psutil
import pytest

from tests.drill import gone
from tests.helpers import (
    BIN,
    ROOT,
    TINY,
    free_port,
    from_hub,
    kgdist,
    lacks,
    logged_steps,
    losses,
    read_rows,
    run,
    sets,
    start_ranks,
    tool,
    trained,
    wait_until,
)
from tests.helpers import finish as finish_ranks
from tests.pretrained.backbones import T5, prepared_for, tiny_backbone
from tests.synthesis.lamps import BY_WORDS, catalogue

TWO_NODES = ["--nodes=2", "--ntasks-per-node=1"]


@pytest.mark.slow
def test_the_pipeline_goes_from_raw_files_to_the_tables_on_two_nodes(slurm, corpus, toy, tmp_path):
    out = tmp_path / "an experiment"
    inputs = [word for name, paths in corpus.items() for word in (f"--{name}", *paths)]
    own = sets({"device": "cpu", "train.steps": 10, "experiment.systems": ["mtask", "mtask-r"], "decode.part_size": 16})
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
    state = slurm.outcome(jobs.split()[-1])["JobState"]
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


@pytest.mark.slow
def test_an_array_shares_the_parts(slurm, toy, models, tmp_path):
    arguments = [
        "--model",
        models("mtask"),
        "--data",
        toy.folder,
        *sets({"decode.beam_size": 3, "decode.part_size": 8}),
    ]
    slurm.outcome(slurm.submit(tmp_path, "generate.sh", ["--array=1-5:2"], *arguments, "--out", "nbest.jsonl"))
    assert sorted(re.search(r"(\d+) of 10 parts", log.read_text())[1] for log in tmp_path.glob("slurm-*.out")) == [
        "3",
        "3",
        "4",
    ]
    assert [row["id"] for row in read_rows(tmp_path / "nbest.jsonl")[1:]] == [
        row.id for row in toy.rows("grounded", "test")
    ]


@pytest.mark.slow
def test_an_array_synthesizes_the_rows_that_one_process_does(slurm, tmp_path):
    own = "--facts", catalogue(tmp_path / "lamps.md", 17), "--teacher", from_hub(T5), *BY_WORDS
    own += ("--set=synthesize.questions=1",)
    slurm.outcome(slurm.submit(tmp_path, "synthesize.sh", ["--array=0-1"], *own, "--out", "rows"))
    assert [log.read_text().count("1 of 2 parts") for log in tmp_path.glob("slurm-*.out")] == [1, 1]
    kgdist("synthesize", *own, "--out", tmp_path / "alone")
    assert (tmp_path / "rows").read_bytes() == (tmp_path / "alone").read_bytes()


@pytest.mark.slow
def test_zero_3_begins_under_deepspeed_and_goes_on_under_sbatch(slurm, corpus, tmp_path):
    backbone = tiny_backbone("llama", tmp_path / "backbone")
    data = prepared_for(backbone, corpus, tmp_path / "data")
    own = {"model.backbone": backbone, "variant": "facts", "train.steps": 4, "train.validation_rows": 3}
    own |= {"train.learning_rate": 0.01, "decode.check": False}
    arguments = ["--data", data.folder, "--out", tmp_path / "run", "--deepspeed_config", ROOT / "launch/zero3.json"]
    launcher = BIN / "deepspeed", "--num_gpus", 2, "--master_port", free_port(), ROOT / "kgdist/train.py"
    assert "ZeRO stage 3" in run(*launcher, *arguments, *sets(TINY, own, {"train.steps": 2})).stderr
    end = slurm.outcome(slurm.submit(tmp_path, "train.sh", TWO_NODES, *arguments, *sets(TINY, own)))
    assert end["JobState"] == "COMPLETED" and "resuming from step 2" in Path(end["StdOut"]).read_text()
    trained(data, tmp_path / "alone", own)
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "alone"), rel=1e-4)


LONGER = {"train.steps": 400, "train.validate_every": 200, "model.dropout": 0.1}


@pytest.fixture(scope="module")
def unbroken(toy, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    finish_ranks(start_ranks(2, "train", "--data", toy.folder, *sets(TINY, LONGER), "--out", out))
    return losses(out)


@pytest.mark.slow
def test_a_signalled_job_is_requeued_and_a_cancelled_one_is_not(slurm, toy, unbroken, tmp_path):
    arguments = ["--data", toy.folder, *sets(TINY, LONGER)]
    flags = [*TWO_NODES, "--export=KGDIST_HOME,KGDIST_PYTHON"]  # nothing else of the environment
    pending = {"signalled": ["--signal=USR1"], "cancelled": []}
    jobs = {name: slurm.submit(tmp_path, "train.sh", flags, *arguments, "--out", name) for name in pending}
    while pending:  # the two jobs share both nodes, and so must not share a port
        name = wait_until(lambda: next((name for name in pending if logged_steps(tmp_path / name) > 3), None))
        slurm("scancel", *pending.pop(name), jobs[name])
    ends = {name: slurm.outcome(job) for name, job in jobs.items()}
    assert [(end["JobState"], end["Restarts"]) for end in ends.values()] == [("COMPLETED", "1"), ("CANCELLED", "0")]
    assert "resuming from step" in Path(ends["signalled"]["StdOut"]).read_text()
    assert losses(tmp_path / "signalled") == unbroken
    assert not list(tmp_path.glob(".kgdist-stop.*"))


@pytest.mark.slow
def test_a_preempted_job_is_requeued_and_ends_with_the_unbroken_losses(slurm, toy, unbroken, tmp_path):
    job = slurm.submit(tmp_path, "train.sh", TWO_NODES, "--data", toy.folder, *sets(TINY, LONGER), "--out", "run")
    wait_until(lambda: logged_steps(tmp_path / "run") > 3)
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--ntasks=16", "--wrap=true", cwd=tmp_path)
    end = slurm.outcome(job)
    assert (end["JobState"], end["Restarts"]) == ("COMPLETED", "1")
    assert re.search("stopped by SIGTERM.*resuming from step", Path(end["StdOut"]).read_text(), re.DOTALL)
    assert losses(tmp_path / "run") == unbroken


@pytest.mark.slow
def test_a_cut_link_ends_the_job_within_the_timeout_and_is_named(hosts, toy, tmp_path):
    own = sets(TINY, {"train.steps": 10**6, "train.patience": 0, "train.timeout_seconds": 8})
    job = hosts.submit(tmp_path, "train.sh", TWO_NODES, "--data", toy.folder, "--out", "run", *own)
    wait_until(lambda: logged_steps(tmp_path / "run") > 3)
    ranks = [one for one in psutil.process_iter() if not gone([one]) and is_rank_in(one, tmp_path)]
    hosts.control("link", "n2", "down")
    try:
        wait_until(lambda: gone(ranks), 8 + 12)
    finally:
        hosts.control("link", "n2", "up")
    end = hosts.outcome(job)
    assert (len(ranks), end["JobState"]) == (2, "FAILED")
    assert re.search(r"\(8\); it has stalled, or the link to it is cut.*Timed out", Path(end["StdOut"]).read_text())


def is_rank_in(process, folder):
    with contextlib.suppress(psutil.Error):
        return process.cmdline()[1:4] == ["-m", "kgdist", "train"] and process.cwd() == str(folder)


def srun(slurm, flags, *arguments, program=("-m", "kgdist"), **options):
    done = slurm.control("run", "srun", *flags, slurm.python, *program, *arguments, **options)
    return done.stdout + done.stderr


def test_doctor_sees_two_hosts_their_cpus_and_their_locks(hosts, tmp_path):
    report = srun(hosts, TWO_NODES, "doctor", "--out", tmp_path / "run")
    assert re.findall(r"rank \d of 2 on (n\d) \(slurm\): cpu, (\d+) threads", report) == [("n1", "1"), ("n2", "1")]
    assert "keeps out 2 ranks on 2 hosts" in report
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flock", "message"),
    [("lambda *_: None", "could take a lock"), ("lambda *_: os.stat('/proc/none/such')", "cannot lock files")],
)
@pytest.mark.slow
def test_doctor_fails_where_a_node_locks_by_itself_or_not_at_all(slurm, tmp_path, flock, message):
    program = f"import fcntl, os\nif os.environ['SLURM_PROCID'] == '1': fcntl.flock = {flock}\nimport kgdist.__main__"
    assert message in srun(slurm, TWO_NODES, "doctor", "--out", tmp_path, program=("-c", program), ok=False)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("1 / 0", "ZeroDivisionError"), ("torch.empty(2**50)", "on n2 is out of memory.*raise train.accumulation")],
)
@pytest.mark.slow
def test_any_exception_on_one_rank_ends_the_job_at_once(slurm, toy, tmp_path, fault, message):
    program = f"""import os, torch
from kgdist.training.engines.protocol import Engine
if os.environ["SLURM_PROCID"] == "1":
    Engine._seed_dropout = lambda _, step: step == 3 and {fault}
import kgdist.__main__"""
    arguments = ["train", "--data", toy.folder, "--out", tmp_path, *sets(TINY)]
    output = srun(slurm, TWO_NODES, *arguments, program=("-c", program), ok=False)  # well within its 600 seconds
    assert re.search(message, output)
    assert re.search("on n1: another rank has ended.*The library says: .*(closed|reset) by peer", output)


def test_deepspeed_makes_no_second_communicator_and_a_stage_folder_is_named_on_each_node(slurm, toy, tmp_path):
    program = "import torch.distributed as dist\ndist.new_group = None\nimport kgdist.__main__"
    arguments = ["train", "--data", toy.folder, "--out", tmp_path / "run", *sets(TINY), "--stage-to"]
    srun(slurm, TWO_NODES, *arguments, tmp_path / "$SLURMD_NODENAME", program=("-c", program))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["n1", "n2", "run"]
    assert "SLURM_TMPDIR is not set" in srun(slurm, [], *arguments, "$SLURM_TMPDIR", ok=False, cwd=tmp_path)


@pytest.mark.slow
def test_a_wrong_interface_is_a_failure_to_join_in_the_librarys_words(slurm):
    output = srun(slurm, TWO_NODES, "doctor", env={"GLOO_SOCKET_IFNAME": "nosuch0"}, ok=False)
    assert re.search("could not join the other ranks: .*Unable to find address for: nosuch0", output)
    assert "has ended" not in output


@pytest.mark.slow
def test_granted_gpus_that_torch_cannot_use_are_refused_and_hidden_ones_are_told_of(slurm):
    assert re.search("was given GPUs.*make setup TORCH_INDEX", srun(slurm, ["--gpus=1"], "doctor", ok=False))
    flags = ["--nodes=1", "--ntasks=2", "--gpus-per-task=1"]
    assert "invalid device ordinal" in srun(slurm, flags, "doctor", "--set", "device=cpu")


def test_a_command_typed_in_an_srun_shell_is_alone_but_an_srun_typed_there_is_not(slurm):
    who = f'{slurm.python} -c \'from kgdist.cluster.identity import identify as i; print("size", i().size, "!")\''
    typed = f"{who}; srun --overlap -n2 {who}; exit\n"
    shown = slurm("script", "--quiet", "--command", "srun -n4 --pty bash --norc", "/dev/null", input=typed)
    assert re.findall(r"size (\d) !", shown) == ["1", "2", "2"]


def inputs_of(corpus):
    return [*(word for name, paths in corpus.items() for word in (f"--{name}", *paths)), "--config", "demo"]


@pytest.mark.slow
def test_prepare_takes_the_plug_in_that_open_mpi_needs(slurm, open_mpi, corpus, toy, tmp_path):
    end = slurm.outcome(
        slurm.submit(tmp_path, "prepare.sh", TWO_NODES, *inputs_of(corpus), "--out", "data", env=open_mpi)
    )
    assert end["JobState"] == "COMPLETED", Path(end["StdOut"]).read_text()
    assert json.loads((tmp_path / "data/manifest.json").read_text())["fingerprint"] == toy.manifest.fingerprint


def test_prepare_leaves_the_sites_plug_in_alone(slurm, tmp_path):
    if slurm("sh", "-c", "srun --mpi=pmix true || echo absent"):
        lacks("a SLURM with PMIx (libpmix-dev)")
    (python := tmp_path / "python").write_text('#!/bin/sh\necho "plug-in: $SLURM_MPI_TYPE"\n')
    python.chmod(0o755)
    settings = Path(slurm.folder, "slurm.conf")
    before = settings.read_text()
    try:
        settings.write_text(before.replace("MpiDefault=none", "MpiDefault=pmix"))
        slurm("scontrol", "reconfigure")
        end = slurm.outcome(slurm.submit(tmp_path, "prepare.sh", TWO_NODES, env={"KGDIST_PYTHON": str(python)}))
    finally:
        settings.write_text(before)
        slurm("scontrol", "reconfigure")
    assert end["JobState"] == "COMPLETED"
    assert "pmi2" not in Path(end["StdOut"]).read_text()


@pytest.mark.parametrize(("library", "advice"), [("MPICH", "pmi2"), ("Open MPI", "pmix")])
def test_tasks_that_mpi_does_not_join_are_refused_with_that_librarys_advice(
    request, slurm, corpus, tmp_path, library, advice
):
    env = request.getfixturevalue("open_mpi") if library == "Open MPI" else {}
    output = srun(slurm, ["--ntasks=2"], "prepare", *inputs_of(corpus), "--out", tmp_path / "data", env=env, ok=False)
    assert f"has loaded {library}: start them with `srun --mpi={advice}`" in output


@pytest.mark.parametrize(("library", "nodes"), [("MPICH", 2), ("Open MPI", 2), ("Open MPI", 1)])
@pytest.mark.slow
def test_training_under_each_mpiexec(request, slurm, toy, tmp_path, library, nodes):
    env = request.getfixturevalue("open_mpi") if library == "Open MPI" else {}
    mpiexec = [tool("mpiexec"), "--bind-to", "none"] if env else [BIN / "mpiexec", "-iface", slurm.env["FI_TCP_IFACE"]]
    if nodes == 2 and not slurm.has_hosts:
        lacks("root, to give each node a network namespace")
    command = [
        *mpiexec,
        "-n",
        2,
        slurm.python,
        "-m",
        "kgdist",
        "train",
        "--data",
        toy.folder,
        "--out",
        "two",
        *sets(TINY),
    ]
    flags = [f"--nodes={nodes}", f"--ntasks-per-node={2 // nodes}", "--wrap", shlex.join(map(str, command))]
    end = slurm.outcome(slurm("sbatch", "--parsable", *flags, cwd=tmp_path, env=env))
    assert end["JobState"] == "COMPLETED", Path(end["StdOut"]).read_text()
    assert "rank 1 of 2" in Path(end["StdOut"]).read_text()
    trained(toy, tmp_path / "one")
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)


@pytest.mark.slow
def test_the_pipeline_trains_each_system_and_seed_in_a_job_of_its_own(slurm, corpus, tmp_path):
    inputs = [word for name, paths in corpus.items() for word in (f"--{name}", *paths)]
    own = sets({"train.steps": 4, "experiment.systems": ["mtask-r"], "experiment.seeds": 2, "decode.max_length": 3})
    jobs = slurm(ROOT / "slurm/pipeline.sh", *inputs, "--out", tmp_path, "--config", "demo", *own, cwd=tmp_path)
    assert slurm.outcome(jobs.split()[-1])["JobState"] == "COMPLETED"
    started = [re.findall(r"(\S+), \S+ parameters: starting", log.read_text()) for log in tmp_path.glob("logs/train-*")]
    assert sorted(started) == [["mtask-r"], ["mtask-r"], ["reverse"], ["reverse"]]
    assert json.loads((tmp_path / "tables.json").read_text())["seeds"] == [0, 1]
