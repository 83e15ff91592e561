import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgdist.decoding.repetition import repeats, without_repeats

FACTS = ["The phone number is 555-1234.", "Call 555-1234 to book.", "It is in Walla Walla, by Bora Bora Bora Grill."]


@pytest.mark.parametrize(
    ("reply", "left"),
    [
        ("The number is 555-1234 and their phone number is 555-1234", "The number is 555-1234."),
        ("The phone is +44 20 7946 0000, and you can call 20 7946 0000.", "The phone is +44 20 7946 0000."),
        ("The phone number is 555-1234 and their phone number is 555-9876.", "The phone number is 555-1234."),
        ("It is at 12 Elm Street and they are located at 12 Elm Street.", "It is at 12 Elm Street."),
        ("The view is stunning and stunning. Shall I book?", "The view is stunning. Shall I book?"),
        ("No, they do not allow pets, and they do not allow pets.", "No, they do not allow pets."),
        ("It is quiet. The beds are soft. It is quiet.", "It is quiet. The beds are soft."),
        ("The staff is friendly, friendly, and quick.", "The staff is friendly."),
        ("The choice is limited and very limited.", "The choice is limited."),
        ("Yes. It is kept to a high standard by maids to a high standard.", "Yes."),
        ("The rooms at Rosa's Bed and Breakfast are are are", ""),
        ("Your visit has been made. It is far. Your visit has been confirmed.", "Your visit has been made. It is far."),
        ("Thank you. Thank you.", "Thank you."),
        ("Shall I book a table or book a table?", "Shall I book a table?"),
        ("It is open. The staff is very very very very", "It is open."),
        ("According to the reviews, the rooms are the rooms are the rooms", ""),
        ("The number is 555-121212121212121212.", ""),
        ("电话是5551234，电话是5551234。", "电话是5551234。"),
    ],
)
def test_a_repeat_is_found_and_cut_off(reply, left):
    assert (repeats(reply, FACTS), without_repeats(reply, FACTS)) == (True, left)


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "A table for 2 at 2 pm is very, very hard to get, and it gets more and more so.",
        "Luna is $120 per night, and Sol is $120 per night too.",
        "The location of Luna is good, but the location of Sol is poor.",
        "Luna's number is 555-1234 and Sol's number is 555-9876.",
        "I have booked the B and B for you and you will get an email.",
        "They have non-alcoholic and alcoholic drinks.",
        "It is clean, say most of the guests. The guests also like the view.",
        "It is by Bora Bora Bora Grill.",
    ],
)
def test_what_people_say_twice_stays(reply):
    assert (repeats(reply, FACTS), without_repeats(reply, FACTS)) == (False, reply)


def test_a_reply_may_repeat_as_often_as_a_fact_does():
    fact = "Call 555-1234 by day. At night, 555-1234 takes messages."
    assert [repeats(fact, [fact]), repeats(fact, []), repeats(f"{fact} Try 555-1234.", [fact])] == [False, True, True]


WORDS = ["the", "view", "is", "good", "and", "or", "555-1234", "12", "Elm", "Street", *",.?好\n-"]


@given(st.lists(st.sampled_from(WORDS), max_size=30))
def test_what_is_left_has_only_the_replys_words_in_order_and_repeats_nothing(words):
    left = without_repeats(reply := " ".join(words), [])
    said = iter(re.findall(r"\w+", reply))
    assert all(word in said for word in re.findall(r"\w+", left))
    assert not repeats(left, [])
    assert not repeats(reply, [reply])
