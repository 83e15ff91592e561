"""N-best files through generate, rescore, tune and rerank."""

import itertools
import json
import re

import numpy as np
import pytest
import sacrebleu
from msgspec.structs import replace

from kgdist.api import Responder
from kgdist.config import DecodeConfig, EvaluateConfig
from kgdist.data.examples import encode_rows
from kgdist.errors import KgdistError
from kgdist.evaluation.bleu import Bleu
from kgdist.files import json_lines
from kgdist.models.export import load_export
from kgdist.models.scoring import score_examples
from kgdist.records import Conversation
from kgdist.reranking.choice import rerank
from kgdist.reranking.generation import generate, rescore
from kgdist.reranking.mert import Lists, tune
from kgdist.reranking.nbest import Header, Hypothesis, NBestRow, read_rows
from kgdist.reranking.weights import Weights
from kgdist.settings import build_config
from tests import helpers
from tests.drill import drill_generate
from tests.helpers import finish, kgdist, numbered, prepared, refused, sets, start_ranks, trained

SMALL = {"decode.beam_size": 4, "decode.part_size": 16}
HEADER = Header(
    rows=0,
    model="m",
    data="d",
    corpus="grounded",
    split="dev",
    control="none",
    seed=0,
    decode=DecodeConfig(),
    reverse="r",
)


def write_lists(path, rows, **header):
    path.write_bytes(json_lines([replace(HEADER, rows=len(rows), **header), *rows]))
    return path


def random_lists(seed, rows=12):
    random = np.random.default_rng(seed)

    def text():
        return " ".join(random.choice(list("abc"), random.integers(3, 8)))

    def hypothesis(said):
        return Hypothesis(said, float(random.normal(-8, 2)), len(said.split()), float(random.normal(-9, 2)))

    return [
        NBestRow(n, ["x"], [text()], [], [], [hypothesis(text()) for _ in range(random.integers(1, 25))])
        for n in range(rows)
    ]


def real_bleu(rows, weights):
    return sacrebleu.corpus_bleu(
        [weights.best(row.hypotheses).text for row in rows], [[row.references[0] for row in rows]]
    ).score


@pytest.mark.parametrize("seed", range(3))
def test_mert_reports_what_its_weights_give_and_beats_a_grid(tmp_path, seed):
    rows = random_lists(seed)
    weights = tune(write_lists(tmp_path / "dev", rows), EvaluateConfig())
    assert weights.bleu == pytest.approx(real_bleu(rows, weights))
    grid = itertools.product(np.linspace(-1, 3, 17), np.linspace(-2, 3, 21))
    assert weights.bleu >= max(real_bleu(rows, Weights(lambda_=a, gamma=b)) for a, b in grid) - 1e-9


@pytest.mark.parametrize("seed", range(5))
def test_the_line_search_is_exact(seed):
    rows = random_lists(seed)
    lists, (point, direction) = Lists(rows, Bleu("13a", [["a"]])), np.random.default_rng(seed).normal(size=(2, 2))
    scanned = max(lists.bleu(point + step * direction) for step in np.tan(np.linspace(-1.57, 1.57, 3000)))
    assert lists.bleu(lists.line_search(point, direction)) >= scanned - 1e-9


def test_all_zero_bleu_gives_finite_weights(tmp_path):
    weights = tune(
        write_lists(tmp_path / "dev", [replace(row, references=["z"]) for row in random_lists(0)]), EvaluateConfig()
    )
    assert (weights.lambda_, weights.gamma, weights.bleu) == (0, 0, 0)


def test_odd_characters_survive_every_stage(models, tmp_path):
    odd = 'a\tb ||| c\nd "e"\u2028f'
    lists = write_lists(
        tmp_path / "a",
        [NBestRow("x", [odd], [odd], [], [], [Hypothesis("no", -1, 1), Hypothesis(odd, -2, 7)])],
        reverse="",
    )
    rescore(build_config({"paths": {"model": str(models("reverse")), "nbest": str(lists), "out": str(tmp_path / "b")}}))
    kgdist("tune", "--nbest", tmp_path / "b", "--out", tmp_path / "weights")
    kgdist("rerank", "--nbest", tmp_path / "b", "--weights", tmp_path / "weights", "--out", tmp_path / "replies")
    assert helpers.read_rows(tmp_path / "replies")[0]["reply"] == odd
    assert json.loads(kgdist("evaluate", "--replies", tmp_path / "replies", "--json").stdout)["bleu"] == pytest.approx(
        100
    )


def test_what_does_not_belong_together_is_refused(tmp_path):
    rows = random_lists(0)
    weights = Weights(lambda_=1, model="m", reverse="r")
    for header, message in [
        ({"model": "x"}, "another model"),
        ({"reverse": "x"}, "another reverse model"),
        ({"reverse": ""}, "rescore"),
    ]:
        with pytest.raises(KgdistError, match=message):
            rerank(write_lists(tmp_path / "lists", rows, **header), weights)
    with pytest.raises(KgdistError, match="test split"):
        tune(write_lists(tmp_path / "lists", rows, split="test"), EvaluateConfig())
    with pytest.raises(KgdistError, match="format version 99"):
        rerank(write_lists(tmp_path / "lists", rows, version=99))
    (tmp_path / "cut").write_bytes(json_lines([replace(HEADER, rows=12), *rows[:11]]))
    with pytest.raises(KgdistError, match="11 rows, and its header says 12"):
        rerank(tmp_path / "cut")


@pytest.fixture(scope="module")
def lists(toy, models, tmp_path_factory):
    path = tmp_path_factory.mktemp("lists") / "test.jsonl"
    generate(
        build_config(SMALL, {"paths": {"model": str(models("mtask-r")), "data": str(toy.folder), "out": str(path)}})
    )
    return path


def test_lists_from_one_and_two_ranks_agree(toy, models, lists, tmp_path):
    finish(
        start_ranks(
            2, "generate", "--model", models("mtask-r"), "--data", toy.folder, "--out", tmp_path / "two", *sets(SMALL)
        )
    )
    responder = Responder(models("mtask-r"))
    for ours, theirs in zip(read_rows(tmp_path / "two"), read_rows(lists), strict=True):
        texts = [one.text for one in ours.hypotheses]
        assert (ours.id, texts) == (theirs.id, [one.text for one in theirs.hypotheses])
        assert [one.log_prob for one in ours.hypotheses] == pytest.approx(
            responder.scores(ours.context, texts, facts=ours.facts), abs=1e-4
        )


def test_a_reverse_model_with_another_tokenizer_scores_the_text(lists, tmp_path):
    trained(
        prepared(tmp_path, {"tokenizer.type": "bpe"}, general=numbered(40)),
        tmp_path / "reverse",
        {"variant": "reverse"},
    )
    finish(
        start_ranks(
            2, "rescore", "--model", tmp_path / "reverse", "--nbest", lists, "--out", tmp_path / "scored", *sets(SMALL)
        )
    )
    reverse = load_export(tmp_path / "reverse")
    for row, before in zip(read_rows(tmp_path / "scored"), read_rows(lists), strict=True):
        swapped = encode_rows(
            [Conversation([one.text], row.context[-1]) for one in before.hypotheses], reverse.tokenizer
        )
        assert [one.reverse_log_prob for one in row.hypotheses] == pytest.approx(
            score_examples(reverse.model, swapped), abs=1e-4
        )


def test_other_lists_and_models_of_the_wrong_direction_are_refused(toy, models, lists):
    paths = {"model": str(models("mtask-r")), "data": str(toy.folder), "out": str(lists), "nbest": str(lists)}
    with pytest.raises(KgdistError, match=r"split \(test -> dev\)"):
        generate(build_config(SMALL, {"paths": paths, "split": "dev"}))
    with pytest.raises(KgdistError, match="a reverse model"):
        rescore(build_config({"paths": paths}))


def test_a_missing_part_is_an_error(toy, models, tmp_path):
    array = {
        f"SLURM_ARRAY_TASK_{name}": value for name, value in {"ID": "0", "MIN": "0", "MAX": "1", "COUNT": "2"}.items()
    }
    kgdist(
        "generate",
        "--model",
        models("mtask"),
        "--data",
        toy.folder,
        "--out",
        tmp_path / "lists",
        *sets(SMALL),
        env=array,
    )
    assert not (tmp_path / "lists").exists()
    assert "parts are missing" in refused("rerank", "--nbest", tmp_path / "lists", "--out", tmp_path / "replies")


def test_a_killed_job_does_not_redo_finished_parts(toy, models, tmp_path):
    left, total = re.search(
        r"(\d+) of (\d+) parts", drill_generate(models("mtask"), toy.folder, tmp_path, kills=2, seed=0)
    ).groups()
    assert int(left) <= int(total) - 2


def test_tune_says_when_no_weights_give_any_bleu(tmp_path):
    lists = write_lists(tmp_path / "lists", [NBestRow(0, ["q"], ["a b c d"], [], [], [Hypothesis("x y z w", -1.0, 4)])])
    assert "mean nothing" in kgdist("tune", "--nbest", lists, "--out", tmp_path / "weights").stderr
