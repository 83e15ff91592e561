"""The beam state: the unfinished hypotheses of a batch of sources."""

import math

import torch
from torch import Tensor

from kgdist.config import DecodeConfig
from kgdist.data.examples import Examples
from kgdist.data.tokenizer import BOS
from kgdist.decoding.rules import RuleState, block_repeats
from kgdist.decoding.vocabulary import OutputVocabulary
from kgdist.kernels.forms import using
from kgdist.kernels.logits import Scorer, Scores
from kgdist.models.protocol import Model


class Hypotheses:
    """K hypotheses for each of B sources. Tokens are places in the output vocabulary."""

    def __init__(self, model: Model, vocabulary: OutputVocabulary, config: DecodeConfig, examples: Examples) -> None:
        self.vocabulary, self._config, device = vocabulary, config, model.device
        with using(None):  # the encoder runs once, in fp32
            self._decoder = model.start_decoding(examples)
        self._scorer, self._absent = Scorer(vocabulary.layer), vocabulary.absent
        self._rules = RuleState.start(len(examples), device)
        self._last = torch.full((len(examples), 1), BOS, device=device)
        self.steps = 0
        self.sources = torch.arange(len(examples), device=device)  # [B]
        self.tokens = torch.zeros(len(examples), 1, config.max_tokens, dtype=torch.int32, device=device)
        self.text_hashes = torch.zeros_like(self._last)  # [B, K]; the same for all spellings of a text

    def next_scores(self) -> tuple[Scores, Tensor]:
        """The model's own log-probabilities under the rules, and those of ending here [B, K], or -inf."""
        config, vocabulary, dtype = self._config, self.vocabulary, self.vocabulary.layer.weight.dtype
        half_on_gpu = self._last.is_cuda and dtype != torch.float32
        with torch.autocast(self._last.device.type, dtype if half_on_gpu else None, half_on_gpu):
            prediction = self._decoder.step(vocabulary.ids[self._last])
        may_repeat = 0 < config.block_ngrams <= self.steps

        def revise(logits: Tensor, offsets: Tensor) -> None:
            if prediction.revise:
                prediction.revise(logits, offsets, vocabulary.places)
            if may_repeat:
                block_repeats(logits, self.tokens[..., : self.steps], config.block_ngrams)

        allowed, may_end = self._rules.allowed(config.max_tokens - self.steps, config)
        scores = self._scorer(
            prediction.hidden, allowed, self._absent, revise if prediction.revise or may_repeat else None
        )
        return scores, (scores.end + scores.offsets).masked_fill(~may_end, -math.inf)

    def extend(self, parents: Tensor, tokens: Tensor, kept: Tensor | None = None) -> None:
        """Go on with the sources `kept` [B'], or all: hypothesis `parents[b, k]` of each says `tokens[b, k]`."""
        if kept is None:
            kept = torch.arange(len(parents), device=parents.device)
        else:
            self.sources = self.sources[kept]
            self._absent = None if self._absent is None else self._absent[:, kept]
        self._decoder.reorder(kept, parents)
        self._rules = self._rules.after(kept, parents, self.vocabulary.rules[:, tokens])
        factor, term = self.vocabulary.spellings[:, tokens]
        self.text_hashes = self.text_hashes[kept[:, None], parents] * factor + term
        self.tokens = self.tokens[kept[:, None], parents]
        self.tokens[..., self.steps] = self._last = tokens
        self.steps += 1
