"""How likely a model is to decline, if it does so with a sentence."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from kgdist.data.examples import encode_rows
from kgdist.decoding.finished import Finished
from kgdist.decoding.search import Searcher
from kgdist.models.scoring import score_examples
from kgdist.records import Conversation

_EVEN = 0.5
_WIDER = 4  # hypotheses, of which some will not decline


class DecliningSearcher(Searcher):
    """A plain search finds any sentence that is likelier than not. Otherwise that sentence must be scored."""

    def _chances(self, rows: Sequence[Conversation]) -> list[float]:
        examples = encode_rows([replace(row, response=None) for row in rows], self._tokenizer)
        examples = examples.with_target(self._tokenizer.declining, np.ones(len(rows), bool))
        return list(map(math.exp, score_examples(self._model, examples)))

    @functools.cached_property
    def _wider(self) -> Searcher:
        config = replace(self.config, method="beam", beam_size=max(self.width, _WIDER))
        return Searcher(self._model, self._tokenizer, config, self._seed)

    def _judged(self, row: Conversation, found: list[Finished], chance: float) -> list[Finished]:
        """If it has declined with less certainty than a raised threshold asks, its next best replies count."""
        if found[0].declining == math.inf and _EVEN < self.config.decline_above >= chance:
            [wider] = self._wider.search([row])
            answers = [replace(one, declining=chance) for one in wider if not self._tokenizer.declines(one.text)]
            others = [one for one in answers if one.tokens[0] != found[0].tokens[0]]  # than its near variants
            return (others or answers)[: self.width] or found
        return [replace(one, declining=max(one.declining, chance)) for one in found]

    def search_parts(
        self, parts: Iterable[Sequence[Conversation]], n_best: int | None = None
    ) -> Iterator[list[Finished]]:
        config = self.config
        finds_it = config.method in ("beam", "greedy") and not config.contrast and config.decline_above == _EVEN
        if finds_it or not self._tokenizer.is_verbatim:
            return super().search_parts(parts, n_best)
        parts, chain = list(parts), itertools.chain.from_iterable
        return map(self._judged, chain(parts), super().search_parts(parts, n_best), chain(map(self._chances, parts)))
