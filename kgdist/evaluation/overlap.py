"""chrF from sacreBLEU and ROUGE from rouge-score, as counts by reply, which the bootstrap can add up."""

from collections.abc import Sequence

import numpy as np
import regex
from sacrebleu.metrics import CHRF

from kgdist.text import space_out

ROUGES = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeL"}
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


class _Words:
    """For ASCII, rouge-score's own rule. That would drop all other letters, and score Russian as empty."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(space_out(text.lower()))


def rouge_scores(replies: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, list[float]]:
    """Each reply's F1 against its nearest reference, without stemming."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(list(ROUGES.values()), tokenizer=_Words())
    scores = list(map(scorer.score_multi, references, replies))
    return {name: [score[theirs].fmeasure for score in scores] for name, theirs in ROUGES.items()}
