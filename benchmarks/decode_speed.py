"""Beam 200 at paper size against OpenNMT-py, taking turns; then reverse scoring and MERT.

python -m benchmarks.decode_speed --opennmt .venv-opennmt
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.harness import KGDIST, hardware, paper_size_data, settings, timed
from benchmarks.opennmt import OpenNMT
from benchmarks.workload import Language
from kgdist.cli.request import columns
from kgdist.config import DecodeConfig
from kgdist.data.dataset import Dataset
from kgdist.data.examples import encode_rows
from kgdist.decoding.nbest import Header, Hypothesis, NBestRow
from kgdist.files import json_lines

BEAM, STEPS = 200, 30  # 29 words and EOS


def run_kgdist(work: Path, sources: int) -> None:
    """Like OpenNMT-py's own clock, this leaves out start-up. Prints seconds a source, and a scored token."""
    from kgdist.decoding.generation import load_on_this_rank, n_best_row, with_reverse_scores
    from kgdist.decoding.search import Searcher

    rows = Dataset(work / "data").rows("general", "test")[:sources]
    export, reverse = (load_on_this_rank(str(work / name), name == "reverse") for name in ("seq2seq", "reverse"))
    began = time.perf_counter()
    config = DecodeConfig(beam_size=BEAM, min_length=STEPS - 1, max_length=STEPS - 1)
    lists = list(map(n_best_row, rows, Searcher(export.model, export.tokenizer, config).search(rows)))
    searched = time.perf_counter()
    assert all(len(row.hypotheses) == BEAM for row in with_reverse_scores(reverse, iter(lists)))
    tokens = sum(BEAM * (len(reverse.tokenizer.encode(row.context[-1])) + 1) for row in rows)
    print(json.dumps([(searched - began) / len(rows), (time.perf_counter() - searched) / tokens]))


def time_mert(work: Path, rows: int = 2_000) -> float:
    """`kgdist tune` on lists whose hypotheses are the reference with some words changed, and noisy features."""
    language, lists = Language(50_000), []
    random = language.random
    for number, reference in enumerate(language.texts(rows, 15)):
        words, hypotheses = np.array(reference.split(), object), []
        for other in language.texts(BEAM, 15):
            own = np.array(other.split(), object)
            shared = np.flatnonzero(random.random(min(len(own), len(words))) < random.random())
            own[shared] = words[shared]
            log_prob, reverse = random.normal((-0.5 * len(own), 0.3 * len(shared) - 40), 2)
            hypotheses.append(Hypothesis(" ".join(own), float(log_prob), len(own), float(reverse)))
        lists.append(
            NBestRow(number, ["context"], [reference], [], [], sorted(hypotheses, key=lambda one: -one.log_prob))
        )
    header = Header(
        rows=rows,
        model="m",
        data="d",
        corpus="grounded",
        split="dev",
        control="none",
        seed=0,
        decode=DecodeConfig(),
        reverse="r",
    )
    (work / "mert.jsonl").write_bytes(json_lines([header, *lists]))
    return timed(*KGDIST, "tune", "--nbest", work / "mert.jsonl", "--out", work / "weights.json", "--overwrite").seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--opennmt", type=Path, help="an environment with OpenNMT-py")
    parser.add_argument("--opennmt-batches", type=int, nargs="+", default=[4, 8], help="its best one counts")
    parser.add_argument("--sources", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    work, dataset = options.work, Dataset(paper_size_data(options.work))
    if options.child:
        return run_kgdist(work, options.sources)
    for variant in ("seq2seq", "reverse"):
        own = settings("train.steps=2")
        timed(
            *KGDIST,
            "train",
            "--config",
            "paper",
            "--data",
            dataset.folder,
            "--out",
            work / variant,
            "--variant",
            variant,
            *own,
        )
    sources = encode_rows(dataset.rows("general", "test")[: options.sources], dataset.tokenizer).source
    peer = options.opennmt and OpenNMT(options.opennmt, dataset, work)

    results, rescoring = defaultdict(list), []
    for _ in range(options.rounds):
        for size in options.opennmt_batches if peer else ():
            results[f"OpenNMT-py, batch {size}"].append(peer.search(sources, size))
        child = timed(
            sys.executable,
            "-m",
            __spec__.name,
            "--work",
            work,
            "--sources",
            options.sources,
            "--child",
            THP_MEM_ALLOC_ENABLE="1",
        )  # as the `kgdist` command sets it
        per_source, per_token = json.loads(child.output.splitlines()[-1])
        results["kgdist"].append((per_source, child.peak_gb))
        rescoring.append(per_token)

    seconds = {name: median(turn[0] for turn in turns) for name, turns in results.items()}
    baseline = min((value for name, value in seconds.items() if name != "kgdist"), default=seconds["kgdist"])
    rows = [("beam 200, 30 steps", "seconds a source", "turns", "ratio", "peak GB")]
    for name, turns in results.items():
        each = " ".join(f"{turn[0]:.2f}" for turn in turns)
        rows.append(
            (
                name,
                f"{seconds[name]:.2f}",
                each,
                f"{baseline / seconds[name]:.2f}",
                f"{max(turn[1] for turn in turns):.1f}",
            )
        )
    print(hardware(), columns(rows), sep="\n")
    step = 1e3 * seconds["kgdist"] / (BEAM * (STEPS - 1) + 1)
    print(f"search: {step:.3f} ms a hypothesis step; rescore: {1e3 * median(rescoring):.3f} ms a scored token")
    print(f"MERT on 2,000 x 200 hypotheses, start-up and counts included: {time_mert(work):.1f} s")
    return None


if __name__ == "__main__":
    main()
