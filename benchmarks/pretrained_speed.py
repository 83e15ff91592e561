"""A backbone under kgdist and under transformers' own `Seq2SeqTrainer` and `generate`, taking turns.

python -m benchmarks.pretrained_speed --data DATA

Both get the same model, batches, prompts, precision, dropout, clipping and fused Adam.
"""

import argparse
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.harness import KGDIST, flags, hardware, log_rows, settings, take_turns, timed, token_rate, training
from benchmarks.workload import Language, write_corpus
from kgdist.cli.request import columns
from kgdist.config import Mix
from kgdist.data.dataset import MANIFEST, Dataset
from kgdist.data.examples import encode_rows
from kgdist.data.streams import Stream
from kgdist.data.tokenizer import EOS
from kgdist.files import remove
from kgdist.settings import load_config

# kgdist changes no row, so that both train on the very same ones.
SAME_ROWS = (
    "train.vary_share=0",
    "train.decline_share=0",
    "train.thin_share=0",
    "train.validation_rows=8",
    "train.validate_every=1000000",
)


def generated_data(work: Path) -> Path:
    """Lengths are near those of questions on reviews: prompts of about 150 tokens, and replies of 30."""
    if not (work / "data" / MANIFEST).exists():
        inputs = write_corpus(work / "corpus", Language(300), 0, 6_000, 2_000, words=(14, 19))
        own = settings("knowledge.retriever=lexical", "knowledge.top_k=4", "holdout.rows=256")
        timed(*KGDIST, "prepare", "--config", "pretrained", *flags(inputs), "--out", work / "data", *own)
    return work / "data"


def _device():
    import torch

    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def _now() -> float:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _prompts(tokenizer, examples) -> list[list[int]]:
    from kgdist.models.pretrained.prompts import Prompter

    prompts = Prompter(tokenizer, is_causal=False, room=1 << 20)(examples, grounded=True)
    return [prompts[number].tolist() for number in range(len(prompts))]


def trainer_rate(data: Path, steps: int, warm_up: int, *pairs: str) -> float:
    """Target tokens a second, after the warm-up. Rows are tokenised beforehand, and padded batch by batch."""
    import torch
    import transformers

    from kgdist.cluster.device import choose_precision
    from kgdist.models.pretrained.weights import load_network

    config, dataset = load_config(["pretrained"], pairs), Dataset(data)
    size, ids = config.train.batch_size, dataset.tokenizer.backbone_ids
    examples = Stream(dataset, Mix("grounded", "facts"), config.seed).read(0, size * (warm_up + steps))
    targets = examples.target.append(EOS)
    rows = [
        {"input_ids": prompt, "labels": ids[targets[number]].tolist()}
        for number, prompt in enumerate(_prompts(dataset.tokenizer, examples))
    ]
    network, clock = load_network(config.model.backbone, config.model.dropout), {}
    precision = choose_precision(config.train.precision, _device(), network.config.hidden_size, fits_fp16=False)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step in (warm_up, warm_up + steps):
                clock[state.global_step] = _now()

    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.Seq2SeqTrainingArguments(
            scratch,
            per_device_train_batch_size=size,
            max_steps=warm_up + steps,
            learning_rate=config.train.learning_rate,
            max_grad_norm=config.train.clip_norm,
            optim="adamw_torch_fused",
            bf16=precision == "bf16",
            use_cpu=not torch.cuda.is_available(),
            train_sampling_strategy="sequential",
            save_strategy="no",
            disable_tqdm=True,
        )
        collator = transformers.DataCollatorForSeq2Seq(
            transformers.AutoTokenizer.from_pretrained(config.model.backbone), network
        )
        transformers.Seq2SeqTrainer(network, arguments, collator, rows, callbacks=[Clock()]).train()
    return int(targets.lengths[size * warm_up :].sum()) / (clock[warm_up + steps] - clock[warm_up])


def kgdist_rate(data: Path, run: Path, steps: int, warm_up: int, *pairs: str) -> tuple[float, float]:
    remove(run)
    own = f"train.steps={warm_up + steps}", "train.log_every=1", *SAME_ROWS, *pairs
    peak = timed(*KGDIST, *training(data, run, "facts", *own, recipe="pretrained")).peak_gb
    return token_rate(log_rows(run / "metrics.jsonl")[warm_up:]), peak


def search_rates(data: Path, run: Path, sources: int, beam: int, tokens: int = 30) -> tuple[float, float]:
    """Sources a second of `generate` and of kgdist, with text, on one export.

    Every reply is made `tokens` long, so that neither gains by stopping sooner. `generate` gets its best batch size.
    """
    import torch
    import transformers

    from kgdist.config import DecodeConfig
    from kgdist.decoding.search import Searcher
    from kgdist.models.export import load_export

    export, rows, device = load_export(run, _device()), Dataset(data).rows("grounded", "test")[:sources], _device()
    config = DecodeConfig(beam_size=beam, min_length=tokens, max_length=tokens, max_tokens=tokens)
    searcher = Searcher(export.model, export.tokenizer, config)
    dtype = torch.bfloat16 if searcher.config.precision == "bf16" else torch.float32
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(run / "model", dtype=dtype).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    prompts = _prompts(export.tokenizer, encode_rows(rows, export.tokenizer))

    def theirs(size: int, count: int) -> None:
        for start in range(0, count, size):
            inputs = tokenizer.pad({"input_ids": prompts[start : start + size]}, return_tensors="pt").to(device)
            lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens + 1}
            tokenizer.batch_decode(network.generate(**inputs, num_beams=beam, num_return_sequences=beam, **lengths))

    def rate(search) -> float:
        search(len(rows) if device.type == "cuda" else 0)
        began = _now()
        search(len(rows))
        return len(rows) / (_now() - began)

    best = max(rate(partial(theirs, size)) for size in ((64,) if device.type == "cuda" else (8, 32)))
    return best, rate(lambda count: list(searcher.search(rows[:count])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark/pretrained"))
    parser.add_argument("--data", type=Path, help="prepared with --config pretrained (default: generated)")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--beams", type=int, nargs="*", default=[4])
    parser.add_argument("--set", action="append", default=[], help="for both, such as model.dropout=0.1")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    data, run, warm_up = options.data or generated_data(options.work), options.work / "run", 5
    if options.child == ["train"]:
        return print(trainer_rate(data, options.steps, warm_up, *options.set))
    if options.child:
        return print(json.dumps(search_rates(data, run, 32, int(options.child[0]))))

    def child(what: object) -> tuple:
        done = timed(sys.executable, "-m", __spec__.name, *sys.argv[1:], "--child", what)
        return json.loads(done.output.splitlines()[-1]), done.peak_gb

    ours = partial(kgdist_rate, data, run, options.steps, warm_up, *options.set)
    trained = take_turns({"Seq2SeqTrainer": partial(child, "train"), "kgdist": ours}, options.rounds)
    races = {"training, target tokens": [[rate for rate, _ in turns] for turns in trained.values()]}
    for beam, turns in take_turns({beam: partial(child, beam) for beam in options.beams}, options.rounds).items():
        races[f"beam {beam}, sources"] = list(zip(*(rates for rates, _ in turns)))
    rows = [("a second", "transformers", "kgdist", "ratio")]
    for name, (theirs, own) in races.items():
        each = (" ".join(f"{rate:.4g}" for rate in rates) for rates in (theirs, own))
        rows.append((name, *each, f"{median(own) / median(theirs):.2f}"))
    peaks = (f"{name} {max(peak for _, peak in turns):.1f}" for name, turns in trained.items())
    return print(hardware(), columns(rows), f"peak GB in training: {', '.join(peaks)}", sep="\n")


if __name__ == "__main__":
    main()
