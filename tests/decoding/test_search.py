import itertools
from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks.textbook import Textbook, beam_search
from kgdist.config import DecodeConfig, TokenizerConfig
from kgdist.data.examples import Examples, Ragged, encode_rows
from kgdist.data.tokenizer import EOS, SPECIALS, train_tokenizer
from kgdist.decoding.lexicon import BLOCK, Lexicons
from kgdist.decoding.search import Searcher, best_in_blocks
from kgdist.kernels.loss_cpu import TILE_ELEMENTS
from kgdist.models.scoring import score_examples
from kgdist.records import Conversation
from tests.helpers import random_model

WORDS = train_tokenizer(Counter("abcd"), TokenizerConfig("word", 20))
SUBWORDS = train_tokenizer(Counter({"ab": 9, "abab": 5, "ba": 4}), TokenizerConfig("bpe", 300))
ROWS = [Conversation(["a b", "c"], facts=["d a d", "b"]), Conversation([]), Conversation(["d ab"], facts=["ba c"])]


def forced(model, tokenizer, row, sequences):
    rows = encode_rows([row] * len(sequences), tokenizer)
    targets = Ragged(np.array(list(itertools.chain(*sequences))), np.array(list(map(len, sequences))))
    return score_examples(model, Examples(rows.source, targets, rows.facts, rows.fact_counts))


def search(model, tokenizer, n_best=None, **settings):
    return list(Searcher(model.eval(), tokenizer, DecodeConfig(**settings)).search(ROWS, n_best))


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize(("shortest", "n_best"), [(1, 340), (1, 7), (3, 1)])
def test_a_wide_beam_equals_exhaustive_search(device, copy, shortest, n_best):
    model = random_model(1, len(WORDS), copy=copy).to(device)
    every = [
        list(tokens)
        for length in range(shortest, 5)
        for tokens in itertools.product(range(SPECIALS, len(WORDS)), repeat=length)
    ]
    for row, found in zip(ROWS, search(model, WORDS, n_best, beam_size=340, min_length=shortest, max_length=4)):
        scores = forced(model, WORDS, row, every)
        np.testing.assert_allclose([one.log_prob for one in found], np.sort(scores)[::-1][:n_best], atol=1e-4)
        assert found[0].tokens == every[scores.argmax()]


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("method", ["beam", "greedy", "top-k", "nucleus"])
def test_lists_are_unique_within_their_limits_scored_as_forced_and_the_same_in_any_batch(copy, method):
    model = random_model(2, len(SUBWORDS), copy=copy)
    with torch.no_grad():  # real pieces, with their many spellings of one text; and an urge to stop at once
        model.output_bias[SPECIALS + 256 :] += 8
        model.output_bias[EOS] += 9
    settings = {"method": method, "beam_size": 30, "samples": 10, "min_length": 2, "max_length": 3, "max_tokens": 5}
    together = search(model, SUBWORDS, **settings)
    for row, found, alone in zip(ROWS, together, search(model, SUBWORDS, batch_size=1, **settings)):
        texts = [one.text for one in found]
        assert texts == [one.text for one in alone]
        assert len(set(texts)) == len(texts) > (method != "greedy")
        assert {len(text.split()) for text in texts} <= {2, 3}
        np.testing.assert_allclose(
            [one.log_prob for one in found], forced(model, SUBWORDS, row, [one.tokens for one in found]), atol=1e-4
        )


@pytest.mark.parametrize("copy", [False, True])
def test_a_shortlist_searches_a_model_that_has_only_the_frequent_words_and_the_sources_own(device, copy):
    letters = train_tokenizer(Counter("abcdefgh"), TokenizerConfig("word", 20))
    rows = [Conversation(["h a"], facts=["f"]), Conversation(["b"]), Conversation(["g e"], facts=["h", "c"])]
    model, config = random_model(6, len(letters), copy=copy).eval(), DecodeConfig(beam_size=20, max_length=3)
    together = Searcher(model.to(device), letters, replace(config, shortlist=SPECIALS + 2)).search(rows)
    for row, found in zip(rows, together):
        own = letters.encode(" ".join([*row.context, *(row.facts or ())]))
        narrow = deepcopy(model)
        narrow.output_bias.data[np.setdiff1d(np.arange(SPECIALS + 2, len(letters)), own)] = -1e4
        [expected] = Searcher(narrow, letters, config).search([row])
        expected = [one for one in expected if one.log_prob > -1e3]
        assert [one.text for one in found] == [one.text for one in expected]
        assert [one.log_prob for one in found] == pytest.approx([one.log_prob for one in expected], abs=1e-4)


def test_a_shortlist_of_subwords_keeps_the_single_characters():
    kept = {SUBWORDS.processor.id_to_piece(int(token)) for token in np.flatnonzero(SUBWORDS.frequent(0))}
    assert kept == {"a", "b", "▁"}


@pytest.mark.parametrize(
    ("precision", "shift", "tolerance"),
    [*(("fp32", n, 1e-4) for n in (-200, 0, 200)), ("bf16", 0, 0.05), ("fp16", 0, 0.01)],
)
def test_the_lexicons_scores_equal_log_softmax(monkeypatch, precision, shift, tolerance):
    monkeypatch.setitem(TILE_ELEMENTS, "cpu", 1)
    model, hidden = random_model(7, len(SUBWORDS)).requires_grad_(False), torch.randn(2, 3, 12)
    model.output_bias += shift
    lexicon = Lexicons(model, SUBWORDS, DecodeConfig(precision=precision)).of(encode_rows(ROWS[:2], SUBWORDS))
    logits, offsets = lexicon.logits(hidden, torch.arange(2))
    expected = torch.nn.functional.linear(hidden.flatten(0, 1), *model.output_layer).log_softmax(1)
    torch.testing.assert_close((logits + offsets[:, None])[:, : len(SUBWORDS)], expected, atol=tolerance, rtol=0)


def test_the_textbooks_search_finds_the_same_list():
    model = random_model(8, len(WORDS)).eval()
    expected = beam_search(Textbook(model), encode_rows(ROWS, WORDS), 6, 3)
    for found, scores in zip(search(model, WORDS, beam_size=6, min_length=3, max_length=3), expected):
        assert [one.log_prob for one in found] == pytest.approx(scores.tolist(), abs=1e-4)


def test_stopping_early_loses_nothing():
    model = random_model(3, len(WORDS))
    assert [found[0].text for found in search(model, WORDS, beam_size=5)] == [
        found[0].text for found in search(model, WORDS, 1, beam_size=5)
    ]


@pytest.mark.parametrize("n", [1, 2, 3])
def test_ngram_blocking(n):
    for found in itertools.chain(
        *search(random_model(4, len(WORDS)), WORDS, beam_size=20, min_length=4 * n, block_ngrams=n)
    ):
        assert max(Counter(zip(*(found.tokens[start:] for start in range(n)))).values()) == 1


def test_sampling_follows_the_model():
    model, config = random_model(5, len(WORDS)).eval(), DecodeConfig(method="top-k", top_k=2, max_length=1)
    rows = [Conversation([" ".join(letters), "a b c d " * 10]) for letters in itertools.product("abcd", repeat=5)]
    drawn = Counter(found[0].tokens[0] for found in Searcher(model, WORDS, config).search(rows))
    state = model.start(model.batch(encode_rows(rows[:1], WORDS)))
    logits = torch.nn.functional.linear(model.advance(state, torch.tensor([[2]]))[1][0, 0], *model.output_layer)
    best = logits[SPECIALS:].topk(2)
    assert [drawn[SPECIALS + token] / len(rows) for token in best.indices.tolist()] == pytest.approx(
        best.values.softmax(0).tolist(), abs=0.05
    )
    narrow = Searcher(model, WORDS, replace(config, method="nucleus", top_p=0.01)).search(rows[:50])
    assert {found[0].tokens[0] for found in narrow} == {SPECIALS + best.indices[0].item()}


@given(st.integers(1, 4), st.integers(1, 5), st.integers(1, 40))
def test_block_maxima_find_the_flat_top(hypotheses, blocks, k):
    torch.manual_seed(k)
    log_probs, scores = torch.randn(2, hypotheses, blocks * BLOCK), torch.randn(2, hypotheses)
    values, origins, tokens = best_in_blocks(log_probs, scores, k)
    expected = (log_probs + scores[..., None]).flatten(1).topk(k)
    assert torch.equal(values, expected.values)
    assert torch.equal(origins * blocks * BLOCK + tokens, expected.indices)
