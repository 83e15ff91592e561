"""The beam state: the unfinished hypotheses of a batch of sources."""

import math

import torch
from torch import Tensor

from kgdist.config import DecodeConfig
from kgdist.data.examples import Examples
from kgdist.data.tokenizer import BOS, DECLINE, EOS
from kgdist.decoding.contrast import contrast_gains
from kgdist.decoding.rules import END, RuleState, block_repeats
from kgdist.decoding.vocabulary import OutputVocabulary
from kgdist.kernels.forms import using
from kgdist.kernels.logits import Scorer, Scores
from kgdist.models.protocol import Decoder, Model, Prediction


class Hypotheses:
    """K hypotheses for each of B sources. Tokens are places in the output vocabulary."""

    def __init__(
        self, model: Model, vocabulary: OutputVocabulary, config: DecodeConfig, by_length: Tensor, examples: Examples
    ) -> None:
        """`by_length` holds the config's `length_rules`."""
        self.vocabulary, self._config, device = vocabulary, config, model.device
        with using(None):  # the encoder runs once, in fp32
            self._decoder = model.start_decoding(examples)
            contrasts = config.contrast and model.reads_facts and len(examples.facts)
            self._no_facts_decoder = model.start_decoding(examples.without_facts()) if contrasts else None
        self._scorer, self._absent = Scorer(vocabulary.layer), vocabulary.absent
        self._rules, self._by_length = RuleState.start(len(examples), device), by_length
        self._last = torch.full((len(examples), 1), BOS, device=device)
        self.steps = 0
        self.sources = torch.arange(len(examples), device=device)  # [B]
        self.tokens = torch.zeros(len(examples), 1, config.max_tokens, dtype=torch.int32, device=device)
        self.text_hashes = torch.zeros_like(self._last)  # [B, K]; the same for all spellings of a text
        # [B, K]: what the contrast has added to each one's score, and would have if it ended now
        self._gained = self.gained_at_end = torch.zeros_like(self._last, dtype=torch.float32)

    @property
    def contrasts(self) -> bool:
        """Whether this is context-aware decoding: a second decoder reads the same sources without their facts."""
        return self._no_facts_decoder is not None

    @property
    def at_limit(self) -> Tensor | None:
        """[B, K]: those that have as many words or tokens as a reply may. None while it is too early for any."""
        words, tokens = self._config.max_length or 0, self._config.max_tokens
        return (self._rules.words >= words) | (self.steps == tokens) if self.steps >= min(words, tokens) else None

    def _predict(self, decoder: Decoder) -> Prediction:
        dtype = self.vocabulary.layer.bias.dtype
        half_on_gpu = self._last.is_cuda and dtype != torch.float32
        with torch.autocast(self._last.device.type, dtype if half_on_gpu else None, half_on_gpu):
            return decoder.step(self.vocabulary.ids[self._last])

    def _log_probs(self, decoder: Decoder, allowed: Tensor) -> Tensor:
        """[B, K, size], before the rules."""
        prediction, found = self._predict(decoder), []

        def keep(logits: Tensor, offsets: Tensor) -> None:
            if prediction.revise:
                prediction.revise(logits, offsets, self.vocabulary.places)
            found.append(logits + offsets[..., None])

        self._scorer(prediction.hidden, allowed, self._absent, keep)
        return found[0]

    def next_scores(self) -> tuple[Scores, Tensor]:
        """Log-probabilities under the rules and any contrast, and those of ending here [B, K], or -inf."""
        config, prediction = self._config, self._predict(self._decoder)
        allowed = self._rules.allowed(self._by_length[min(config.max_tokens - self.steps, len(self._by_length) - 1)])
        without_facts = self._log_probs(self._no_facts_decoder, allowed) if self._no_facts_decoder else None
        may_repeat = 0 < config.block_ngrams <= self.steps

        def revise(logits: Tensor, offsets: Tensor) -> None:
            if prediction.revise:
                prediction.revise(logits, offsets, self.vocabulary.places)
            if without_facts is not None:
                self._gains = contrast_gains(logits + offsets[..., None], without_facts, config.contrast)
                self._gains[..., DECLINE] = 0  # whether to decline is the model's own affair
                self.gained_at_end = self._gained + self._gains[..., EOS]
                logits += self._gains
            if may_repeat:
                block_repeats(logits, self.tokens[..., : self.steps], config.block_ngrams)

        revises = prediction.revise or may_repeat or self._no_facts_decoder
        scores = self._scorer(prediction.hidden, allowed, self._absent, revise if revises else None)
        if not self.steps:
            self.declining = (scores.specials[..., DECLINE] + scores.offsets)[:, 0].exp()  # [all sources]
        return scores, (scores.specials[..., EOS] + scores.offsets).masked_fill((allowed & END) == 0, -math.inf)

    def extend(self, parents: Tensor, tokens: Tensor, kept: Tensor | None = None) -> None:
        """Go on with the sources `kept` [B'], or all: hypothesis `parents[b, k]` of each says `tokens[b, k]`."""
        if kept is None:
            kept = torch.arange(len(parents), device=parents.device)
        else:
            self.sources = self.sources[kept]
            self._absent = None if self._absent is None else self._absent[:, kept]
        self._decoder.reorder(kept, parents)
        chosen = kept[:, None], parents
        if self._no_facts_decoder:
            self._no_facts_decoder.reorder(kept, parents)
            self._gained = self._gained[chosen] + self._gains[(*chosen, tokens)]
        self._rules = self._rules.after(chosen, self.vocabulary.rules[:, tokens])
        factor, term = self.vocabulary.spellings[:, tokens].unbind()
        self.text_hashes = self.text_hashes[chosen] * factor + term
        self.tokens = self.tokens[chosen]
        self.tokens[..., self.steps] = self._last = tokens
        self.steps += 1
