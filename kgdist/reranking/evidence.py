"""Whether a row's facts answer its question: the signs of it, and the words to quote if they do."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from kgdist.knowledge import english
from kgdist.knowledge.turns import Reader, is_question, plain
from kgdist.knowledge.words import key_of
from kgdist.records import Origin, as_heading
from kgdist.reranking.nbest import Evidence, NBestRow
from kgdist.reranking.weights import Weights
from kgdist.text import count_words, numbers, sentences

Scorer = Callable[[Sequence[tuple[str, str]]], list[float]]

_MOST_PASSAGES, _MOST_SENTENCES = 4, 12  # that a cross-encoder reads for one question
_MOST_OF_A_SUBJECT = 10
_CLOSENESS_SPAN = 0.15  # a passage so much further from the question than the nearest is not read
_CLOSENESS_WEIGHT = 20  # in choosing a passage, against the cross-encoder's score
_USUAL_CLOSENESS, _USUAL_PROSE = 0.55, 0.7
_LONGEST_QUESTION = 300  # characters
_SHORT = 40  # words. Such a fact is quoted whole.
_LEAST_NEWS, _ECHO_PENALTY = 3, 5  # a sentence with fewer matters than that beside the question's only echoes it
_COVERS = 0.6  # of a clause's matters, for a fact to be an answer to it
_HOPELESS = -9  # the score of a passage none of whose sentences is worth reading


@dataclass
class _Case:
    row: NBestRow
    reader: Reader
    question: str = ""
    scores: dict[int, float] = field(default_factory=dict)  # by place among the row's facts
    best: int = 0

    def __post_init__(self) -> None:
        row = self.row
        self.origins = row.origins or [Origin()] * len(row.facts)
        self.owners = row.fact_entities or [""] * len(row.facts)
        self.turn, self.names = (
            "".join(row.context[-1:]) if row.question is None else row.question,
            " ".join(row.entities),
        )
        if row.question is None and not row.origins:  # the first releases' data does not say where its names stand
            for name in row.entities:
                self.turn = re.sub(re.escape(name), "", self.turn, flags=re.IGNORECASE)
        # Facts that came with the question are about whatever it names.
        self.are_given = bool(row.facts) and not (row.origins or row.fact_entities or row.entities)
        self.has_subject = bool(row.entities) or self.are_given
        if self.are_given:
            self.names = " ".join(
                [*self.reader.unknown_names(self.turn, row.facts), *english.LAST_OBJECT.findall(self.turn)]
            )
        self.earlier = row.context[-3] if len(row.context) > 2 and self.reader.follows_up(self.turn) else ""

    def is_of_a_stranger(self, places: Sequence[int]) -> bool:
        """Whether it asks about a name that is neither its subject's nor in these facts."""
        known = [self.names, *(text for n in places for text in (self.owners[n], self.row.facts[n]))]
        return any(
            self.reader.unknown_names(turn, known) for turn in (self.turn, self.earlier * (not self.row.entities))
        )

    def is_anyones(self, places: Sequence[int]) -> bool:
        """Whether these facts are those of entities that were not asked about, as after "What is their address?"."""
        owners, turn = {self.owners[place] for place in places}, plain(self.turn)
        if self.has_subject or not self.owners[places[0]] or english.SEARCHES.search(turn):
            return False
        return len(owners) > 1 or self.is_of_a_stranger(places)

    def parts(self, place: int) -> tuple[str, list[str]]:
        """A fact's heading, and what could be quoted from it. What ends in a colon goes with what it announces."""
        origin, text = self.origins[place], self.row.facts[place]
        lead, body = text[origin.heading :][: origin.lead], text[origin.heading + origin.lead :]
        if origin.is_entry or count_words(body) <= _SHORT or "\n" in body:
            return text[: origin.heading], [lead + body]
        quotes: list[str] = []
        for sentence in sentences(body):
            if quotes and (quotes[-1].endswith(":") or is_question(quotes[-1]) or count_words(quotes[-1]) < 3):
                sentence = f"{quotes.pop()} {sentence}"
            quotes.append(sentence)
        return text[: origin.heading], [lead + quote for quote in quotes]

    def evidence(self, kind: str, signs: dict[str, float], places: Sequence[int], quote: str) -> Evidence:
        owner = self.owners[places[0]]
        is_plain = self.has_subject == [owner] or key_of(owner) in key_of(quote) or self.origins[places[0]].is_entry
        signs = {kind: 1.0} | {f"{kind}.{name}": round(float(value), 3) for name, value in signs.items()}
        return Evidence(signs, list(places), quote if is_plain else as_heading(owner) + quote)

    def unsaid(self, place: int, quote: str) -> float:
        """For a quote that opens with yes or no, the share of the question's matters that its fact lacks."""
        asked = (self.reader.asked if self.earlier else self.reader.matters)(self.turn)
        told = self.reader.told(self.row.facts[place]) | self.reader.stated(self.row.facts[place])
        return len(asked - told) / len(asked) if asked and english.YES_OR_NO.match(plain(quote)) else 0.0

    @property
    def length(self) -> float:
        return math.log1p(len(self.reader.terms(self.turn)))


def _by_wording(case: _Case) -> Evidence | None:
    for place, origin in enumerate(case.origins):
        if origin.asked_for and not case.is_anyones([place]):
            kind = "entry" if "meaning" in origin.asked_for else "spelt_entry"
            quote = case.row.facts[place][origin.heading :]
            unsaid = origin.asked_for["single"] * case.unsaid(place, quote)
            return case.evidence(kind, origin.asked_for | {"unsaid": unsaid}, [place], quote)
    return None


def _by_words(case: _Case) -> Evidence | None:
    """The largest share of some clause's matters that one sentence of a fact has, with its heading."""
    reader = case.reader
    asked = reader.asked_apart(case.turn, case.names)
    if case.has_subject:  # the reply will say whether a number in the question is right
        asked = [{one for one in own if not numbers(one)} or own for own in asked]
    else:  # among all facts, half a question would match too many
        asked = list(filter(None, [reader.asked(case.earlier).union(*asked)]))
    found, said = [], reader.matters(case.turn)
    parts: list[list[int]] = [[] for _ in asked]
    for place in range(len(case.row.facts) if asked or case.has_subject else 0):
        heading, quotes = case.parts(place)
        for quote in quotes:
            told = reader.told(case.owners[place] * (not case.has_subject) + f" {heading}{quote}")
            covers = [sum(not told.isdisjoint((one, reader.cues.get(one))) for one in own) / len(own) for own in asked]
            covers = covers if reader.is_english else list(map(math.ceil, covers))
            found.append(
                (max(covers, default=1.0), len(said & reader.matters(quote)), place, quote)
            )  # "Tell me about it"
            for part in itertools.compress(parts, (cover >= _COVERS for cover in covers)):
                part.append(place)
    cover, _, best, quote = max(found, key=lambda one: one[:2], default=(0, 0, 0, ""))
    if not cover:
        return None
    places = list(dict.fromkeys([best, *(place for own, _, place, _ in found if own >= min(cover, _COVERS))]))
    if case.is_anyones(places) or case.is_of_a_stranger(range(len(case.row.facts)) if case.has_subject else places):
        return None
    evidence = case.evidence("words", {"cover": cover, "long": len(case.parts(best)[1]) > 1}, places, quote)
    is_beyond_words = not asked and reader.topics(case.turn, case.names)  # only the model knows what it asks for
    return replace(evidence, quote="" if is_beyond_words else evidence.quote, parts=parts if parts[1:] else [])


def _to_read(case: _Case) -> list[int]:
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


def _question(case: _Case) -> str:
    """A follow-up gets the words of its topic."""
    asked = " ".join(case.reader.questions(case.turn)) if case.has_subject else ""
    topic = [word for word in re.findall(r"[\w'’-]+", case.earlier) if case.reader.claimed(word)]
    return f"{(asked or case.turn)[-_LONGEST_QUESTION:]} {' '.join(topic[:8] * (not case.has_subject))}".strip()


def _scored(score: Scorer, pairs: Sequence[Sequence[tuple[str, str]]]) -> list[list[float]]:
    """Those of all rows in one call."""
    scores = iter(score([pair for own in pairs for pair in own]))
    return [[next(scores) for _ in own] for own in pairs]


def _by_cross_encoder(cases: Sequence[_Case], score: Scorer) -> list[Evidence | None]:
    """Rank the passages, then the best one's sentences. That sentence must also hold up without its heading."""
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


def _weighed(case: _Case, sentence: float, quote: str, alone: list[float]) -> Evidence | None:
    scores, best, reader = case.scores, case.best, case.reader
    places = [best, *sorted(scores.keys() - {best}, key=lambda place: -scores[place])]
    if case.is_anyones([place for place in places if scores[place] > scores[best] - 2]):
        return None
    asked = reader.asked(case.question, case.names)
    if case.has_subject and not alone:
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


def find_evidence(rows: Sequence[NBestRow], reader: Reader, score: Scorer | None) -> list[Evidence]:
    """With a cross-encoder's `score`, or else by words. A FAQ's wordings come first, and its answers' text after."""
    cases, usual = [_Case(row, reader) for row in rows], Weights()

    def passes(evidence: Evidence | None) -> bool:
        return evidence is not None and usual.answers(evidence.signs)

    found = list(map(_by_wording, cases))
    left = [n for n, case in enumerate(cases) if case.row.facts and not passes(found[n])]
    open_cases = [cases[number] for number in left]
    for number, other in zip(left, _by_cross_encoder(open_cases, score) if score else map(_by_words, open_cases)):
        if not found[number] or passes(other):
            found[number] = other
    return [evidence or Evidence() for evidence in found]
