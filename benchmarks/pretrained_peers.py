"""What a backbone is raced against: TRL's `SFTTrainer`, `Seq2SeqTrainer`, `generate` and a plain forward pass.

Each gets kgdist's own tokens, and the same precision, clipping and fused Adam.
"""

import importlib.util
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers
from msgspec.structs import replace

from kgdist.cluster.device import choose_precision
from kgdist.config import Config, DecodeConfig, Mix
from kgdist.data.dataset import Dataset
from kgdist.data.examples import encode_rows
from kgdist.data.streams import Stream
from kgdist.decoding.search import Searcher
from kgdist.kernels.forms import DTYPES, without_tf32
from kgdist.models.export import load_export
from kgdist.models.families import build_model
from kgdist.models.pretrained.architectures import network_class, read_config
from kgdist.models.scoring import score_examples

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
REPLIES = 8  # to each prompt that is scored

Pair = tuple[list[int], list[int]]  # a prompt, and the tokens to predict


@dataclass(frozen=True)
class Trained:
    rate: float  # target tokens a second
    tokens: int  # those that were timed


def _now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def _pairs(model, examples) -> list[Pair]:
    prompts, targets = model.prompts(examples, True), model.replies(examples)[1]
    return [(prompts[number].tolist(), targets[number].tolist()) for number in range(len(examples))]


def first_rows(data: Path, config: Config, steps: int) -> list[Pair]:
    """Those of a run's first steps."""
    dataset = Dataset(data)
    examples = Stream(dataset, Mix("grounded", "facts"), config.seed).read(0, config.train.batch_size * steps)
    return _pairs(build_model(config.model, dataset.tokenizer, True), examples)


def _network(name: str | Path, dtype: torch.dtype, dropout: float = 0.0, **others):
    config = read_config(name, dropout)
    return network_class(config).from_pretrained(name, config=config, dtype=dtype, **others).to(DEVICE)


def _sft_trainer(config: Config, pairs: list[Pair], arguments: dict, clock):
    import datasets
    import trl

    has_flash, has_liger = (ON_GPU and bool(importlib.util.find_spec(name)) for name in ("flash_attn", "liger_kernel"))
    attention = {"attn_implementation": "flash_attention_2"} if has_flash else {}
    rows = [{"input_ids": [*one, *other], "completion_mask": [0] * len(one) + [1] * len(other)} for one, other in pairs]
    own = {"completion_only_loss": True, "max_length": None, "padding_free": has_flash, "use_liger_kernel": has_liger}
    return trl.SFTTrainer(
        _network(config.model.backbone, torch.float32, config.model.dropout, **attention),
        trl.SFTConfig(**arguments, **own),
        train_dataset=datasets.Dataset.from_list(rows),
        callbacks=[clock],
    )


def _seq2seq_trainer(config: Config, pairs: list[Pair], arguments: dict, clock):
    network = _network(config.model.backbone, torch.float32, config.model.dropout)
    return transformers.Seq2SeqTrainer(
        network,
        transformers.Seq2SeqTrainingArguments(**arguments),
        transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(config.model.backbone), network),
        [{"input_ids": prompt, "labels": target} for prompt, target in pairs],
        callbacks=[clock],
    )


def peer_training(config: Config, pairs: list[Pair], warm_up: int, passes: int = 1) -> Trained:
    """The rows after the warm-up are grouped by length, and each step takes its batch in so many `passes`.

    A long run has more rows to group, and so less padding. So the share of its input that is padding here is taken
    off the peer's time.
    """
    sizes, size, times = read_config(config.model.backbone), config.train.batch_size, []

    def length(pair: Pair) -> int:
        return len(pair[0]) + (0 if sizes.is_encoder_decoder else len(pair[1]))

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            times.append(_now())

    early, timed = (sorted(own, key=length, reverse=True) for own in (pairs[: size * warm_up], pairs[size * warm_up :]))
    width = sizes.get_text_config(decoder=True).hidden_size
    with tempfile.TemporaryDirectory() as scratch:
        arguments = {
            "output_dir": scratch,
            "per_device_train_batch_size": size // passes,
            "gradient_accumulation_steps": passes,
            "max_steps": len(pairs) // size,
            "learning_rate": config.train.learning_rate,
            "max_grad_norm": config.train.clip_norm,
            "optim": "adamw_torch_fused",
            "bf16": choose_precision(config.train.precision, DEVICE, width, fits_fp16=False) == "bf16",
            "gradient_checkpointing": False,
            "use_cpu": not ON_GPU,
            "train_sampling_strategy": "sequential",
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        trainer = _seq2seq_trainer if sizes.is_encoder_decoder else _sft_trainer
        trainer(config, early + timed, arguments, Clock()).train()
    real_share = sum(map(length, timed)) / (sum(map(length, timed[:: size // passes])) * (size // passes))
    tokens = sum(len(target) for _, target in timed)
    return Trained(tokens / ((times[-1] - times[warm_up - 1]) * real_share), tokens)


def _rate(work, count: int) -> float:
    """`work(n)` does the first n. A GPU warms up on all of them, and a CPU on one."""
    work(count if ON_GPU else 1)
    began = _now()
    work(count)
    return count / (_now() - began)


@torch.inference_mode()
def scoring_rates(data: Path, run: Path, prompts: int) -> tuple[float, float]:
    """Prompts a second, in fp32, of a causal model's forward pass for each reply, and of kgdist.

    The forward pass makes logits only for the reply.
    """
    export, rows = load_export(run, DEVICE), Dataset(data).rows("grounded", "test")
    asked = [
        replace(rows[one], response=rows[one + other].response) for one in range(prompts) for other in range(REPLIES)
    ]
    examples, network, scores = encode_rows(asked, export.tokenizer), _network(run / "model", torch.float32), {}
    pairs = _pairs(export.model, examples)

    def forward(prompt: list[int], target: list[int]) -> torch.Tensor:
        tokens = torch.tensor([prompt + target], device=DEVICE)
        logits = network(tokens[:, :-1], logits_to_keep=len(target), use_cache=False).logits[0]
        return -torch.nn.functional.cross_entropy(logits, tokens[0, len(prompt) :], reduction="sum")

    def theirs(count: int) -> None:
        with without_tf32(DEVICE):
            scores["theirs"] = torch.stack([forward(*pair) for pair in pairs[:count]]).cpu()

    def ours(count: int) -> None:
        scores["ours"] = torch.tensor(score_examples(export.model, encode_rows(asked[:count], export.tokenizer)))

    rates = _rate(theirs, len(asked)) / REPLIES, _rate(ours, len(asked)) / REPLIES
    torch.testing.assert_close(scores["ours"].float(), scores["theirs"], atol=0.01, rtol=0)
    return rates


def search_rates(data: Path, run: Path, sources: int, beam: int, tokens: int = 30) -> tuple[float, float]:
    """Sources a second of `generate` and of kgdist, with text, on one export.

    Every reply is made `tokens` long, so that neither gains by stopping sooner. `generate` gets its best batch size.
    """
    export, rows = load_export(run, DEVICE), Dataset(data).rows("grounded", "test")[:sources]
    config = DecodeConfig(beam_size=beam, min_length=tokens, max_length=tokens, max_tokens=tokens)
    searcher = Searcher(export.model, export.tokenizer, config)
    network = _network(run / "model", DTYPES[searcher.config.precision])
    side = "right" if network.config.is_encoder_decoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model", padding_side=side)
    prompts = [prompt for prompt, _ in _pairs(export.model, encode_rows(rows, export.tokenizer))]
    own = {"min_new_tokens": tokens, "max_new_tokens": tokens + 1, "num_beams": beam, "num_return_sequences": beam}

    def theirs(size: int, count: int) -> None:
        for start in range(0, count, size):
            inputs = tokenizer.pad({"input_ids": prompts[start : min(start + size, count)]}, return_tensors="pt")
            tokenizer.batch_decode(network.generate(**inputs.to(DEVICE), **own))

    batch_sizes = {64} if ON_GPU else {min(8, sources), min(32, sources)}
    best = max(_rate(partial(theirs, size), len(rows)) for size in batch_sizes)
    return best, _rate(lambda count: list(searcher.search(rows[:count])), len(rows))
