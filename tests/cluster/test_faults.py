"""Signals, deaths and stalls, really caused."""

import re
import shutil
import signal

import psutil
import pytest

from tests.drill import drill_training, gone, launch
from tests.helpers import KGDIST, TINY, finish, logged_steps, losses, sets, start_ranks, wait_until

ENDLESS = sets(TINY, {"train.steps": 10**6, "train.patience": 0})


def running(toy, out, *more):
    ranks = start_ranks(2, "train", "--data", toy.folder, "--out", out, *ENDLESS, *more)
    wait_until(lambda: logged_steps(out) > 3)
    return ranks


def saved_step(outputs, out):
    [step] = {int(re.search(r"step (\d+) is saved", output)[1]) for output in outputs}
    assert (out / f"checkpoints/step-{step:09d}.safetensors").exists()
    assert len(losses(out)) == step
    return step


@pytest.mark.parametrize(
    ("signum", "targets"),
    [
        (signal.SIGUSR1, [1]),
        pytest.param(signal.SIGTERM, [0, 0], marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, [0, 1], marks=pytest.mark.slow),
    ],
)
def test_a_signal_makes_all_ranks_save_one_step(toy, tmp_path, signum, targets):
    ranks = running(toy, tmp_path, "--set", "train.validate_every=1")
    listening = {
        link.laddr.ip
        for rank in ranks
        for link in psutil.Process(rank.pid).net_connections()
        if link.status == "LISTEN"
    }
    for target in targets:
        ranks[target].send_signal(signum)
    assert saved_step(finish(ranks, 75), tmp_path) > 3
    assert listening == {"127.0.0.1"}


def test_a_signal_during_start_up_is_not_missed(toy, tmp_path):
    ranks = start_ranks(2, "train", "--data", toy.folder, "--out", tmp_path, *ENDLESS)
    wait_until(lambda: any("libtorch" in mapped.path for mapped in psutil.Process(ranks[1].pid).memory_maps()))
    ranks[1].send_signal(signal.SIGUSR1)
    assert saved_step(finish(ranks, 75), tmp_path) == 1


@pytest.mark.slow
def test_no_rank_outlives_a_launcher_killed_before_the_ranks_began(toy, tmp_path):
    with launch("deepspeed", 1, ["--data", toy.folder, "--out", tmp_path, *ENDLESS]) as job:
        [inner] = wait_until(lambda: [one for one in job.children() if "deepspeed.launcher.launch" in one.cmdline()])
        job.kill()
        job.wait()
        family = [inner, *wait_until(lambda: [one for one in inner.children() if "--data" in one.cmdline()])]
        try:
            if inner.ppid() != 1:
                pytest.skip("a subreaper adopts orphans here")
            wait_until(lambda: gone(family), 60)
        finally:
            for process in family:
                if not gone([process]):
                    process.kill()
        assert "the launcher is gone" in job.stdout.read()


def test_a_dead_rank_ends_the_job(toy, tmp_path):
    survivor, victim = running(toy, tmp_path)
    victim.kill()
    assert "another rank has ended" in finish([survivor], 1)[0]
    finish([victim], -signal.SIGKILL)


@pytest.mark.slow
def test_a_stalled_rank_ends_the_job_at_the_timeout(toy, tmp_path):
    survivor, stalled = running(toy, tmp_path, "--set", "train.timeout_seconds=8")
    stalled.send_signal(signal.SIGSTOP)
    try:
        assert "train.timeout_seconds (8)" in finish([survivor], 1)[0]
    finally:
        stalled.kill()
        stalled.communicate()


def test_a_damaged_shard_is_named_on_all_ranks(toy, tmp_path):
    shard = shutil.copytree(toy.folder, tmp_path / "data") / "general/train-00000.tar"
    content = bytearray(shard.read_bytes())
    content[2000] ^= 1
    shard.write_bytes(content)
    arguments = ["--data", tmp_path / "data", "--out", tmp_path / "run", *sets(TINY, {"train.unigram_start": False})]
    assert all(str(shard) in output for output in finish(start_ranks(2, "train", *arguments), 1))


@pytest.mark.slow
def test_an_error_in_one_ranks_loader_ends_the_job_with_its_cause(toy, tmp_path):
    copy = shutil.copytree(toy.folder, tmp_path / "1")
    shutil.copytree(toy.folder, tmp_path / "0")
    own_copy = ["bash", "-c", 'exec "$@" --data "$0/$RANK"', tmp_path, *KGDIST]
    ranks = start_ranks(2, "train", "--out", tmp_path / "run", *ENDLESS, program=own_copy)
    wait_until(lambda: logged_steps(tmp_path / "run") > 3)
    (copy / "grounded/train-00000.tar").unlink()  # it is opened again for the next pass
    other, failed = finish(ranks, 1)
    assert "cannot read the shard" in failed
    assert "another rank has ended" in other


def test_a_signal_stops_generation_with_its_parts_kept(toy, models, tmp_path):
    arguments = ["--model", models("mtask"), "--data", toy.folder, "--out", tmp_path / "lists"]
    [job] = start_ranks(1, "generate", *arguments, "--set", "decode.part_size=1")
    part = wait_until(lambda: next(tmp_path.glob("lists.parts/[0-9]*"), None))
    job.send_signal(signal.SIGUSR1)
    assert "finished parts are kept" in finish([job], 75)[0]
    assert part.exists()


@pytest.mark.parametrize("seed", [0, 1])  # on two ranks bit for bit, and on changing numbers of ranks
@pytest.mark.slow
def test_a_short_drill(toy, tmp_path, seed):
    assert drill_training(toy.folder, tmp_path, kills=2, seed=seed).total() == 6
