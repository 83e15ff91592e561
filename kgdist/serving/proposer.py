"""A trained model's part in a reply: its candidates, and their scores."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from kgdist.cluster.device import claim_device
from kgdist.cluster.identity import Identity
from kgdist.config import DecodeConfig
from kgdist.data.examples import encode_rows
from kgdist.decoding.search import Searcher
from kgdist.models.export import load_export
from kgdist.models.scoring import score_examples
from kgdist.records import Conversation, Reply
from kgdist.reranking.choice import with_hypotheses
from kgdist.reranking.generation import with_reverse_scores
from kgdist.reranking.nbest import NBestRow


class Proposer:
    def __init__(
        self, model: str | Path, reverse: str | Path | None, config: DecodeConfig, seed: int, device: str
    ) -> None:
        where = claim_device(Identity(), device) if device in ("auto", "cpu") else device
        self.export = load_export(model, where).require_direction(reverse=False)
        self._reverse = load_export(reverse, where).require_direction(reverse=True) if reverse else None
        self._searcher = Searcher(self.export.model, self.export.tokenizer, config, seed)
        self.config = self._searcher.config
        self.fingerprints = self.export.fingerprint, self._reverse.fingerprint if self._reverse else ""

    def filled(self, lists: Sequence[NBestRow], rows: Sequence[Conversation], n_best: int | None) -> list[NBestRow]:
        """The lists of these grounded rows, with their hypotheses."""
        found = self._searcher.search(rows, n_best)
        filled = (with_hypotheses(row, own, self._searcher) for row, own in zip(lists, found))
        return list(with_reverse_scores(self._reverse, filled) if self._reverse else filled)

    def fact_weights(self, reply: Reply) -> list[float]:
        said = "" if reply.declined else reply.reply
        row = Conversation(reply.context, said, facts=reply.facts, fact_entities=reply.fact_entities or None)
        return self.export.model.fact_weights(encode_rows([row], self.export.tokenizer))[0]

    def scores(self, row: Conversation, replies: Sequence[str]) -> list[float]:
        rows = [replace(row, response=reply) for reply in replies]
        return score_examples(self.export.model, encode_rows(rows, self.export.tokenizer)).tolist()
