"""A backbone as one of kgdist's models: it reads the facts and the conversation as a prompt, and writes the reply."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from kgdist.config import ModelConfig
from kgdist.data.backbone_tokenizer import BackboneTokenizer
from kgdist.data.examples import Examples, Ragged
from kgdist.data.tokenizer import BOS, EOS, PAD, SEP, SPECIALS, UNK, Tokenizer
from kgdist.errors import KgdistError
from kgdist.kernels.loss import target_log_probs
from kgdist.models.batch import indices, to_device
from kgdist.models.pretrained import hub, lora
from kgdist.models.pretrained.backbone import Backbone
from kgdist.models.pretrained.batch import PASS_COST, LengthBucket, PretrainedBatch, by_length, padded
from kgdist.models.pretrained.decoders import BackboneDecoder
from kgdist.models.pretrained.prompts import Prompter
from kgdist.models.protocol import Model
from kgdist.models.scoring import score_examples

_CACHE_BYTES = 1 << 30  # of keys and values in a search, were each hypothesis of the usual length
_USUAL_PROMPT, _USUAL_REPLY = 256, 48  # tokens


class PretrainedModel(Model):
    scoring_tokens = 6_000
    vary_share, decline_share = 0.25, 0.08
    search: ClassVar[dict[str, float]] = {"beam_size": 1, "contrast": 1.0}
    fits_fp16 = False

    def __init__(self, config: ModelConfig, tokenizer: BackboneTokenizer, reads_facts: bool, network: Any) -> None:
        super().__init__(config, len(tokenizer), reads_facts)
        self.backbone = backbone = Backbone(network)
        self._tokenizer, self._ids = tokenizer, tokenizer.backbone_ids
        for_reply = min(2 * tokenizer.config.max_target_tokens, backbone.positions // 2) if backbone.is_causal else 0
        self._prompter = Prompter(tokenizer, backbone.is_causal, backbone.positions - for_reply)
        self.longest_reply = (for_reply or backbone.positions) - 1
        sizes = network.config.get_text_config(decoder=True)
        cached = _USUAL_REPLY + (0 if backbone.shares_keys else _USUAL_PROMPT)
        self.hypotheses_at_once = _CACHE_BYTES // (cached * 8 * self.width * sizes.num_hidden_layers)

    @classmethod
    def new(cls, config: ModelConfig, tokenizer: Tokenizer, reads_facts: bool) -> "PretrainedModel":
        name = config.backbone
        if not (
            isinstance(tokenizer, BackboneTokenizer)
            and tokenizer.has_ids_of(hub.load_tokenizer(name, tokenizer.config))
        ):
            raise KgdistError(
                f"the data was not prepared with the tokenizer of {name}; "
                f"give `prepare` --config pretrained --set model.backbone={name}"
            )
        return cls(config, tokenizer, reads_facts, hub.load_network(name, config.dropout)).train()

    @classmethod
    def stored(
        cls, config: ModelConfig, tokenizer: Tokenizer, reads_facts: bool, folder: Path, weights: dict[str, Tensor]
    ) -> "PretrainedModel":
        """From an export alone: neither the hub nor the backbone's folder is asked."""
        assert isinstance(tokenizer, BackboneTokenizer)
        return cls(config, tokenizer, reads_facts, hub.load_network(folder, weights=weights))

    def initialise(self, seed: int, target_counts: np.ndarray | None = None) -> None:
        if self.config.lora_rank:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(seed)
                lora.add_adapters(self.backbone.network, self.config.lora_rank)

    @property
    def width(self) -> int:
        return self.backbone.output_layer[0].shape[1]

    def checkpoint_activations(self) -> None:
        if not self.backbone.network.supports_gradient_checkpointing:
            raise KgdistError(f"train.activation_checkpointing: transformers has none for {self.config.backbone}")
        self.backbone.network.gradient_checkpointing_enable({"use_reentrant": False})

    def weights(self) -> dict[str, Tensor]:
        """Under transformers' names. Of tied weights, only the first."""
        network = self.backbone.network
        distinct = dict(network.named_parameters()) | dict(network.named_buffers())
        return {lora.plain_name(name): value for name, value in network.state_dict().items() if name in distinct}

    def exported_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return lora.merged(self.backbone.network, weights)

    def exported_files(self) -> dict[str, bytes]:
        return hub.files_for_transformers(self.backbone.network, self._tokenizer)

    def _start_token(self) -> int:
        return self.backbone.network.config.decoder_start_token_id

    def lay_out(self, examples: Examples, grounded: bool, share_prefixes: bool = False) -> PretrainedBatch:
        prompts, cost = self._prompter(examples, grounded), PASS_COST[self.device.type]
        replies = replace(examples.target, values=self._ids[examples.target.values])
        targets = examples.target.append(EOS)
        if self.backbone.is_causal:
            in_turn = np.arange(2 * len(examples)).reshape(2, -1).T.flatten()
            read = Ragged(Ragged.join([prompts, replies]).take(in_turn).values, prompts.lengths + replies.lengths)
            encoded, prompt_places = list[LengthBucket](), prompts.take(np.empty(0, int))
        else:
            read = replies.prepend(self._start_token())
            encoded, prompt_places = by_length(prompts, cost)
        if read.lengths.max() > self.backbone.positions:
            raise KgdistError(
                f"model.backbone reads {self.backbone.positions} tokens at most, and a response of "
                f"{replies.lengths.max()} takes it past that; shorten it, or lower tokenizer.max_target_tokens"
            )
        inputs, cells = by_length(read, cost)
        places, mask = padded(prompt_places)
        return PretrainedBatch(
            prompts=encoded,
            prompt_places=places,
            prompt_mask=mask,
            inputs=inputs,
            places=indices(cells.tails(targets.lengths).values),
            labels=indices(self._ids[targets.values]),
        )

    def _encode(self, prompts: list[LengthBucket]) -> Tensor:
        """[cells, width]."""
        return torch.cat([self.backbone.encode(own.tokens, own.mask).flatten(0, 1) for own in prompts])

    def forward(self, batch: PretrainedBatch) -> Tensor:
        """Padding on the right needs no mask in a decoder, since no real token looks ahead."""
        encoded, outputs = self._encode(batch.prompts) if batch.prompts else None, []
        for own in batch.inputs:
            if encoded is None:
                outputs.append(self.backbone(own.tokens)[0])
            else:
                places = batch.prompt_places[own.numbers]
                states = encoded.index_select(0, places.flatten()).unflatten(0, places.shape)
                outputs.append(self.backbone(own.tokens, batch.prompt_mask[own.numbers], states)[0])
        predicting = torch.cat([part.flatten(0, 1) for part in outputs]).index_select(0, batch.places)
        if self.backbone.gives_logits:
            return -cross_entropy(predicting.float(), batch.labels, reduction="none")
        return target_log_probs(predicting, *self.backbone.output_layer, batch.labels)

    @property
    def output_layer(self) -> tuple[Tensor, Tensor]:
        """By kgdist's ids. Each of the backbone's counts once, so the softmax is the backbone's."""
        ids, stored = torch.as_tensor(self._ids, device=self.device), self._tokenizer.stored
        if self.backbone.gives_logits:
            weight, bias = ids, torch.zeros(len(ids), device=self.device)
        else:
            weight, bias = (part[ids] for part in self.backbone.output_layer)
        unknown = UNK if stored.unknown is None else SPECIALS + stored.unknown
        bias[[PAD, BOS, SEP, SPECIALS + stored.end, unknown]] = -torch.inf
        return weight, bias

    def prompt_tokens(self, examples: Examples) -> int:
        return len(self._prompter(examples, self.reads_facts).values)

    def start_decoding(self, examples: Examples) -> BackboneDecoder:
        prompts, encoded = self._prompter(examples, self.reads_facts), None
        if self.backbone.is_causal:
            backwards = padded(Ragged(prompts.values[::-1], prompts.lengths[::-1]))
            first, mask = (part.flip(0, 1).to(self.device) for part in backwards)
        else:
            buckets, cells = by_length(prompts, PASS_COST[self.device.type])
            places, mask = (part.to(self.device) for part in padded(cells))
            encoded = self._encode(to_device(buckets, self.device))[places]
            first = torch.full_like(places[:, :1], self._start_token())
        return BackboneDecoder(self.backbone, torch.as_tensor(self._ids, device=self.device), first, mask, encoded)

    def fact_weights(self, examples: Examples) -> list[list[float]]:
        """How much less likely the target is without each fact: in nats, or as shares if those exceed one in all."""
        weights: list[list[float]] = []
        for number, facts in enumerate(map(examples.fact_numbers.__getitem__, range(len(examples)))):
            if not (self.reads_facts and len(facts)):
                weights.append([])
                continue
            kept = ~np.eye(len(facts) + 1, len(facts), -1, bool)  # all of them, and then all but each
            copies = examples.take(np.full(len(kept), number))
            copies = replace(copies, facts=copies.facts.take(np.flatnonzero(kept)), fact_counts=kept.sum(1))
            whole, *without = score_examples(self, copies)
            losses = (whole - np.array(without)).clip(min=0)
            weights.append((losses / max(losses.sum(), 1.0)).tolist())
        return weights
