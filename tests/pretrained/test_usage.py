from types import SimpleNamespace

import pytest
import transformers

from kgdist.records import Reply
from kgdist.serving.tokens import prompt_tokens
from tests.pretrained.backbones import T5, TINY, theirs
from tests.pretrained.test_against_transformers import PROMPTS, ROWS, ours, their_prompt


@pytest.mark.parametrize("name", [T5, next(iter(TINY))])
def test_usage_counts_the_prompt_that_transformers_would_be_given(backbone, name):
    (model, tokenizer), network = ours(backbone(name)), theirs(backbone(name))
    own = transformers.AutoTokenizer.from_pretrained(backbone(name))
    for row, prompt in zip(ROWS, PROMPTS):
        reply = Reply(id=0, context=row.context, reply="", facts=row.facts or [], fact_entities=row.fact_entities or [])
        counted = prompt_tokens(SimpleNamespace(model=model, tokenizer=tokenizer), reply)
        assert counted == len(their_prompt(network, own, prompt))
