"""What an export says of itself. Reading it needs no torch."""

import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kgdist.config import (
    BY_WORDS,
    USUAL_MAX_LENGTH,
    Config,
    DecodeConfig,
    KnowledgeConfig,
    ModelConfig,
    TokenizerConfig,
)
from kgdist.data.dataset import MANIFEST, TOKENIZER, Dataset, Vocabulary, load_tokenizer
from kgdist.errors import KgdistError
from kgdist.files import verify
from kgdist.formats import Versioned, read_versioned
from kgdist.models.families import family_vocabulary, usual_check
from kgdist.records import NO_HABITS, Habits
from kgdist.settings import PRESETS, build_config, read_recipe

CARD = "config.json"
CARD_ASIDE = "kgdist.json"  # its name where config.json is another library's
WEIGHTS = "model.safetensors"
TOKENIZER_ASIDE = "kgdist-tokenizer.json"  # a backbone's, since other programs take tokenizer.model for SentencePiece's
UNTRAINED = "untrained"  # the variant of a backbone that is only prompted
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_UNTRAINED_WORDS = 100


class ModelCard(Versioned, kw_only=True):
    format: str = "kgdist-model"
    version: int = 4
    variant: str
    reads_facts: bool
    reverse: bool
    model: ModelConfig
    tokenizer: TokenizerConfig
    knowledge: KnowledgeConfig
    tokenizer_checksum: str
    length_bonus: float = 0.0  # the recipe's `decode.length_bonus`, which decoding then defaults to
    max_length: int = USUAL_MAX_LENGTH  # likewise; without one in the recipe, it follows the training responses
    search: dict[str, int | float] = {}  # noqa: RUF012 (further defaults for `decode`, from its family)
    data: str  # the fingerprint of what it was trained on
    ordinary_words: str = ""  # of that data, for the linker
    habits: Habits = NO_HABITS  # of that data, for a check by words

    @property
    def defaults(self) -> dict[str, Any]:
        """The settings that a search with this model starts from."""
        return {"decode": {"length_bonus": self.length_bonus} | self.search}

    def decoding(self, config: DecodeConfig) -> DecodeConfig:
        """With the model's own limit on length and its family's check, unless they are set."""
        checks, checker = usual_check(self.model)
        config = with_check(config, checks and self.reads_facts, checker, self.knowledge.language)
        return replace(config, max_length=config.max_length or max(self.max_length, config.min_length))


def with_check(config: DecodeConfig, checks: bool, checker: str, language: str) -> DecodeConfig:
    """These stand for what is not set. The usual cross-encoder reads only English."""
    checks = checks if config.check is None else config.check
    checker = config.checker or (checker if language.lower() == "english" else BY_WORDS)
    return replace(config, check=checks, checker=checker if checks else "")


def export_folder(path: str | Path) -> Path:
    """A run folder stands for its export."""
    for folder in (Path(path) / "model", Path(path)):
        if (folder / WEIGHTS).is_file() or (folder.name == "model" and (folder / CARD).is_file()):
            return folder
    raise KgdistError(f"{path} holds no exported model ({WEIGHTS} is missing); train one first, or check the path")


def is_untrained(path: str | Path) -> bool:
    """Whether it names a folder of transformers' own, or else can only be a model of the hub."""
    folder = Path(path)
    if not folder.exists():
        return bool(_HUB_NAME.fullmatch(str(path))) and not folder.parent.exists()
    is_ours = any((folder / name).exists() for name in (CARD_ASIDE, TOKENIZER_ASIDE))
    return not is_ours and (folder / CARD).is_file() and b'"model_type"' in (folder / CARD).read_bytes()


def untrained_card(name: str) -> ModelCard:
    return ModelCard(
        variant=UNTRAINED,
        reads_facts=True,
        reverse=False,
        model=ModelConfig(backbone=name),
        tokenizer=TokenizerConfig("backbone", max_source_tokens=512, max_fact_tokens=128),
        knowledge=build_config(read_recipe(PRESETS / "pretrained.toml")).knowledge,
        tokenizer_checksum="",
        max_length=_UNTRAINED_WORDS,
        search={"beam_size": 1, "contrast": 0.0},
        data="",
    )


def untrained_vocabulary(card: ModelCard, may_decline: bool = True) -> Vocabulary:
    decode = DecodeConfig() if may_decline else DecodeConfig(fallback="")
    vocabulary = family_vocabulary(Config(model=card.model, tokenizer=card.tokenizer, decode=decode))
    assert vocabulary
    return vocabulary


def read_card(path: str | Path) -> ModelCard:
    if is_untrained(path):
        return untrained_card(str(path))
    folder = export_folder(path)
    return read_versioned(folder / (CARD_ASIDE if (folder / CARD_ASIDE).exists() else CARD), ModelCard)


def read_vocabulary(path: str | Path) -> Vocabulary:
    """That of a run, an export or a prepared folder, or of the one that a tokenizer file lies in."""
    folder = Path(path).parent if Path(path).name in (TOKENIZER, TOKENIZER_ASIDE) else Path(path)
    if (folder / MANIFEST).is_file():
        return Vocabulary((dataset := Dataset(folder)).tokenizer, dataset.manifest.ordinary_words)
    if (card := read_card(folder)).variant == UNTRAINED:
        return untrained_vocabulary(card)
    if not (file := export_folder(folder) / TOKENIZER_ASIDE).exists():
        file = file.with_name(TOKENIZER)
    verify(file, card.tokenizer_checksum)
    return Vocabulary(load_tokenizer(file.read_bytes(), card.tokenizer), card.ordinary_words)
