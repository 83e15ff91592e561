"""Memory and open files over a long run of a small model, with frequent validation and checkpoints.

python -m benchmarks.endurance
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.harness import KGDIST, settings
from kgdist.cli.request import columns
from kgdist.experiment.demo import toy_data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as name:
        run, samples = Path(name) / "run", []
        own = settings(f"train.steps={steps}", "model.hidden_size=16", "train.batch_size=8", "train.log_every=1")
        own += settings("train.patience=0", "train.validate_every=200", "train.checkpoint_every=100")
        command = [*KGDIST, "train", "--data", toy_data(Path(name)), "--out", str(run), *own]
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
            while job.poll() is None:
                if (run / "metrics.jsonl").exists():
                    step = (run / "metrics.jsonl").read_bytes().count(b"\n")
                    samples += [(step, job.memory_info().rss / 1e6, job.num_fds())] if step < steps else []
                time.sleep(1)
        if job.returncode:
            raise SystemExit("training failed")
    rows = [("steps", "resident MB", "open files")]
    for start in range(0, steps, steps // 5):
        _, memory, files = zip(*(sample for sample in samples if start <= sample[0] < start + steps // 5))
        rows.append((f"{start} to {start + steps // 5}", f"{median(memory):.1f}", f"{median(files):.0f}"))
    print(columns(rows))


if __name__ == "__main__":
    main()
