import math

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from nltk.translate.nist_score import corpus_nist

from kgdist.config import EvaluateConfig
from kgdist.errors import KgdistError
from kgdist.evaluation.metrics import evaluate
from kgdist.records import Reply

PARTS = ["The", "the ", "cat ", " sat", " ", " ", "1", ".", ",", "-", "\n", "&amp;", "é", "猫", "don't "]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=14).map("".join)


def reply(text, references=(), facts=(), context=()):
    return Reply(id=0, context=list(context), reply=text, facts=list(facts), references=list(references))


@pytest.mark.parametrize("tokenizer", ["13a", "intl", "zh", "char", "none"])
@given(rows=st.lists(st.tuples(TEXTS, TEXTS, TEXTS), min_size=1, max_size=6))
def test_bleu_and_its_signature_equal_sacrebleus(tokenizer, rows):
    figures = evaluate([reply(text, references) for text, *references in rows], EvaluateConfig(tokenizer, resamples=0))
    metric, (texts, *references) = sacrebleu.BLEU(lowercase=True, tokenize=tokenizer), zip(*rows)
    assert figures.bleu == pytest.approx(metric.corpus_score(texts, references).score)
    assert figures.bleu_signature == str(metric.get_signature())


def test_nist_equals_nltks():
    random = np.random.default_rng(0)
    texts, references = (
        [list(random.choice(list("abcd"), random.integers(4, most))) for _ in range(30)] for most in (9, 12)
    )
    figures = evaluate([reply(" ".join(text), [" ".join(reference)]) for text, reference in zip(texts, references)])
    assert figures.nist == pytest.approx(corpus_nist([[reference] for reference in references], texts, 4))


def test_diversity_is_of_the_whole_output():
    figures = evaluate([reply("a b c")] * 100)
    assert (figures.distinct_1, figures.distinct_2, figures.length, figures.bleu) == (
        100 * 3 / 300,
        100 * 2 / 200,
        3,
        None,
    )
    assert evaluate([reply("a b c d"), reply("e f g h")]).entropy == pytest.approx(math.log(2))


def test_grounding_on_a_worked_example():
    rows = [
        reply("Call 555-1234 at 4:45, or 99.", ["It is 555-1234, room 7."], ["The phone is 555-1234."], ["at 4:45?"]),
        reply("The soup is HOT!", ["Since 1999"], ["tea", "soup is hot today"]),
    ]
    figures = evaluate(rows)
    assert (figures.faithfulness, figures.number_recall) == pytest.approx((200 / 3, 100 / 3))
    assert figures.knowledge_f1 == pytest.approx(100 * (4 / 12 + 6 / 7) / 2)
    silent = evaluate([reply("Hello", ["555"], ["555"])])
    assert (silent.faithfulness, silent.number_recall) == (None, 0)


def test_scripts_without_spaces():
    figures = evaluate([reply("今天天气很好啊", ["今天天气很好"], ["天气很好"])])
    assert 70 < figures.bleu < 100
    assert (figures.length, figures.knowledge_f1) == pytest.approx((7, 800 / 11))


def test_intervals_and_the_paired_test():
    references = [f"the {n} cats sat on mat {n}" for n in range(80)]

    def system(right):
        return [reply(text if right(n) else "the dogs sat on a rug", [text]) for n, text in enumerate(references)]

    good = evaluate(system(lambda n: n % 4), baseline=system(lambda n: n % 4 == 1))
    assert good.intervals["bleu"][0] < good.bleu < good.intervals["bleu"][1]
    assert good.against_baseline["bleu"].p_value < 0.01
    assert evaluate(system(lambda n: n % 2), baseline=system(lambda n: n < 41)).against_baseline["bleu"].p_value > 0.5
    with pytest.raises(KgdistError, match="different rows"):
        evaluate(system(bool), baseline=system(bool)[::-1])


def answer(text, facts=(), references=(), **fields):
    return Reply(id=0, context=[], reply=text, facts=list(facts), references=list(references), **fields)


def test_a_figure_rests_only_on_the_rows_that_can_give_it_and_says_how_many():
    rows = [answer("call 55", ["it is 55"], ["call 55 or 7"]), *[answer("hi")] * 40, answer("pass", declined=True)]
    figures = evaluate(rows)
    assert (figures.faithfulness, figures.intervals["faithfulness"], figures.numbers_said) == (100, (100, 100), 1)
    assert (figures.replies, figures.with_references, figures.number_recall, figures.number_precision) == (
        42,
        1,
        50,
        100,
    )
    assert figures.declined == pytest.approx(100 / 42)
    assert evaluate(rows[1:]).knowledge_f1 is None


def test_grounding_is_not_compared_with_a_baseline_that_has_no_facts():
    compared = evaluate([answer("call 55", ["55"])] * 5, baseline=[answer("call 55")] * 5).against_baseline
    assert set(compared) == {"length", "declined"}


def test_numbers_are_compared_as_written():
    said = [("102", "10²"), ("11", "1½"), ("12", "１２")]
    assert [evaluate([answer(ours, [fact])]).faithfulness for ours, fact in said] == [0, 0, 100]
