"""A fact keeps its source, headings and questions through the store, its cuts and the cache."""

import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kgdist.config import KnowledgeConfig, ReaderConfig
from kgdist.inputs import readers
from kgdist.knowledge import fact_cache
from kgdist.knowledge.index import FactIndex
from kgdist.knowledge.store import FactStore, build_store
from kgdist.records import Fact

CONFIG = KnowledgeConfig()


def all_of(store):
    return [store.fact(number) for number in range(len(store))]


def test_the_store_gives_back_what_it_was_given(tmp_path):
    sources = ["a.md, line 12", "a.md, line 0", "b, row 007", "https://a.b/12", "", "é.pdf, page 12345678901"]
    facts = [Fact("AB"[n % 2], f"Q? l: é{n}", (), source, 3, 3, ("Q?", str(n % 3))) for n, source in enumerate(sources)]
    build_store(facts, CONFIG).save(tmp_path)
    assert all_of(FactStore.load(tmp_path)) == facts[::2] + facts[1::2]


def test_a_source_is_stored_once_for_all_its_lines():
    store = build_store((Fact("", "a", (), f"docs/a.md, line {n}") for n in range(1, 1_000)), CONFIG)
    assert bytes(store.source_bytes) == b"docs/a.md, line "


def test_released_stores_have_no_sources():
    folders = [path.parent for path in (Path(__file__).parents[1] / "formats").glob("v[12]/**/first_fact.npy")]
    assert folders
    for store in map(FactStore.load, folders):
        assert (store.fact(0).text, store.fact(0).source, store.fact(0).questions) == (store.text(0), "", ())


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 30), st.integers(0, 30), st.integers(1, 60), st.integers(12, 200))
def test_every_piece_fits_and_no_word_is_lost(headings, leads, words, limit):
    heading, lead, body = ("".join(f"{x}{n} " for n in range(k)) for x, k in zip("hlw", (headings, leads, words)))
    fact = Fact("", heading + lead + body.strip(), (), "a.md, line 3", len(heading), len(lead), ("q",))
    pieces = all_of(build_store([fact], CONFIG).cut_to_fit(lambda text: len(text) <= limit))
    assert all(
        len(piece.text) <= limit and (piece.source, piece.questions) == (fact.source, ("q",)) for piece in pieces
    )
    bodies = [word for piece in pieces for word in piece.text[piece.heading + piece.lead :].split()]
    assert [word for word in bodies if word[0] == "w"] == body.split()
    assert set(fact.text.split()) <= {word for piece in pieces for word in piece.text.split()}
    if 2 * len(heading + lead) <= limit:
        assert {(one.text[: one.heading], one.text[one.heading :][: one.lead]) for one in pieces} == {(heading, lead)}


def test_sentences_keep_their_heading_and_lead():
    fact = Fact("", "Hill: Not sold: Tyres. Pads too.", (), "a", 6, 10)
    store = build_store([fact], KnowledgeConfig(split_sentences=True))
    assert all_of(store) == [Fact("", f"Hill: Not sold: {text}", (), "a", 6, 10) for text in ("Tyres.", "Pads too.")]


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Gives a file's first fact, and whether it had to be indexed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(fact_cache, "CACHED_FROM_BYTES", 0)

    def first_fact(path):
        built = []

        def build(store):
            built.append(store)
            return FactIndex.build(store, CONFIG)

        return fact_cache.index_facts([path], CONFIG, ReaderConfig(), build, "").store.fact(0), bool(built)

    return first_fact


def test_the_same_bytes_under_another_name_have_that_source(tmp_path, index):
    for path in (tmp_path / "a.md", tmp_path / "b.md"):
        path.write_text("# Tea\nHot.")
        fact = Fact("", "Tea: Hot.", (), f"{path}, line 2", 5)
        assert [index(path), index(path)] == [(fact, True), (fact, False)]


@pytest.mark.parametrize("is_undone_at_once", [False, True])
def test_an_edit_during_indexing_is_not_kept_as_the_original(tmp_path, index, monkeypatch, is_undone_at_once):
    (path := tmp_path / "a.md").write_text("It is $5.")
    before, read = path.stat(), readers.read_facts

    def while_edited(*arguments):
        path.write_text("It is $9.")
        yield from read(*arguments)
        while is_undone_at_once and (path.read_text() != "It is $5." or path.stat().st_ctime_ns == before.st_ctime_ns):
            path.write_text("It is $5.")
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    with monkeypatch.context() as patch:
        patch.setattr(readers, "read_facts", while_edited)
        assert index(path)[0].text == "It is $9."
    path.write_text("It is $5.")
    assert index(path)[0].text == "It is $5."


@pytest.mark.parametrize("name", ["{}/models--a--b/snapshots/1", "a/b"])
def test_an_encoder_with_other_weights_has_another_index(tmp_path, monkeypatch, name):
    pytest.importorskip("huggingface_hub")
    monkeypatch.setenv("SENTENCE_TRANSFORMERS_HOME", str(tmp_path))
    (folder := tmp_path / "models--a--b/snapshots/1").mkdir(parents=True)
    (tmp_path / "models--a--b/refs").mkdir()
    (tmp_path / "models--a--b/refs/main").write_text("1")
    (folder / "config.json").write_text("{}")

    def key(weights):
        (folder / "model.safetensors").write_text(weights)
        return fact_cache._weights(object(), name.format(tmp_path))

    assert key("a") == key("a") != key("b")
