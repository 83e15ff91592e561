"""Evidence from a cross-encoder, which ranks a row's facts and then the best one's sentences."""

import re
from collections.abc import Callable, Sequence

from kgdist.knowledge.turns import Reader, is_question
from kgdist.reranking.evidence.case import Case
from kgdist.reranking.nbest import Evidence, NBestRow
from kgdist.text import count_words

Scorer = Callable[[Sequence[tuple[str, str]]], list[float]]

_MOST_PASSAGES, _MOST_SENTENCES = 4, 12  # that a cross-encoder reads for one question
_MOST_OF_A_SUBJECT, _LONGEST_OF_A_SUBJECT = 10, 80  # facts, and words. A longer one is weighed as a passage.
_CLOSENESS_SPAN = 0.15  # a passage so much further from the question than the nearest is not read
_CLOSENESS_WEIGHT = 20  # in choosing a passage, against the cross-encoder's score
_USUAL_CLOSENESS, _USUAL_PROSE = 0.55, 0.7
_LONGEST_QUESTION = 300  # characters
_LEAST_NEWS, _ECHO_PENALTY = 3, 5  # a sentence with fewer matters than that beside the question's only echoes it
_HOPELESS = -9  # the score of a passage none of whose sentences is worth reading


class _Reading(Case):
    """With what the cross-encoder has made of it so far."""

    question: str
    scores: dict[int, float]  # by place among the row's facts
    best: int


def _to_read(case: Case) -> list[int]:
    if case.has_subject:
        return list(range(len(case.row.facts)))[:_MOST_OF_A_SUBJECT]
    known = [origin.closeness for origin in case.origins if origin.closeness is not None]
    least = max(known, default=0) - _CLOSENESS_SPAN
    near = (
        n
        for n, origin in enumerate(case.origins)
        if n < 2 * bool(case.row.context[1:]) or (origin.closeness or 1) >= least
    )
    return list(near)[: _MOST_PASSAGES if case.row.origins else _MOST_OF_A_SUBJECT]


def _question(case: Case) -> str:
    """A follow-up gets the words of its topic."""
    asked = " ".join(case.reader.questions(case.turn)) if case.has_subject else ""
    topic = [word for word in re.findall(r"[\w'’-]+", case.earlier) if case.reader.claimed(word)]
    return f"{(asked or case.turn)[-_LONGEST_QUESTION:]} {' '.join(topic[:8] * (not case.has_subject))}".strip()


def _scored(score: Scorer, pairs: Sequence[Sequence[tuple[str, str]]]) -> list[list[float]]:
    """Those of all rows in one call."""
    scores = iter(score([pair for own in pairs for pair in own]))
    return [[next(scores) for _ in own] for own in pairs]


def by_cross_encoder(rows: Sequence[NBestRow], reader: Reader, score: Scorer) -> list[Evidence | None]:
    """Rank the passages, then the best one's sentences. That sentence must also hold up without its heading."""
    cases = [_Reading(row, reader) for row in rows]
    read = list(map(_to_read, cases))
    for case in cases:
        case.question = _question(case)
    pairs = [[(case.question, case.row.facts[place]) for place in own] for case, own in zip(cases, read)]
    for case, own, scores in zip(cases, read, _scored(score, pairs)):
        case.scores, origins = dict(zip(own, scores)), case.origins
        weight = 0 if case.has_subject else _CLOSENESS_WEIGHT
        case.best = max(own, key=lambda place: case.scores[place] + weight * (origins[place].closeness or 0))

    parts = [case.parts(case.best) for case in cases]
    for case, (_, quotes) in zip(cases, parts):
        asked = case.reader.matters(case.question)
        if len(quotes) > (most := _MOST_SENTENCES if case.scores[case.best] > _HOPELESS else 1):
            quotes[:] = sorted(quotes, key=lambda quote: -len(asked & case.reader.matters(quote)))[:most]
    pairs = [
        [(case.question, heading + quote) for quote in quotes if quotes[1:]]
        for case, (heading, quotes) in zip(cases, parts)
    ]
    chosen = []
    for case, (_, quotes), scores in zip(cases, parts, _scored(score, pairs)):
        asked, scores = case.reader.matters(case.question), scores or [case.scores[case.best]]
        echoes = [len(case.reader.matters(quote) - asked) < _LEAST_NEWS for quote in quotes]
        chosen.append(max(zip(scores, quotes, echoes), key=lambda one: one[0] - _ECHO_PENALTY * one[2])[:2])

    pairs = [
        [(case.question, quote)] if heading and quotes[1:] else []
        for case, (heading, quotes), (_, quote) in zip(cases, parts, chosen)
    ]
    return [_weighed(case, *best, alone) for case, best, alone in zip(cases, chosen, _scored(score, pairs))]


def _prose(text: str) -> float:
    """The share of its words in lower case. A list of names or figures matches many questions, and answers few."""
    words = text.split()
    return sum(word[0].isalpha() and not word[0].isupper() for word in words) / len(words)


def _weighed(case: _Reading, sentence: float, quote: str, alone: list[float]) -> Evidence | None:
    scores, best, reader = case.scores, case.best, case.reader
    places = [best, *sorted(scores.keys() - {best}, key=lambda place: -scores[place])]
    if case.is_anyones([place for place in places if scores[place] > scores[best] - 2]):
        return None
    asked = reader.asked(case.question, case.names)
    if case.has_subject and count_words(case.row.facts[best]) <= _LONGEST_OF_A_SUBJECT:
        if case.is_of_a_stranger(range(len(case.row.facts))):
            return None
        cover = max(len(asked & reader.told(fact)) for fact in case.row.facts) / len(asked) if asked else 1
        known = [origin.closeness - _USUAL_CLOSENESS for origin in case.origins if origin.closeness is not None]
        nearest = max(known, default=(scores[best] + 2.5) / 30)  # without a dense retriever, what it is at that score
        signs = {"score": scores[best], "cover": cover, "closeness": nearest, "length": case.length}
        return case.evidence("subject", signs, places, quote)
    origin = case.origins[best]
    quotes = case.parts(best)[1]
    is_long, title = len(quotes) > 1, case.row.facts[best][: origin.heading]
    heading = reader.told(title) if alone and not is_question(title) else set()  # a topic, and no answer
    signs = {
        "score": scores[best],
        "sentence": sentence,
        "alone": (alone or [sentence])[0],
        "closeness": (origin.closeness or _USUAL_CLOSENESS) - _USUAL_CLOSENESS,
        "length": case.length,
        "heading": len(asked & heading) / max(len(asked), 1),
        "prose": _prose(case.row.facts[best]) - _USUAL_PROSE if is_long else 0,
        "opens": is_long and quote == quotes[0],
        "stranger": case.is_of_a_stranger([best]),
        "of_entry": origin.is_entry,
        "unsaid": case.unsaid(best, quote),
    }
    return case.evidence("passage", signs, places, quote)
