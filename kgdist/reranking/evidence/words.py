"""Evidence that needs no model: the question's words in a fact."""

import itertools
import math

from msgspec.structs import replace

from kgdist.reranking.evidence.case import Case
from kgdist.reranking.nbest import Evidence
from kgdist.text import numbers

_COVERS = 0.6  # of a clause's matters, for a fact to be an answer to it


def by_words(case: Case) -> Evidence | None:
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
            cover = max(covers, default=1.0)  # any fact answers "Tell me about it"
            found.append((cover, len(said & reader.matters(quote)), place, quote))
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
