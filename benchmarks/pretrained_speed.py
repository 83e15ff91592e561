"""Backbones under kgdist and under TRL and transformers, taking turns, each in a process of its own.

python -m benchmarks.pretrained_speed --trl FOLDER [--corpus FOLDER] [RACE ...]

It fails if a ratio is below its target, or if training takes more memory than its peer's.
"""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.harness import KGDIST, flags, hardware, log_rows, settings, take_turns, timed, token_rate, training
from benchmarks.workload import Language, write_corpus
from kgdist.cli.request import columns
from kgdist.config import Config
from kgdist.data.dataset import MANIFEST
from kgdist.files import remove
from kgdist.settings import load_config

# kgdist changes no row, so that both train on the very same ones.
SAME_ROWS = (
    "train.vary_share=0",
    "train.decline_share=0",
    "train.thin_share=0",
    "train.validation_rows=2",
    "train.validate_every=1000000",
)
EXACT, NO_PROMPT_GRADIENT = "model.prompt_gradient=true", "model.prompt_gradient=false"
WARM_UP = 2


@dataclass(frozen=True)
class Job:
    backbone: str
    facts: int
    batch_size: int
    passes: int = 1  # in which the peer takes a batch on a CPU

    @property
    def pairs(self) -> tuple[str, ...]:
        return f"model.backbone={self.backbone}", f"train.batch_size={self.batch_size}", EXACT, *SAME_ROWS

    def config(self, *changes: str) -> Config:
        return load_config(["pretrained"], [*self.pairs, *changes])

    def prepared(self, work: Path, corpus: Path | None = None) -> Path:
        """Without a `corpus`, rows are generated, with lengths near those of questions on reviews."""
        if not (work / "data" / MANIFEST).exists():
            if corpus:
                inputs = {name: [corpus / f"{name}.jsonl.gz"] for name in ("train", "dev", "test", "facts")}
            else:
                inputs = write_corpus(work / "corpus", Language(300), 0, 6_000, 2_000, words=(14, 19))
            facts = self.facts if corpus else self.facts * 2 // 3  # made-up words take more tokens
            own = settings(*self.pairs, "knowledge.retriever=lexical", f"knowledge.top_k={facts}", "holdout.rows=256")
            timed(*KGDIST, "prepare", "--config", "pretrained", *flags(inputs), "--out", work / "data", *own)
        return work / "data"


JOBS = {
    "chat": Job("HuggingFaceTB/SmolLM2-135M-Instruct", 8, 8, passes=4),
    "t5": Job("google/flan-t5-small", 6, 16),
}


@dataclass(frozen=True)
class Turn:
    rate: float
    tokens: int = 0
    peak_gb: float = 0.0


def kgdist_training(data: Path, run: Path, steps: int, *pairs: str) -> Turn:
    remove(run)
    own = f"train.steps={WARM_UP + steps}", "train.log_every=1", *pairs
    peak = timed(*KGDIST, *training(data, run, "facts", *own, recipe="pretrained")).peak_gb
    rows = log_rows(run / "metrics.jsonl")[WARM_UP:]
    return Turn(token_rate(rows), sum(row["tokens"] for row in rows), peak)


def add_trl_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trl", type=Path, default=Path(".venv-trl"), help="where `make` installs TRL")


def in_child(options: argparse.Namespace) -> object:
    sys.path.append(str(options.trl))
    from benchmarks import pretrained_peers as peers

    name, what = options.child
    work, config = options.work / name, JOBS[name].config(*options.set)
    passes = options.passes or JOBS[name].passes
    if what == "rows":
        return (work / "rows.json").write_text(
            json.dumps(peers.first_rows(work / "data", config, WARM_UP + options.steps))
        )
    if what == "training":
        return astuple(peers.peer_training(config, json.loads((work / "rows.json").read_text()), WARM_UP, passes))
    if what == "scoring":
        return peers.scoring_rates(work / "data", work / "run", 4)
    return peers.search_rates(work / "data", work / "run", 32 if name == "t5" else 4, 4)


def races(name: str, options: argparse.Namespace) -> list[tuple[str, float, list[Turn], list[Turn]]]:
    """Each has a name, its least ratio, the peer's turns and kgdist's."""
    job, work = JOBS[name], options.work / name
    data = job.prepared(work, options.corpus)

    def child(what: str) -> tuple:
        done = timed(sys.executable, "-m", __spec__.name, *sys.argv[1:], "--child", name, what)
        return json.loads(done.output.splitlines()[-1]), done.peak_gb

    def peer() -> Turn:
        figures, peak = child("training")
        return Turn(*figures, peak)

    def both(what: str) -> list[Turn]:
        return [Turn(rate) for rate in child(what)[0]]

    child("rows")
    ours = partial(kgdist_training, data, work / "run", options.steps, *job.pairs, *options.set)
    contestants: dict[str, Callable] = {"peer": peer, "exact": ours, "search": partial(both, "search")}
    if name == "chat":
        contestants |= {
            "scoring": partial(both, "scoring"),
            "inexact": partial(ours, NO_PROMPT_GRADIENT),
        }
    turns = take_turns(contestants, options.rounds)
    if turns["peer"][0].tokens != turns["exact"][0].tokens:
        sys.exit("the peer and kgdist did not train on the same rows")
    search = (f"{name}: beam 4 against generate, rows", 1, *zip(*turns["search"]))
    if name == "t5":
        return [("t5: training against Seq2SeqTrainer, target tokens", 1, turns["peer"], turns["exact"]), search]
    return [
        ("chat: training against SFTTrainer, target tokens", 2, turns["peer"], turns["exact"]),
        ("chat: the same without the prompt's gradient", 4, turns["peer"], turns["inexact"]),
        ("chat: scoring 8 replies against a forward of each, prompts", 4, *zip(*turns["scoring"])),
        search,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="RACE", help="chat, t5 (default: both)")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark/pretrained"))
    parser.add_argument("--corpus", type=Path, help="with train, dev, test and facts .jsonl.gz (default: generated)")
    add_trl_option(parser)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--passes", type=int, help="in which the peer takes a batch (default: the race's)")
    parser.add_argument("--set", action="append", default=[], help="for both sides, such as train.precision=fp32")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return print(json.dumps(in_child(options)))
    if not set(options.jobs) <= set(JOBS):
        parser.error(f"the races are {' and '.join(JOBS)}")
    rows = [("a second", "peer", "kgdist", "ratio", "least", "peak GB", "")]
    for name, least, *sides in (race for job in options.jobs or JOBS for race in races(job, options)):
        theirs, own = (median(turn.rate for turn in turns) for turns in sides)
        their_peak, peak = (max(turn.peak_gb for turn in turns) for turns in sides)
        each = (" ".join(f"{turn.rate:.4g}" for turn in turns) for turns in sides)
        verdict = "passed" if own >= least * theirs and peak <= their_peak else "FAILED"
        rows.append(
            (name, *each, f"{own / theirs:.2f}", least, f"{their_peak:.1f}, {peak:.1f}" if peak else "", verdict)
        )
    print(hardware(), columns(rows), sep="\n")
    return sys.exit(any(row[-1] == "FAILED" for row in rows))


if __name__ == "__main__":
    main()
