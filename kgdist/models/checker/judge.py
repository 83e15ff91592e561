"""A trained checker in use."""

import math
from collections.abc import Sequence
from pathlib import Path

from kgdist.knowledge.cross_encoder import cross_encoder_of
from kgdist.models.card import CARD_ASIDE, WEIGHTS, export_folder, read_card
from kgdist.models.checker.claims import Claim


def checker_fingerprint(name: str) -> str:
    """That of its weights, if `decode.checker` names a checker's run or export."""
    is_ours = name and any((Path(name) / inner / CARD_ASIDE).is_file() for inner in ("model", ""))
    if not (is_ours and read_card(name).model.judges):
        return ""
    from kgdist.models.storage import recorded_checksum

    return recorded_checksum(export_folder(name) / WEIGHTS)


class Judge:
    """Threads may share it."""

    def __init__(self, name: str, device: str) -> None:
        self._score = cross_encoder_of(export_folder(name), device, checker_fingerprint(name))

    def __call__(self, claims: Sequence[Claim]) -> list[float]:
        """The chance that each holds."""
        return [(1 + math.tanh(odds / 2)) / 2 for odds in self._score([claim.pair for claim in claims])]
