"""Beam 200 at paper size against OpenNMT-py or the textbook search, taking turns; then reverse scoring and MERT.

python -m benchmarks.decode_speed --opennmt .venv-opennmt
"""

import argparse
import json
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.harness import KGDIST, gains_by_bf16, hardware, paper_size_data, take_turns, timed, training
from benchmarks.opennmt import OpenNMT
from benchmarks.workload import Language
from kgdist.cli.request import columns
from kgdist.config import DecodeConfig
from kgdist.data.dataset import Dataset
from kgdist.data.examples import encode_rows
from kgdist.files import json_lines
from kgdist.records import Conversation
from kgdist.reranking.nbest import Header, Hypothesis, NBestRow
from kgdist.settings import load_config

BEAM, STEPS = 200, 30  # 29 words and EOS


def run_kgdist(work: Path, rows: list[Conversation], more: list[str]) -> list[float]:
    """Like OpenNMT-py's own clock, this leaves out start-up. Seconds a source, and seconds a reverse-scored token."""
    from kgdist.decoding.search import Searcher
    from kgdist.reranking.choice import listed, with_hypotheses
    from kgdist.reranking.generation import load_on_this_rank, with_reverse_scores

    export, reverse = (load_on_this_rank(str(work / name), name == "reverse") for name in ("seq2seq", "reverse"))
    forced = [f"decode.beam_size={BEAM}", f"decode.min_length={STEPS - 1}", f"decode.max_length={STEPS - 1}"]
    for _ in range(1 if export.model.device.type == "cpu" else 2):  # a GPU's first search sets its libraries up
        began = time.perf_counter()
        searcher = Searcher(export.model, export.tokenizer, load_config([], forced + more).decode)
        lists = [with_hypotheses(listed(row), own, searcher) for row, own in zip(rows, searcher.search(rows))]
    searched = time.perf_counter()
    if more:
        return [(searched - began) / len(rows)]
    assert all(len(row.hypotheses) == BEAM for row in with_reverse_scores(reverse, iter(lists)))
    tokens = sum(BEAM * (len(reverse.tokenizer.encode(row.context[-1])) + 1) for row in rows)
    return [(searched - began) / len(rows), (time.perf_counter() - searched) / tokens]


def run_textbook(work: Path, rows: list[Conversation], bf16: bool) -> list[float]:
    from benchmarks.textbook import Textbook, search_with_text
    from kgdist.reranking.generation import load_on_this_rank

    export = load_on_this_rank(str(work / "seq2seq"), reverse=False)
    model = Textbook(export.model).to(export.model.device)
    for _ in range(1 if export.model.device.type == "cpu" else 2):
        began = time.perf_counter()
        search_with_text(model, export.tokenizer, rows, BEAM, STEPS - 1, bf16)
    return [(time.perf_counter() - began) / len(rows)]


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
    parser.add_argument("--opennmt-batches", type=int, nargs="+", default=[8], help="its best one counts")
    parser.add_argument("--sources", type=int, default=8, help="at most 64")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--approximate", nargs="+", default=["decode.shortlist=8000"], help="settings to time too")
    parser.add_argument("--child", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args()
    work, dataset = options.work, Dataset(paper_size_data(options.work))
    rows = dataset.rows("general", "test")[: options.sources]
    if options.child is not None:
        figures = (
            run_textbook(work, rows, "bf16" in options.child)
            if "textbook" in options.child
            else run_kgdist(work, rows, options.child)
        )
        return print(json.dumps(figures))
    for variant in ("seq2seq", "reverse"):
        timed(*KGDIST, *training(dataset.folder, work / variant, variant, "train.steps=2"))

    def child(*words: str) -> tuple[float, ...]:
        run = timed(sys.executable, "-m", __spec__.name, *sys.argv[1:], "--child", *words)
        per_source, *per_token = json.loads(run.output.splitlines()[-1])
        return per_source, run.peak_gb, *per_token

    peers = {"textbook": partial(child, "textbook")}
    if options.opennmt:
        search = partial(OpenNMT(options.opennmt, dataset, work).search, encode_rows(rows, dataset.tokenizer).source)
        peers = {f"OpenNMT-py, batch {size}": partial(search, size) for size in options.opennmt_batches}
        peers["OpenNMT-py, without huge pages"] = partial(search, options.opennmt_batches[-1], huge_pages=False)
    ours = {"kgdist": child, ", ".join(["kgdist", *options.approximate]): partial(child, *options.approximate)}
    if gains_by_bf16():
        ours["textbook, bf16"] = partial(child, "textbook", "bf16")
        ours["kgdist, decode.precision=bf16"] = partial(child, "decode.precision=bf16")
    results = take_turns(peers | ours, options.rounds)

    seconds = {name: median(turn[0] for turn in turns) for name, turns in results.items()}
    table = [("beam 200, 30 steps", "seconds a source", "turns", "ratio", "peak GB")]
    for name, turns in results.items():
        each, peak = " ".join(f"{turn[0]:.3g}" for turn in turns), max(turn[1] for turn in turns)
        ratio = min(seconds[peer] for peer in peers) / seconds[name]
        table.append((name, f"{seconds[name]:.3g}", each, f"{ratio:.2f}", f"{peak:.1f}"))
    print(hardware(), columns(table), sep="\n")
    step, token = seconds["kgdist"] / (BEAM * (STEPS - 1) + 1), median(turn[2] for turn in results["kgdist"])
    print(f"search: {1e3 * step:.3g} ms a hypothesis step; rescore: {1e3 * token:.3g} ms a scored token")
    return print(f"MERT on 2,000 x 200 hypotheses, start-up and counts included: {time_mert(work):.1f} s")


if __name__ == "__main__":
    main()
