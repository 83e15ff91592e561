"""Which kind of evidence a row gets."""

from collections.abc import Sequence

from kgdist.knowledge.turns import Reader
from kgdist.reranking.evidence.case import Case
from kgdist.reranking.evidence.passages import Scorer, by_cross_encoder
from kgdist.reranking.evidence.words import by_words
from kgdist.reranking.nbest import Evidence, NBestRow
from kgdist.reranking.weights import Weights


def _by_wording(case: Case) -> Evidence | None:
    for place, origin in enumerate(case.origins):
        if origin.asked_for and not case.is_anyones([place]):
            kind = "entry" if "meaning" in origin.asked_for else "spelt_entry"
            quote = case.row.facts[place][origin.heading :]
            unsaid = origin.asked_for["single"] * case.unsaid(place, quote)
            return case.evidence(kind, origin.asked_for | {"unsaid": unsaid}, [place], quote)
    return None


def find_evidence(rows: Sequence[NBestRow], reader: Reader, score: Scorer | None) -> list[Evidence]:
    """With a cross-encoder's `score`, or else by words. A FAQ's wordings come first, and its answers' text after."""
    cases, usual = [Case(row, reader) for row in rows], Weights()

    def passes(evidence: Evidence | None) -> bool:
        return evidence is not None and usual.answers(evidence.signs)

    found = list(map(_by_wording, cases))
    left = [n for n, case in enumerate(cases) if case.row.facts and not passes(found[n])]
    others = by_cross_encoder([rows[n] for n in left], reader, score) if score else [by_words(cases[n]) for n in left]
    for number, other in zip(left, others):
        if not found[number] or passes(other):
            found[number] = other
    return [evidence or Evidence() for evidence in found]
