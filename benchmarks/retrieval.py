"""Linking and retrieval: their speed over a million generated facts, or their quality on labelled rows.

python -m benchmarks.retrieval
python -m benchmarks.retrieval --facts facts.jsonl --rows test.jsonl --train train.jsonl --general general.jsonl
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterable
from functools import partial
from statistics import mean, median
from typing import Any

import numpy as np
from msgspec.structs import replace

from benchmarks.harness import hardware
from benchmarks.workload import Language
from kgdist.cli.request import columns
from kgdist.config import KnowledgeConfig
from kgdist.inputs.readers import read_conversations, read_facts
from kgdist.knowledge.dense import DenseRetriever, Embeddings
from kgdist.knowledge.grounding import Grounder
from kgdist.knowledge.index import FactIndex
from kgdist.knowledge.ordinary import ROWS, ordinary_words
from kgdist.knowledge.store import build_store
from kgdist.knowledge.subjects import Subjects
from kgdist.records import Conversation, Fact
from kgdist.settings import load_config

FACTS, QUERIES, BRANCHES, WIDTH = 1_000_000, 200, 10_000, 384


def milliseconds(work: Callable[[Any], object], inputs: Iterable[Any]) -> tuple[str, str]:
    """The median and the 95th percentile."""
    spent = []
    for one in inputs:
        began = time.perf_counter()
        work(one)
        spent.append(1e3 * (time.perf_counter() - began))
    return f"{median(spent):.1f}", f"{np.percentile(spent, 95):.1f}"


def grounder(facts: Iterable[Fact], config: KnowledgeConfig) -> Grounder:
    store = build_store(facts, config)
    return Grounder(FactIndex.build(store, config), Subjects(store, config))


def clustered_vectors(count: int) -> np.ndarray:
    """Unit vectors about 5,000 topics. Encoding a million texts would take a CPU most of an hour."""
    random = np.random.default_rng(0)
    topics, vectors = random.standard_normal((5_000, WIDTH), np.float32), np.empty((count, WIDTH), np.float16)
    for block in np.array_split(vectors, 50):
        points = topics[random.integers(len(topics), size=len(block))] + random.standard_normal(block.shape, np.float32)
        block[:] = points / np.linalg.norm(points, axis=1, keepdims=True)
    return vectors


def speed() -> list[tuple[str, ...]]:
    language, config, table = Language(500_000), KnowledgeConfig(), [("ms", "median", "95th percentile")]
    rows = [Conversation([text]) for text in language.texts(QUERIES, 15)]
    lexical = grounder((Fact(f"venue{n // 20}", text) for n, text in enumerate(language.texts(FACTS, 15))), config)
    table.append(("lexical, all of a million facts", *milliseconds(lexical.ground, rows)))

    vectors = clustered_vectors(FACTS + QUERIES)
    dense, queries = DenseRetriever(Embeddings.of(vectors[:FACTS]), ""), vectors[FACTS:].astype(np.float32)
    search = partial(dense.search, spans=[range(FACTS)], k=10)
    table.append(("dense, encoding aside", *milliseconds(lambda query: search(dense.widened(query)), queries)))
    exact = np.concatenate([block.astype(np.float32) @ queries.T for block in np.array_split(vectors[:FACTS], 50)])
    kept = [np.isin(np.argpartition(-all_, 10)[:10], search(one).facts).mean() for all_, one in zip(exact.T, queries)]
    print(f"The dense search finds {mean(kept):.1%} of an exact one's top ten.")

    texts = enumerate(language.texts(10 * BRANCHES, 15))
    chain = grounder((Fact(f"Burger Barn {n // 10}", text, ("Burger Barn",)) for n, text in texts), config)
    asked = [Conversation([f"At Burger Barn, {row.context[0]}"]) for row in rows[:20]]
    return [*table, ("an alias of 10,000 branches", *milliseconds(chain.ground, asked))]


def quality(options: argparse.Namespace) -> list[tuple[str, ...]]:
    config, rows = load_config([], options.set).knowledge, list(read_conversations([options.rows]))
    given, table = grounder(read_facts([options.facts]), config), []
    if counts := [given.gold_counts(row) for row in given.ground_all(rows) if row.gold_facts]:
        found, gold = map(sum, zip(*counts))
        table.append((f"recall at {config.top_k}, of all gold facts", f"{found / gold:.1%}"))
        table.append(("the mean over rows", f"{mean(found / gold for found, gold in counts):.1%}"))
    general = itertools.islice(read_conversations(options.general), ROWS)
    ordinary = ordinary_words(general, read_conversations(options.train), given.subjects)
    subjects = Subjects(given.index.store, config, ordinary)
    links = [(set(subjects.entities(row)), set(subjects.entities(replace(row, entities=None)))) for row in rows]
    table.append(("rows whose entity is linked", f"{mean(bool(right & found) for right, found in links):.1%}"))
    return [*table, ("other entities a row", f"{mean(len(found - right) for right, found in links):.3f}")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--facts")
    parser.add_argument("--rows", help="with `entities`, and perhaps `gold_facts`")
    for name in ("train", "general", "set"):
        parser.add_argument(f"--{name}", action="append", default=[])
    options = parser.parse_args()
    print(columns(quality(options)) if options.rows else f"{hardware()}\n{columns(speed())}")


if __name__ == "__main__":
    main()
