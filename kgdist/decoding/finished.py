"""The best finished hypotheses of each source. They stay on the device until the search ends."""

import itertools
import math
from collections.abc import Iterator

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import pad

from kgdist.data.tokenizer import PAD, Tokenizer
from kgdist.decoding.hypotheses import Hypotheses
from kgdist.errors import KgdistError


class Finished(msgspec.Struct, frozen=True, gc=False):
    text: str
    log_prob: float  # of `tokens` and EOS, with no length penalty and no contrast
    tokens: list[int]
    declining: float  # the probability with which the model would rather not answer at all; inf if it has said so
    lacked_room: bool = False  # a hypothesis that met a limit on length was likelier than any that has ended


def _without_repeats(scores: Tensor, hashes: Tensor) -> Tensor:
    """`scores` [B, N], with -inf for all but the best of those that have one hash."""
    best_first = scores.argsort(dim=1, descending=True, stable=True)
    grouped, order = hashes.gather(1, best_first).sort(dim=1, stable=True)
    repeats = pad(grouped[:, 1:] == grouped[:, :-1], (1, 0))
    places = best_first.gather(1, order)
    return scores.masked_fill(repeats.gather(1, places.argsort(dim=1)), -math.inf)


class FinishedLists:
    """Two spellings of one text count once, at the better score."""

    def __init__(self, hypotheses: Hypotheses, size: int) -> None:
        self._hypotheses, (sources, _, longest) = hypotheses, hypotheses.tokens.shape
        self._tokens = hypotheses.tokens.new_zeros(sources, size, longest)
        self._hashes = hypotheses.text_hashes.new_zeros(sources, size)
        self._scores = torch.full_like(self._hashes, -math.inf, dtype=torch.float32)
        self._gained = torch.zeros_like(self._scores)  # the part of each score that a contrast has added
        self._best_at_limit = self._scores[:, 0].clone()

    @property
    def floors(self) -> Tensor:
        """[B, 1]: what a hypothesis must beat to enter its source's list."""
        return self._scores[self._hypotheses.sources, -1:]

    def add(self, ended: Tensor) -> None:
        """Offer the current hypotheses, ending with the scores `ended` [B, K]."""
        hypotheses, sources = self._hypotheses, self._hypotheses.sources
        hashes = torch.cat([self._hashes[sources], hypotheses.text_hashes], 1)
        tokens = torch.cat([self._tokens[sources], hypotheses.tokens], 1)
        offered = _without_repeats(torch.cat([self._scores[sources], ended], 1), hashes)
        self._scores[sources], best = offered.topk(self._scores.shape[1])
        self._hashes[sources] = hashes.gather(1, best)
        if hypotheses.contrasts:
            self._gained[sources] = torch.cat([self._gained[sources], hypotheses.gained_at_end], 1).gather(1, best)
        self._tokens[sources] = tokens.gather(1, best[..., None].expand(-1, -1, tokens.shape[2]))

    def note_limits(self, so_far: Tensor) -> None:
        """Remember the best score `so_far` [B, K] of the current hypotheses that have no room to go on."""
        if (at_limit := self._hypotheses.at_limit) is not None:
            sources, best = self._hypotheses.sources, so_far.masked_fill(~at_limit, -math.inf).amax(1)
            self._best_at_limit[sources] = best.maximum(self._best_at_limit[sources])

    def read(self, tokenizer: Tokenizer) -> Iterator[list[Finished]]:
        """Fetch the lists now. Their text is made, in one call, when the first of them is asked for."""
        ids = self._hypotheses.vocabulary.ids[self._tokens[..., : self._hypotheses.steps]]
        scores = self._scores
        if self._hypotheses.contrasts:
            scores, order = (scores - self._gained).sort(dim=1, descending=True, stable=True)
            ids = ids.take_along_dim(order[..., None], 1)
        lacked_room = self._best_at_limit > self._scores[:, 0]
        return _with_text(ids.cpu(), scores.cpu(), (self._hypotheses.declining.cpu(), lacked_room.cpu()), tokenizer)


def _with_text(
    ids: Tensor, scores: Tensor, by_source: tuple[Tensor, ...], tokenizer: Tokenizer
) -> Iterator[list[Finished]]:
    found = scores.isfinite()
    ids = ids[found]
    tokens = [row[:length] for row, length in zip(ids.tolist(), (ids != PAD).sum(1).tolist())]
    shared = (values[:, None].expand_as(found)[found].tolist() for values in by_source)
    replies = map(Finished, tokenizer.decode_all(tokens), scores[found].tolist(), tokens, *shared)
    for count in found.sum(1).tolist():
        if not count:
            raise KgdistError("no reply meets the settings; lower decode.min_length or raise decode.block_ngrams")
        own = list(itertools.islice(replies, count))
        yield _distinct_answers(own, tokenizer) if tokenizer.is_verbatim else own


def _distinct_answers(replies: list[Finished], tokenizer: Tokenizer) -> list[Finished]:
    """Replies may differ in their outer spaces alone. One that declines in words counts only if it is the best."""
    best, others = replies[0], {one.text: one for one in replies[::-1] if not tokenizer.declines(one.text)}
    kept = [best, *(one for one in replies[1:] if others.get(one.text) is one)]
    return [replace(one, declining=math.inf) for one in kept] if tokenizer.declines(best.text) else kept
