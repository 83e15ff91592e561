"""Facts with the retriever that the settings choose."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kgdist import text
from kgdist.config import KnowledgeConfig
from kgdist.knowledge.dense import DenseRetriever, Embeddings, encoder_of
from kgdist.knowledge.entries import Entries, wordings
from kgdist.knowledge.retrieval import Retriever
from kgdist.knowledge.sparse import Postings, SparseRetriever, Terms
from kgdist.knowledge.store import FactStore
from kgdist.knowledge.words import language_of


def _terms(config: KnowledgeConfig) -> Terms:
    return text.terms if config.retriever == "tfidf" else language_of(config.language).terms


def _sparse(postings: Postings, store: FactStore, config: KnowledgeConfig) -> SparseRetriever:
    return SparseRetriever(postings, _terms(config), len(store), widens=config.retriever == "lexical")


def require_retriever(config: KnowledgeConfig, device: str) -> None:
    """Find out early if a package, a model or a language is missing."""
    language_of(config.language)
    if config.retriever == "dense":
        encoder_of(config.encoder, device)


@dataclass(frozen=True)
class FactIndex:
    store: FactStore
    retriever: Retriever

    def __len__(self) -> int:
        return len(self.store)

    @functools.cached_property
    def entries(self) -> Entries:
        return Entries(self.store, self.retriever if isinstance(self.retriever, DenseRetriever) else None)

    @staticmethod
    def build(
        store: FactStore, config: KnowledgeConfig, fits: Callable[[str], bool] | None = None, device: str = "auto"
    ) -> "FactIndex":
        """`fits` says whether the model can read a fact whole. Others are indexed in pieces."""
        store = store.cut_to_fit(fits) if fits else store
        if config.retriever == "dense":
            questions = [question for _, question in wordings(store)]
            embeddings = Embeddings.build(store.texts(), len(store), questions, encoder_of(config.encoder, device))
            return FactIndex(store, DenseRetriever(embeddings, config.encoder, device))
        return FactIndex(store, _sparse(Postings.build(store.texts(), _terms(config)), store, config))

    def save(self, folder: Path) -> None:
        self.store.save(folder)
        self.retriever.save(folder)

    @staticmethod
    def load(folder: Path, config: KnowledgeConfig, device: str = "auto") -> "FactIndex":
        """With the settings that it was built with."""
        store = FactStore.load(folder)
        if config.retriever == "dense":
            return FactIndex(store, DenseRetriever(Embeddings.load(folder), config.encoder, device))
        return FactIndex(store, _sparse(Postings.read(folder), store, config))
