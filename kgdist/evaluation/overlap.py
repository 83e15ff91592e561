"""chrF from sacreBLEU, and ROUGE, as counts by reply, which the bootstrap can add up."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import regex
from rapidfuzz.distance import LCSseq
from sacrebleu.metrics import CHRF

from kgdist.evaluation.bleu import ngrams
from kgdist.text import space_out

ROUGES = ("rouge_1", "rouge_2", "rouge_l")
_CHRF = CHRF()
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")


def chrf_counts(replies: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
    """Row by row, so that only one reply's n-grams are in memory."""
    return np.array(
        [
            _CHRF._extract_corpus_statistics([reply], [[one] for one in own])[0]
            for reply, own in zip(replies, references)
        ]
    )


def chrf_of(sums: np.ndarray) -> np.ndarray:
    return np.reshape(list(map(_CHRF._compute_f_score, np.atleast_2d(sums).tolist())), sums.shape[:-1])


def _f1(shared: int, ours: int, theirs: int) -> float:
    return 2 * shared / max(ours + theirs, 1)


def _rouges(reply: list[str], reference: list[str]) -> list[float]:
    grams = [[Counter(ngrams(words, n)) for words in (reply, reference)] for n in (1, 2)]
    scores = [_f1((ours & theirs).total(), ours.total(), theirs.total()) for ours, theirs in grams]
    return [*scores, _f1(LCSseq.similarity(reply, reference), len(reply), len(reference))]


def rouge_scores(replies: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, list[float]]:
    """Each reply's F1 against its nearest reference, without stemming.

    For ASCII they are rouge-score's, which takes a second to import, and would score Russian as empty.
    """

    def words(text: str) -> list[str]:
        return _WORD.findall(space_out(text.lower()))

    best = [np.max([_rouges(words(reply), words(one)) for one in own], 0) for reply, own in zip(replies, references)]
    return dict(zip(ROUGES, np.transpose(best).tolist()))
