"""What a checker reads, in training and in use."""

from collections.abc import Sequence
from dataclasses import dataclass

from kgdist.knowledge.turns import is_question
from kgdist.text import count_words, sentences, terms

_ANSWERED = "These facts answer the question."
_MOST_WORDS, _LONGEST_QUESTION = 150, 200  # of the facts; characters


@dataclass(frozen=True)
class Claim:
    """That the facts support the reply; or, without a reply, that they answer the question."""

    facts: Sequence[str]
    question: str
    reply: str = ""

    def _premise(self, said: str) -> str:
        """Of facts that are too long together, the sentences that share most with the question and the reply."""
        if count_words(whole := " ".join(self.facts)) <= _MOST_WORDS:
            return whole
        parts, wanted = [one for fact in self.facts for one in sentences(fact)], {*terms(f"{self.question} {said}")}
        kept, words = list[int](), 0
        for place in sorted(range(len(parts)), key=lambda n: -sum(map(len, wanted.intersection(terms(parts[n]))))):
            if (words := words + count_words(parts[place])) > _MOST_WORDS and kept:
                break
            kept.append(place)
        return " ".join(parts[place] for place in sorted(kept))

    @property
    def pair(self) -> tuple[str, str]:
        said = " ".join(one for one in sentences(self.reply) if not is_question(one)) or self.reply
        return f"Question: {self.question[-_LONGEST_QUESTION:]} Facts: {self._premise(said)}", said or _ANSWERED
