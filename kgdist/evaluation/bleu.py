"""sacreBLEU's corpus BLEU-4 and NIST-4, as sums of per-reply counts, so that MERT and the bootstrap can reuse them."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
from sacrebleu.metrics import BLEU

from kgdist.text import mostly_unspaced

ORDER = 4
Gram = tuple[str, ...]


def ngrams(tokens: Sequence[str], n: int) -> Iterable[Gram]:
    return zip(*[tokens[start:] for start in range(n)])


def _most_allowed(references: Sequence[Sequence[str]]) -> Counter[Gram]:
    first, *others = (Counter(chain.from_iterable(ngrams(own, n + 1) for n in range(ORDER))) for own in references)
    for gram, count in chain.from_iterable(counts.items() for counts in others):  # `|` would go through all so far
        first[gram] = max(first[gram], count)
    return first


def _totals(tokens: Sequence[str]) -> list[int]:
    return [max(len(tokens) - n, 0) for n in range(ORDER)]


class Bleu:
    """Lower-cased, with sacreBLEU's tokenizers and smoothing."""

    def __init__(self, tokenizer: str, references: Sequence[Sequence[str]]) -> None:
        if tokenizer == "auto":
            tokenizer = "char" if mostly_unspaced(" ".join(chain.from_iterable(references))) else "13a"
        self._metric = BLEU(lowercase=True, tokenize=tokenizer)
        sizes = set(map(len, references))
        self._metric.num_refs = sizes.pop() if len(sizes) == 1 else -1
        self._by_word = tokenizer == "13a"  # its rules never look across a space, and N-best lists repeat their words
        self._split = functools.lru_cache(1 << 18)(lambda text: self._metric.tokenizer(text).split())

    @property
    def signature(self) -> str:
        return str(self._metric.get_signature())

    def tokens(self, text: str) -> list[str]:
        text = text.lower().rstrip()
        if self._by_word and "\n" not in text:
            return list(chain.from_iterable(map(self._split, text.split())))
        return self._split.__wrapped__(text)

    def counts(self, replies: Iterable[str], references: Sequence[str]) -> np.ndarray:
        """For each reply to one context: the nearest reference length, matches by order, and n-grams by order."""
        tokenised = list(map(self.tokens, references))
        allowed, lengths = _most_allowed(tokenised), sorted(map(len, tokenised))
        rows = []
        for tokens in map(self.tokens, replies):
            matches = [0] * ORDER
            for n in range(ORDER):
                if not (found := list(filter(allowed.__contains__, ngrams(tokens, n + 1)))):
                    break
                once = len(set(found)) == len(found)
                matches[n] = (
                    len(found) if once else sum(min(count, allowed[gram]) for gram, count in Counter(found).items())
                )
            nearest = min(lengths, key=lambda length: abs(length - len(tokens))) if lengths[1:] else lengths[0]
            rows.append((nearest, *matches, *_totals(tokens)))
        return np.array(rows, np.int32)

    def nist_counts(self, replies: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
        """As `counts`, with the mean reference length, and each match weighted by its information."""
        tokenised = [list(map(self.tokens, own)) for own in references]
        seen = Counter(
            gram for own in tokenised for tokens in own for n in range(ORDER) for gram in ngrams(tokens, n + 1)
        )
        seen[()] = sum(len(tokens) for own in tokenised for tokens in own)
        rows = []
        for tokens, own in zip(map(self.tokens, replies), tokenised):
            information = [0.0] * ORDER
            for gram, count in (_most_allowed([tokens]) & _most_allowed(own)).items():
                information[len(gram) - 1] += count * math.log2(seen[gram[:-1]] / seen[gram])
            rows.append((sum(map(len, own)) / len(own), *information, *_totals(tokens)))
        return np.array(rows)


def bleu_of(sums: np.ndarray) -> np.ndarray:
    """Summed counts [..., 9] give BLEU [...], from 0 to 100."""
    reference, matches, totals = sums[..., 0], sums[..., 1 : 1 + ORDER], sums[..., 1 + ORDER :]
    smoothed = np.where(matches > 0, matches, 0.5 ** (matches == 0).cumsum(-1))
    brevity = np.minimum(0, 1 - reference / np.maximum(totals[..., 0], 1))
    score = 100 * np.exp(np.log(smoothed / np.maximum(totals, 1)).mean(-1) + brevity)
    return np.where((matches[..., 0] > 0) & (totals[..., -1] > 0), score, 0.0)


def nist_of(sums: np.ndarray) -> np.ndarray:
    reference, information, totals = sums[..., 0], sums[..., 1 : 1 + ORDER], sums[..., 1 + ORDER :]
    ratio = np.clip(totals[..., 0] / np.maximum(reference, 1e-9), 1e-9, 1)
    brevity = 0.5 ** (np.log(ratio) / math.log(2 / 3)) ** 2  # a half at two thirds of the length
    return (information / np.maximum(totals, 1)).sum(-1) * brevity
