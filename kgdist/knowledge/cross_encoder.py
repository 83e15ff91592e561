"""A model that reads a question and a passage together, and scores how well the one answers the other."""

import functools
from collections.abc import Sequence

from kgdist.errors import KgdistError
from kgdist.extras import require_extra

_LONGEST_PAIR = 320  # tokens
_TOKENS_AT_ONCE = {"cpu": 2048, "cuda": 32_768}
_MOST_PADDING = {"cpu": 1.25, "cuda": 4.0}  # a batch's longest pair, against its shortest


class CrossEncoder:
    """Threads may share it."""

    def __init__(self, name: str, device: str) -> None:
        require_extra("pretrained", "decode.checker", "transformers")
        import transformers

        from kgdist.knowledge.hub import NO_CODE, SAFE_WEIGHTS, helper_device, loading

        with loading("decode.checker", name):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, split_special_tokens=True, **NO_CODE)
            self._model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                name, output_loading_info=True, **SAFE_WEIGHTS
            )
        if report["missing_keys"] or self._model.config.num_labels != 1:
            raise KgdistError(f"decode.checker: {name} is no cross-encoder, which gives one score for a pair of texts")
        self._model.requires_grad_(False).to(helper_device(device))
        self([("", "")])  # only the first call changes the tokenizer's state

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """Pairs of like length go through together."""
        import torch
        from torch.nn.utils.rnn import pad_sequence

        if not (distinct := list(dict.fromkeys(pairs))):
            return []
        device, longest = self._model.device, min(_LONGEST_PAIR, self._tokenizer.model_max_length)
        encoded = self._tokenizer(*map(list, zip(*distinct)), truncation=True, max_length=longest)
        lengths, batches = list(map(len, encoded["input_ids"])), list[list[int]]()
        for number in sorted(range(len(distinct)), key=lengths.__getitem__):
            size, last = lengths[number], batches[-1] if batches else []
            fits = last and size <= _MOST_PADDING[device.type] * lengths[last[0]] + 16
            if not (fits and size * len(last) < _TOKENS_AT_ONCE[device.type]):
                batches.append([])
            batches[-1].append(number)
        scores: dict[tuple[str, str], float] = {}
        for batch in batches:
            inputs = {
                name: pad_sequence([torch.tensor(rows[n]) for n in batch], True).to(device)
                for name, rows in encoded.items()
            }
            with torch.inference_mode():
                scores |= zip((distinct[n] for n in batch), self._model(**inputs).logits[:, 0].tolist())
        return [scores[pair] for pair in pairs]


cross_encoder_of = functools.lru_cache(maxsize=1)(CrossEncoder)
