"""The unfinished hypotheses of a batch of sources, and what each may say next."""

import math

import torch
from torch import Tensor

from kgdist.config import DecodeConfig
from kgdist.data.examples import Examples
from kgdist.data.tokenizer import BOS, EOS
from kgdist.decoding.lexicon import Lexicons
from kgdist.models.copying import mix_vocabulary
from kgdist.models.network import ConversationModel


def _forbid(logits: Tensor, rows: Tensor, tokens: Tensor) -> None:
    """In the rows that are true, rule out the tokens listed."""
    if len(tokens) and rows.any():
        logits[rows.nonzero().T, tokens[:, None]] = -math.inf


class Frontier:
    """K hypotheses for each of B sources. Both numbers change as the search goes on.

    Tokens are places in the batch's lexicon; `said` gives their ids.
    """

    def __init__(self, model: ConversationModel, lexicons: Lexicons, config: DecodeConfig, examples: Examples) -> None:
        self._model, self._lexicon, self._config = model, lexicons.of(examples), config
        self._state = model.start(model.batch(examples))
        self.sources = torch.arange(len(examples), device=model.device)  # [B]
        self.tokens = torch.full((len(examples), 1, 1), BOS, device=model.device)  # [B, K, 1 + steps]
        self._words = torch.zeros(len(examples), 1, dtype=torch.long, device=model.device)  # [B, K]

    def next_scores(self) -> tuple[Tensor, Tensor]:
        """Logits [B, K, size] and offsets [B, K] that add up to the model's own log-probabilities.

        What the rules forbid is -inf. Adding the two is left to the caller, who needs only a few of the sums.
        """
        self._state, hidden, pointer = self._model.advance(self._state, self._lexicon.ids[self.tokens[..., -1]])
        rows, offsets = self._lexicon.logits(hidden, self.sources)
        logits, offsets = rows.unflatten(0, hidden.shape[:2]), offsets.view(hidden.shape[:2])
        if pointer is not None and self._state.memory:
            mix_vocabulary(logits, offsets, pointer, self._lexicon.places[self._state.memory.tokens])
        self._apply_rules(rows, self.tokens.flatten(0, 1), self._words.flatten())
        return logits, offsets

    def _apply_rules(self, logits: Tensor, tokens: Tensor, words: Tensor) -> None:
        lexicon, config = self._lexicon, self._config
        steps_left = config.max_tokens - (tokens.shape[1] - 1)
        words_wanted = max(config.min_length, 1) - words
        in_empty_word = lexicon.is_bare_space[tokens[:, -1]]  # a bare space opens a word, and something must follow
        logits[:, EOS].masked_fill_((words_wanted > 0) | in_empty_word, -math.inf)
        if steps_left == 0:
            logits[:, :EOS] = logits[:, EOS + 1 :] = -math.inf
            return
        logits.index_fill_(1, lexicon.unsayable, -math.inf)
        _forbid(logits, (words >= config.max_length) | in_empty_word, lexicon.word_starts)
        _forbid(logits, (words == 0) | (words_wanted >= steps_left), lexicon.continuations)
        _forbid(logits, words_wanted.clamp(min=1) >= steps_left, lexicon.bare_spaces)
        if 0 < (n := config.block_ngrams) < tokens.shape[1]:
            grams = tokens[:, 1:].unfold(1, n, 1)  # [rows, grams, n]
            row, gram = (grams[..., :-1] == tokens[:, None, tokens.shape[1] - n + 1 :]).all(2).nonzero().unbind(1)
            logits[row, grams[row, gram, -1]] = -math.inf

    def said(self, marked: Tensor) -> list[list[int]]:
        """The token ids of the hypotheses marked in [B, K]."""
        return self._lexicon.ids[self.tokens[marked][:, 1:]].tolist()

    def extend(self, kept: Tensor, origins: Tensor, tokens: Tensor) -> None:
        """Go on with the sources `kept` [B']: hypothesis `origins[b, k]` of each says `tokens[b, k]`."""
        self._state = self._state.select(kept, origins)
        self.sources = self.sources[kept]
        self.tokens = torch.cat([self.tokens[kept[:, None], origins], tokens[..., None]], 2)
        self._words = self._words[kept[:, None], origins] + self._lexicon.starts_word[tokens]
