"""No step takes more than linear work in the size of a request."""

import functools
import itertools
import sys
import time
import unicodedata
from collections import Counter

import pytest
import regex
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kgdist import text
from kgdist.config import KnowledgeConfig, TokenizerConfig
from kgdist.data.trained_tokenizer import train_tokenizer
from kgdist.knowledge.grounding import Grounder
from kgdist.knowledge.index import FactIndex
from kgdist.knowledge.pieces import cut_to_fit
from kgdist.knowledge.store import build_store
from kgdist.knowledge.subjects import Subjects
from kgdist.knowledge.words import keys_of
from kgdist.records import Conversation, Fact

NAMES = ["Ask", "C", "C++", "Boulevard", "Luna Verde Grill", "가나다"]
FACTS = [Fact(name, f"{name} opens at 9.") for name in NAMES] + [
    Fact(f"Branch {number}", "It has a terrace.", ("Chain",)) for number in range(30)
]
WORDS = [f"{word} " for word in (*NAMES, "ASK", "Chain", "Luna Verde Gril", "20", "Dr.", "opens", "w{}", "@ask")]
SIGNS = ["a", "1", "1-", "a'", ".", ". ", " ", "\n", "&", "&#", "amp;", ";", "好", "ﷺ", "🇩"]
MARKS = ["\u0301\u0316", "\uff9e\u0301", "\u0f73\u0f71", "\u0345\u0301", "\u200d\u0301", "\u0e31"]


@functools.cache
def tokenizer(kind):
    return train_tokenizer(Counter({"ab": 9, "aaaa": 5, "opens": 4}), TokenizerConfig(kind, 300))


def repeated(unit, size):
    """`{}` makes each repeat another word."""
    return "".join(unit.replace("{}", str(number)) for number in range(size // len(unit)))


def ground(row):
    config = KnowledgeConfig(split_sentences=True)
    store = build_store(FACTS, config)
    grounder = Grounder(FactIndex.build(store, config), Subjects(store, config, {"ask"}), tokenizer("bpe").fits_fact)
    return lambda: grounder.ground(row)


def lines_run(work):
    counter = itertools.count()

    def count(*_):
        next(counter)
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(before)
    return next(counter)


SHAPES = {
    "a long turn": lambda said: Conversation([said]),
    "a long reply in the history": lambda said: Conversation(["Chain?", said, "and?"]),
    "many turns": lambda said: Conversation(regex.findall("(?s).{1,40}", said)),
    "a long fact": lambda said: Conversation([said], facts=[said, "It opens."]),
    "many facts": lambda said: Conversation([said], facts=regex.findall("(?s).{1,40}", said)),
}


@settings(max_examples=25)
@given(st.lists(st.sampled_from(WORDS + SIGNS + MARKS), min_size=1, max_size=3), st.sampled_from(list(SHAPES)))
@example(["Boulevard "], "a long turn")
@example(["Ask ", "Chain "], "a long reply in the history")
@example(["w{} "], "many facts")
def test_four_times_the_request_runs_about_four_times_the_lines(parts, shape):
    small, large = (lines_run(ground(SHAPES[shape]("x" + repeated("".join(parts), size)))) for size in (800, 3200))
    assert large < 7 * small


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["Ask ", "ASK ", "C++ ", *SIGNS, *MARKS], ids=ascii)
def test_patterns_normalisation_and_tokenizers_are_linear_too(unit):
    """Libraries do their work, so only the processor's time shows it. A square would take 256 times as much."""

    def seconds(step, size):
        said, began = f"好&#{repeated(unit, size)};é", time.thread_time()
        step(said)
        return time.thread_time() - began

    steps = [keys_of, text.terms, text.sentences, text.numbers, text.count_words, text.character_ends]
    steps += [tokenizer(kind).pack for kind in ("word", "bpe", "unigram")]
    steps += [functools.partial(cut_to_fit, fits=tokenizer(kind).fits_fact) for kind in ("word", "bpe")]
    for step in (*steps, lambda said: ground(Conversation([said]))()):
        assert any(seconds(step, 32_000 + n) < 64 * seconds(step, 2_000 + n) + 0.02 for n in (0, 10, 20)), step


def test_a_letter_with_too_many_marks_is_cut_into_full_pieces():
    assert list(map(len, cut_to_fit("a" + MARKS[0] * 50, lambda piece: len(piece) <= 40))) == [40, 40, 21]


@given(st.lists(st.sampled_from([*MARKS, "a", "\u1100", "\u1161", "\u0cc6", "\u0cd5", "ᾂ"]), max_size=8))
def test_long_runs_of_marks_are_normalised_as_the_library_does_it(parts):
    said = "".join(part * 11 for part in parts)
    for form in ("NFC", "NFD", "NFKC"):
        assert text.normalized(form, said) == unicodedata.normalize(form, said)


@given(st.text("🇩🇪a\u0301\u200d👨\u0600"))
def test_characters_are_unicodes_clusters(said):
    assert text.character_ends(said) == [found.end() for found in regex.finditer(r"\X", said)]
