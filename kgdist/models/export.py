"""A trained model on disk: weights, config and tokenizer. It loads without DeepSpeed and without pickle."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from kgdist import files
from kgdist.data.dataset import TOKENIZER, Dataset
from kgdist.data.tokenizer import Tokenizer
from kgdist.errors import KgdistError
from kgdist.knowledge.pieces import cut_to_fit
from kgdist.models.card import CARD, CARD_ASIDE, WEIGHTS, ModelCard, export_folder, read_card, read_vocabulary
from kgdist.models.families import stored_model
from kgdist.models.protocol import Model
from kgdist.models.storage import load_tensors, save_tensors
from kgdist.progress import notice
from kgdist.records import Conversation


@dataclass(frozen=True)
class Export:
    path: Path
    card: ModelCard
    model: Model
    tokenizer: Tokenizer
    fingerprint: str  # of the weights

    def fitted(self, rows: Sequence[Conversation]) -> list[Conversation]:
        """Grounded rows, with any fact that this model could not read whole in pieces that it can."""
        fitted, fits = [], self.tokenizer.fits_fact
        for row in rows:
            if not all(map(fits, row.facts or ())):
                pieces = [cut_to_fit(fact, fits) for fact in row.facts or ()]
                owners = [name for name, own in zip(row.fact_entities or (), pieces) for _ in own]
                row = replace(row, facts=[piece for own in pieces for piece in own], fact_entities=owners or None)
            fitted.append(row)
        return fitted

    def note_other_data(self, dataset: Dataset) -> bool:
        """Say so, and return False, if the model was not trained on this data."""
        if not (own := self.card.data == dataset.manifest.fingerprint):
            notice(
                f"{self.path} was trained on other data than {dataset.location}; "
                "any of these held-out rows that were among its training rows make its figures look too good"
            )
        return own

    def require_direction(self, reverse: bool) -> "Export":
        if self.card.reverse != reverse:
            needed = "a reverse model (--variant reverse)" if reverse else "a model that writes responses"
            raise KgdistError(f"{self.path} is a {self.card.variant} model, but {needed} is needed here")
        return self


def save_export(
    folder: Path, card: ModelCard, tokenizer: Tokenizer, model: Model, weights: Mapping[str, Tensor], step: int
) -> None:
    """Within a run only the weights change, so replacing that one file replaces the export at a stroke."""
    others = model.exported_files() | {TOKENIZER: tokenizer.model}
    with contextlib.nullcontext(folder) if folder.exists() else files.staged(folder) as place:
        files.write_json(place / (CARD_ASIDE if CARD in others else CARD), card)
        for name, content in others.items():
            files.write_bytes(place / name, content)
        save_tensors(place / WEIGHTS, model.exported_weights(weights), {"step": step})


def load_export(path: str | Path, device: torch.device | str = "cpu") -> Export:
    folder = export_folder(path)
    card, tokenizer = read_card(folder), read_vocabulary(folder).tokenizer
    weights, _, fingerprint = load_tensors(folder / WEIGHTS)
    try:
        model = stored_model(card.model, tokenizer, card.reads_facts, folder, weights)
    except RuntimeError:
        raise KgdistError(f"{folder} is damaged: the weights do not fit {CARD}") from None
    return Export(Path(path), card, model.requires_grad_(False).eval().to(device), tokenizer, fingerprint)
