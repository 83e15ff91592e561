"""From some passages to their rows: the teacher writes drafts, and retrieval and the check decide which are kept."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from dataclasses import replace as changed
from random import Random
from typing import Literal, Protocol

import msgspec
from msgspec.structs import replace

from kgdist.config import Config
from kgdist.files import fingerprint
from kgdist.knowledge.store import NUMBERED_SOURCE
from kgdist.knowledge.turns import reader_of
from kgdist.records import Conversation, Fact, Origin, as_heading
from kgdist.reranking.choice import Chooser, listed
from kgdist.reranking.evidence.case import Case
from kgdist.reranking.nbest import NBestRow
from kgdist.synthesis import prompts
from kgdist.text import count_words, fold

Kind = Literal["question", "rewording", "follow-up", "near miss"]
Ask = Callable[[Sequence[str]], list[str]]

_SHORTEST_QUOTE, _LONGEST_QUOTE = 4, 70  # words
_LONGEST_TOPIC = 8  # words
_QUESTIONS_FOR_A_NEAR_MISS = 3
_TYPED_SHARE = 0.5  # of questions are typed as into a search box
_SURE = 2.5  # past this the check is likelier right than a teacher that finds no answer
_CUT, _NO_QUESTION = "the teacher's reply was cut or empty", "the teacher wrote no question that stands alone"


class Replier(Protocol):
    """What a `Responder` does."""

    config: Config
    chooser: Chooser

    @property
    def fingerprint(self) -> str: ...

    @property
    def models(self) -> tuple[str, str]: ...

    @property
    def checker(self) -> str: ...

    def passages(self) -> Iterator[Fact]: ...

    def lists(self, rows: Iterable[Conversation]) -> Iterator[NBestRow]: ...

    def with_candidate(self, row: NBestRow, reply: str) -> NBestRow: ...


class Made(msgspec.Struct):
    """Of one passage."""

    rows: list[Conversation] = []
    kept: list[Kind] = []
    dropped: list[str] = []  # the reasons


@dataclass
class _Passage:
    fact: Fact
    random: Random
    made: Made = field(default_factory=Made)

    @property
    def heading(self) -> str:
        return as_heading(self.fact.entity) + self.fact.text[: self.fact.heading]

    @property
    def topic(self) -> str:
        return self.heading.rstrip(": ").rpartition(" > ")[2] or " ".join(self.fact.text.split()[:_LONGEST_TOPIC])

    @property
    def name(self) -> str:
        """`prepare` keeps the rows of one name together. The pieces of a long paragraph share theirs."""
        source = self.fact.source
        return source if NUMBERED_SOURCE.search(source) else fingerprint([self.fact.entity, self.fact.text])


@dataclass
class _Draft:
    passage: _Passage
    kind: Kind
    quote: str = ""  # the evidence, unless it is a near miss
    question: str = ""
    reply: str = ""
    earlier: Sequence[str] = ()

    def holds(self, condition: object, reason: str) -> bool:
        self.passage.made.dropped += [] if condition else [reason]
        return bool(condition)

    @property
    def row(self) -> Conversation:
        context, name = [*self.earlier, self.question], self.passage.name
        if self.kind == "near miss":
            return Conversation(context, dialogue_id=name, answerable=False)
        return Conversation(context, self.reply, dialogue_id=name, gold_facts=[self.quote], answerable=True)

    def keep(self) -> None:
        self.passage.made.rows.append(self.row)
        self.passage.made.kept.append(self.kind)


class RowWriter:
    def __init__(self, quoting: Replier, ask: Ask, questions: int, seed: int) -> None:
        self._quoting, self._ask, self._questions, self._seed = quoting, ask, questions, seed
        self._reader = reader_of(quoting.config.knowledge.language)
        self._seen: set[tuple[str, bool, str]] = set()

    def _first_drafts(self, passage: _Passage) -> Iterator[tuple[_Draft, str]]:
        """With the prompts for their questions."""
        fact, count = passage.fact, self._questions
        origin = Origin(fact.source, fact.heading, fact.lead, bool(fact.questions and fact.heading))
        _, quotes = Case(listed(Conversation([], facts=[fact.text], origins=[origin])), self._reader).parts(0)
        longest = _LONGEST_QUOTE if quotes[1:] else count_words(fact.text)
        quotes = [
            quote for quote in quotes if (1 if origin.is_entry else _SHORTEST_QUOTE) <= count_words(quote) <= longest
        ]
        if not quotes:
            passage.made.dropped.append("a passage has no sentence to ask about")
            return
        chosen = passage.random.sample(quotes, min(len(quotes), count + 1))
        for quote in chosen[:count]:
            yield _Draft(passage, "question", quote), prompts.for_question(passage.heading + quote)
        for quote in chosen[-1:] if chosen[1:] else ():
            yield _Draft(passage, "follow-up", quote), prompts.for_follow_up(quote)
        near_misses = math.ceil(len(chosen[:count]) / _QUESTIONS_FOR_A_NEAR_MISS)
        for opener in passage.random.sample(prompts.OPENERS, min(near_misses, len(prompts.OPENERS))):
            yield _Draft(passage, "near miss"), prompts.for_near_miss(passage.topic, opener)

    def _with_questions(self, drafts: Sequence[tuple[_Draft, str]]) -> Iterator[_Draft]:
        for (draft, _), said in zip(drafts, self._ask([prompt for _, prompt in drafts])):
            draft.question = prompts.question_in(said)
            key = draft.passage.name, draft.kind == "follow-up", fold(draft.question)
            is_asked = draft.holds(said, _CUT) and draft.holds(draft.question, _NO_QUESTION)
            if is_asked and draft.holds(key not in self._seen, "it repeats a question"):
                self._seen.add(key)
                yield draft

    def _with_replies(self, drafts: Sequence[_Draft]) -> Iterator[_Draft]:
        """A question that its own sentence does not answer may be a near miss. A bare answer gives way to that."""
        asked = [prompts.for_reply(one.passage.heading + one.quote, one.question) for one in drafts]
        for draft, said in zip(drafts, self._ask(asked)):
            answer, matters = "" if prompts.declines(said) else prompts.answer_in(said), self._reader.matters
            news = (matters(answer) & matters(draft.quote)) - matters(f"{draft.question} {draft.passage.heading}")
            if prompts.declines(said) and draft.kind == "question":
                yield changed(draft, kind="near miss")
            elif draft.holds(said, _CUT) and draft.holds(news, "the teacher's answer is not in the evidence"):
                is_own = prompts.is_whole_sentence(answer) and not draft.passage.fact.questions
                yield changed(draft, reply=answer if is_own else draft.quote)

    def _as_typed(self, draft: _Draft) -> _Draft:
        is_typed = draft.passage.random.random() < _TYPED_SHARE and self._reader.is_english
        return changed(draft, question=draft.question.lower().rstrip("?")) if is_typed else draft

    def _retrieved(self, drafts: Sequence[_Draft], reason: str) -> Iterator[tuple[_Draft, NBestRow]]:
        typed = list(map(self._as_typed, drafts))
        for draft, row in zip(typed, self._quoting.lists([Conversation(one.row.context) for one in typed])):
            fact = draft.passage.fact
            start = fact.text[: fact.heading] * (draft.kind == "near miss") or fact.text  # a topic may have many
            if draft.holds(any(found.startswith(start) for found in row.facts), reason):
                yield draft, row

    def _keep_answered(self, drafts: Sequence[_Draft]) -> list[_Draft]:
        kept = []
        for draft, row in self._retrieved(drafts, "retrieval does not find its evidence"):
            passing = self._quoting.chooser.candidates(self._quoting.with_candidate(row, draft.reply))
            if draft.holds(passing, "the check does not pass its reply"):
                draft.keep()
                kept.append(draft)
        return kept

    def _keep_near_misses(self, drafts: Sequence[_Draft]) -> None:
        """The teacher reads each retrieved fact that the check would, the best first, until one answers."""
        reason = "a retrieved fact may answer a near miss"
        sure = replace(self._quoting.chooser.weights, threshold=_SURE)
        left = [
            (draft, [row.facts[place] for place in row.evidence.facts or [0]])
            for draft, row in self._retrieved(drafts, "a near miss is not on its passage's topic")
            if row.evidence and draft.holds(not sure.answers(row.evidence.signs), reason)
        ]
        while left:
            replies = self._ask([prompts.for_reply(facts[0], draft.question) for draft, facts in left])
            left = [
                (draft, facts[1:])
                for (draft, facts), said in zip(left, replies)
                if draft.holds(said, _CUT) and draft.holds(prompts.declines(said), reason)
            ]
            for draft, facts in left:
                if not facts:
                    draft.keep()
            left = [(draft, facts) for draft, facts in left if facts]

    def _following(self, draft: _Draft, kept: Sequence[_Draft]) -> Iterator[_Draft]:
        """Behind an exchange on another sentence of its passage, and with "it" for the topic."""
        first = next((one for one in kept if one.passage is draft.passage and one.quote != draft.quote), None)
        if draft.holds(first, "a follow-up has no exchange to follow") and first:
            topic = rf"(?<= )(?:the )?{re.escape(draft.passage.topic)}(?=\?| [a-z])"
            question = re.sub(topic, "it" if self._reader.is_english else r"\g<0>", draft.question, count=1, flags=re.I)
            yield changed(draft, question=question, earlier=first.row.context + [first.reply])

    def __call__(self, facts: Sequence[Fact]) -> list[Made]:
        passages = [_Passage(fact, Random(f"{self._seed} {fact.text}")) for fact in facts]
        asked = list(self._with_questions([draft for one in passages for draft in self._first_drafts(one)]))
        drafts = [one for one in asked if not one.quote] + list(self._with_replies([one for one in asked if one.quote]))
        kept = self._keep_answered([one for one in drafts if one.kind == "question"])
        reworded = self._with_questions(
            [(changed(one, kind="rewording"), prompts.for_rewording(one.question)) for one in kept]
        )
        follow_ups = (own for one in drafts if one.kind == "follow-up" for own in self._following(one, kept))
        self._keep_answered(list(itertools.chain(reworded, follow_ups)))
        self._keep_near_misses([one for one in drafts if one.kind == "near miss"])
        return [passage.made for passage in passages]
