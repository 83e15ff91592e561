"""The unfinished hypotheses of a batch of sources, and what each may say next."""

import math

import torch
from torch import Tensor

from kgdist.config import DecodeConfig
from kgdist.data.examples import Examples
from kgdist.data.tokenizer import BOS, EOS, Tokenizer
from kgdist.errors import KgdistError
from kgdist.model.copying import mix_vocabulary
from kgdist.model.network import ConversationModel

BLOCK = 128  # the vocabulary is padded to whole blocks, for `best_in_blocks`
_TOKENS_PER_WORD = 4


class Lexicon:
    """What a search needs of a model's vocabulary, set up once and kept between searches."""

    def __init__(self, model: ConversationModel, tokenizer: Tokenizer, config: DecodeConfig) -> None:
        self.model, self.config = model, config
        self.size = math.ceil(len(tokenizer) / BLOCK) * BLOCK
        per_word = 1 if tokenizer.config.type == "word" else _TOKENS_PER_WORD
        self.max_tokens = config.max_tokens or config.max_length * per_word
        if self.max_tokens < config.min_length:
            raise KgdistError(f"decode.max_tokens ({self.max_tokens}) is below decode.min_length ({config.min_length})")

        def padded(flags: object) -> Tensor:
            return torch.nn.functional.pad(torch.as_tensor(flags, device=model.device), (0, self.size - len(tokenizer)))

        self.starts_word, self.is_bare_space = padded(tokenizer.starts_word), padded(tokenizer.is_bare_space)
        self.bare_spaces, self.unsayable = (
            self.is_bare_space.nonzero()[:, 0],
            padded(tokenizer.unsayable).nonzero()[:, 0],
        )
        self.ends_word = self.starts_word.clone()
        self.ends_word[EOS] = True
        weight, bias = model.output_layer
        self._weight = torch.nn.functional.pad(weight.detach(), (0, 0, 0, self.size - len(tokenizer)))
        self._bias = torch.nn.functional.pad(bias.detach(), (0, self.size - len(tokenizer)), value=-math.inf)
        self._buffer = self._bias.new_empty(0, self.size)

    def log_probs(self, hidden: Tensor) -> Tensor:
        """[rows, size], in a buffer that the next call reuses."""
        if len(self._buffer) < len(hidden):
            self._buffer = self._bias.new_empty(len(hidden), self.size)
        logits = torch.addmm(self._bias, hidden, self._weight.t(), out=self._buffer[: len(hidden)])
        return torch.log_softmax(logits, 1, out=logits)


def _forbid(log_probs: Tensor, rows: Tensor, tokens: Tensor) -> None:
    """In the rows [rows] that are true, rule out the tokens [size] that are true."""
    if rows.any():
        log_probs[rows] = log_probs[rows].masked_fill_(tokens, -math.inf)


class Frontier:
    """K hypotheses for each of B sources. Both numbers change as the search goes on."""

    def __init__(self, lexicon: Lexicon, examples: Examples) -> None:
        self._lexicon = lexicon
        device = lexicon.model.device
        self._state = lexicon.model.start(lexicon.model.batch(examples))
        self.sources = torch.arange(len(examples), device=device)  # [B]
        self.tokens = torch.full((len(examples), 1, 1), BOS, device=device)  # [B, K, 1 + steps]
        self._words = torch.zeros(len(examples), 1, dtype=torch.long, device=device)  # [B, K]

    def next_log_probs(self) -> Tensor:
        """The model's own log-probabilities [B, K, size], with -inf for what the rules forbid."""
        self._state, hidden, pointer = self._lexicon.model.advance(self._state, self.tokens[..., -1])
        log_probs = self._lexicon.log_probs(hidden.flatten(0, 1))
        by_source = log_probs.unflatten(0, hidden.shape[:2])
        if pointer is not None and self._state.memory:
            mix_vocabulary(by_source, pointer, self._state.memory)
        self._apply_rules(log_probs, self.tokens.flatten(0, 1), self._words.flatten())
        return by_source

    def _apply_rules(self, log_probs: Tensor, tokens: Tensor, words: Tensor) -> None:
        lexicon, config = self._lexicon, self._lexicon.config
        steps_left = lexicon.max_tokens - (tokens.shape[1] - 1)
        words_wanted = max(config.min_length, 1) - words
        log_probs.index_fill_(1, lexicon.unsayable, -math.inf)
        log_probs[:, EOS].masked_fill_(words_wanted > 0, -math.inf)
        if steps_left == 0:
            log_probs[:, :EOS] = log_probs[:, EOS + 1 :] = -math.inf
            return
        _forbid(log_probs, words >= config.max_length, lexicon.starts_word)
        _forbid(log_probs, (words == 0) | (words_wanted >= steps_left), ~lexicon.starts_word)
        # A bare space opens a word, so it needs a step to spare, and something must follow it.
        no_spare_step = (words_wanted.clamp(min=1) >= steps_left)[:, None]
        log_probs[:, lexicon.bare_spaces] = log_probs[:, lexicon.bare_spaces].masked_fill(no_spare_step, -math.inf)
        _forbid(log_probs, lexicon.is_bare_space[tokens[:, -1]], lexicon.ends_word)
        if 0 < (n := config.block_ngrams) < tokens.shape[1]:
            grams = tokens[:, 1:].unfold(1, n, 1)  # [rows, grams, n]
            row, gram = (grams[..., :-1] == tokens[:, None, tokens.shape[1] - n + 1 :]).all(2).nonzero().unbind(1)
            log_probs[row, grams[row, gram, -1]] = -math.inf

    def extend(self, kept: Tensor, origins: Tensor, tokens: Tensor) -> None:
        """Go on with the sources `kept` [B']: hypothesis `origins[b, k]` of each says `tokens[b, k]`."""
        self._state = self._state.select(kept, origins)
        self.sources = self.sources[kept]
        self.tokens = torch.cat([self.tokens[kept[:, None], origins], tokens[..., None]], 2)
        self._words = self._words[kept[:, None], origins] + self._lexicon.starts_word[tokens]
