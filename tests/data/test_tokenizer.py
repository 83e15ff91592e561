import unicodedata
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgdist.config import TokenizerConfig
from kgdist.data.examples import encode_rows
from kgdist.data.tokenizer import SEP, SPECIALS, UNK
from kgdist.data.trained_tokenizer import train_tokenizer
from kgdist.records import Conversation
from tests.helpers import numbered, prepared

WORDS = Counter({"the": 9, "pizza!": 5, "pasta": 3, "is": 2, "rare": 1})


@pytest.fixture(scope="module", params=["bpe", "unigram"])
def subword(request):
    return train_tokenizer(WORDS, TokenizerConfig(request.param, 300))


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="▁")))
def test_subwords_keep_any_text_and_equal_sentencepiece(subword, text):
    text = " ".join(unicodedata.normalize("NFC", word) for word in text.split())
    assert subword.decode(subword.encode(text)) == text
    assert subword.encode(text) == subword.processor.encode(text)


def test_text_cannot_make_special_ids(subword):
    assert min(subword.encode("<sep> </s> <s> <unk> <pad>")) >= SPECIALS


def test_words_are_the_most_frequent_types_and_each_unknown_one_counts():
    tokenizer = train_tokenizer(WORDS, TokenizerConfig("word", SPECIALS + 4))
    assert tokenizer.decode(tokenizer.encode("the pizza! pasta")) == "the pizza ! pasta"
    assert tokenizer.encode("is rare unseen") == [UNK] * 3


@pytest.mark.parametrize("kind", ["word", "bpe", "unigram"])
def test_a_vocabulary_too_large_for_the_corpus_shrinks_with_a_notice(tmp_path, capsys, kind):
    odd = [{"context": "🍕 nul\0here", "response": "x" * 300_000}, {"context": "word " * 50_000, "response": "ok"}]
    data = prepared(
        tmp_path,
        {"tokenizer.type": kind, "tokenizer.vocab_size": 50_000, "holdout.rows": 0},
        general=numbered(100) + odd,
    )
    assert "using the smaller one" in capsys.readouterr().err
    assert data.tokenizer.decode(data.tokenizer.encode("say n7 🍕")) == "say n7 🍕"
    assert data.manifest.report["general"].notes["truncated sources"] == 1


def test_a_long_history_loses_its_oldest_tokens():
    tokenizer = train_tokenizer(WORDS, TokenizerConfig("word", 50, max_source_tokens=3))
    source = encode_rows([Conversation(["the pasta is", "rare"])], tokenizer).source[0].tolist()
    assert source == [*tokenizer.encode("is"), SEP, *tokenizer.encode("rare")]
