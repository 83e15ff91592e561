"""A trained model on disk: weights, config and tokenizer. It loads without DeepSpeed and without pickle."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from kgdist import files
from kgdist.data.dataset import TOKENIZER
from kgdist.data.tokenizer import Tokenizer
from kgdist.errors import KgdistError
from kgdist.models.card import CARD, WEIGHTS, ModelCard, export_folder, read_card, read_tokenizer
from kgdist.models.families import build_model
from kgdist.models.protocol import Model
from kgdist.models.storage import load_tensors, save_tensors


@dataclass(frozen=True)
class Export:
    path: Path
    card: ModelCard
    model: Model
    tokenizer: Tokenizer
    fingerprint: str  # of the weights

    def require_direction(self, reverse: bool) -> "Export":
        if self.card.reverse != reverse:
            needed = "a reverse model (--variant reverse)" if reverse else "a model that writes responses"
            raise KgdistError(f"{self.path} is a {self.card.variant} model, but {needed} is needed here")
        return self


def save_export(folder: Path, card: ModelCard, tokenizer: Tokenizer, weights: Mapping[str, Tensor], step: int) -> None:
    """Within a run only the weights change, so replacing that one file replaces the export at a stroke."""
    if all((folder / name).is_file() for name in (CARD, TOKENIZER)):
        save_tensors(folder / WEIGHTS, weights, {"step": step})
        return
    files.discard(folder)
    with files.staged(folder) as scratch:
        files.write_json(scratch / CARD, card)
        files.write_bytes(scratch / TOKENIZER, tokenizer.model)
        save_tensors(scratch / WEIGHTS, weights, {"step": step})


def load_export(path: str | Path, device: torch.device | str = "cpu") -> Export:
    folder = export_folder(path)
    card, tokenizer = read_card(folder), read_tokenizer(folder)
    weights, _, fingerprint = load_tensors(folder / WEIGHTS)
    model = build_model(card.model, len(tokenizer), card.reads_facts)
    try:
        model.load_state_dict(weights, assign=True)
    except RuntimeError:
        raise KgdistError(f"{folder} is damaged: the weights do not fit {CARD}") from None
    return Export(Path(path), card, model.requires_grad_(False).eval().to(device), tokenizer, fingerprint)
