import io
import itertools
from collections import Counter

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from kgdist.config import Mix
from kgdist.data.streams import Stream
from kgdist.errors import KgdistError
from kgdist.training.batches.tasks import draw_tasks
from tests.helpers import prepared

FACTS = [{"entity": f"e{entity}", "text": f"fact f{entity}x{n}"} for entity in range(4) for n in range(entity)]
ROWS = [{"context": ["hello", f"ask n{n}"], "response": f"say n{n}", "entities": [f"e{n % 4}"]} for n in range(200)]


def make(folder):
    return prepared(
        folder, {"prepare.shard_rows": 5, "holdout.rows": 0, "tokenizer.type": "bpe"}, train=ROWS, facts=FACTS
    )


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make(tmp_path_factory.mktemp("streams"))


def texts(data, sequences):
    return [data.tokenizer.decode(sequences[n].tolist()) for n in range(len(sequences))]


def test_each_example_appears_once_a_pass_and_passes_differ(data):
    said = texts(data, Stream(data, Mix("grounded", "facts"), 0).read(0, 400).target)
    assert sorted(said[:200]) == sorted(said[200:]) == sorted(row["response"] for row in ROWS)
    assert said[:200] != said[200:]


@given(st.integers(0, 450), st.integers(1, 50))
def test_any_position_can_be_read_directly(data, start, count):
    stream, fresh = (Stream(data, Mix("grounded", "nofacts"), 3) for _ in range(2))
    assert texts(data, fresh.read(start, count).target) == texts(data, stream.read(0, start + count).target)[start:]


def test_the_autoencoder_has_each_fact_of_each_conversation_as_a_target(data):
    stream = Stream(data, Mix("grounded", "autoencoder"), 0)
    examples = stream.read(0, stream.size)
    assert len(set(zip(texts(data, examples.source), texts(data, examples.target)))) == stream.size == 50 * (1 + 2 + 3)
    for number, target in enumerate(texts(data, examples.target)):
        assert target in texts(data, examples.facts.take(examples.fact_numbers[number]))


@pytest.mark.parametrize(("kind", "start"), [("message", "ask"), ("history", "hello ask")])
def test_the_reverse_task_swaps_source_and_response(data, kind, start):
    examples = Stream(data, Mix("grounded", "reverse"), 0, kind).read(0, 20)
    assert [text.replace("say", start) for text in texts(data, examples.source)] == texts(data, examples.target)
    assert not len(examples.facts)


def test_the_webdataset_library_reads_the_shards(data):
    samples = webdataset.WebDataset(list(map(str, data.shards("grounded"))), shardshuffle=False)
    assert sum(len(np.load(io.BytesIO(sample["npz"]))["target_lengths"]) for sample in samples) == 200


@pytest.mark.parametrize(
    "damage", [lambda b: b[:512], lambda b: b[:700] + bytes([b[700] ^ 1]) + b[701:], lambda b: bytes(200) + b[200:]]
)
def test_a_damaged_shard_is_named(tmp_path, damage):
    data = make(tmp_path)
    shard = data.shards("grounded")[7]
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(KgdistError, match=shard.name):
        Stream(data, Mix("grounded", "facts"), 0).read(0, 200)


def test_task_frequencies_follow_the_ratios_and_a_resume_draws_the_same():
    mix = [Mix("general", "nofacts", 5), Mix("grounded", "facts", 3), Mix("grounded", "autoencoder", 2)]
    draws = list(itertools.islice(draw_tasks(mix, 0), 20_000))
    counts = Counter(entry for entry, _ in draws)
    assert [counts[entry] / 20_000 for entry in range(3)] == pytest.approx([0.5, 0.3, 0.2], abs=0.01)
    assert [earlier for entry, earlier in draws if entry == 1] == list(range(counts[1]))
    assert list(itertools.islice(draw_tasks(mix, 0, 9_000), 50)) == draws[9_000:9_050]
