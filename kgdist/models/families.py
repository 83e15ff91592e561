"""The one place that knows every family."""

from kgdist.config import ModelConfig
from kgdist.models.copying.network import CopyingModel
from kgdist.models.memory.network import MemoryModel
from kgdist.models.protocol import Model

PAPERS = "memory"


def build_model(config: ModelConfig, vocabulary: int, reads_facts: bool) -> Model:
    """Its weights are not set yet: initialise or load them."""
    return (CopyingModel if config.copy else MemoryModel)(config, vocabulary, reads_facts)


def family_name(config: ModelConfig) -> str:
    return "copying" if config.copy else PAPERS
