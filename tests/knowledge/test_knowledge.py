import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency
from sklearn.feature_extraction.text import TfidfVectorizer

from kgdist.config import KnowledgeConfig
from kgdist.errors import KgdistError
from kgdist.knowledge.grounding import Grounder
from kgdist.knowledge.index import FactIndex, build_index
from kgdist.knowledge.informativeness import Informativeness
from kgdist.records import MAX_FACTS_PER_ENTITY, Conversation, Fact
from kgdist.text import numbers, sentences

NAMES = [
    "Sino",
    "Pizza Hut",
    "Pizza Hut Fen Ditton",
    "Joe's Diner",
    "Café Rouge",
    "Rose & Crown",
    "Ask",
    "故宫",
    "すし匠",
    "ร้านส้มตำ",
]
TEXTS = st.lists(
    st.sampled_from(["the", "Soup", "soup!", "is", "hot", "a", "42", "cold", "tea,"]), min_size=1, max_size=8
).map(" ".join)


def grounder(facts=None, **settings):
    config = KnowledgeConfig(**settings)
    facts = facts or [
        *(Fact(name, "open daily") for name in NAMES),
        Fact("The Met", "art", ("@metmuseum", "Metropolitan Museum")),
    ]
    return Grounder(build_index(facts, config), config)


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        (["Is SINO open?"], ["Sino"]),
        (["Ｓｉｎｏ™, please"], ["Sino"]),
        (["Sino's menu", "and Sino’s hours"], ["Sino"]),
        (["a casino, Sinology, asking"], []),
        (["write to me@pizzahut.com"], []),
        (["pizza-hut fen ditton"], ["Pizza Hut Fen Ditton"]),
        (["pizza hut, in the fens"], ["Pizza Hut"]),
        (["joes diner", "JOE’S DINER"], ["Joe's Diner"]),
        (["cafe rouge"], ["Café Rouge"]),
        (["Cafe\u0301 Rouge"], ["Café Rouge"]),
        (["the rose and crown"], ["Rose & Crown"]),
        (["at @PizzaHut's"], ["Pizza Hut"]),
        (["#joes_diner!"], ["Joe's Diner"]),
        (["#MetMuseum or the metropolitan museum"], ["The Met"]),
        (["Sino or Pizza Hut?", "Ask is closed, like Sino"], ["Sino", "Ask", "Pizza Hut"]),
        (["我想去故宫和Sino看看"], ["Sino", "故宫"]),
        (["今夜すし匠に行く", "ไปร้านส้มตำกัน"], ["ร้านส้มตำ", "すし匠"]),
    ],
)
def test_linking(context, expected):
    assert grounder().ground(Conversation(context)).entities == expected


def test_the_papers_rule_matches_handles_in_the_first_turn_only():
    row = Conversation(["Sino or #PizzaHut?", "@metmuseum"])
    assert grounder(match="handles", turns="first").ground(row).entities == ["Pizza Hut"]


@given(st.lists(st.tuples(st.sampled_from("ABC"), TEXTS), max_size=30), TEXTS)
def test_retrieval_equals_scikit_learns_cosine(facts, query):
    facts = sorted([("A", "hot soup"), ("B", "cold tea"), *facts], key=lambda fact: fact[0])
    index = build_index([Fact(*fact) for fact in facts], KnowledgeConfig())
    vectorizer = TfidfVectorizer()
    cosines = (vectorizer.fit_transform([text for _, text in facts]) @ vectorizer.transform([query]).T).toarray()[:, 0]
    found, scores = index.search([0, 1], query, 5)
    np.testing.assert_allclose(scores, cosines[found], atol=1e-6)
    np.testing.assert_allclose(
        scores, sorted(cosines[[entity != "C" for entity, _ in facts]], reverse=True)[:5], atol=1e-6
    )


def test_ties_keep_the_order_of_the_file_and_the_response_steers_nothing():
    own = grounder([Fact("Sino", f"tip w{n}") for n in range(30)])
    assert own.ground(Conversation(["Sino w20"], "w25 w26")).facts == ["tip w20", *(f"tip w{n}" for n in range(9))]


def test_retrieval_without_spaces():
    own = grounder([Fact("故宫", "门票六十元"), Fact("故宫", "周一闭馆休息")], top_k=1)
    assert own.ground(Conversation(["故宫周一开放吗"])).facts == ["周一闭馆休息"]


def test_a_rows_own_facts_take_the_place_of_an_entitys():
    assert grounder().ground(Conversation(["Sino"], facts=["mine"])).facts == ["mine"]
    assert grounder(top_k=1).ground(Conversation(["any tea?"], facts=["hot soup", "cold tea"])).facts == ["cold tea"]


def test_a_saved_index_answers_alike(tmp_path):
    own = grounder()
    own.index.save(tmp_path / "index")
    row = Conversation(["art at #metmuseum"])
    assert Grounder(FactIndex.load(tmp_path / "index"), own.config).ground(row) == own.ground(row)


def test_too_many_facts_are_refused_without_reading_on():
    endless = (Fact("Sino", "x") for _ in iter(int, 1))
    with pytest.raises(KgdistError, match=f"'Sino' has more than {MAX_FACTS_PER_ENTITY:,}"):
        build_index(endless, KnowledgeConfig())


def test_informativeness_on_a_worked_example():
    scorer = Informativeness(
        build_index([Fact("A", "soup soup soup tea"), Fact("B", "tea tea soup pie pie pie")], KnowledgeConfig())
    )
    perplexity, chi_square = scorer.score(0, "soup pie")
    assert perplexity == pytest.approx((4 / 8 * 1 / 8) ** -0.5)  # add-one, over three terms and the unknown one
    assert chi_square == pytest.approx(
        chi2_contingency([[3, 1], [1, 5]], correction=False).statistic / 2
    )  # pie counts 0


def test_sentences_and_numbers():
    assert sentences("Dr. Lee runs it. It costs $4.50! Go.\n好吃。再来") == [
        "Dr. Lee runs it.",
        "It costs $4.50!",
        "Go.",
        "好吃。",
        "再来",
    ]
    assert numbers("Call 555-201-7744, at 4:45. Pay 1,200.50 or 3.") == ["555-201-7744", "4:45", "1,200.50", "3"]
