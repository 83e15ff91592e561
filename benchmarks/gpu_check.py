"""The GPU tests, then training and beam search against the textbook model, within eight minutes.

make gpu-check
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time

import torch

from kgdist.cli.request import columns

SECONDS = 460


def passes(module: str, arguments: str, seconds: float) -> str:
    with subprocess.Popen([sys.executable, "-m", module, *arguments.split()], process_group=0) as child:
        try:
            return "FAILED" if child.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "OUT OF TIME"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with the contestants that it started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run a small version on a CPU, to check the command")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} sees no GPU")
    device, steps, sources = ("cpu", "1", 1) if options.rehearse else ("cuda", "300 --warm-up 100", 64)
    approximate = "decode.shortlist=8000 decode.precision=bf16"
    checks = {
        "pytest": f"-q -k {device} tests/model tests/decoding/test_search.py tests/training/test_graphs.py",
        "benchmarks.train_speed": f"--rounds 1 --graphs --steps {steps}",
        "benchmarks.decode_speed": f"--rounds 1 --sources {sources} --approximate {approximate}",
    }
    deadline, rows = time.monotonic() + SECONDS, []
    for module, arguments in checks.items():
        began = time.monotonic()
        rows.append((module, passes(module, arguments, deadline - began), f"{time.monotonic() - began:.0f} s"))
    print("no GPU" if options.rehearse else torch.cuda.get_device_name(), columns(rows), sep="\n")
    sys.exit(any(outcome != "passed" for _, outcome, _ in rows))


if __name__ == "__main__":
    main()
