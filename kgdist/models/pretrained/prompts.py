"""The text that a backbone reads, in its own ids."""

import bisect
import itertools
from abc import ABC, abstractmethod

import numpy as np
import tokenizers

from kgdist.data.backbone_tokenizer import BackboneTokenizer
from kgdist.data.examples import Examples, Ragged
from kgdist.data.tokenizer import SEP
from kgdist.data.turns import both_ends
from kgdist.errors import KgdistError
from kgdist.models.pretrained.template import Message, render, template_of
from kgdist.records import usual_roles

Tokens = list[int]


class Prompter(ABC):
    """A prompt that is too long for the backbone loses its last facts, and then its oldest words."""

    @abstractmethod
    def prompt(self, examples: Examples, number: int, grounded: bool) -> tuple[Tokens, int]:
        """One example's, and how many of its facts that holds."""

    def __call__(self, examples: Examples, grounded: bool) -> Ragged:
        prompts = [self.prompt(examples, number, grounded)[0] for number in range(len(examples))]
        return Ragged(np.fromiter(itertools.chain(*prompts), np.int64), np.fromiter(map(len, prompts), np.int32))


class TemplatePrompter(Prompter):
    """The tokens of `apply_chat_template(messages, documents=..., add_generation_prompt=True)`."""

    def __init__(self, tokenizer: BackboneTokenizer, is_causal: bool, room: int) -> None:
        self._tokenizer, self._room, self._template = tokenizer, room, template_of(tokenizer, is_causal)
        self._own = tokenizers.Tokenizer.from_str(tokenizer.stored.definition)  # this one finds special tokens
        self._own.no_padding()
        self._own.no_truncation()

    def _text(self, tokens: Tokens) -> str:
        return self._tokenizer.decode(tokens).strip("\ufffd")  # a cut may have split a character

    def _tokens(self, messages: list[Message], documents: list[Message]) -> Tokens:
        text = render(self._template, self._tokenizer.stored.names, messages, documents, opens=True)
        return self._own.encode(text, add_special_tokens=False).ids

    def _without_facts(self, system: list[Message], turns: list[Message]) -> Tokens:
        while (excess := len(tokens := self._tokens(system + turns, [])) - self._room) > 0:
            if len(turns) > 1:
                turns = turns[1:]
                continue
            longest = max(system + turns, key=lambda message: len(message["content"]))
            if not (size := len(self._tokenizer.encode(longest["content"]))):
                raise KgdistError(f"model.backbone has room for {self._room} tokens, too few for its chat template")
            longest["content"] = both_ends(longest["content"], self._tokenizer, max(size - excess, size // 2))
        return tokens

    def prompt(self, examples: Examples, number: int, grounded: bool) -> tuple[Tokens, int]:
        said = list(map(self._text, examples.source.parts(number, SEP)))
        turns: list[Message] = [{"role": role, "content": text} for role, text in zip(usual_roles(len(said)), said)]
        turns = [turn for turn in turns if turn["content"]] or turns[-1:]
        instruction = self._text(examples.system[number].tolist()) if examples.system else ""
        system = [{"role": "system", "content": instruction}] if instruction else []
        facts = (examples.facts.parts(fact, SEP) for fact in (examples.fact_numbers[number] if grounded else ()))
        documents = [{"title": self._text(name[0]) if name else "", "text": self._text(text)} for *name, text in facts]
        if len(tokens := self._tokens(system + turns, documents)) <= self._room:
            return tokens, len(documents)
        counts = range(1, len(documents))
        kept = bisect.bisect_right(counts, self._room, key=lambda n: len(self._tokens(system + turns, documents[:n])))
        return self._tokens(system + turns, documents[:kept]) if kept else self._without_facts(system, turns), kept


class WordPrompter(Prompter):
    """For data and models that were made without a template.

    question: TURN about: NAME fact: FACT fact: FACT earlier: TURN earlier: TURN question: TURN answer:
    """

    def __init__(self, tokenizer: BackboneTokenizer, is_causal: bool, room: int) -> None:
        self._ids, stored = tokenizer.backbone_ids, tokenizer.stored
        self._before, self._after = stored.before, [] if is_causal else stored.after
        self._room = room - len(self._before) - len(self._after)
        self._about, self._fact, self._earlier, self._question, self._answer = (
            tokenizer.encode(f"{word}:") for word in ("about", "fact", "earlier", "question", "answer")
        )

    def _facts(self, facts: list[list[Tokens]], room: int) -> tuple[Tokens, int]:
        """Those of one entity stand together behind its name, and those without a name come first."""
        by_name: dict[tuple[int, ...], Tokens] = {(): []}
        kept = 0
        for *names, text in facts:
            name = tuple(itertools.chain(*names))
            added = ([] if name in by_name else [*self._about, *name]) + self._fact + text
            if (room := room - len(added)) < 0:
                break
            by_name.setdefault(name, []).extend(added)
            kept += 1
        return list(itertools.chain(*by_name.values())), kept

    def prompt(self, examples: Examples, number: int, grounded: bool) -> tuple[Tokens, int]:
        *earlier, last = examples.source.parts(number, SEP)
        question = self._question + last  # it also comes first, to say what to look for in the facts
        end = [*itertools.chain(*(self._earlier + turn for turn in earlier if turn)), *question, *self._answer]
        end = end[-self._room :]
        facts = [examples.facts.parts(fact, SEP) for fact in examples.fact_numbers[number]] if grounded else []
        told, kept = self._facts(facts, self._room - len(question) - len(end))
        return [*self._before, *self._ids[(question + told if told else []) + end], *self._after], kept
