"""The `lexical` and `tfidf` retrievers. Both rank by tf-idf cosine, and differ in what a term is.
The lexical one also widens its queries.

Weights are scikit-learn's defaults: raw counts, smoothed idf, unit length.
"""

import functools
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kgdist.knowledge import feedback
from kgdist.knowledge.retrieval import Ranking, bounds, joined_ranges
from kgdist.knowledge.store import offsets
from kgdist.knowledge.stored import Stored, load_value

Terms = Callable[[str], list[str]]
_WIDENED_AT_ONCE = 2_000
_PRUNED_FROM = 30_000  # facts in one span


def count_terms(texts: Iterable[str], terms: Terms) -> tuple[dict[str, int], Any]:
    """The terms' numbers, and a sparse matrix [texts, terms] of their counts."""
    from scipy.sparse import csr_array

    vocabulary: dict[str, int] = defaultdict(lambda: len(vocabulary))
    ids, ends = array("i"), array("q", [0])
    for text in texts:
        ids.extend(map(vocabulary.__getitem__, terms(text)))
        ends.append(len(ids))
    counts = csr_array(
        (np.ones(len(ids), np.int32), np.asarray(ids), np.asarray(ends)), (len(ends) - 1, len(vocabulary))
    )
    counts.sum_duplicates()
    return dict(vocabulary), counts


@dataclass(frozen=True)
class Postings(Stored):
    """A posting is a term in a fact. Sorted by term and then by fact, an entity's for a term lie together."""

    vocabulary: dict[str, int]
    idf: np.ndarray  # [terms]
    heaviest: np.ndarray  # [terms]: the largest weight that each has in any fact
    key: np.ndarray  # [postings]: term << 32 | fact
    weight: np.ndarray  # [postings]

    @staticmethod
    def build(texts: Iterable[str], terms: Terms) -> "Postings":
        vocabulary, counts = count_terms(texts, terms)
        by_term, facts = counts.tocsc(), counts.shape[0]
        del counts
        sizes = np.diff(by_term.indptr)
        idf = np.log((1 + facts) / (1 + sizes)) + 1
        weight = by_term.data * idf.repeat(sizes)
        weight = (weight / np.sqrt(np.bincount(by_term.indices, weight**2, facts))[by_term.indices]).astype(np.float32)
        key = (np.arange(len(sizes)) << 32).repeat(sizes) | by_term.indices
        return Postings(vocabulary, idf, _heaviest(key, weight, len(idf)), key, weight)

    @staticmethod
    def read(folder: Path) -> "Postings":
        if (folder / "key.npy").exists():
            return Postings.load(folder)
        # Version 1 of prepared data sorts them by entity, and counts facts from the entity's first.
        value = functools.partial(load_value, folder)
        fact = value("fact") + value("first_fact")[:-1].repeat(np.diff(value("first_posting")))
        order = np.argsort(key := value("term").astype(np.int64) << 32 | fact)
        key, weight, idf = key[order], value("weight")[order], value("idf")
        return Postings(value("vocabulary"), idf, _heaviest(key, weight, len(idf)), key, weight)


def _heaviest(key: np.ndarray, weight: np.ndarray, terms: int) -> np.ndarray:
    return np.maximum.reduceat(weight, key.searchsorted(np.arange(terms) << 32)) if terms else weight


@dataclass(frozen=True)
class Query:
    counts: Counter[str]
    terms: np.ndarray  # the numbers of those that some fact has
    weights: np.ndarray


@functools.lru_cache(maxsize=8)  # the rows of one dialogue follow each other and share their facts
def _own_vectors(texts: tuple[str, ...], terms: Terms) -> tuple[dict[str, float], list[dict[str, float]]]:
    counts = [Counter(terms(text)) for text in texts]
    holders = Counter(term for own in counts for term in own)
    idf = {term: math.log((1 + len(texts)) / (1 + count)) + 1 for term, count in holders.items()}
    vectors = [{term: count * idf[term] for term, count in own.items()} for own in counts]
    lengths = (math.hypot(*vector.values()) for vector in vectors)
    return idf, [{term: weight / length for term, weight in own.items()} for own, length in zip(vectors, lengths)]


class SparseRetriever:
    unrelated = 0.0

    def __init__(self, postings: Postings, terms: Terms, facts: int, widens: bool) -> None:
        self._postings, self._terms, self._facts = postings, terms, facts
        self._widens = widens and facts >= feedback.FROM_FACTS

    @functools.cached_property
    def _feedback(self) -> feedback.Feedback:
        from scipy.sparse import csr_array

        postings, stride = self._postings, -(-self._facts // feedback.SAMPLE)
        sampled = np.flatnonzero(postings.key.astype(np.uint32) % np.uint32(stride) == 0)
        places = postings.key[sampled] >> 32, (postings.key[sampled] & 0xFFFFFFFF) // stride
        shape = len(postings.idf), -(-self._facts // stride)
        return feedback.Feedback(csr_array((postings.weight[sampled].astype(float), places), shape), postings.idf)

    def _widened(self, queries: Sequence[Query]) -> list[Query]:
        from scipy.sparse import csr_array

        weights, terms = (
            np.concatenate([one.weights for one in queries]),
            np.concatenate([one.terms for one in queries]),
        )
        ends, shape = offsets([len(one.terms) for one in queries]), (len(queries), len(self._postings.idf))
        wide = self._feedback.widened(csr_array((weights, terms, ends), shape))
        terms = wide.indices.astype(np.int64)
        spans = map(slice, wide.indptr[:-1].tolist(), wide.indptr[1:].tolist())
        return [Query(one.counts, terms[span], wide.data[span]) for one, span in zip(queries, spans)]

    def save(self, folder: Path) -> None:
        self._postings.save(folder)

    def _query(self, text: str) -> Query:
        counts, vocabulary = Counter(self._terms(text)), self._postings.vocabulary
        known = [term for term in counts if term in vocabulary]
        terms = np.array([vocabulary[term] for term in known], np.int64)
        weights = np.array([counts[term] for term in known]) * self._postings.idf[terms]
        return Query(counts, terms, weights / (math.sqrt(weights @ weights) or 1.0))

    def encode(self, queries: Sequence[str]) -> list[Query]:
        return list(map(self._query, queries))

    def widened(self, queries: Sequence[Query]) -> Sequence[Query]:
        if not self._widens:
            return queries
        batches = (queries[start : start + _WIDENED_AT_ONCE] for start in range(0, len(queries), _WIDENED_AT_ONCE))
        return [query for batch in batches for query in self._widened(batch)]

    def mixed(self, queries: Sequence[Query], weights: Sequence[float]) -> Query:
        terms, places = np.unique(np.concatenate([one.terms for one in queries]), return_inverse=True)
        sums = np.bincount(places, np.concatenate([one.weights * weight for one, weight in zip(queries, weights)]))
        return Query(queries[0].counts, terms, sums / (math.sqrt(sums @ sums) or 1.0))

    def score(self, query: Query, texts: Sequence[str]) -> np.ndarray:
        idf, vectors = _own_vectors(tuple(texts), self._terms)
        asked = {term: count * idf[term] for term, count in query.counts.items() if term in idf}
        return np.array([math.fsum(asked[term] * own[term] for term in own if term in asked) for own in vectors])

    def search(self, query: Query, spans: Sequence[range], k: int) -> Ranking:
        postings, edges = self._postings, bounds(spans)
        # A span's two ends are looked up one after the other, while that part of the keys is in the cache.
        places = postings.key.searchsorted(query.terms[:, None, None] << 32 | edges.T)  # [terms, spans, 2]
        firsts, ends = places[..., 0].ravel(), places[..., 1].ravel()
        if len(spans) == 1 and len(spans[0]) >= _PRUNED_FROM:
            return self._search_many(query, firsts, ends, spans[0], k)
        counts = ends - firsts
        found = joined_ranges(firsts, counts)
        owners = postings.key[found] & 0xFFFFFFFF
        products = postings.weight[found] * query.weights.repeat(len(spans)).repeat(counts)
        if len(spans) == 1:
            facts, shifts = np.arange(spans[0].start, spans[0].stop), -edges[0]
        else:  # from a fact's number to its place among the spans' facts
            sizes = edges[1] - edges[0]
            facts = joined_ranges(edges[0], sizes)
            shifts = np.tile(offsets(sizes)[:-1] - edges[0], len(query.terms)).repeat(counts)
        return Ranking.best(facts, np.bincount(owners + shifts, products, len(facts)), k)

    def _search_many(self, query: Query, firsts: np.ndarray, ends: np.ndarray, span: range, k: int) -> Ranking:
        """MaxScore (Turtle and Flood, 1995): once the terms left could lift no further fact into the top k, their
        long lists are only looked into, for the facts already found."""
        key, weight = self._postings.key, self._postings.weight
        limits = query.weights * self._postings.heaviest[query.terms]
        left, floor = np.argsort(limits).tolist(), 0.0
        scores, seen = np.zeros(span.stop, np.float32), []
        while left and limits[left].sum() >= floor:
            term = left.pop()
            facts = key[firsts[term] : ends[term]] & 0xFFFFFFFF
            np.add.at(scores, facts, weight[firsts[term] : ends[term]] * np.float32(query.weights[term]))
            if len(some := scores[facts[:_PRUNED_FROM]]) >= k:
                floor = max(floor, float(np.partition(some, -k)[-k]) - 1e-6)
            seen.append(facts)
        least = floor - limits[left].sum()
        if sum(map(len, seen)) > len(span) // 20:
            facts = np.flatnonzero(scores > max(least, 0))
        else:
            facts = np.unique(np.concatenate([np.empty(0, np.int64), *(own[scores[own] > least] for own in seen)]))
        sums = scores[facts]
        while left:
            term = left.pop()
            own, wanted = key[firsts[term] : ends[term]], query.terms[term] << 32 | facts
            if len(own):
                places = own.searchsorted(wanted).clip(max=len(own) - 1)
                sums += (own[places] == wanted) * weight[firsts[term] + places] * np.float32(query.weights[term])
            hopeful = sums + limits[left].sum() >= floor
            facts, sums = facts[hopeful], sums[hopeful]
        rest = np.setdiff1d(span[:k], facts) if len(facts) < k else facts[:0]
        return Ranking.best(np.concatenate([facts, rest]), np.concatenate([sums, np.zeros(len(rest))]), k)
