"""How a corpus's people put things, so that a check by words does not hold their wording against a model."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from kgdist.knowledge.turns import reader_of
from kgdist.records import Conversation, Habits
from kgdist.reranking.support import Grounds

_LEAST_ROWS, _LEAST_ROWS_IF_IDLE = 3, 10
_LEAST_LIFT = 0.5  # how much likelier a fact's matter must be after a question's than after any other
_SELDOM = 0.1


def learn_habits(rows: Iterable[Conversation], language: str) -> Habits:
    """From grounded rows whose responses rest on a fact."""
    reader, count = reader_of(language), 0
    told_after: dict[str, Counter[str]] = defaultdict(Counter)
    asked, told, said, said_and_told = (Counter[str]() for _ in range(4))
    for row in rows:
        facts, response = row.facts or [], row.response or ""
        statements = Grounds(facts, [], [], reader).statements(response)
        if not (cited := {facts[place] for one in statements for place in one.facts}):
            continue
        count, answer, claimed = count + 1, reader.told(" ".join(cited)), reader.claimed(response)
        told.update(answer)
        said.update(claimed)
        said_and_told.update(claimed & reader.matters(" ".join(facts)))
        for matter in reader.topics(" ".join(reader.questions("".join(row.context[-1:])))):
            asked[matter] += 1
            told_after[matter].update(answer)
    cues, idle = {}, []
    for matter, rows_asked in sorted(asked.items()):
        others = max(count - rows_asked, 1)
        lifts = {one: own / rows_asked - (told[one] - own) / others for one, own in sorted(told_after[matter].items())}
        if rows_asked < _LEAST_ROWS or told_after[matter][matter] > rows_asked / 2:
            continue
        if lifts[best := max(lifts, key=lifts.__getitem__)] >= _LEAST_LIFT:
            cues[matter] = best
        elif rows_asked >= _LEAST_ROWS_IF_IDLE and not told[matter]:
            idle.append(matter)
    talk = [
        one for one, rows in sorted(said.items()) if rows >= _LEAST_ROWS_IF_IDLE and said_and_told[one] < _SELDOM * rows
    ]
    return Habits(tuple(cues.items()), tuple(idle), tuple(talk))
