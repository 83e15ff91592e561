"""Causal attention over sequences that lie end to end: the plain form pads them, and the other two do not.

Queries are [tokens, heads, size]. Keys and values are [tokens, key heads, size], and a group of heads shares each.
A sequence may have more keys than queries: its queries are then those of its last tokens.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from kgdist.errors import first_line
from kgdist.kernels.forms import form_on
from kgdist.progress import notice

QUERIES_AT_ONCE = 96  # on a CPU. Each block skips the keys after it, and its scores stay in cache
SHAPE_STEP = 16  # there, tokens come in multiples of this, since torch builds and keeps a kernel for each shape
_MOST_KEYS_BY_PRODUCTS = 512  # their backward pass holds all of a layer's weights at once


@dataclass(frozen=True)
class Scoring:
    """How a layer scores a key."""

    scale: float
    window: int | None = None  # a query sees so many keys at most, its own included
    cap: float | None = None


@dataclass(frozen=True)
class Spans:
    """How many queries and keys each sequence has. None has no query."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    starts: Tensor  # [2, sequences + 1], int32: of the queries, and of the keys

    @staticmethod
    def of(queries: np.ndarray, keys: np.ndarray) -> "Spans":
        starts = np.pad(np.stack([queries, keys]).cumsum(1), ((0, 0), (1, 0))).astype(np.int32)
        return Spans(tuple(queries.tolist()), tuple(keys.tolist()), torch.from_numpy(starts))


Attention = Callable[[Tensor, Tensor, Tensor, Spans, Scoring], Tensor]


def capped(scores: Tensor, cap: float | None) -> Tensor:
    return scores if cap is None else (scores / cap).tanh() * cap


def visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """[queries, keys]."""
    behind = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    return (behind >= 0) & (behind < (window or keys))


def left_padded(ends: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """From [sequences + 1] bounds: each sequence's places [sequences, longest], and the mask of those that are real."""
    places = ends[1:, None] - torch.arange(longest, 0, -1, device=ends.device)
    return places.clamp(min=0), places >= ends[:-1, None]


def padded_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    rows, columns, group = max(spans.queries), max(spans.keys), query.shape[1] // key.shape[1]
    (query_places, _), (key_places, is_key) = map(left_padded, spans.starts, (rows, columns))
    # A padding query sees its own column at least, or its softmax would be NaN.
    mask = visible(rows, columns, scoring.window, key.device) & is_key[:, None, None]
    mask |= visible(rows, columns, 1, key.device)
    queries = query[query_places].transpose(1, 2)
    keys, values = (part[key_places].transpose(1, 2).repeat_interleave(group, 1) for part in (key, value))
    if scoring.cap is None:
        output = scaled_dot_product_attention(queries, keys, values, mask, scale=scoring.scale)
    else:
        scores = capped((queries * scoring.scale) @ keys.mT, scoring.cap)
        output = scores.masked_fill(~mask, -torch.inf).softmax(-1) @ values
    tokens, ends = torch.arange(len(query), device=key.device), spans.starts[0, 1:].long()
    owners = torch.searchsorted(ends, tokens, right=True)
    return output[owners, :, tokens - ends[owners] + rows]


@functools.lru_cache(256)
def _barred(queries: int, end: int, keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """[queries, keys], where the last query is that of key `end - 1`."""
    with torch.inference_mode(False):
        seen = pad(visible(queries, end, window, torch.device("cpu")), (0, keys - end))
        return torch.where(seen, 0.0, -torch.inf).to(dtype)


def _rounded(count: int) -> int:
    return count + -count % SHAPE_STEP


def _by_products(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """One sequence, as [key heads, tokens, group, size] and [key heads, tokens, size], with the queries scaled."""
    count, outputs, end = query.shape[1], [], key.shape[1] - query.shape[1]
    key, value = (pad(part, (0, 0, 0, _rounded(end + _rounded(count)) - part.shape[1])) for part in (key, value))
    for block in pad(query, (0, 0, 0, 0, 0, _rounded(count) - count)).split(QUERIES_AT_ONCE, 1):
        keys = _rounded(end := end + block.shape[1])
        scores = capped(block.flatten(1, 2) @ key[:, :keys].mT, scoring.cap).unflatten(1, block.shape[1:3])
        scores = scores + _barred(block.shape[1], end, keys, scoring.window, scores.dtype)[:, None]
        outputs.append((scores.softmax(-1).flatten(1, 2) @ value[:, :keys]).unflatten(1, block.shape[1:3]))
    return torch.cat(outputs, 1)[:, :count]


def _fused(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """The same, by torch's kernel."""
    is_square = query.shape[1] == key.shape[1] <= (scoring.window or key.shape[1])
    mask = None if is_square else visible(query.shape[1], key.shape[1], scoring.window, key.device)
    return scaled_dot_product_attention(
        query.transpose(1, 2), key[:, None], value[:, None], mask, is_causal=is_square, scale=1.0, enable_gqa=True
    ).transpose(1, 2)


def _in_turn(
    one: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring
) -> Tensor:
    queries = (query * scoring.scale).unflatten(1, (key.shape[1], -1)).transpose(0, 1).split(spans.queries, 1)
    keys, values = (part.transpose(0, 1).split(spans.keys, 1) for part in (key, value))
    return torch.cat([one(*own, scoring).transpose(0, 1) for own in zip(queries, keys, values)]).flatten(1, 2)


def attention_in_turn(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    """For a CPU. In bf16, plain products are faster there than torch's kernel. Like it, they keep no weights."""
    given = query, key, value, spans, scoring
    if scoring.cap is None and (query.dtype != torch.bfloat16 or max(spans.keys) > _MOST_KEYS_BY_PRODUCTS):
        return _in_turn(_fused, *given)
    if not query.requires_grad:
        return _in_turn(_by_products, *given)
    return checkpoint(_in_turn, _by_products, *given, use_reentrant=False, preserve_rng_state=False)


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    """For a GPU, in half precision: FlashAttention as torch has it, which cannot cap scores."""
    from torch.nn.attention.varlen import varlen_attn

    grouped = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
    if not grouped:
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    sizes = (*spans.starts, max(spans.queries), max(spans.keys))
    window = ((scoring.window or 0) - 1, 0)
    return varlen_attn(query, key, value, *sizes, scale=scoring.scale, window_size=window, **grouped)  # type: ignore


@functools.cache
def checked_varlen(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int) -> Attention:
    """The variable-length form, if it runs here and gives the plain one's results and gradients; else the plain one."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        spans, random = Spans.of(np.array([150, 1, 9]), np.array([150, 40, 200])), torch.Generator().manual_seed(0)
        spans = Spans(spans.queries, spans.keys, spans.starts.to(device))
        shapes = [(sum(spans.queries), heads, size)] * 2 + [(sum(spans.keys), key_heads, size)] * 2
        upstream, *inputs = (torch.randn(shape, generator=random).to(device, dtype) for shape in shapes)

        def results(form: Attention, precision: torch.dtype, window: int | None) -> list[Tensor]:
            query, key, value = own = [part.detach().to(precision).requires_grad_() for part in inputs]
            output = form(query, key, value, spans, Scoring(1.5 / size**0.5, window))
            return [output, *torch.autograd.grad(output, own, upstream.to(precision))]

        try:
            for window in (None, 5):
                pairs = zip(results(varlen_attention, dtype, window), results(padded_attention, torch.float32, window))
                if not all((found - plain).norm() < 0.03 * plain.norm() for found, plain in pairs):
                    raise RuntimeError("its results are not the plain form's")
        except Exception as error:  # whatever torch or the driver may raise
            notice(f"padding the sequences in attention, which is slower: {first_line(error)}")
            return padded_attention
    return varlen_attention


def attention_for(device: torch.device, dtype: torch.dtype, shape: tuple[int, int, int], caps: bool) -> Attention:
    """`shape` is the heads, the key heads and their size."""
    if form_on(device) == "cpu":
        return attention_in_turn
    if device.type == "cuda" and dtype != torch.float32 and not caps:
        return checked_varlen(device, dtype, *shape)
    return padded_attention
