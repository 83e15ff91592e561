import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency
from sklearn.feature_extraction.text import TfidfVectorizer

from kgdist.config import KnowledgeConfig
from kgdist.errors import KgdistError
from kgdist.knowledge import dense, sparse
from kgdist.knowledge.grounding import Grounder
from kgdist.knowledge.index import FactIndex
from kgdist.knowledge.informativeness import Informativeness
from kgdist.knowledge.ordinary import ordinary_words
from kgdist.knowledge.pieces import cut_to_fit
from kgdist.knowledge.store import build_store
from kgdist.knowledge.subjects import Subjects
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


def grounder(facts=None, ordinary=(), **settings):
    config = KnowledgeConfig(**settings)
    facts = facts or [
        *(Fact(name, "open daily") for name in NAMES),
        Fact("The Met", "art", ("@metmuseum", "Metropolitan Museum")),
    ]
    store = build_store(facts, config)
    return Grounder(FactIndex.build(store, config), Subjects(store, config, ordinary))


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
    assert grounder(turns="all").ground(Conversation(context)).entities == expected
    assert grounder().ground(Conversation([". ".join(context)])).entities == expected


def test_the_papers_rule_matches_handles_in_the_first_turn_only():
    row = Conversation(["Sino or #PizzaHut?", "@metmuseum"])
    assert grounder(match="handles", turns="first").ground(row).entities == ["Pizza Hut"]


@given(st.lists(st.tuples(st.sampled_from("ABC"), TEXTS), max_size=30), TEXTS)
def test_retrieval_equals_scikit_learns_cosine(facts, query):
    facts = sorted([("A", "hot soup"), ("B", "cold tea"), *facts], key=lambda fact: fact[0])
    index = grounder([Fact(*fact) for fact in facts], retriever="tfidf").index
    vectorizer = TfidfVectorizer()
    cosines = (vectorizer.fit_transform([text for _, text in facts]) @ vectorizer.transform([query]).T).toarray()[:, 0]
    ranking = index.retriever.search(*index.retriever.encode([query]), list(map(index.store.facts_of, (0, 1))), 5)
    found, scores = ranking.facts, ranking.scores
    np.testing.assert_allclose(scores, cosines[found], atol=1e-6)
    np.testing.assert_allclose(
        scores, sorted(cosines[[entity != "C" for entity, _ in facts]], reverse=True)[:5], atol=1e-6
    )


def test_ties_keep_the_order_of_the_file_and_the_response_steers_nothing():
    own = grounder([Fact("Sino", f"tip w{n}") for n in range(30)])
    assert own.ground(Conversation(["Sino w20"], "w25 w26")).facts == ["tip w20", *(f"tip w{n}" for n in range(9))]


def test_facts_that_differ_only_in_numbers_leave_room_for_others():
    facts = [*(Fact("Sino", f"A room costs ${n} a night.") for n in range(20)), Fact("Sino", "The phone is 5.")]
    assert facts[-1].text in grounder(facts).ground(Conversation(["What does a room cost a night at Sino?"])).facts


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
    assert Grounder(FactIndex.load(tmp_path / "index", own.subjects.config), own.subjects).ground(row) == own.ground(
        row
    )


def test_too_many_facts_are_refused_without_reading_on():
    endless = (Fact("Sino", "x") for _ in iter(int, 1))
    with pytest.raises(KgdistError, match=f"'Sino' has more than {MAX_FACTS_PER_ENTITY:,}"):
        build_store(endless, KnowledgeConfig())


def test_informativeness_on_a_worked_example():
    scorer = Informativeness.of(
        build_store([Fact("A", "soup soup soup tea"), Fact("B", "tea tea soup pie pie pie")], KnowledgeConfig())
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


VENUES = [
    *(Fact(name, "open daily") for name in ("Ask", "The Office", "Sino", "Luna Verde Trattoria", "Store 12 Central")),
    *(Fact(name, "open daily") for name in ("C", "C++", "C#", "Moonflix", "Moonflix+", "Salt & Sage", "Boulevard")),
    *(Fact(name, "open daily") for name in ("Işık Lokantası", "Łódź Søndag", "Ταβέρνα", "Ёлка", "달빛식당", "مَطعم")),
    *(Fact(name, "open daily") for name in ("Kin Windsor", "The Kensington", "Kensington Park Hotel", "Union Square")),
    Fact("Sino", "The address is 2 Union Square."),
]


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        (["Is Sino open?", "Yes.", "And Moonflix?"], ["Moonflix"]),
        (["Is Sino open?", "No, try Moonflix.", "Where is it?"], ["Moonflix"]),
        (["Moonflix?", "No.", "Sino or C++?", "Both.", "Why?"], ["C++", "Sino"]),
        (["Where is Sino?", "At 2 Union Square.", "And the phone?"], ["Sino"]),
        (["Where is Sino?", "Downtown.", "And Union Square?"], ["Union Square"]),
        (["Sino is good.", "Can I ask for their phone number?"], ["Sino"]),
        (["Ask them. The office is closed. CAN I?"], []),
        (["Sino is good.", "What about Ask?"], ["Ask"]),
        (["Ask is a good choice.", "Can I ask where?"], ["Ask"]),
        (["a place called ask, or #ask, or The Office"], ["The Office", "Ask"]),
        (["It is at 20 Stevens Creek Boulevard."], []),
        *((["Sino?", "No.", f"Is {typo} open?"], ["Luna Verde Trattoria"]) for typo in (
            "Luna Verde Tratoria", "luna vedre trattoria", "Lunna Verde Trattoria", "LunaVerde Trattoria",
        )),
        (["Sano, Store 13 Central, or somewhere in Windsor?"], []),
        (["the Kensington Park Hotel"], ["Kensington Park Hotel"]),
        (["Is C# like C, or like c++?"], ["C++", "C", "C#"]),
        (["Moonflix+ please"], ["Moonflix+"]),
        (["Salt &amp; Sage", "Yes.", "Salt &amp;amp; Sage"], ["Salt & Sage"]),
        (["IŞIK LOKANTASI, lodz sondag"], ["Łódź Søndag", "Işık Lokantası"]),
        (["ΤΑΒΕΡΝΑ, елка, مطعم"], ["مَطعم", "Ёлка", "Ταβέρνα"]),
        (["달빛식당에서는 Sino를 봐요"], ["Sino", "달빛식당"]),
    ],
)  # fmt: skip
def test_the_latest_mention_counts_if_it_is_meant_as_a_name(context, expected):
    assert grounder(VENUES, {"ask", "office", "open"}).ground(Conversation(context)).entities == expected


def test_a_word_is_ordinary_only_where_it_is_not_a_rows_subject():
    rows = [Conversation([f"is sino open {n} ?"], "yes") for n in range(9)]
    rows += [Conversation([f"Can I ask about Moonflix {n}?"], "Sure.") for n in range(3)]
    words = ordinary_words([Conversation(["the office is shut"], "which office?")], rows, grounder(VENUES).subjects)
    assert words & {"ask", "office", "sino", "moonflix", "sure"} == {"ask", "office"}


def test_a_chain_of_10_000_branches_keeps_only_those_whose_facts_are_taken():
    facts = [Fact(f"Bean {n}", f"On street w{n}.", ("Beanbucks",)) for n in range(10_000)]
    row = grounder(facts, top_k=2).ground(Conversation(["Is there a Beanbucks on w777?"]))
    assert (row.facts[0], row.entities[0], row.fact_entities[0], len(row.entities)) == (
        "On street w777.",
        *["Bean 777"] * 2,
        2,
    )


HOTEL = [
    *(Fact("Hobsons House", f"Hobsons House was {word}.") for word in ("fine", "far", "old")),
    Fact("Hobsons House", "Our bathrooms were spotlessly cleaned."),
    *(Fact("Zed", f"Bus {n} leaves from gate {gate}.") for n, gate in zip((3, 7), "CB")),
    Fact("Zed", "주차장은 건물 뒤에 있습니다."),
    Fact("", "Refunds take five days."),
]


@pytest.mark.parametrize(
    ("question", "fact"),
    [
        ("Is the bathroom clean at Hobsons House?", 3),
        ("Is the bathroom clean at Hobsons Hose?", 3),
        ("At Zed, where is bus 7?", 5),
        ("At Zed, what leaves from B?", 5),
        ("Zed 주차장 있나요?", 6),
        ("Does Zed give a refund?", 7),
        ("Which BATHRÓOM is clean?", 3),
    ],
)
def test_lexical_retrieval_finds_what_is_asked(question, fact):
    assert grounder(HOTEL, top_k=1).ground(Conversation([question])).facts == [HOTEL[fact].text]


def test_all_facts_are_searched_only_when_nothing_links_and_the_model_is_told_whose_they_are():
    own = grounder(HOTEL)
    assert own.ground(Conversation(["Hello there"])).facts == []
    unlinked, given = (own.ground(Conversation(["A refund for bus 7?"], entities=names)) for names in (None, []))
    assert (set(unlinked.fact_entities), unlinked.entities) == ({"Zed", ""}, [])
    assert (given.facts, given.fact_entities) == (["Refunds take five days."], None)
    both = grounder(HOTEL, top_k=2).ground(Conversation(["Which bus leaves from Zed or Hobsons House?"]))
    assert both.fact_entities == ["Zed", "Hobsons House"]
    assert grounder(HOTEL, retriever="tfidf").ground(Conversation(["bus"])).facts == []


def test_the_subjects_fact_comes_before_a_like_one_of_no_entity_unless_that_is_asked_for():
    facts = [Fact("Summit Stove", "The Summit Stove costs $103."), Fact("", "Shipping costs $9.")]
    for question, fact in (("What does it cost?", facts[0]), ("What does shipping cost?", facts[1])):
        assert grounder(facts).ground(Conversation(["I like the Summit Stove.", question])).facts[0] == fact.text


def test_a_few_own_facts_are_ranked_too():
    row = Conversation(["any tea?"], facts=["hot soup", "cold tea"])
    assert grounder().ground(row).facts == ["cold tea", "hot soup"]
    assert grounder(rank_own_facts=False).ground(row).facts == row.facts


def test_feedback_finds_a_fact_that_shares_no_word_with_the_question():
    facts = [Fact(f"other{n}", "wifi and internet" if n < 20 else f"filler w{n}") for n in range(1_000)]
    facts += [Fact("Zed", text) for text in ("Nice beds.", "The internet kept dropping.")]
    assert grounder(facts, top_k=1).ground(Conversation(["How is the wifi at Zed?"])).facts == [facts[-1].text]


@given(st.lists(TEXTS, min_size=12, max_size=60), TEXTS, st.integers(1, 6))
def test_the_pruned_search_of_many_facts_is_exact(texts, query, k):
    retriever, span = (
        grounder([Fact("", text) for text in texts], retriever="tfidf").index.retriever,
        range(2, len(texts)),
    )
    expected = retriever.search(*retriever.encode([query]), [span], k)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparse, "_PRUNED_FROM", 8)
        found = retriever.search(*retriever.encode([query]), [span], k)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)
    assert len(set(found.facts.tolist()) & set(span)) == k


def test_the_dense_shortlist_finds_the_nearest_of_many():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(30_000, 12)) @ random.normal(size=(12, 96))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    retriever = dense.DenseRetriever(dense.Embeddings.of(vectors.astype(np.float16)), "")
    for query in vectors[:5].astype(np.float32):
        found = retriever.search(query, [range(100, 30_000)], 5).facts
        assert set(found.tolist()) <= set((100 + np.argsort(-vectors[100:] @ query)[:6]).tolist())


def test_an_unknown_language_is_named():
    assert grounder([Fact("", "Häuser")], language="German").ground(Conversation(["ein Haus"])).facts == ["Häuser"]
    with pytest.raises(KgdistError, match=r"knowledge\.language: klingon"):
        grounder(language="klingon")


def test_sentences_do_not_end_at_abbreviations():
    parts = ["Tel. 555-0101 is the desk.", "It costs approx. $80.", "Ask Prof. Lune.", "It opens at 5 p.m. Monday."]
    assert sentences(" ".join(parts)) == parts


@given(
    st.lists(st.sampled_from(["word", "End.", "01223 987654", "好吃好吃", "x" * 30, "\n"]), min_size=1),
    st.integers(14, 40),
)
def test_pieces_fit_and_lose_nothing(words, limit):
    pieces = cut_to_fit(text := " ".join(words), lambda piece: len(piece.strip()) <= limit)
    assert all(0 < len(piece) <= limit for piece in pieces)
    assert "".join("".join(pieces).split()) == "".join(text.split())
    if "987654 01223" not in " ".join(text.split()):
        assert sum(piece.count("01223 987654") for piece in pieces) == text.count("01223 987654")
