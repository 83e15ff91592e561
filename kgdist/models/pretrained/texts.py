"""Between kgdist's ids and a backbone's: the prompts that it reads, the replies that it writes, and its vocabulary."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from kgdist.config import ModelConfig
from kgdist.data.backbone_tokenizer import BackboneTokenizer
from kgdist.data.examples import Examples, Ragged
from kgdist.data.tokenizer import BOS, PAD, SEP, SPECIALS, UNK
from kgdist.models.pretrained import hub
from kgdist.models.pretrained.prompts import TemplatePrompter, WordPrompter
from kgdist.models.pretrained.weights import LoadedModel


class PromptedModel(LoadedModel):
    vary_share, decline_share = 0.25, 0.08
    search: ClassVar[dict[str, float]] = {"beam_size": 1, "contrast": 1.0}

    def __init__(self, config: ModelConfig, tokenizer: BackboneTokenizer, reads_facts: bool, network: Any) -> None:
        super().__init__(config, tokenizer, reads_facts, network)
        backbone = self.backbone
        self._tokenizer, self._ids = tokenizer, tokenizer.backbone_ids
        for_reply = min(2 * tokenizer.config.max_target_tokens, backbone.positions // 2) if backbone.is_causal else 0
        prompter = TemplatePrompter if tokenizer.is_verbatim else WordPrompter
        self._prompter = prompter(tokenizer, backbone.is_causal, backbone.positions - for_reply)
        self.longest_reply = (for_reply or backbone.positions) - 1

    def prompts(self, examples: Examples, grounded: bool) -> Ragged:
        """In the backbone's ids."""
        return self._prompter(examples, grounded)

    def replies(self, examples: Examples) -> tuple[Ragged, Ragged]:
        """In the backbone's ids: what it reads of each reply, and what it must predict, which is one token more."""
        read, predicted = examples.target, examples.labels
        return replace(read, values=self._ids[read.values]), replace(predicted, values=self._ids[predicted.values])

    def facts_read(self, examples: Examples) -> list[int]:
        return [self._prompter.prompt(examples, number, True)[1] for number in range(len(examples))]

    def prompt_tokens(self, examples: Examples) -> int:
        return len(self.prompts(examples, self.reads_facts).values)

    @property
    def backbone_ids(self) -> Tensor:
        """For each of kgdist's."""
        return torch.as_tensor(self._ids, device=self.device)

    @property
    def output_layer(self) -> tuple[Tensor, Tensor]:
        """By kgdist's ids. Each of the backbone's counts once, so the softmax is the backbone's."""
        ids, stored = self.backbone_ids, self._tokenizer.stored
        if self.backbone.gives_logits:
            weight, bias = ids, torch.zeros(len(ids), device=self.device)
        else:
            weight, bias = (part[ids] for part in self.backbone.output_layer)
        unknown = UNK if stored.unknown is None else SPECIALS + stored.unknown
        bias[[PAD, BOS, SEP, SPECIALS + stored.end, unknown]] = -torch.inf
        return weight, bias

    def exported_files(self) -> dict[str, bytes]:
        return hub.files_for_transformers(self.backbone.network, self._tokenizer)
