"""Beam search and sampling."""

import functools
import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from kgdist.config import DecodeConfig
from kgdist.data.examples import Examples, encode_rows
from kgdist.data.tokenizer import EOS, Tokenizer
from kgdist.decoding.frontier import Frontier
from kgdist.decoding.lexicon import BLOCK, Lexicons
from kgdist.errors import KgdistError
from kgdist.models.network import ConversationModel
from kgdist.records import Conversation

_HYPOTHESES_AT_ONCE = {"cpu": 800, "cuda": 12_800}
_TOKENS_PER_WORD = 4  # the default allowance of subword steps


@dataclass(frozen=True)
class Finished:
    text: str
    log_prob: float  # of `tokens` and EOS, with no length penalty
    tokens: list[int]


class _NBest:
    """The best finished hypotheses of one source. Two spellings of one text count once, at the better score."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._by_text: dict[str, Finished] = {}

    def add(self, found: Finished) -> None:
        if found.text and (found.text not in self._by_text or self._by_text[found.text].log_prob < found.log_prob):
            self._by_text[found.text] = found

    def best(self) -> list[Finished]:
        return heapq.nlargest(self._size, self._by_text.values(), key=lambda found: found.log_prob)

    def floor(self) -> float:
        """What a hypothesis must beat to enter the list."""
        return self.best()[-1].log_prob if len(self._by_text) >= self._size else -math.inf


def best_in_blocks(logits: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """`topk` over `scores[..., None] + logits` [B, K, size]: the values, hypotheses and tokens, each [B, k].

    The best k entries lie in the k blocks with the best maxima, so only those blocks are searched.
    """
    blocks = logits.permute(2, 0, 1).unflatten(0, (-1, BLOCK))  # [blocks, BLOCK, B, K], as they lie in memory
    maxima = (blocks.amax(1) + scores).transpose(0, 1).flatten(1)
    chosen = maxima.topk(min(k, maxima.shape[1]), sorted=False).indices
    block, origin = chosen // scores.shape[1], chosen % scores.shape[1]
    source = torch.arange(len(scores), device=scores.device)[:, None]
    entries = (blocks[block, :, source, origin] + scores.gather(1, origin)[..., None]).flatten(1)
    values, places = entries.topk(min(k, entries.shape[1]))
    return values, origin.gather(1, places // BLOCK), block.gather(1, places // BLOCK) * BLOCK + places % BLOCK


class Searcher:
    def __init__(self, model: ConversationModel, tokenizer: Tokenizer, config: DecodeConfig, seed: int = 0) -> None:
        per_word = 1 if tokenizer.config.type == "word" else _TOKENS_PER_WORD
        config = replace(config, max_tokens=config.max_tokens or config.max_length * per_word)
        if config.max_tokens < config.min_length:
            raise KgdistError(f"decode.max_tokens ({config.max_tokens}) is below decode.min_length")
        self._tokenizer, self._config, self._seed = tokenizer, config, seed
        self._start = functools.partial(Frontier, model, Lexicons(model, tokenizer, config), config)
        self.width = {"beam": config.beam_size, "greedy": 1}.get(config.method, config.samples)
        self._batch_size = config.batch_size or max(1, min(64, _HYPOTHESES_AT_ONCE[model.device.type] // self.width))

    @torch.inference_mode()
    def search(self, rows: Sequence[Conversation], n_best: int | None = None) -> Iterator[list[Finished]]:
        """For each grounded row, up to `n_best` different replies, best first. Fewer end a beam search sooner."""
        method = self._beam if self._config.method in ("beam", "greedy") else self._sample
        for start in range(0, len(rows), self._batch_size):
            chunk = [Conversation(row.context, facts=row.facts) for row in rows[start : start + self._batch_size]]
            lists = [_NBest(n_best or self.width) for _ in chunk]
            method(encode_rows(chunk, self._tokenizer), lists)
            for found in lists:
                if not (best := found.best()):
                    raise KgdistError(
                        "no reply meets the settings; lower decode.min_length or raise decode.block_ngrams"
                    )
                yield best

    def _collect(self, frontier: Frontier, ending: Tensor, scores: Tensor, lists: list[_NBest]) -> list[int]:
        """File the hypotheses marked in `ending` [B, K]; return their sources."""
        sources = frontier.sources[ending.nonzero()[:, 0]].tolist()
        for source, tokens, score in zip(sources, frontier.said(ending), scores[ending].tolist()):
            lists[source].add(Finished(self._tokenizer.decode(tokens), score, tokens))
        return sources

    def _beam(self, examples: Examples, lists: list[_NBest]) -> None:
        frontier = self._start(examples)
        scores = torch.zeros(len(examples), 1, device=frontier.sources.device)  # [B, K]
        floors = torch.full_like(scores, -math.inf)
        while True:
            logits, offsets = frontier.next_scores()
            ended = scores + offsets + logits[..., EOS]
            logits[..., EOS] = -math.inf
            scores, origins, tokens = best_in_blocks(logits, scores + offsets, self.width)
            # A hypothesis ends if its EOS would have had a place in the beam.
            cut = scores[:, -1:] if scores.shape[1] == self.width else -math.inf
            for source in set(
                self._collect(frontier, (ended >= cut) & (ended > floors[frontier.sources]), ended, lists)
            ):
                floors[source] = lists[source].floor()
            # Scores only fall, so whatever is already below its list's floor can be dropped without loss.
            alive = (scores > floors[frontier.sources]).sum(1)
            kept, width = alive.nonzero()[:, 0], int(alive.max())
            if not width:
                return
            scores = scores[kept, :width]
            frontier.extend(kept, origins[kept, :width], tokens[kept, :width])

    def _draws(self, examples: Examples) -> Iterator[np.ndarray]:
        """Each source has its own random numbers, so a reply does not depend on the rest of the batch."""
        for number in range(len(examples)):
            random = np.random.default_rng([self._seed, *examples.source[number].tolist()])
            yield random.random((self._config.max_tokens + 1, self.width, 1), np.float32)

    def _sample(self, examples: Examples, lists: list[_NBest]) -> None:
        config, frontier = self._config, self._start(examples)
        draws = torch.from_numpy(np.stack(list(self._draws(examples)), 1)).to(frontier.sources.device)
        scores = torch.zeros(len(examples), self.width, device=draws.device)
        for draw in draws:
            logits, offsets = frontier.next_scores()
            _, alive, size = logits.shape  # at the first step, one hypothesis stands for all
            origins = torch.arange(self.width, device=draws.device).clamp(max=alive - 1).expand_as(scores)
            considered = min(config.top_k, size) if config.method == "top-k" else size
            best, ids = (part.expand(-1, self.width, -1) for part in logits.topk(considered))
            weights = (best / config.temperature).softmax(2).nan_to_num()
            if config.method == "nucleus":
                weights = weights * (weights.cumsum(2) - weights < config.top_p)
            total = weights.cumsum(2)
            choice = (total < draw[frontier.sources] * total[..., -1:]).sum(2, keepdim=True)
            tokens, scores = ids.gather(2, choice)[..., 0], scores + offsets + best.gather(2, choice)[..., 0]
            self._collect(
                frontier,
                ((tokens == EOS) & scores.isfinite())[:, :alive],
                scores[:, :alive],
                lists,
            )
            scores = scores.masked_fill(tokens == EOS, -math.inf)
            kept = scores.isfinite().any(1).nonzero()[:, 0]
            if not len(kept):
                return
            scores = scores[kept]
            frontier.extend(kept, origins[kept], tokens[kept])
