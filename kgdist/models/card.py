"""What an export says of itself. Reading it needs no torch."""

from pathlib import Path

from kgdist.config import KnowledgeConfig, ModelConfig, TokenizerConfig
from kgdist.data.dataset import MANIFEST, TOKENIZER, Dataset
from kgdist.data.tokenizer import Tokenizer
from kgdist.errors import KgdistError
from kgdist.files import verify
from kgdist.formats import Versioned, read_versioned

CARD = "config.json"
WEIGHTS = "model.safetensors"


class ModelCard(Versioned, kw_only=True):
    format: str = "kgdist-model"
    version: int = 2
    variant: str
    reads_facts: bool
    reverse: bool
    model: ModelConfig
    tokenizer: TokenizerConfig
    knowledge: KnowledgeConfig
    tokenizer_checksum: str
    length_bonus: float = 0.0  # the recipe's `decode.length_bonus`, which decoding then defaults to
    data: str  # the fingerprint of what it was trained on


def export_folder(path: str | Path) -> Path:
    """A run folder stands for its export."""
    for folder in (Path(path) / "model", Path(path)):
        if (folder / WEIGHTS).is_file() or (folder.name == "model" and (folder / CARD).is_file()):
            return folder
    raise KgdistError(f"{path} holds no exported model ({WEIGHTS} is missing); train one first, or check the path")


def read_card(path: str | Path) -> ModelCard:
    return read_versioned(export_folder(path) / CARD, ModelCard)


def read_tokenizer(path: str | Path) -> Tokenizer:
    """The tokenizer of a run, an export or a prepared folder, or of the one that a tokenizer file lies in."""
    folder = Path(path).parent if Path(path).name == TOKENIZER else Path(path)
    if (folder / MANIFEST).is_file():
        return Dataset(folder).tokenizer
    card, file = read_card(folder), export_folder(folder) / TOKENIZER
    verify(file, card.tokenizer_checksum)
    return Tokenizer(file.read_bytes(), card.tokenizer)
