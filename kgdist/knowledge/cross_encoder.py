"""A model that reads two texts together, and scores how well the one answers or supports the other."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kgdist.errors import KgdistError
from kgdist.extras import require_extra

if TYPE_CHECKING:
    from torch import Tensor

_LONGEST_PAIR = 320  # tokens
_TOKENS_AT_ONCE = {"cpu": 2048, "cuda": 32_768}
_MOST_PADDING = {"cpu": 1.25, "cuda": 4.0}  # a batch's longest pair, against its shortest


class PairNetwork:
    """One with a single score, or one of natural language inference, whose score is the log-odds of entailment."""

    def __init__(self, key: str, name: str | Path, may_infer: bool, dropout: float = 0.0) -> None:
        """`key` is the setting that names it."""
        require_extra("pretrained", key, "transformers")
        import transformers

        from kgdist.knowledge.hub import NO_CODE, SAFE_WEIGHTS, loading

        with loading(key, name):
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, split_special_tokens=True, **NO_CODE)
            config = transformers.AutoConfig.from_pretrained(name, **NO_CODE)
            config.update({one: dropout for one in config.to_dict() if "dropout" in one})
            self.network, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                name, config=config, output_loading_info=True, **SAFE_WEIGHTS
            )
        labels = {label.lower(): place for place, label in config.id2label.items()}
        self._entails = labels.get("entailment") if may_infer and config.num_labels > 1 else None
        if report["missing_keys"] or (config.num_labels != 1 and self._entails is None):
            raise KgdistError(f"{key}: {name} is no cross-encoder, which gives one score for a pair of texts")
        self.batches([("", "")])  # only the first call changes the tokenizer's state

    def batches(self, pairs: Sequence[tuple[str, str]]) -> tuple[list[dict[str, "Tensor"]], list[int]]:
        """Pairs of like length go together, on the host. With the pairs' numbers, in their new order."""
        import torch
        from torch.nn.utils.rnn import pad_sequence

        device, longest = self.network.device.type, min(_LONGEST_PAIR, self.tokenizer.model_max_length)
        encoded = self.tokenizer(*map(list, zip(*pairs)), truncation=True, max_length=longest)
        lengths, groups = list(map(len, encoded["input_ids"])), list[list[int]]()
        for number in (order := sorted(range(len(pairs)), key=lengths.__getitem__)):
            size, last = lengths[number], groups[-1] if groups else []
            fits = last and size <= _MOST_PADDING[device] * lengths[last[0]] + 16
            if not (fits and size * len(last) < _TOKENS_AT_ONCE[device]):
                groups.append([])
            groups[-1].append(number)
        return [
            {name: pad_sequence([torch.tensor(rows[n]) for n in group], True) for name, rows in encoded.items()}
            for group in groups
        ], order

    def scores(self, batch: dict[str, "Tensor"]) -> "Tensor":
        logits = self.network(**{name: part.to(self.network.device) for name, part in batch.items()}).logits.float()
        if self._entails is None:
            return logits[:, 0]
        others = [label for label in range(logits.shape[1]) if label != self._entails]
        return logits[:, self._entails] - logits[:, others].logsumexp(1)


class CrossEncoder(PairNetwork):
    """Threads may share it."""

    def __init__(self, name: str | Path, device: str, trained: str = "") -> None:
        """`trained` is the fingerprint of one that kgdist has trained."""
        super().__init__("decode.checker", name, may_infer=bool(trained))
        from kgdist.knowledge.hub import helper_device

        self.network.requires_grad_(False).to(helper_device(device))

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        import torch

        if not (distinct := list(dict.fromkeys(pairs))):
            return []
        batches, order = self.batches(distinct)
        with torch.inference_mode():
            scores = dict(zip(map(distinct.__getitem__, order), torch.cat(list(map(self.scores, batches))).tolist()))
        return [scores[pair] for pair in pairs]


cross_encoder_of = functools.lru_cache(maxsize=2)(CrossEncoder)  # one that ranks, and a trained checker
