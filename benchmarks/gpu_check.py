"""The GPU tests, then the commands against their baselines. It fails below the least ratios, or after nine minutes.

make gpu-check
"""

import argparse
import contextlib
import functools
import itertools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.harness import log_rows, paper_size_data, settings, token_rate, training
from benchmarks.pretrained_peers import first_rows, peer_training, scoring_rates, search_rates
from benchmarks.pretrained_speed import JOBS, NO_PROMPT_GRADIENT, add_trl_option
from benchmarks.textbook import Textbook, search_with_text
from benchmarks.train_speed import VARIANTS, textbook_rate
from kgdist.cli.main import main as kgdist
from kgdist.cli.request import columns
from kgdist.data.dataset import Dataset
from kgdist.files import remove
from kgdist.models.export import load_export

SECONDS = 535
TESTS = [
    "tests/gpu",
    "tests/kernels",
    "tests/models",
    "tests/decoding",
    "tests/pretrained",
    "tests/training/test_optimizer.py",
]


@dataclass(frozen=True)
class Race:
    name: str
    baseline: float  # tokens or sources a second
    ours: float
    least: float

    @property
    def passed(self) -> bool:
        return self.ours >= self.least * self.baseline


@dataclass(frozen=True)
class Sizes:
    """A rehearsal on a CPU is far smaller."""

    steps: dict[int, int]  # timed, by batch size; the baselines take a fifth as many
    held_out: int
    beam: int
    pretrained_steps: int
    pretrained_batch: int
    changes: tuple[str, ...] = ()  # they come last, and so win


ON_A_GPU = Sizes({128: 500, 1024: 100, 32: 500}, held_out=2_000, beam=200, pretrained_steps=40, pretrained_batch=64)
REHEARSAL = Sizes(
    {128: 5, 1024: 5, 32: 5},
    held_out=600,
    beam=2,
    pretrained_steps=5,
    pretrained_batch=1,
    changes=("model.hidden_size=8", "train.batch_size=8"),
)


def command(*arguments: object) -> float:
    """Seconds of a `kgdist` command. All share this process, so that torch is imported and Triton warmed up once."""
    began = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        kgdist(list(map(str, arguments)))
    torch.cuda.empty_cache()
    return time.perf_counter() - began


def train_rate(data: Path, run: Path, variant: str, steps: int, *pairs: str, recipe: str = "paper") -> float:
    """Target tokens a second by the run's own log, after a fifth as many steps of warm-up."""
    remove(run)
    warm_up = max(1, steps // 5)
    own = f"train.steps={warm_up + steps}", f"train.log_every={warm_up}", "train.validation_rows=64", *pairs
    command(*training(data, run, variant, *own, "train.validate_every=1000000", recipe=recipe))
    return token_rate([row for row in log_rows(run / "metrics.jsonl") if row["step"] > warm_up])


def search_race(data: Path, run: Path, sizes: Sizes) -> Race:
    """`generate` on a large split less `generate` on a small one, which leaves out the loading of the model."""
    dataset, export = Dataset(data), load_export(run, "cuda" if torch.cuda.is_available() else "cpu")
    forced = settings(f"decode.beam_size={sizes.beam}", "decode.min_length=29", "decode.max_length=29")

    def generate(corpus: str) -> tuple[int, float]:
        remove(out := run / "lists.jsonl")
        seconds = command("generate", "--model", run, "--data", data, "--corpus", corpus, "--out", out, *forced)
        return dataset.manifest.held_out[f"{corpus}/test"], seconds

    _, (few, short), (many, long) = map(generate, ("grounded", "grounded", "general"))
    rows, model = dataset.rows("general", "test"), Textbook(export.model).to(export.model.device)
    search_with_text(model, export.tokenizer, rows[:64], sizes.beam, 29)
    began = time.perf_counter()
    for start in range(0, 256, 64):
        search_with_text(model, export.tokenizer, rows[start : start + 64], sizes.beam, 29)
    return Race("search with text", 256 / (time.perf_counter() - began), (many - few) / (long - short), 3)


def races(data: Path, subwords: Path, run: Path, sizes: Sizes) -> Iterator[Race]:
    for task in reversed(VARIANTS):
        for batch, least in ((128, 5), (1024, 4)):
            steps, own = sizes.steps[batch], (f"train.batch_size={batch}", *sizes.changes)
            baseline = textbook_rate(data, task, steps // 5, max(1, steps // 25), *own)
            yield Race(f"{task}, batch {batch}", baseline, train_rate(data, run, VARIANTS[task], steps, *own), least)
    yield search_race(data, run, sizes)
    plain, tuned = (
        train_rate(subwords, run, "mtask-r", steps, *own, *sizes.changes, recipe="copy")
        for steps, own in ((sizes.steps[32] // 5, ["train.cuda_graphs=false"]), (sizes.steps[32], []))
    )
    yield Race("copying, against its plain path", plain, tuned, 10)


def pretrained_races(work: Path, run: Path, sizes: Sizes) -> Iterator[Race]:
    """They come last, since they alone need the hub, or its cache."""
    steps, size = sizes.pretrained_steps, f"train.batch_size={sizes.pretrained_batch}"
    warm_up = max(1, steps // 5)
    for name, job in JOBS.items():
        data, config = job.prepared(work / name), job.config(size)
        baseline = peer_training(config, first_rows(data, config, warm_up + steps), warm_up).rate
        torch.cuda.empty_cache()
        ours = functools.partial(train_rate, data, run, "facts", steps, *job.pairs, size, recipe="pretrained")
        if name == "t5":
            yield Race("T5, against Seq2SeqTrainer", baseline, ours(), 1)
        else:
            yield Race("chat, against SFTTrainer", baseline, ours(), 1)
            yield Race("chat, without the prompt's gradient", baseline, ours(NO_PROMPT_GRADIENT), 2)
            yield Race("scoring, against a forward of each", *scoring_rates(data, run, sizes.pretrained_batch), 4)
        yield Race(f"{name} search, against generate", *search_rates(data, run, 2 * sizes.pretrained_batch, 4), 1)


def out_of_time(*_: object) -> None:
    sys.exit(f"FAILED: not done after {SECONDS} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--rehearse", action="store_true", help="run a small version on a CPU, where the ratios fail")
    add_trl_option(parser)
    options = parser.parse_args()
    sys.path.append(str(options.trl))
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} sees no GPU")
    sizes, began = REHEARSAL if options.rehearse else ON_A_GPU, time.monotonic()
    signal.signal(signal.SIGALRM, out_of_time)
    signal.alarm(SECONDS)
    pytest = [sys.executable, "-m", "pytest", "-q", "-rfE", "-m", "not slow", "--numprocesses", "3", *TESTS]
    with subprocess.Popen(pytest, env=os.environ | {"KGDIST_TEST_GPU": "1"}, process_group=0) as tests:
        try:
            data = paper_size_data(options.work, sizes.held_out)  # on the CPU, meanwhile
            subwords = paper_size_data(options.work / "subwords", recipe="copy")
            tests.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(tests.pid, signal.SIGKILL)  # with the ranks that it started
    results = []
    try:
        run = options.work / "run"
        for race in itertools.chain(
            races(data, subwords, run, sizes), pretrained_races(options.work / "pretrained", run, sizes)
        ):
            results.append(race)
    finally:
        rows = [("a second", "baseline", "kgdist", "ratio", "least", "")]
        for one in results:
            figures = f"{one.baseline:,.0f}", f"{one.ours:,.0f}", f"{one.ours / one.baseline:.2f}", one.least
            rows.append((one.name, *figures, "passed" if one.passed else "FAILED"))
        print("no GPU" if options.rehearse else torch.cuda.get_device_name(), columns(rows), sep="\n")
        print(f"tests {'FAILED' if tests.returncode else 'passed'}; {time.monotonic() - began:.0f} s in all")
    sys.exit(bool(tests.returncode) or not all(one.passed for one in results))


if __name__ == "__main__":
    main()
