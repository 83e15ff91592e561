"""The one choice of a reply: the best candidate that passes the check, or else a quote, or else to decline."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from kgdist.records import Citation, Conversation, Reply
from kgdist.reranking.nbest import Hypothesis, NBestRow, read_header, read_rows
from kgdist.reranking.weights import Weights
from kgdist.text import count_words

if TYPE_CHECKING:
    from kgdist.decoding.finished import Finished
    from kgdist.decoding.search import Searcher

# For a turn that asks nothing, when no model has a fitting reply.
COURTESIES = {
    "greeting": "Hello! What would you like to know?",
    "thanks": "You're welcome!",
    "goodbye": "Goodbye!",
} | dict.fromkeys(("chat", "nod"), "Is there anything else that you would like to know?")


def listed(row: Conversation) -> NBestRow:
    """A grounded row's list, with no hypotheses yet."""
    return NBestRow(
        id="" if row.id is None else row.id,
        context=row.context,
        references=row.all_references,
        entities=row.entities or [],
        facts=row.facts or [],
        hypotheses=[],
        fact_entities=row.fact_entities or [],
        origins=row.origins or [],
        question=row.question,
        gold_facts=row.gold_facts or [],
        answerable=row.answerable,
        system=row.system,
        roles=row.roles,
    )


def with_hypotheses(row: NBestRow, found: Sequence["Finished"], searcher: "Searcher") -> NBestRow:
    config, is_cut = searcher.config, searcher.is_at_limit
    hypotheses = [Hypothesis(one.text, one.log_prob, count_words(one.text), cut_short=is_cut(one)) for one in found]
    declining = 1.0 if config.needs_facts and not row.facts else found[0].declining
    return replace(
        row, hypotheses=hypotheses, declined=declining > config.decline_above, declining=round(min(declining, 1), 3)
    )


@dataclass(frozen=True)
class Chooser:
    weights: Weights
    fallback: str
    language: str

    def _supported(self, row: NBestRow) -> list[Hypothesis]:
        """A model's wish to decline counts for nothing against a courtesy."""
        is_withheld = row.declined and (row.evidence is None or row.evidence.act in ("question", "chat"))
        passing = (one for one in row.hypotheses if not row.evidence or self.weights.supports(one, row.evidence))
        return [] if is_withheld else list(passing)

    def signs(self, row: NBestRow) -> dict[str, float]:
        """Of whether its facts answer. A model sums up a subject's facts, but a quote must itself be to the point."""
        signs = row.evidence.signs if row.evidence else {}
        if "subject" in signs and not self._supported(row):
            return signs | {"subject.quoted": 1 - signs.get("subject.cover", 0)}
        return signs | {"passage.declining": row.declining} if "passage" in signs and row.declining else signs

    def candidates(self, row: NBestRow) -> list[Hypothesis]:
        """Those of the model's that may be given, and that answer as many parts of the question as any does."""
        is_asked = row.evidence is not None and row.evidence.act == "question"
        passing = self._supported(row) if not is_asked or self.weights.answers(self.signs(row)) else []
        fewest = min((one.missed for one in passing), default=0)
        return [one for one in passing if one.missed == fewest]

    def _own_words(self, row: NBestRow) -> tuple[str, bool] | None:
        """What to say in place of a model, if anything, and whether that is a quote."""
        if (evidence := row.evidence) is None:
            return None
        may_quote = evidence.act in ("question", "chat") or evidence.is_entry
        is_rightly_withheld = row.declined and not all(evidence.parts)  # the model has seen that a part has no answer
        if may_quote and evidence.quote and not is_rightly_withheld and self.weights.answers(self.signs(row)):
            return evidence.quote, True
        is_under_way = row.facts and (row.entities or row.context[1:])  # or a declined remark may well be a search
        is_chat_for_a_model = row.hypotheses and (is_under_way or not row.declined)
        if evidence.act == "question" or (evidence.act == "chat" and not is_chat_for_a_model):
            return None
        return COURTESIES[evidence.act], False

    def _citations(self, row: NBestRow, cited: Sequence[tuple[str, Sequence[int]]]) -> list[Citation]:
        sources = [origin.source for origin in row.origins] or [""] * len(row.facts)
        return [Citation(text, place, sources[place]) for text, places in cited for place in places]

    def _statements(self, row: NBestRow, reply: str) -> list[tuple[str, Sequence[int]]]:
        from kgdist.knowledge.turns import reader_of  # unchecked lists are reranked without these imports
        from kgdist.reranking.checking import grounds_of

        return [(one.text, one.facts) for one in grounds_of(row, reader_of(self.language)).statements(reply)]

    def reply(self, row: NBestRow) -> Reply:
        reply = Reply(
            id=row.id,
            context=row.context,
            reply=self.fallback,
            facts=row.facts,
            references=row.references,
            entities=row.entities,
            fact_entities=row.fact_entities,
            gold_facts=row.gold_facts,
            answerable=row.answerable,
            system=row.system,
            roles=row.roles,
        )
        if candidates := self.candidates(row):
            best = self.weights.best(candidates)
            reply.reply, reply.cut_short = best.said, best.cut_short and not best.shortened
            reply.citations = self._citations(row, self._statements(row, best.said)) if row.evidence else []
        elif row.evidence and (own := self._own_words(row)):
            reply.reply, places = own[0], row.evidence.facts[:1] * own[1]
            reply.citations = self._citations(row, [(own[0], places)])
        else:
            reply.declined = True
        return reply


def rerank(nbest: Path, weights: Weights | None = None) -> list[Reply]:
    """Without weights, lambda is 0 and gamma is the `decode.length_bonus` that the lists were made with."""
    header = read_header(nbest)
    weights = weights or Weights(gamma=header.decode.length_bonus)
    weights.require_fit(header.model, header.reverse, header.checker or header.decode.checker, nbest)
    return list(map(Chooser(weights, header.decode.fallback, header.language).reply, read_rows(nbest)))
