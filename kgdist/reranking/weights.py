"""How the features of a list count: in the paper's reranking score, and in the check."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from kgdist.compression import read_bytes
from kgdist.errors import KgdistError
from kgdist.formats import Versioned, decode_versioned
from kgdist.reranking.nbest import Evidence, Hypothesis

NEVER = 1e9  # a threshold that nothing passes
# For each kind of evidence, its constant and the weights of its signs. docs/answers.md says what they are.
_SIGNS = {
    "passage": (
        1.6,
        {"score": 0.09, "sentence": 0.03, "alone": 0.14, "closeness": 3.5, "length": -0.85}
        | {"heading": -1.5, "stranger": -1.0, "of_entry": -1.0, "unsaid": -4.0, "prose": 2.0, "opens": 0.0},
    ),
    "subject": (1.5, {"score": 0.31, "cover": 1.9, "closeness": 9.2, "length": 1.5, "quoted": -2.0}),
    "entry": (-4.4, {"votes": 4.0, "lead": 2.8, "spelling": 0.6, "meaning": 3.5, "single": 0.9, "unsaid": -1.5}),
    "spelt_entry": (-3.6, {"votes": 6.0, "lead": 1.5, "spelling": 1.0, "single": 0.9, "unsaid": -1.5}),
    "words": (-3.3, {"cover": 6.0, "long": -0.6}),
}
_OF_MODELS = {"checker.answers": 1.0, "passage.declining": 0.0}  # a trained checker's view, and the replying model's


def _usual_signs() -> dict[str, float]:
    named = {f"{kind}.{name}": weight for kind, (_, own) in _SIGNS.items() for name, weight in own.items()}
    return {kind: constant for kind, (constant, _) in _SIGNS.items()} | named | _OF_MODELS


class Expected(msgspec.Struct):
    """Shares of the rows, from 0 to 100, each answered with weights that were not fitted to it."""

    rows: int
    accuracy: float
    wrong: float
    answered: float
    intervals: dict[str, tuple[float, float]]


class Weights(Versioned, kw_only=True, forbid_unknown_fields=True):
    format: str = "kgdist-weights"
    version: int = 2
    lambda_: float = msgspec.field(default=0.0, name="lambda")
    gamma: float = 0.0
    bleu: float | None = None  # on the lists that they were tuned on
    bleu_signature: str = ""
    model: str = ""  # fingerprints; weights written by hand have none, and fit any model
    reverse: str = ""
    checker: str = ""  # the one that the rest were fitted for
    threshold: float = 0.0  # facts answer a question if their signs' weighted sum is above it
    support: float | None = None  # the least that a reply must have; None follows the checker
    signs: dict[str, float] = msgspec.field(default_factory=_usual_signs)
    expected: Expected | None = None

    def __post_init__(self) -> None:
        if unknown := self.signs.keys() - _usual_signs().keys():
            raise ValueError(f"there is no sign {min(unknown)}")
        self.signs = _usual_signs() | self.signs

    def total(self, log_prob: Any, reverse_log_prob: Any, words: Any) -> Any:
        """log P(R | S, F) + lambda log P(S | R) + gamma |R|. Tuning and reranking share it, and so its rounding."""
        return log_prob + self.lambda_ * reverse_log_prob + self.gamma * words

    def best(self, candidates: Sequence[Hypothesis]) -> Hypothesis:
        return max(candidates, key=lambda one: self.total(*one.features))

    def answers(self, signs: Mapping[str, float]) -> bool:
        return bool(signs) and sum(self.signs.get(name, 0) * value for name, value in signs.items()) > self.threshold

    def supports(self, one: Hypothesis, evidence: Evidence) -> bool:
        """Behind a cross-encoder stands a model that puts things in its own words, and behind words one that copies."""
        usual = 0.6 if evidence.signs.keys() & {"words", "spelt_entry"} else 0.25
        return bool(one.support) and (one.support or 0) >= (usual if self.support is None else self.support)

    def require_fit(self, model: str, reverse: str, checker: str, what: object) -> None:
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
        if self.checker and checker and self.checker != checker:
            raise KgdistError(f"the weights were calibrated for decode.checker={self.checker}, and not for {checker}")


def read_weights(path: str | Path) -> Weights:
    """What `tune` or `calibrate` wrote, or just `{"lambda": ..., "gamma": ...}`."""
    content = read_bytes(Path(path)).removeprefix(b"\xef\xbb\xbf")
    if b'"format"' in content:
        return decode_versioned(content, Weights, Path(path))
    try:
        return msgspec.json.decode(content, type=Weights)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise KgdistError(f"{path} is not a weights file: {error}") from None
