"""The copying model. One dense table serves as all embeddings and as the output layer."""

import math

import numpy as np
import torch
from torch import Tensor

from kgdist.config import ModelConfig
from kgdist.data.examples import Examples
from kgdist.models.protocol import Prediction
from kgdist.models.recurrent.batch import Sample
from kgdist.models.recurrent.copying.attention import Copier, FactReader, Queries, TokenMemory
from kgdist.models.recurrent.copying.batch import CopyingBatch, lay_out
from kgdist.models.recurrent.copying.coverage import Coverage
from kgdist.models.recurrent.network import IMPOSSIBLE, DecoderStates, RecurrentModel, Rows


class CopyingDecoder:
    def __init__(self, model: "CopyingModel", initial: Tensor, memory: TokenMemory) -> None:
        self._model, self._memory, self._states = model, memory, DecoderStates(model.decoder, initial)
        self._coverage = Coverage.empty(memory.tokens)
        # For each memory token, the first one that is the same word.
        self._first_alike = (memory.tokens[:, :, None] == memory.tokens[:, None]).byte().argmax(2)

    def step(self, tokens: Tensor) -> Prediction:
        states = self._states.step(self._model.vectors(tokens.flatten()).unflatten(0, tokens.shape))
        self._coverage = self._coverage.after(self._memory.tokens, tokens)
        outputs = self._model.copier(states.flatten(0, 1), self._memory, self._coverage, Queries())
        hidden, pointer = (part.unflatten(0, tokens.shape) for part in outputs)

        def add_copying(logits: Tensor, offsets: Tensor, places: Tensor) -> None:
            by_token = pointer[..., 1:].exp()
            words, first = (
                part[:, None].expand_as(by_token) for part in (places[self._memory.tokens], self._first_alike)
            )
            by_word = torch.zeros_like(by_token).scatter_add_(2, first, by_token).gather(2, first)
            offsets += pointer[..., 0]
            logits.scatter_(2, words, torch.logaddexp(logits.gather(2, words), by_word.log() - offsets[..., None]))

        return Prediction(hidden, add_copying)

    def reorder(self, sources: Tensor, parents: Tensor) -> None:
        if len(sources) < len(self._first_alike):
            self._memory, self._first_alike = self._memory.select(sources), self._first_alike[sources]
        self._states.reorder(sources, parents)
        self._coverage = self._coverage.select(sources, parents)


class CopyingModel(RecurrentModel):
    scoring_tokens = 8_000  # attention grows with the product of the longest target and memory
    vary_share, decline_share = 0.5, 0.12

    def __init__(self, config: ModelConfig, vocabulary: int, reads_facts: bool) -> None:
        super().__init__(config, vocabulary, reads_facts)
        self.copier = Copier(config)
        self.facts_encoder = FactReader(config) if reads_facts else None

    @property
    def output_layer(self) -> tuple[Tensor, Tensor]:
        return self.target_table, self.output_bias

    def lay_out(
        self, examples: Examples, grounded: bool, share_prefixes: bool = False, sample: Sample | None = None
    ) -> CopyingBatch:
        return lay_out(examples, grounded, sample, self.vocabulary)

    def vectors(self, ids: Tensor) -> Tensor:
        """Scaled up, since a table that is also the output layer has short rows."""
        return self.target_table.index_select(0, ids) * math.sqrt(self.config.vector_size)

    def _encode(self, batch: CopyingBatch) -> tuple[Tensor, TokenMemory]:
        """The decoder's first state, and the tokens that it may copy."""
        words = self.vectors(batch.context.sequences.types)
        states, initial = self.encoder(words, batch.context.sequences)
        vectors = self.copier.token_vectors(self.copier.from_context(states), words, batch.context)
        memory = batch.memory
        if self.facts_encoder and batch.facts:
            real = batch.context.sequences.lengths.sum()
            memory = memory + (memory >= real) * (len(vectors) - real)  # the facts' tokens lie behind any filler
            words = self.vectors(batch.facts.sequences.types)
            facts = self.copier.token_vectors(self.facts_encoder(words, batch.facts), words, batch.facts)
            vectors = torch.cat([vectors, facts])
        return initial, self.copier.remember(vectors, memory, batch)

    def _decode(self, batch: CopyingBatch) -> tuple[Tensor, Tensor]:
        """For each target token, the output layer's input and the pointer."""
        initial, memory = self._encode(batch)
        states = self.dropout(self.decoder(self.vectors(batch.inputs.types), batch.inputs, initial)[0])
        coverage = Coverage.of_all_steps(memory.tokens, batch.inputs.types[batch.inputs.tokens[batch.steps]])
        cells = batch.owners * batch.steps.shape[1] + batch.places
        return self.copier(states, memory, coverage, Queries(batch.steps, cells))

    def forward(self, batch: CopyingBatch, rows: Rows | None = None) -> Tensor:
        """A target is generated, or copied from any memory token that is the same word."""
        hidden, pointer = self._decode(batch)
        weight = self.target_table.index_select(0, batch.candidates.ids) if batch.candidates else self.target_table
        generated = self.generated(hidden, weight, batch.targets, batch.candidates)
        copied = (batch.memory_tokens[batch.owners] != batch.targets[:, None]) * IMPOSSIBLE
        return (pointer + torch.cat([generated[:, None], copied], 1)).logsumexp(1)

    def start_decoding(self, examples: Examples) -> CopyingDecoder:
        return CopyingDecoder(self, *self._encode(self.batch(examples)))

    @torch.no_grad()
    def fact_weights(self, examples: Examples) -> list[list[float]]:
        """Each fact's share of what the target copies. Less than one token copied stays less than one."""
        batch = self.batch(examples)
        if not batch.facts:
            return [[] for _ in range(len(examples))]
        copied = self._decode(batch)[1][:, 1:].exp() * (batch.memory_tokens[batch.owners] == batch.targets[:, None])
        by_token = copied.new_zeros(batch.memory.shape).index_add_(0, batch.owners, copied).cpu().numpy()
        weights = []
        for number, own in enumerate(by_token):
            context_length, facts = examples.source.lengths[number] + 1, examples.fact_numbers[number]
            lengths = examples.facts.lengths[facts] + 1
            by_fact = np.bincount(np.arange(len(facts)).repeat(lengths), own[context_length:][: lengths.sum()])
            weights.append((by_fact / max(by_fact.sum(), 1.0)).tolist())
        return weights
