"""From grounded rows to lists of replies."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from msgspec.structs import replace

from kgdist.cluster.device import choose_precision
from kgdist.config import USUAL_MAX_LENGTH, DecodeConfig
from kgdist.data.examples import encode_rows
from kgdist.data.tokenizer import Tokenizer
from kgdist.decoding import methods
from kgdist.decoding.finished import Finished, FinishedLists
from kgdist.decoding.hypotheses import Hypotheses
from kgdist.decoding.rules import length_rules
from kgdist.decoding.vocabulary import OutputVocabularies
from kgdist.errors import KgdistError, first_line
from kgdist.kernels.forms import DTYPES, Form, can_try_triton, using, without_tf32
from kgdist.kernels.logits import check_triton_form
from kgdist.models.protocol import Model
from kgdist.progress import notice
from kgdist.records import Conversation

_HYPOTHESES_AT_ONCE = {"cpu": 800, "cuda": 12_800}
_MORE_ON_A_GPU = 4  # than a model asks for on a CPU
TOKENS_PER_WORD = 4  # the default allowance of subword steps
_LISTS_BETWEEN_LOOKS = 12


@functools.cache
def _checked_form(device: torch.device, dtype: torch.dtype) -> Form:
    try:
        check_triton_form(device, dtype)
    except Exception as error:  # whatever Triton, its compiler or the driver may raise
        notice(f"searching without the Triton kernel, which is slower: {first_line(error)}")
        return "plain"
    return "triton"


def _auto_precision(model: Model) -> Any:
    if model.device.type != "cuda":
        return "fp32"
    return "fp16" if model.fits_fp16 else choose_precision("auto", model.device, model.width, fits_fp16=False)


class Searcher:
    """It keeps nothing between searches, so threads may share it."""

    def __init__(
        self, model: Model, tokenizer: Tokenizer, config: DecodeConfig, seed: int = 0, fixed: bool | None = None
    ) -> None:
        """`fixed` shapes are the default on a GPU."""
        device, per_word = model.device, 1 if tokenizer.config.type == "word" else TOKENS_PER_WORD
        precision = _auto_precision(model) if config.precision == "auto" else config.precision
        words = config.max_length or max(USUAL_MAX_LENGTH, config.min_length)
        self.config = replace(config, precision=precision, max_length=words)
        self._config = replace(self.config, max_tokens=min(config.max_tokens or words * per_word, model.longest_reply))
        if self._config.max_tokens < config.min_length:
            raise KgdistError(f"decode.max_tokens ({config.max_tokens}) is below decode.min_length")
        self._model, self._tokenizer, self._seed = model.for_search(DTYPES[precision]), tokenizer, seed
        self._fixed = device.type == "cuda" if fixed is None else fixed
        self._form: Form | None = None
        if self._fixed:
            self._form = _checked_form(device, DTYPES[precision]) if can_try_triton(device) else "plain"
        with using(self._form):
            self._vocabularies = OutputVocabularies(model, tokenizer, config.shortlist, DTYPES[precision])
        self._by_length = torch.as_tensor(length_rules(self._config), device=device)
        self.width = {"beam": config.beam_size, "greedy": 1}.get(config.method, config.samples)
        at_once = min(
            _HYPOTHESES_AT_ONCE[device.type],
            model.hypotheses_at_once * (_MORE_ON_A_GPU if device.type == "cuda" else 1),
        )
        self._batch_size = config.batch_size or max(1, min(64, at_once // self.width))

    def search(self, rows: Sequence[Conversation], n_best: int | None = None) -> Iterator[list[Finished]]:
        """For each grounded row, different replies, best first. If `n_best` suffice, a search may end sooner."""
        return self.search_parts([rows], n_best)

    def search_parts(
        self, parts: Iterable[Sequence[Conversation]], n_best: int | None = None
    ) -> Iterator[list[Finished]]:
        """The same, with no batch across two parts. A GPU searches one batch while the last one's lists are used."""
        size, waiting = self._batch_size, iter(list[list[Finished]]())
        for rows in (part[start : start + size] for part in parts for start in range(0, len(part), size)):
            with self._searching():
                lists, steps = self._begin(rows, n_best or self.width)
            while self._advance(steps):
                yield from itertools.islice(waiting, _LISTS_BETWEEN_LOOKS)
            yield from waiting
            waiting = lists.read(self._tokenizer)
            if not self._fixed:
                yield from waiting
        yield from waiting

    def is_at_limit(self, reply: Finished) -> bool:
        """Whether it, or a likelier one, had no room left for another word or for a character like its last."""
        needed = len(reply.text[-1:].encode()) if reply.tokens[-1] in self._tokenizer.fragments else 1
        words, tokens = self._config.max_length, self._config.max_tokens
        return reply.lacked_room or len(reply.text.split()) == words or len(reply.tokens) + needed > tokens

    @contextmanager
    def _searching(self) -> Iterator[None]:
        with torch.inference_mode(), using(self._form), without_tf32(self._model.device):
            yield

    def _advance(self, steps: Iterator[None]) -> bool:
        with self._searching():
            return any(True for _ in steps)

    def _begin(self, rows: Sequence[Conversation], n_best: int) -> tuple[FinishedLists, Iterator[None]]:
        config = self._config
        examples = encode_rows([replace(row, response=None) for row in rows], self._tokenizer)
        hypotheses = Hypotheses(self._model, self._vocabularies.of(examples), config, self._by_length, examples)
        lists = FinishedLists(hypotheses, self.width if config.contrast else n_best)  # a contrast ranks otherwise
        if config.method in ("beam", "greedy"):
            return lists, methods.beam_search(hypotheses, lists, self.width, config, self._fixed)
        draws = methods.random_draws(examples, config, self._seed)
        return lists, methods.sample(hypotheses, lists, draws, config, self._fixed)
