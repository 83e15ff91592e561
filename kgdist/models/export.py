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
from kgdist.data.examples import encode_rows
from kgdist.data.tokenizer import Tokenizer
from kgdist.errors import KgdistError
from kgdist.knowledge.pieces import cut_to_fit
from kgdist.models.card import (
    CARD,
    CARD_ASIDE,
    TOKENIZER_ASIDE,
    UNTRAINED,
    WEIGHTS,
    ModelCard,
    export_folder,
    is_untrained,
    read_card,
    read_vocabulary,
    untrained_card,
    untrained_vocabulary,
)
from kgdist.models.families import build_model, stored_model
from kgdist.models.protocol import Model
from kgdist.models.sharding import BackboneModel
from kgdist.models.storage import load_tensors, save_tensors
from kgdist.progress import notice
from kgdist.records import Conversation


def _with_first_facts(row: Conversation, count: int) -> Conversation:
    by_fact = {name: getattr(row, name) for name in ("facts", "fact_entities", "origins")}
    return replace(row, **{name: values[:count] for name, values in by_fact.items() if values})


@dataclass(frozen=True)
class Export:
    path: Path
    card: ModelCard
    model: Model
    tokenizer: Tokenizer
    fingerprint: str  # of the weights

    def fitted(self, rows: Sequence[Conversation]) -> list[Conversation]:
        """Grounded rows, with any fact that this model could not read whole in pieces that it can.

        Those that its prompt has no room for are left out.
        """
        fitted, fits = [], self.tokenizer.fits_fact
        for row in rows:
            if not all(map(fits, row.facts or ())):
                pieces = [cut_to_fit(fact, fits) for fact in row.facts or ()]
                owners = [name for name, own in zip(row.fact_entities or (), pieces) for _ in own]
                row = replace(
                    row, facts=[piece for own in pieces for piece in own], fact_entities=owners or None, origins=None
                )
            fitted.append(row)
        if self.tokenizer.config.type != "backbone" or not self.card.reads_facts:
            return fitted
        return list(map(_with_first_facts, fitted, self.model.facts_read(encode_rows(fitted, self.tokenizer))))

    def note_other_data(self, dataset: Dataset) -> bool:
        """Say so, and return False, if the model was trained on other data."""
        if not (own := self.card.variant == UNTRAINED or self.card.data == dataset.manifest.fingerprint):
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
    others = model.exported_files()
    others[TOKENIZER_ASIDE if others else TOKENIZER] = tokenizer.model
    with contextlib.nullcontext(folder) if folder.exists() else files.staged(folder) as place:
        files.write_json(place / (CARD_ASIDE if CARD in others else CARD), card)
        for name, content in others.items():
            files.write_bytes(place / name, content)
        if TOKENIZER not in others:  # a run of an earlier release has one there
            files.remove(place / TOKENIZER)
        save_tensors(place / WEIGHTS, model.exported_weights(weights), {"step": step})


def load_untrained(name: str, device: torch.device | str, may_decline: bool = True) -> Export:
    """A pretrained model as it is. Unless it `may_decline`, it is not told to keep to facts."""
    card = untrained_card(name)
    tokenizer = untrained_vocabulary(card, may_decline).tokenizer
    model = build_model(card.model, tokenizer, card.reads_facts)
    assert isinstance(model, BackboneModel)
    fingerprint = files.fingerprint([tokenizer.fingerprint, model.origin])
    return Export(Path(name), card, model.requires_grad_(False).eval().to(device), tokenizer, fingerprint)


def load_export(path: str | Path, device: torch.device | str = "cpu") -> Export:
    """Of a run or an export; or a pretrained model as it is, by its folder or its name on the hub."""
    if is_untrained(path):
        try:
            return load_untrained(str(path), device)
        except KgdistError as error:
            cause = str(error).removeprefix("model.backbone: ")
            raise KgdistError(
                f"{path} holds no exported model, so it was taken for a pretrained one: {cause}"
            ) from None
    folder = export_folder(path)
    card, tokenizer = read_card(folder), read_vocabulary(folder).tokenizer
    if card.model.judges:
        raise KgdistError(f"{path} is a checker, which writes no replies; pass it as --checker")
    weights, _, fingerprint = load_tensors(folder / WEIGHTS)
    try:
        model = stored_model(card.model, tokenizer, card.reads_facts, folder, weights)
    except RuntimeError:
        raise KgdistError(f"{folder} is damaged: the weights do not fit {CARD}") from None
    return Export(Path(path), card, model.requires_grad_(False).eval().to(device), tokenizer, fingerprint)
