"""What the trainer, the scorer and the search ask of a model. None of them knows which family it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from kgdist.config import ModelConfig
from kgdist.data.examples import Examples
from kgdist.errors import KgdistError
from kgdist.models.batch import to_device


@dataclass(frozen=True)
class Prediction:
    """Of the next token of K hypotheses for each of B sources."""

    hidden: Tensor  # [B, K, D]: the output layer's input
    # For a model that is more than its output layer. It changes logits [B, K, words] and offsets [B, K], whose sums
    # are log-probabilities, in place; its third argument gives each token id's place among those words.
    revise: Callable[[Tensor, Tensor, Tensor], None] | None = None


class Decoder(Protocol):
    """The state of one search. It begins with one hypothesis for each source."""

    def step(self, tokens: Tensor) -> Prediction:
        """Each hypothesis reads its last token [B, K]."""

    def reorder(self, sources: Tensor, parents: Tensor) -> None:
        """Go on with `sources` [B'], a sorted subset, and for each with the hypotheses `parents` [B', K']."""


class Model(nn.Module, ABC):
    scoring_tokens: int  # how many source, fact and target tokens to score at once
    vary_share = decline_share = 0.0  # the family's defaults for those settings of `train`
    search: ClassVar[dict[str, float]] = {}  # its defaults for settings of `decode`, which an export keeps
    hypotheses_at_once = 12_800  # the most that a search on a CPU should hold
    longest_reply = 1 << 30  # in tokens
    fits_fp16 = True  # whether its activations stay within that type's range

    def __init__(self, config: ModelConfig, vocabulary: int, reads_facts: bool) -> None:
        super().__init__()
        self.config, self.vocabulary, self.reads_facts = config, vocabulary, reads_facts

    @abstractmethod
    def initialise(self, seed: int, target_counts: np.ndarray | None = None) -> None:
        """Give a new model its first weights. `target_counts` says how often each token is a target."""

    @abstractmethod
    def lay_out(self, examples: Examples, grounded: bool, share_prefixes: bool = False) -> Any:
        """The family's batch, on the host.

        `grounded` says whether the step reads facts; these examples may still have none. `share_prefixes` is a hint,
        for scoring only, that neighbouring sources begin alike.
        """

    @abstractmethod
    def forward(self, batch: Any) -> Tensor:
        """log P of each target and its EOS under teacher forcing, end to end."""

    @property
    @abstractmethod
    def output_layer(self) -> tuple[Tensor, Tensor]:
        """Its weight [vocabulary, D] and bias. If predictions are logits already, each token's column for a weight."""

    @abstractmethod
    def start_decoding(self, examples: Examples) -> Decoder: ...

    @abstractmethod
    def fact_weights(self, examples: Examples) -> list[list[float]]:
        """How much each example's target draws on each of its facts; nothing if the model reads none."""

    def for_search(self, dtype: torch.dtype) -> "Model":
        """What a search with products in `dtype` decodes with. It may hold a copy of the weights as they are now."""
        return self

    def scoring_order(self, examples: Examples) -> np.ndarray:
        """Neighbours in it are scored together."""
        return np.argsort(examples.target.lengths, kind="stable")

    def prompt_tokens(self, examples: Examples) -> int:
        """How many tokens it reads before it replies to these."""
        return len(examples.source.values) + (len(examples.facts.values) if self.reads_facts else 0)

    def facts_read(self, examples: Examples) -> list[int]:
        """How many of each example's facts it has room for."""
        return examples.fact_counts.tolist()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def width(self) -> int:
        return self.config.hidden_size

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def checkpoint_activations(self) -> None:
        """From now on, compute activations again in the backward pass, and do not keep them."""
        raise KgdistError("train.activation_checkpointing is for pretrained models; raise train.accumulation instead")

    def weights(self) -> dict[str, Tensor]:
        """What a checkpoint holds, by name: the model's own tensors, each once."""
        return self.state_dict()

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Some or all of `weights()`, in place."""
        own = self.weights()
        for name, value in weights.items():
            own[name].copy_(value)

    def exported_weights(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """What an export holds of a checkpoint's weights."""
        return weights

    def exported_files(self) -> dict[str, bytes]:
        """What other programs need beside the weights."""
        return {}

    def batch(self, examples: Examples, share_prefixes: bool = False) -> Any:
        """Examples on their own, not those of a step, on the model's device."""
        grounded = self.reads_facts and len(examples.facts) > 0
        return to_device(self.lay_out(examples, grounded, share_prefixes), self.device)
