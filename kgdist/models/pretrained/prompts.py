"""The text that a backbone reads, in its own ids. docs/pretrained.md gives the same format for other programs.

question: TURN about: NAME fact: FACT fact: FACT earlier: TURN earlier: TURN question: TURN answer:
"""

import itertools

import numpy as np

from kgdist.data.backbone_tokenizer import BackboneTokenizer
from kgdist.data.examples import Examples, Ragged
from kgdist.data.tokenizer import SEP

Tokens = list[int]


def _parts(tokens: np.ndarray) -> list[Tokens]:
    """What lies between SEPs."""
    ends = np.flatnonzero(tokens == SEP).tolist()
    return [tokens[start + 1 : end].tolist() for start, end in zip([-1, *ends], [*ends, len(tokens)])]


class Prompter:
    def __init__(self, tokenizer: BackboneTokenizer, is_causal: bool, room: int) -> None:
        """A prompt of more than `room` tokens loses its last facts, and then its oldest words."""
        self._ids, self._room, stored = tokenizer.backbone_ids, room, tokenizer.stored
        self._before, self._after = stored.before, [] if is_causal else stored.after
        self._about, self._fact, self._earlier, self._question, self._answer = (
            tokenizer.encode(f"{word}:") for word in ("about", "fact", "earlier", "question", "answer")
        )

    def _conversation(self, source: np.ndarray) -> tuple[Tokens, Tokens]:
        """The last turn, which says what to look for in the facts that follow it; and all turns."""
        *earlier, last = _parts(source)
        question = self._question + last
        return question, [*itertools.chain(*(self._earlier + turn for turn in earlier if turn)), *question]

    def _facts(self, facts: list[np.ndarray], room: int) -> Tokens:
        """Those of one entity stand together behind its name, and those without a name come first."""
        by_name: dict[tuple[int, ...], Tokens] = {(): []}
        for *names, text in map(_parts, facts):
            name = tuple(itertools.chain(*names))
            added = ([] if name in by_name else [*self._about, *name]) + self._fact + text
            if (room := room - len(added)) < 0:
                break
            by_name.setdefault(name, []).extend(added)
        return list(itertools.chain(*by_name.values()))

    def __call__(self, examples: Examples, grounded: bool) -> Ragged:
        prompts, room = [], self._room - len(self._before) - len(self._after)
        for number in range(len(examples)):
            question, turns = self._conversation(examples.source[number])
            facts = [examples.facts[fact] for fact in examples.fact_numbers[number]] if grounded else []
            end = (turns + self._answer)[-room:]
            told = self._facts(facts, room - len(question) - len(end))
            prompts.append([*self._before, *self._ids[(question + told if told else []) + end], *self._after])
        return Ragged(np.fromiter(itertools.chain(*prompts), np.int64), np.fromiter(map(len, prompts), np.int32))
