import itertools
import re
from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.textbook import Textbook, beam_search
from kgdist.config import DecodeConfig, TokenizerConfig
from kgdist.data.examples import Examples, Ragged, encode_rows
from kgdist.data.tokenizer import EOS, SPECIALS
from kgdist.data.trained_tokenizer import train_tokenizer
from kgdist.decoding import search as searching
from kgdist.decoding.finished import Finished
from kgdist.decoding.hypotheses import Hypotheses
from kgdist.decoding.search import Searcher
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
    return list(Searcher(model.eval(), tokenizer, DecodeConfig(precision="fp32", **settings)).search(ROWS, n_best))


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
    model, config = (
        random_model(6, len(letters), copy=copy).eval(),
        DecodeConfig(beam_size=20, max_length=3, precision="fp32"),
    )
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
    assert kept == set("ab▁0123456789")


def test_the_textbooks_search_finds_the_same_list():
    model = random_model(8, len(WORDS)).eval()
    expected = beam_search(Textbook(model), encode_rows(ROWS, WORDS), 6, 3)
    for found, scores, tokens in zip(search(model, WORDS, beam_size=6, min_length=3, max_length=3), *expected):
        assert [one.tokens for one in found] == tokens.tolist()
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
    decoder = model.start_decoding(encode_rows(rows[:1], WORDS))
    logits = torch.nn.functional.linear(decoder.step(torch.tensor([[2]])).hidden[0, 0], *model.output_layer)
    best = logits[SPECIALS:].topk(2)
    assert [drawn[SPECIALS + token] / len(rows) for token in best.indices.tolist()] == pytest.approx(
        best.values.softmax(0).tolist(), abs=0.05
    )
    narrow = Searcher(model, WORDS, replace(config, method="nucleus", top_p=0.01)).search(rows[:50])
    assert {found[0].tokens[0] for found in narrow} == {SPECIALS + best.indices[0].item()}


def uneven_model(copy):
    """Real pieces, with their many spellings of one text, a few bytes, and an urge to stop soon."""
    model = random_model(2, len(SUBWORDS), copy=copy).eval()
    with torch.no_grad():
        model.output_bias[SPECIALS + 256 :] += 8
        model.output_bias[[SPECIALS + byte for byte in "aé€".encode()]] += 7
        model.output_bias[EOS] += 9
    return model


def assert_same_lists(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert [one.text for one in ours] == [one.text for one in theirs]
        assert [one.log_prob for one in ours] == pytest.approx([one.log_prob for one in theirs], abs=1e-4)


RULES = [
    {"beam_size": 12},
    {"beam_size": 9, "min_length": 3, "max_length": 3, "max_tokens": 6, "block_ngrams": 2},
    {"beam_size": 6, "shortlist": 8, "batch_size": 2},
    {"method": "greedy"},
    {"method": "top-k", "samples": 5, "block_ngrams": 1},
    {"method": "nucleus", "samples": 5, "temperature": 1.5},
]


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("triton", [False, True])
def test_fixed_shapes_find_the_exact_searchs_lists(request, capsys, device, copy, rules, triton):
    if triton:
        request.getfixturevalue("interpreter")
    config = DecodeConfig(**{"max_length": 2, "precision": "fp32"} | rules)
    fixed = Searcher(uneven_model(copy).to(device), SUBWORDS, config, fixed=True).search(ROWS)
    assert_same_lists(fixed, Searcher(uneven_model(copy), SUBWORDS, config).search(ROWS))
    assert not capsys.readouterr().err


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("rules", RULES)
def test_with_fixed_shapes_the_host_looks_only_every_few_steps(monkeypatch, copy, rules):
    looks, steps = [], []

    class Looks(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            name = function.overloadpacket.__name__
            by_mask = name.startswith("index") and any(
                getattr(x, "dtype", 0) == torch.bool for x in tree_leaves(args[1:2])
            )
            if by_mask or name in ("_local_scalar_dense", "is_nonzero", "item", "nonzero", "masked_select", "equal"):
                looks.append(len(steps))
            return function(*args, **kwargs or {})

    next_scores = Hypotheses.next_scores
    monkeypatch.setattr(Hypotheses, "next_scores", lambda self: steps.append(self.tokens.shape) or next_scores(self))
    config = DecodeConfig(**rules | {"min_length": 6, "max_length": 6, "max_tokens": 14, "batch_size": 3})
    with Looks():
        next(Searcher(uneven_model(copy), SUBWORDS, config, fixed=True).search(ROWS))
    assert {step for step in looks if step < len(steps)} == set(range(4, len(steps), 4)) != set()
    assert len(set(steps[1:])) == 1


def test_a_search_kernel_that_fails_gives_way_to_the_plain_form(monkeypatch, capsys, interpreter):
    from kgdist.kernels import logits_triton

    summarise, config = logits_triton.summarise, DecodeConfig(beam_size=5, max_length=2)
    monkeypatch.setattr(logits_triton, "summarise", lambda *given: tuple(part + 1 for part in summarise(*given)))
    monkeypatch.setattr(searching, "_checked_form", searching._checked_form.__wrapped__)
    fixed = Searcher(uneven_model(False), SUBWORDS, config, fixed=True).search(ROWS)
    assert "without the Triton kernel" in capsys.readouterr().err
    assert_same_lists(fixed, Searcher(uneven_model(False), SUBWORDS, config).search(ROWS))


@pytest.mark.parametrize("method", ["beam", "nucleus"])
@pytest.mark.parametrize("tokens", [2, 3, 4, 5, 9])
@pytest.mark.parametrize("urge_to_end", [0, 9])
def test_replies_are_whole_characters(method, tokens, urge_to_end):
    model = random_model(9, len(SUBWORDS))
    model.output_bias.data[EOS] += urge_to_end
    model.output_bias.data[SPECIALS + 0x80 : SPECIALS + 256] += 6
    found = itertools.chain(*search(model, SUBWORDS, method=method, beam_size=50, samples=50, max_tokens=tokens))
    texts = [one.text for one in found]
    assert not [text for text in texts if "\ufffd" in text or re.search("[\0-\x1f\x7f-\x9f]", text)]
    assert any(not text.isascii() for text in texts) or tokens == 2


def test_a_reply_is_at_the_limit_if_no_word_or_no_character_like_its_last_would_fit():
    def is_at_limit(text, **limits):
        searcher = Searcher(random_model(9, len(SUBWORDS)), SUBWORDS, DecodeConfig(**limits))
        return searcher.is_at_limit(Finished(text, 0.0, SUBWORDS.encode(text), 0.0))

    assert [is_at_limit("ab ab", max_length=words) for words in (2, 3)] == [True, False]
    assert [is_at_limit("ab ab", max_tokens=tokens) for tokens in (2, 3)] == [True, False]
    assert [is_at_limit("ab€", max_tokens=tokens) for tokens in (6, 7)] == [True, False]


@pytest.mark.parametrize("fixed", [False, True])
def test_a_shorter_reply_is_at_the_limit_if_one_that_the_limit_stopped_was_likelier(fixed):
    seen = set()
    for seed, limit in itertools.product(range(6), ("max_length", "max_tokens")):
        model = random_model(seed, len(WORDS)).eval()
        model.output_bias.data[SPECIALS] += seed
        config = DecodeConfig(beam_size=16, **{limit: 2})
        for row, found in zip(ROWS, Searcher(model, WORDS, config, fixed=fixed).search(ROWS)):
            pairs = encode_rows([replace(row, response=f"{a} {b}") for a in "abcd" for b in "abcd"], WORDS)
            without_end = model(model.batch(pairs)).view(16, 3)[:, :2].sum(1)
            assert found[0].lacked_room == (without_end.max().item() > found[0].log_prob)
            seen.add((len(found[0].tokens), found[0].lacked_room))
    assert seen >= {(1, False), (1, True)}
