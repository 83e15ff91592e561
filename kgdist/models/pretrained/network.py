"""A backbone as one of kgdist's models: it reads the facts and the conversation as a prompt, and writes the reply."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgdist.config import ModelConfig
from kgdist.data.backbone_tokenizer import BackboneTokenizer
from kgdist.data.examples import Examples, Ragged
from kgdist.errors import KgdistError
from kgdist.models.batch import indices, to_device
from kgdist.models.pretrained.batch import PASS_COST, BucketedBatch, LengthBucket, by_length, in_buckets, padded
from kgdist.models.pretrained.decoders import BackboneDecoder, CacheReader, Reader, Rereader, StackReader, products_in
from kgdist.models.pretrained.packing import PackedBatch, pack
from kgdist.models.pretrained.stack import KINDS
from kgdist.models.pretrained.texts import PromptedModel
from kgdist.models.protocol import Decoder
from kgdist.models.scoring import score_examples

_CACHE_BYTES = 1 << 30  # of keys and values in a search, were each hypothesis of the usual length
_USUAL_PROMPT, _USUAL_REPLY = 256, 48  # tokens


class PretrainedModel(PromptedModel):
    scoring_tokens = 6_000

    def __init__(self, config: ModelConfig, tokenizer: BackboneTokenizer, reads_facts: bool, network: Any) -> None:
        super().__init__(config, tokenizer, reads_facts, network)
        sizes = network.config.get_text_config(decoder=True)
        cached = _USUAL_REPLY + (0 if self.backbone.shares_keys else _USUAL_PROMPT)
        self.hypotheses_at_once = _CACHE_BYTES // (cached * 8 * self.width * sizes.num_hidden_layers)
        self._search_dtype = torch.float32
        if not config.prompt_gradient and (self.backbone.stack is None or config.dropout):
            raise KgdistError(
                f"model.prompt_gradient=false needs model.dropout=0 and one of these architectures: "
                f"{', '.join(sorted(KINDS))}; {config.backbone} is {network.config.model_type}"
            )

    def _start_token(self) -> int:
        return self.backbone.network.config.decoder_start_token_id

    def scoring_order(self, examples: Examples) -> np.ndarray:
        """Replies to one prompt stay together, where they can share it."""
        return np.arange(len(examples)) if self.backbone.shares_keys else super().scoring_order(examples)

    def lay_out(self, examples: Examples, grounded: bool, share_prefixes: bool = False) -> PackedBatch | BucketedBatch:
        prompts, (replies, targets) = self.prompts(examples, grounded), self.replies(examples)
        if self.backbone.is_causal:
            in_turn = np.arange(2 * len(examples)).reshape(2, -1).T.flatten()
            read = Ragged(Ragged.join([prompts, replies]).take(in_turn).values, prompts.lengths + replies.lengths)
            prompts = prompts.take(np.empty(0, int))
        else:
            read = replies.prepend(self._start_token())
        if read.lengths.max() > self.backbone.positions:
            raise KgdistError(
                f"model.backbone reads {self.backbone.positions} tokens at most, and a response of "
                f"{replies.lengths.max()} takes it past that; shorten it, or lower tokenizer.max_target_tokens"
            )
        may_share = not self.config.dropout or torch.is_inference_mode_enabled()  # each row has its own dropout
        if self.backbone.stack and may_share:
            return PackedBatch(pack(read, targets.lengths), indices(targets.values))
        return in_buckets(prompts, read, targets, PASS_COST[self.device.type], may_share)

    def _encode(self, prompts: list[LengthBucket]) -> Tensor:
        """[cells, width]."""
        return torch.cat([self.backbone.encode(own.tokens, own.mask).flatten(0, 1) for own in prompts])

    def forward(self, batch: PackedBatch | BucketedBatch) -> Tensor:
        if isinstance(batch, BucketedBatch):
            return self.backbone.log_probs(self._bucket_outputs(batch), batch.labels)
        stack = self.backbone.stack
        assert stack is not None
        is_whole = self.config.prompt_gradient or not torch.is_grad_enabled()
        return self.backbone.log_probs((stack if is_whole else stack.with_fixed_heads)(batch.pack), batch.labels)

    def _bucket_outputs(self, batch: BucketedBatch) -> Tensor:
        """Padding on the right needs no mask in a decoder, since no real token looks ahead."""
        encoded, outputs = self._encode(batch.prompts) if batch.prompts else None, []
        for own in batch.inputs:
            if encoded is None:
                outputs.append(self.backbone(own.tokens)[0])
            else:
                places = batch.prompt_places[own.numbers]
                states = encoded.index_select(0, places.flatten()).unflatten(0, places.shape)
                outputs.append(self.backbone(own.tokens, batch.prompt_mask[own.numbers], states)[0])
        return torch.cat([part.flatten(0, 1) for part in outputs]).index_select(0, batch.places)

    def for_search(self, dtype: torch.dtype) -> "PretrainedModel":
        if dtype == torch.float32:
            return self
        twin = copy.copy(self)
        twin._modules, twin._search_dtype = {"backbone": self.backbone.with_products_in(dtype)}, dtype
        return twin

    def start_decoding(self, examples: Examples) -> Decoder:
        with products_in(self._search_dtype, self.device):
            return BackboneDecoder(self.backbone, self.backbone_ids, self._reader(examples), self._search_dtype)

    def _reader(self, examples: Examples) -> Reader:
        prompts, encoded = self.prompts(examples, self.reads_facts), None
        if self.backbone.stack:
            return StackReader(self.backbone.stack, to_device(pack(prompts, np.ones(len(prompts), int)), self.device))
        if not self.backbone.has_cache:
            return Rereader(self.backbone, *(part.to(self.device) for part in padded(prompts)))
        if self.backbone.is_causal:
            backwards = padded(Ragged(prompts.values[::-1], prompts.lengths[::-1]))
            first, mask = (part.flip(0, 1).to(self.device) for part in backwards)
        else:
            buckets, cells = by_length(prompts, PASS_COST[self.device.type])
            places, mask = (part.to(self.device) for part in padded(cells))
            encoded = self._encode(to_device(buckets, self.device))[places]
            first = torch.full_like(places[:, :1], self._start_token())
        return CacheReader(self.backbone, first, mask, encoded)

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
