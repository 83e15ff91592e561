from collections import Counter
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from kgdist.config import TokenizerConfig
from kgdist.data.trained_tokenizer import train_tokenizer
from kgdist.records import Reply
from kgdist.serving.tokens import count_tokens, first_tokens, prompt_tokens
from kgdist.text import character_ends
from tests.helpers import random_model

SUBWORDS = train_tokenizer(
    Counter({"ab": 9, "abab": 5}), TokenizerConfig("bpe", 300, lowercase=True, max_source_tokens=4)
)
EXPORT = SimpleNamespace(tokenizer=SUBWORDS, model=random_model())


@given(st.lists(st.sampled_from(["AB", "a", " ", "\n", "名", "e\u0301", "👩‍🍳"])).map("".join), st.integers(1, 20))
def test_a_cut_text_is_as_written_within_its_count_and_of_whole_characters(text, count):
    for export in (EXPORT, None):
        cut = first_tokens(export, text, count)
        assert text.startswith(cut)
        assert len(cut) in (0, *character_ends(text))
        assert count_tokens(export, cut) <= count
        assert (cut == text) == (count_tokens(export, text) <= count)


def test_a_cut_keeps_all_that_fits():
    assert [first_tokens(EXPORT, "AB名字", count) for count in (1, 3, 4, 6, 7)] == [
        "AB",
        "AB",
        "AB名",
        "AB名",
        "AB名字",
    ]
    assert first_tokens(None, "one\ntwo three", 2) == "one\ntwo"


def test_a_prompt_has_its_names_and_separators_and_only_the_turns_that_fit():
    reply = Reply(id=0, context=["ab ab ab ab", "ab"], reply="", facts=["ab ab"], fact_entities=["abab"])
    assert (prompt_tokens(EXPORT, reply), prompt_tokens(None, reply)) == (4 + 1 + 1 + 2, 5 + 2)
