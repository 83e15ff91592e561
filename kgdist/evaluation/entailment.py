"""Whether a reply follows from its facts, as a natural language inference (NLI) model sees it."""

import functools
from collections.abc import Sequence

import numpy as np

from kgdist.errors import KgdistError
from kgdist.extras import require_extra
from kgdist.progress import progress_bar
from kgdist.records import Reply
from kgdist.text import count_words, sentences

_PAIRS_AT_ONCE = 32
_SHORTEST_CLAIM = 3  # words; "Sure!" and "Thank you." say nothing


def claims(reply: str) -> list[str]:
    """Its statements. A reply of one or two words, such as a bare number, is one too."""
    statements = [sentence for sentence in sentences(reply) if not sentence.rstrip("'\"”’)").endswith(("?", "？"))]
    return [sentence for sentence in statements if count_words(sentence) >= _SHORTEST_CLAIM] or statements


def premises(row: Reply) -> list[str]:
    """Each fact, and all of them together. A fact seldom names its entity, and a reply often does."""
    about = f"About {' and '.join(row.entities)}: " if row.entities else ""
    return [about + text for text in dict.fromkeys([*row.facts, " ".join(row.facts)])]


class Judge:
    def __init__(self, name: str, device: str) -> None:
        require_extra("pretrained", "evaluate.nli", "transformers")
        import transformers

        from kgdist.cluster.device import claim_device
        from kgdist.cluster.identity import Identity
        from kgdist.models.loading import NO_CODE, SAFE_WEIGHTS, loading

        with loading("evaluate.nli", name):
            labels = transformers.AutoConfig.from_pretrained(name, **NO_CODE).id2label
            entailing = [number for number, label in labels.items() if label.lower().startswith("entail")]
            if len(entailing) != 1:
                raise KgdistError(f"evaluate.nli: {name} is no NLI model, since it has no label `entailment`")
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, split_special_tokens=True, **NO_CODE)
            self._model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **SAFE_WEIGHTS)
        self._model.requires_grad_(False).to(claim_device(Identity(), device))
        self._entailing, self._longest = entailing[0], min(self._tokenizer.model_max_length, 512)

    def entails(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        """For each premise and claim, whether entailment is the likeliest label."""
        order = np.argsort([len(premise) + len(claim) for premise, claim in pairs], kind="stable")
        verdicts = np.zeros(len(pairs), bool)
        for start in range(0, len(pairs), _PAIRS_AT_ONCE):
            chosen = order[start : start + _PAIRS_AT_ONCE]
            texts = map(list, zip(*(pairs[number] for number in chosen)))
            inputs = self._tokenizer(
                *texts, padding=True, truncation=True, max_length=self._longest, return_tensors="pt"
            )
            verdicts[chosen] = (self._model(**inputs.to(self._model.device)).logits.argmax(1) == self._entailing).cpu()
        return verdicts

    def counts(self, replies: Sequence[Reply]) -> list[tuple[float, int]]:
        """For each reply: whether every claim has a premise that entails it, and whether it is judged at all."""
        said = [claims(row.reply) if row.facts and not row.declined else [] for row in replies]
        unsupported = {(number, claim) for number, own in enumerate(said) for claim in own}
        grounds = list(map(premises, replies))
        with progress_bar("judging", "rounds", max(map(len, grounds), default=0)) as bar:
            for place in range(max(map(len, grounds), default=0)):  # the best-retrieved facts first; they settle most
                tried = sorted((number, claim) for number, claim in unsupported if place < len(grounds[number]))
                verdicts = self.entails([(grounds[number][place], claim) for number, claim in tried])
                unsupported -= {one for one, entailed in zip(tried, verdicts) if entailed}
                bar.update()
        failed = {number for number, _ in unsupported}
        return [(bool(own) and number not in failed, bool(own)) for number, own in enumerate(said)]


judge_of = functools.lru_cache(maxsize=1)(Judge)
