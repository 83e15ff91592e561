"""The check and the one choice, on lists written by hand."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgdist.knowledge.turns import reader_of
from kgdist.records import Citation, Conversation, Habits, Origin
from kgdist.reranking.checking import Checker
from kgdist.reranking.choice import Chooser
from kgdist.reranking.habits import learn_habits
from kgdist.reranking.nbest import Hypothesis, NBestRow
from kgdist.reranking.weights import Weights

FACTS = [
    "The phone number is 555-201-7744.",
    "The address is 18 Alder Street.",
    "There is no wifi.",
    "There is an entry fee.",
    "Bedrooms: 3.",
    "A room costs $140 per night.",
]
SOURCES = [Origin(f"facts.csv, row {number}") for number in range(2, 8)]
DECLINED = "No idea."


def replied(context, *candidates, facts=FACTS, declined=False, habits=Habits(), **fields):  # noqa: B008
    row = NBestRow(
        0,
        [context] if isinstance(context, str) else context,
        [],
        fields.pop("entities", ["Luna Verde"]),
        facts,
        [Hypothesis(text, -place, len(text.split())) for place, text in enumerate(candidates)],
        declined,
        origins=SOURCES[: len(facts)],
        **fields,
    )
    [checked] = Checker("words", "english", "cpu", habits)([row])
    return Chooser(Weights(), DECLINED, "english").reply(checked)


@pytest.mark.parametrize(
    ("question", "wrong", "right"),
    [
        ("What is their number?", "It is 555-201-7745.", "It is 555-201-7744."),
        ("How can I reach them?", "They are at 18 Alder Street.", "Call 555-201-7744."),
        ("Where is it?", "They are located at 555-201-7744.", "They are located at 18 Alder Street."),
        ("Do they have internet?", "Yes, they have wifi.", "No, they don't have wifi."),
        ("Do they have wifi?", "Yes, they do.", "No, they don't."),
        ("Is it free to get in?", "Entry is free.", "There is a charge for entry."),
        ("How many bedrooms are there?", "It has two bedrooms.", "It has three bedrooms."),
        ("Does a room cost $120?", "Yes, a room costs $120.", "A room costs $140.00 a night."),
        ("What is the address?", "Ask Pizza Planet at 18 Alder Street.", "Luna Verde is at 18 Alder Street."),
    ],
)
def test_the_best_candidate_that_passes_is_taken_or_else_the_fact_is_quoted(question, wrong, right):
    reply, quoted = replied(question, wrong, right), replied(question, wrong)
    assert reply.reply == right
    [citation] = reply.citations
    assert citation == Citation(right, citation.fact, SOURCES[citation.fact].source)
    assert (quoted.reply, [one.fact for one in quoted.citations]) == (FACTS[citation.fact], [citation.fact])


def test_each_statement_cites_its_own_fact_and_what_none_backs_is_left_out():
    said = "The number is 555-201-7744. It has a rooftop cinema. The address is 18 Alder Street. Shall I book?"
    reply = replied("Their phone number and address, please?", said)
    assert reply.reply == said.replace(" It has a rooftop cinema.", "")
    assert [(one.text[:10], one.fact) for one in reply.citations] == [("The number", 0), ("The addres", 1)]


def test_a_question_in_two_parts_gets_both_or_is_left_to_the_model():
    both = "They are at 18 Alder Street, and the number is 555-201-7744."
    assert replied("Where is it, and what's their number?", "They are at 18 Alder Street.", both).reply == both
    assert replied("Where is it, and what's their number?", both, facts=FACTS[1:], declined=True).declined


def test_an_address_is_not_given_for_a_phone_number():
    asked = "Where is it, and how do I contact them?"
    assert replied(asked, "Call them at 18 Alder Street.", facts=FACTS[1:]).reply == FACTS[1]


def test_nothing_is_said_twice():
    assert replied("Phone?", "Call 555-201-7744 and their number is 555-201-7744.").reply.count("7744") == 1


def test_an_earlier_subjects_number_is_not_given():
    context = ["Nopa's number?", "It is 415-864-8643.", "And the phone number of Luna Verde?"]
    assert replied(context, "It is 415-864-8643.", question="And the phone number of ?").reply == FACTS[0]


@pytest.mark.parametrize(
    "question",
    [
        "Who won the world cup?",
        "Do they have a swimming pool?",
        "What is their fax number?",
        "What's the phone number of Burger Galaxy?",
        "what's the phone number of burger galaxy",
        "Quillon phone number please",
    ],
)
def test_a_true_fact_is_no_answer_to_another_question(question):
    reply = replied(["Somewhere to eat?", "Try Luna Verde.", question], "The phone number is 555-201-7744.")
    assert (reply.reply, reply.declined, reply.citations) == (DECLINED, True, [])


def test_facts_of_whoever_is_nearest_do_not_answer_for_a_subject_that_nobody_named():
    facts, owners = [FACTS[0], "The phone number is 555-300-1234."], {"fact_entities": ["Luna Verde", "Nopa"]}
    assert replied("What is their phone number?", FACTS[0], facts=facts, entities=[], **owners).declined
    searched = replied("Which place has a phone?", facts=facts, entities=[], **owners)
    assert searched.reply == f"Luna Verde: {FACTS[0]}"
    assert (
        replied("What is their phone number?", facts=facts, **owners).reply == FACTS[0]
    )  # the subject's needs no name


@pytest.mark.parametrize(
    ("context", "candidate", "reply"),
    [
        ("thanks, bye!", "Have a great day!", None),
        ("thanks, bye!", "Luna Verde has a rooftop cinema.", "Goodbye!"),
        ("Hello", "Have a great day!", "Hello! What would you like to know?"),
        ("I went running this morning.", "That sounds like fun.", None),
        ("Do you like football?", "I love it.", None),
        ("Can you book a table for two at 19:30?", "A table for 2 at 7:30 pm, is that right?", None),
        (["Shall I book it?", "Yes, thank you."], "Your table is booked.", None),
        ("Okay.", "Call 555-000-1111.", "Is there anything else that you would like to know?"),
    ],
)
def test_courtesies_and_chat_get_a_reply(context, candidate, reply):
    assert replied(context, candidate, facts=[]).reply == (reply or candidate)


def test_a_models_wish_to_decline_yields_to_a_quote_and_to_a_courtesy():
    assert replied("Is there wifi?", "There is no wifi at all.", declined=True).reply == FACTS[2]
    assert replied("Thank you!", "You're welcome.", declined=True).reply == "You're welcome."


def test_a_corpus_teaches_its_own_wording():
    facts = ["The kiln is fired on day {}.", "The glaze is number {}."]
    asked = [("When is the next bake?", "Day {}, potter."), ("Which colour?", "Glaze {}, potter.")]
    rows = [
        Conversation([question], response.format(n + 50 * kind), facts=[facts[0].format(n), facts[1].format(n + 50)])
        for n in range(10, 20)
        for kind, (question, response) in enumerate(asked)
    ]
    habits, own = learn_habits(rows, "english"), {"facts": rows[0].facts}
    assert replied(asked[0][0], "Day 10, potter.", **own).declined
    assert replied(asked[0][0], "Glaze 60, potter.", "Day 10, potter.", habits=habits, **own).reply == "Day 10, potter."
    assert replied("Is there parking?", "Day 10, potter.", habits=habits, **own).declined


def test_another_language_is_read_by_its_question_marks():
    reader = reader_of("german")
    assert [reader.act([turn]) for turn in ("Wie lautet die Nummer?", "Vielen Dank.")] == ["question", "chat"]
    assert [reader_of("english").act([turn]) for turn in ("电话号码是多少？", "谢谢")] == ["question", "chat"]


WORDS = st.lists(
    st.sampled_from([*" ".join(FACTS).split(), "?", "Yes,", "and", "thanks", "Nopa", "好", "\n"]), max_size=12
)


@given(WORDS, st.lists(WORDS, max_size=3))
def test_a_reply_cites_its_own_words_and_has_no_long_number_from_nowhere(question, candidates):
    reply = replied(
        " ".join(question), *(" ".join([*one, "555-999-0000"][: len(one) + n % 2]) for n, one in enumerate(candidates))
    )
    assert all(one.text in reply.reply and 0 <= one.fact < len(FACTS) for one in reply.citations)
    assert "555-999-0000" not in reply.reply
    assert reply.declined == (reply.reply == DECLINED)


def test_an_opening_remark_that_a_model_declines_is_declined_and_one_in_a_conversation_is_not():
    remark = "this religion emerged in the late fifteenth century"
    assert replied(remark, DECLINED, declined=True, entities=[]).declined
    assert not replied(["Hello", "Hi!", remark], DECLINED, declined=True, entities=[]).declined
