"""A trained model's part in a reply: its candidates, and their scores."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from kgdist.cluster.device import claim_device
from kgdist.cluster.identity import Identity
from kgdist.config import DecodeConfig
from kgdist.data.examples import encode_rows
from kgdist.decoding.declining import DecliningSearcher
from kgdist.models.export import load_export
from kgdist.models.scoring import score_examples
from kgdist.progress import notice
from kgdist.records import Conversation, Reply
from kgdist.reranking.choice import with_hypotheses
from kgdist.reranking.generation import as_read, with_reverse_scores
from kgdist.reranking.nbest import NBestRow
from kgdist.serving.tokens import as_asked


class Proposer:
    def __init__(
        self, model: str | Path, reverse: str | Path | None, config: DecodeConfig, seed: int, device: str
    ) -> None:
        where = claim_device(Identity(), device) if device in ("auto", "cpu") else device
        self.export = load_export(model, where).require_direction(reverse=False)
        self._reverse = load_export(reverse, where).require_direction(reverse=True) if reverse else None
        self._searcher = DecliningSearcher(self.export.model, self.export.tokenizer, config, seed)
        self.config = self._searcher.config
        self.fingerprints = self.export.fingerprint, self._reverse.fingerprint if self._reverse else ""
        self._has_named = self.export.tokenizer.is_verbatim  # which spells what it lacks

    def _name_what_it_lacks(self, rows: Sequence[Conversation]) -> None:
        text = "".join(fact for row in rows for fact in row.facts or ())
        if not self._has_named and (lacking := sorted(self.export.tokenizer.lacking(text))):
            self._has_named, shown = True, " ".join(filter(str.isprintable, lacking[:20]))
            notice(f"this model has no token for these characters of its facts: {shown}; prepare and train it again")

    def filled(self, lists: Sequence[NBestRow], rows: Sequence[Conversation], n_best: int | None) -> list[NBestRow]:
        """The lists of these grounded rows, with their hypotheses."""
        self._name_what_it_lacks(rows)
        found = self._searcher.search(rows, n_best)
        filled = (with_hypotheses(as_read(self.export, row), own, self._searcher) for row, own in zip(lists, found))
        return list(with_reverse_scores(self._reverse, filled) if self._reverse else filled)

    def fact_weights(self, reply: Reply) -> list[float]:
        said = "" if reply.declined else reply.reply
        row = replace(as_asked(reply), response=said)
        return self.export.model.fact_weights(encode_rows([row], self.export.tokenizer))[0]

    def scores(self, row: Conversation, replies: Sequence[str]) -> list[float]:
        rows = [replace(row, response=reply) for reply in replies]
        return score_examples(self.export.model, encode_rows(rows, self.export.tokenizer)).tolist()
