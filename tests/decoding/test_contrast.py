from collections import Counter

import pytest
import torch
from msgspec.structs import replace

from kgdist.config import DecodeConfig, TokenizerConfig
from kgdist.data.examples import encode_rows
from kgdist.data.trained_tokenizer import train_tokenizer
from kgdist.decoding.contrast import contrast_gains
from kgdist.decoding.search import Searcher
from kgdist.models.scoring import score_examples
from kgdist.records import Conversation
from tests.helpers import random_model

LETTERS = train_tokenizer(Counter("abcdefgh"), TokenizerConfig("word", 20))
ROWS = [Conversation(["a b"], facts=["c d", "e"]), Conversation(["f"]), Conversation(["g", "h a"], facts=["b b g"])]


def test_a_word_that_the_facts_favour_overtakes_a_habit_and_an_implausible_one_does_not():
    own, blind = torch.tensor([[[0.55, 0.4, 0.05]]]).log(), torch.tensor([[[0.8, 0.2 - 1e-6, 1e-6]]]).log()
    weights = torch.tensor([0.55 * 0.55 / 0.8, 0.4 * 0.4 / 0.2, 0.05 * 0.55 / 0.8])
    assert torch.allclose((own + contrast_gains(own, blind, 1.0)).exp()[0, 0], weights / weights.sum(), atol=1e-5)


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("method", ["beam", "nucleus"])
@pytest.mark.parametrize("fixed", [False, True])
def test_it_changes_what_is_found_and_not_its_scores_or_whether_to_decline(copy, method, fixed, device):
    model = random_model(vocabulary=len(LETTERS), copy=copy).eval().to(device)
    config = DecodeConfig(method=method, beam_size=4, samples=4, min_length=3, max_length=5, precision="fp32")
    plain, steered = (
        list(Searcher(model, LETTERS, replace(config, contrast=n), fixed=fixed).search(ROWS)) for n in (0, 5)
    )
    changed = [[one.text for one in ours] != [one.text for one in theirs] for ours, theirs in zip(steered, plain)]
    assert (any(changed), changed[1]) == (True, False)
    for row, found, usual in zip(ROWS, steered, plain):
        scores = score_examples(model, encode_rows([replace(row, response=one.text) for one in found], LETTERS))
        assert [one.log_prob for one in found] == pytest.approx(sorted(scores, reverse=True), abs=1e-4)
        assert found[0].declining == pytest.approx(usual[0].declining, rel=1e-4)
