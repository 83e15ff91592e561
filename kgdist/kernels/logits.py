"""One step of a search through the output layer: logits, their normalisers, and the best of them.

Shapes: B sources, K hypotheses of each, and a vocabulary of `size` words in whole blocks. Each word has a kind, which
is one bit, and each hypothesis the bits of the kinds that it may say. A word of no kind is never said.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from kgdist.data.tokenizer import SPECIALS
from kgdist.kernels import loss_cpu
from kgdist.kernels.forms import Form, form_on, using

BLOCK = 128
_SAFE_TOTAL = 60.0  # log-sums within this of zero have lost nothing to fp32's range

Revision = Callable[[Tensor, Tensor], None]  # changes fp32 logits and their offsets in place


@dataclass(frozen=True)
class Scores:
    """A logit and its row's offset add up to a log-probability. Only a few of those sums are ever needed."""

    logits: Tensor  # [B, K, size]
    offsets: Tensor  # [B, K]
    specials: Tensor  # [B, K, SPECIALS]: the logits of those ids, whatever the rules say
    maxima: Tensor  # [B, K, blocks]: the best permitted logit of each block
    unapplied: tuple[Tensor, Tensor] | None = None  # the kinds and the allowed bits, if `logits` does not obey them

    def permitted(self) -> Tensor:
        """The logits, with -inf for what may not be said."""
        if self.unapplied is None:
            return self.logits
        kinds, allowed = self.unapplied
        return self.logits.float().masked_fill((kinds & allowed[..., None]) == 0, -math.inf)

    def best(self, so_far: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each source's k best sums of `so_far` [B, K] and a permitted word: the sums, hypotheses and words [B, k].

        The best k entries lie in the k blocks with the best maxima, so only those blocks are searched.
        """
        totals, blocks = so_far + self.offsets, self.maxima.shape[2]
        by_block = (self.maxima + totals[..., None]).flatten(1)
        chosen = by_block.topk(min(k, by_block.shape[1]), sorted=False).indices
        parent, block = chosen // blocks, chosen % blocks
        source = torch.arange(len(totals), device=totals.device)[:, None]
        entries = self.logits.unflatten(2, (blocks, BLOCK))[source, parent, block] + totals.gather(1, parent)[..., None]
        if self.unapplied:
            kinds, allowed = self.unapplied
            entries.masked_fill_((kinds.view(-1, BLOCK)[block] & allowed.gather(1, parent)[..., None]) == 0, -math.inf)
        sums, places = entries.flatten(1).topk(min(k, entries[0].numel()))
        return sums, parent.gather(1, places // BLOCK), block.gather(1, places // BLOCK) * BLOCK + places % BLOCK


class OutputLayer:
    """An output layer made ready for one form. It holds no state, so threads may share it."""

    def __init__(self, weight: Tensor, bias: Tensor, kinds: Tensor, dtype: torch.dtype) -> None:
        """`kinds` is already padded to whole blocks, and the other two are not.

        A `weight` [words] names columns: the inputs are logits already, and nothing is multiplied.
        """
        self.form: Form = form_on(weight.device)
        self.kinds, padding = kinds, len(kinds) - len(bias)
        self.bias = pad(bias, (0, padding), value=-math.inf).to(dtype)
        self.columns = pad(weight, (0, padding)) if weight.dim() == 1 else None
        if self.columns is not None:
            return
        self.weight = pad(weight, (0, int(self.form == "cpu"), 0, padding)).to(dtype)
        if self.form == "cpu":  # the bias joins the product, which saves a pass over the logits
            self.weight[:, -1] = self.bias

    @functools.cached_property
    def words_by_kind(self) -> dict[int, Tensor]:
        return {kind: (self.kinds == kind).nonzero()[:, 0] for kind in self.kinds.unique().tolist()}


class Scorer:
    """An output layer with the buffer of one search. Each call overwrites the last one's logits."""

    def __init__(self, layer: OutputLayer) -> None:
        self._layer, self._buffer = layer, torch.empty(0)

    def __call__(self, hidden: Tensor, allowed: Tensor, absent: Tensor | None, revise: Revision | None) -> Scores:
        """`hidden` is [B, K, D]. `absent` [last words, B] is -inf where a word is outside a source's softmax."""
        by_word = self._layer.form == "cpu" and self._layer.columns is None
        return (self._word_by_word if by_word else self._row_by_row)(hidden, allowed, absent, revise)

    def _summarise(self, logits: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
        kinds = self._layer.kinds
        if self._layer.form == "triton":
            from kgdist.kernels.logits_triton import summarise

            return summarise(logits, kinds, allowed, BLOCK)
        permitted = logits.masked_fill((kinds & allowed[..., None]) == 0, -math.inf)
        return permitted.unflatten(2, (-1, BLOCK)).amax(3).float(), logits.float().logsumexp(2)

    def _row_by_row(self, hidden: Tensor, allowed: Tensor, absent: Tensor | None, revise: Revision | None) -> Scores:
        layer = self._layer
        if layer.columns is None:
            logits = linear(hidden.flatten(0, 1).to(layer.weight.dtype), layer.weight, layer.bias)
        else:
            logits = hidden.flatten(0, 1).index_select(1, layer.columns).add_(layer.bias)
        logits = logits.view(*allowed.shape, -1)
        if absent is not None:
            logits[..., len(layer.kinds) - len(absent) :] += absent.t()[:, None]
        maxima, normalisers = self._summarise(logits, allowed)
        offsets = -normalisers
        if revise:
            revise(logits := logits.float(), offsets)
            maxima = self._summarise(logits, allowed)[0]
        return Scores(logits, offsets, logits[..., :SPECIALS].float(), maxima, (layer.kinds, allowed))

    def _word_by_word(self, hidden: Tensor, allowed: Tensor, absent: Tensor | None, revise: Revision | None) -> Scores:
        """Logits stored word by word make the product a tenth faster on a CPU."""
        by_word, offsets = self._tiled_logits(hidden, absent)
        logits = by_word.t().unflatten(0, allowed.shape)
        if revise:
            revise(logits, offsets)
        specials, bits = logits[..., :SPECIALS].clone(), allowed.flatten().numpy()
        for kind, words in self._layer.words_by_kind.items():
            barred_rows = (bits & kind == 0).nonzero()[0]
            if len(barred_rows) == len(bits):
                by_word.index_fill_(0, words, -math.inf)
            elif len(barred_rows):
                by_word[words[:, None], torch.from_numpy(barred_rows)] = -math.inf
        return Scores(logits, offsets, specials, by_word.view(-1, BLOCK, *allowed.shape).amax(1).permute(1, 2, 0))

    def _tiled_logits(self, hidden: Tensor, absent: Tensor | None) -> tuple[Tensor, Tensor]:
        """Logits [size, B * K] and offsets [B, K]. Each tile of words is summed while it is still in cache."""
        inputs, weight = pad(hidden.flatten(0, 1), (0, 1), value=1.0).t(), self._layer.weight
        size, rows = len(weight), inputs.shape[1]
        width = min(size, max(1, loss_cpu.TILE_ELEMENTS // 2 // rows // BLOCK) * BLOCK)
        if len(self._buffer) < (size + width) * rows:
            self._buffer = hidden.new_empty((size + width) * rows)
        logits, scratch = self._buffer[: (size + width) * rows].view(-1, rows).split([size, width])
        shared, total = size - (0 if absent is None else len(absent)), hidden.new_zeros(rows)
        for start in (*range(0, shared, width), *range(shared, size, width)):
            end = min(start + width, shared if start < shared else size)
            tile = loss_cpu.product(weight[start:end], inputs, logits[start:end], weight.dtype)
            if start >= shared and absent is not None:
                tile.unflatten(1, hidden.shape[:2]).add_(absent[start - shared : end - shared, :, None])
            total += torch.mul(tile, loss_cpu.LOG2_E, out=scratch[: len(tile)]).exp2_().sum(0)
        # Finding each row's maximum first would cost two more passes, and real logits seldom need it.
        normalisers = total.log() if total.log().abs().max() < _SAFE_TOTAL else logits.logsumexp(0)
        return logits, -normalisers.view(hidden.shape[:2])


def check_triton_form(device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless it builds here and agrees with the plain form."""
    random, size = torch.Generator().manual_seed(0), 40 * BLOCK
    weight, bias, hidden = (torch.randn(n, generator=random).to(device) for n in ((size, 16), (size,), (2, 3, 16)))
    kinds, allowed = (torch.randint(1, 4, n, generator=random).to(device, torch.int16) for n in ((size,), (2, 3)))
    results = []
    for form in ("triton", "plain"):
        with using(form):
            scores = Scorer(OutputLayer(weight, bias, kinds, dtype))(hidden, allowed, None, None)
        results.append(torch.cat([scores.maxima, scores.offsets[..., None]], 2))
    if not torch.allclose(results[0], results[1], atol=1e-3):
        raise RuntimeError("its results are not the plain form's")
