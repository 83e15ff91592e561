"""The paper's reranking score: log P(R | S, F) + lambda log P(S | R) + gamma |R|."""

from pathlib import Path
from typing import Any

import msgspec

from kgdist.compression import read_bytes
from kgdist.errors import KgdistError
from kgdist.formats import Versioned, decode_versioned
from kgdist.records import Reply
from kgdist.reranking.nbest import Hypothesis, NBestRow, read_header, read_rows


class Weights(Versioned, kw_only=True, forbid_unknown_fields=True):
    format: str = "kgdist-weights"
    version: int = 1
    lambda_: float = msgspec.field(default=0.0, name="lambda")
    gamma: float = 0.0
    bleu: float | None = None  # on the lists that they were tuned on
    bleu_signature: str = ""
    model: str = ""  # fingerprints; weights written by hand have none, and fit any model
    reverse: str = ""

    def total(self, log_prob: Any, reverse_log_prob: Any, words: Any) -> Any:
        """For numbers or arrays: tuning and reranking share this sum, and so its rounding."""
        return log_prob + self.lambda_ * reverse_log_prob + self.gamma * words

    def choose(self, row: NBestRow) -> Hypothesis:
        return max(row.hypotheses, key=lambda one: self.total(one.log_prob, one.reverse_log_prob or 0.0, one.words))

    def check(self, model: str, reverse: str, what: object) -> None:
        if self.model and self.model != model:
            raise KgdistError(
                f"the weights were tuned for another model ({self.model}) than that of {what} ({model}); tune again"
            )
        if self.lambda_ and not reverse:
            raise KgdistError(
                f"the weights need log P(S|R), which {what} lacks; add it with `kgdist rescore` or --reverse"
            )
        if self.lambda_ and self.reverse and self.reverse != reverse:
            raise KgdistError(
                f"the weights were tuned with another reverse model ({self.reverse}) than that of {what} ({reverse})"
            )


def read_weights(path: str | Path) -> Weights:
    """What `tune` wrote, or just `{"lambda": ..., "gamma": ...}`."""
    content = read_bytes(Path(path)).removeprefix(b"\xef\xbb\xbf")
    if b'"format"' in content:
        return decode_versioned(content, Weights, Path(path))
    try:
        return msgspec.json.decode(content, type=Weights)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise KgdistError(f"{path} is not a weights file: {error}") from None


def reply_of(row: NBestRow, chosen: Hypothesis, fallback: str) -> Reply:
    return Reply(
        id=row.id,
        context=row.context,
        reply=fallback if row.declined else chosen.text,
        facts=row.facts,
        declined=row.declined,
        references=row.references,
        entities=row.entities,
    )


def rerank(nbest: Path, weights: Weights | None = None) -> list[Reply]:
    """Without weights, lambda is 0 and gamma is the `decode.length_bonus` that the lists were made with."""
    header = read_header(nbest)
    weights = weights or Weights(gamma=header.decode.length_bonus)
    weights.check(header.model, header.reverse, nbest)
    return [reply_of(row, weights.choose(row), header.decode.fallback) for row in read_rows(nbest)]
