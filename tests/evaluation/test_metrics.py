import math

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from nltk.translate.nist_score import corpus_nist
from rouge_score.rouge_scorer import RougeScorer
from scipy.stats import ttest_ind

from kgdist.config import EvaluateConfig
from kgdist.errors import KgdistError
from kgdist.evaluation.bootstrap import over_seeds, t_test
from kgdist.evaluation.metrics import evaluate, measure, summarise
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


@given(rows=st.lists(st.tuples(TEXTS, TEXTS, TEXTS), min_size=1, max_size=6))
def test_chrf_and_rouge_equal_their_libraries(rows):
    figures, (texts, *references) = (
        evaluate([reply(text, own) for text, *own in rows], EvaluateConfig(resamples=2)),
        zip(*rows),
    )
    assert figures.chrf == pytest.approx(sacrebleu.corpus_chrf(texts, references).score)
    plain = [[text.encode("ascii", "ignore").decode() for text in row] for row in rows]
    figures = evaluate([reply(text, own) for text, *own in plain], EvaluateConfig(resamples=0))
    for ours, name in ((figures.rouge_1, "rouge1"), (figures.rouge_2, "rouge2"), (figures.rouge_l, "rougeL")):
        scores = [RougeScorer([name]).score_multi(own, text)[name].fmeasure for text, *own in plain]
        assert ours == pytest.approx(100 * np.mean(scores))


def test_rouge_reads_other_scripts():
    assert evaluate([reply("Где кафе?", ["где кафе"]), reply("天气很好", ["天气很好"])]).rouge_2 == 100


def trained_again(random, skill, luck):
    """A system that declines a row with a chance of its own, which each seed moves."""
    chance = skill + luck * random.standard_normal()
    return measure(
        [answer("no", declined=bool(one)) for one in random.random(150) < chance], EvaluateConfig(resamples=100)
    )


def test_the_test_over_seeds_is_not_fooled_by_a_lucky_seed_and_still_sees_a_real_gap():
    random, one_seed, three_seeds, real = np.random.default_rng(0), [], [], []
    for _ in range(40):
        ours, theirs = ([trained_again(random, 0.5, 0.12) for _ in range(3)] for _ in range(2))
        one_seed.append(summarise(ours[:1], theirs[:1]).against_baseline["declined"].p_value < 0.05)
        three_seeds.append(summarise(ours, theirs).against_baseline["declined"].p_value < 0.05)
    for _ in range(10):
        ours, theirs = ([trained_again(random, skill, 0.02) for _ in range(3)] for skill in (0.7, 0.3))
        real.append(summarise(ours, theirs).against_baseline["declined"].p_value < 0.05)
    assert (sum(one_seed) > 12, sum(three_seeds) <= 4, all(real)) == (True, True, True)


def test_without_variation_between_rows_it_is_welchs_test():
    ours, theirs = [11.0, 12.5, 12.0], [10.0, 10.4, 9.1, 9.9]
    (low, high), p = t_test(np.mean(ours) - np.mean(theirs), *over_seeds(np.zeros(5), ours, theirs))
    expected = ttest_ind(ours, theirs, equal_var=False)
    assert (low, high, p) == pytest.approx((*expected.confidence_interval(), expected.pvalue))
