"""A seeded fault drill: kill jobs at random moments, run them again, and compare with an unbroken run.

python -m tests.drill --kills 50
"""

import argparse
import contextlib
import random
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

from kgdist.preparing.toy import write_toy_corpus
from tests.helpers import BIN, ENV, KGDIST, ROOT, TINY, finish, free_port, kgdist, losses, sets, start_ranks, wait_until

KILLS_A_RUN = 5
VALIDATE_EVERY = 10
SETTINGS = TINY | {
    "train.steps": 150,
    "train.checkpoint_every": 3,
    "train.validate_every": VALIDATE_EVERY,
    "train.patience": 0,
}


def launch(launcher, ranks, arguments):
    options = {
        "deepspeed": ["--num_gpus", ranks, "--master_port", free_port()],
        "torchrun": ["--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", free_port()],
    }
    command = map(str, [BIN / launcher, *options[launcher], ROOT / "kgdist/train.py", *arguments])
    return psutil.Popen(list(command), env=ENV, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def gone(processes):
    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return not any(map(running, processes))


def _await_moment(job, run, moment, rng):
    metrics, began = run / "metrics.jsonl", time.time()

    def fresh_steps():
        if job.poll() is not None:
            raise AssertionError(f"the job ended before it could be killed:\n{job.stdout.read()}")
        with contextlib.suppress(OSError):
            events = max(
                (run / "tensorboard").iterdir(), default=None
            )  # a new one is opened once the logs are cut back
            return events and events.stat().st_mtime > began and metrics.read_bytes().count(b"\n")

    first = wait_until(fresh_steps)
    family = job.children(recursive=True)
    goal = first + rng.randint(1, 8)
    goal += -goal % VALIDATE_EVERY if moment == "validation" else 0  # a step is logged just before its validation
    wait_until(lambda: fresh_steps() >= goal, pause=0.0005)
    if moment == "save":
        wait_until(lambda: any((run / "checkpoints").glob(".*.tmp")), pause=0)
    elif moment == "step":
        time.sleep(rng.uniform(0, 0.03))
    return family


def drill_training(data, work, kills, seed):
    rng, tally = random.Random(seed), Counter()
    for number, first in enumerate(range(0, kills, KILLS_A_RUN)):
        elastic = (number + seed) % 2
        arguments = ["--data", data, *sets(SETTINGS, {"model.dropout": 0.0 if elastic else 0.2})]
        unbroken, run = work / f"unbroken-{elastic}", work / f"broken-{seed}-{number}"
        if not unbroken.exists():
            finish(start_ranks(2, "train", *arguments, "--out", unbroken))
        for _ in range(min(KILLS_A_RUN, kills - first)):
            ranks, launcher = rng.randint(1, 3) if elastic else 2, rng.choice(["deepspeed", "torchrun", "torchrun"])
            moment, victim = rng.choice(["step", "validation", "save"]), rng.choice(["rank", "rank", "launcher"])
            with launch(launcher, ranks, [*arguments, "--out", run]) as job:
                family = _await_moment(job, run, moment, rng)
                (job if victim == "launcher" else rng.choice(family[-ranks:])).kill()
                wait_until(lambda: gone([job, *family]), 60)  # noqa: B023
            tally.update([moment, victim, f"{ranks} ranks"])
        finish(start_ranks(rng.randint(1, 3) if elastic else 2, "train", *arguments, "--out", run))
        np.testing.assert_allclose(losses(run), losses(unbroken), rtol=0, atol=1e-4 if elastic else 0)
    return tally


def _kill_until_done(arguments, progress, kills, rng):
    """Kill the command each time that `progress()` has grown by a random amount; then let it finish."""
    for _ in range(kills):
        goal = progress() + rng.randint(1, 4)
        with psutil.Popen(list(map(str, [*KGDIST, *arguments])), env=ENV, stderr=subprocess.DEVNULL) as job:
            wait_until(lambda: progress() >= goal or job.poll() is not None, pause=0.001)  # noqa: B023
            assert job.poll() is None, "the job ended before it could be killed"
            family = job.children(recursive=True)
            job.kill()
        wait_until(lambda: gone(family), 10)  # noqa: B023
    return kgdist(*arguments)


def drill_prepare(corpus, work, kills, seed):
    inputs = [word for name, paths in corpus.items() for word in (f"--{name}", *paths)]
    arguments = [
        "prepare",
        *inputs,
        *sets({"prepare.shard_rows": 20, "prepare.workers": 2, "tokenizer.vocab_size": 400}),
    ]
    kgdist(*arguments, "--out", work / "unbroken")
    done = _kill_until_done(
        [*arguments, "--out", work / "broken"],
        lambda: len(list(work.glob(".broken.partial/*/done/[!.]*"))),
        kills,
        random.Random(seed),
    )
    assert "continuing" in done.stderr
    assert (work / "broken/manifest.json").read_bytes() == (work / "unbroken/manifest.json").read_bytes()


def drill_generate(model, data, work, kills, seed):
    arguments = ["generate", "--model", model, "--data", data, *sets({"decode.part_size": 1, "decode.beam_size": 20})]
    kgdist(*arguments, "--out", work / "unbroken.jsonl")
    parts = work / "broken.jsonl.parts"
    done = _kill_until_done(
        [*arguments, "--out", work / "broken.jsonl"],
        lambda: len(list(parts.glob("[0-9]*"))),
        kills,
        random.Random(seed),
    )
    assert (work / "broken.jsonl").read_bytes() == (work / "unbroken.jsonl").read_bytes()
    return done.stderr


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work, fewer = Path(name), min(options.kills, 10)
        drill_prepare(write_toy_corpus(work / "corpus", venues=600), work, fewer, options.seed)
        print(f"prepare survived {fewer} kills", flush=True)
        tally = drill_training(work / "unbroken", work, options.kills, options.seed)
        print(f"train survived {options.kills} kills: {dict(sorted(tally.items()))}", flush=True)
        drill_generate(work / f"unbroken-{options.seed % 2}", work / "unbroken", work, fewer, options.seed)
        print(f"generate survived {fewer} kills")


if __name__ == "__main__":
    main()
