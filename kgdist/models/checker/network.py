"""A checker as the trainer sees it. An example's only target is its verdict."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from kgdist.config import ModelConfig
from kgdist.data.examples import Examples
from kgdist.data.tokenizer import EOS, SEP, Tokenizer
from kgdist.knowledge.cross_encoder import PairNetwork
from kgdist.models.batch import indices
from kgdist.models.checker.claims import Claim
from kgdist.models.protocol import Model


@dataclass(frozen=True)
class ClaimBatch:
    inputs: list[dict[str, Tensor]]  # in groups of like length
    places: Tensor  # [examples]: where each stands among those
    signs: Tensor  # [examples]: 1 if its claim holds, or else -1


class CheckerModel(Model):
    """An example's source is a question, SEP and perhaps a reply. Its ending is EOS if that claim holds."""

    scoring_tokens = 6_000
    fits_fp16 = False

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, len(tokenizer), reads_facts=True)
        self._tokenizer, self._pairs = tokenizer, PairNetwork("model.backbone", config.backbone, True, config.dropout)
        self.network = self._pairs.network
        self.network.get_input_embeddings().requires_grad_(False)  # most of its weights, and seldom in a batch
        self.train()

    def initialise(self, seed: int, target_counts: np.ndarray | None = None) -> None:
        """It has its backbone's weights."""

    def lay_out(self, examples: Examples, grounded: bool, share_prefixes: bool = False) -> ClaimBatch:
        decode, pairs = self._tokenizer.decode, []
        for number in range(len(examples)):
            facts = [decode(examples.facts[fact].tolist()) for fact in examples.fact_numbers[number]]
            pairs.append(Claim(facts, *map(decode, examples.source.parts(number, SEP))).pair)
        inputs, order = self._pairs.batches(pairs)
        return ClaimBatch(inputs, indices(np.argsort(order)), indices(np.where(examples.endings == EOS, 1, -1)))

    def forward(self, batch: ClaimBatch) -> Tensor:
        return nn.functional.logsigmoid(
            torch.cat(list(map(self._pairs.scores, batch.inputs)))[batch.places] * batch.signs
        )

    @property
    def width(self) -> int:
        return self.network.config.hidden_size

    def weights(self) -> dict[str, Tensor]:
        return self.network.state_dict()

    def exported_files(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            self._pairs.tokenizer.save_pretrained(folder)
            self.network.config.save_pretrained(folder)
            return {path.name: path.read_bytes() for path in sorted(Path(folder).glob("*.json"))}

    def fact_weights(self, examples: Examples) -> list[list[float]]:
        return [[] for _ in range(len(examples))]

    @property
    def output_layer(self) -> NoReturn:
        raise TypeError("a checker writes no replies")

    def start_decoding(self, examples: Examples) -> NoReturn:
        raise TypeError("a checker writes no replies")
