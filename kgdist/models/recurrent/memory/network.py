"""The paper's figure 3: dialog encoder, facts encoder and decoder. Its four tables are trained by row."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from kgdist.config import ModelConfig
from kgdist.data.examples import Examples
from kgdist.data.tokenizer import BOS, EOS
from kgdist.models.batch import indices
from kgdist.models.protocol import Prediction
from kgdist.models.recurrent.batch import Candidates, Sample, Sequences
from kgdist.models.recurrent.memory.batch import Bags, MemoryBatch, PrefixTree
from kgdist.models.recurrent.memory.facts import FactsEncoder
from kgdist.models.recurrent.network import DecoderStates, RecurrentModel, Rows


class MemoryDecoder:
    def __init__(self, model: "MemoryModel", initial: Tensor) -> None:
        self._table, self._states = model.target_table, DecoderStates(model.decoder, initial)

    def step(self, tokens: Tensor) -> Prediction:
        return Prediction(self._states.step(embedding(tokens, self._table)))

    def reorder(self, sources: Tensor, parents: Tensor) -> None:
        self._states.reorder(sources, parents)


class MemoryModel(RecurrentModel):
    scoring_tokens = 32_000

    def __init__(self, config: ModelConfig, vocabulary: int, reads_facts: bool) -> None:
        super().__init__(config, vocabulary, reads_facts)
        self.source_table = nn.Parameter(torch.empty(vocabulary, config.vector_size))
        self.output_weight = nn.Parameter(torch.empty(vocabulary, config.hidden_size))
        state_size = config.layers * config.hidden_size
        self.facts_encoder = (
            FactsEncoder(vocabulary, state_size, config.combine, config.scale_attention) if reads_facts else None
        )

    @property
    def output_layer(self) -> tuple[Tensor, Tensor]:
        return self.output_weight, self.output_bias

    def lay_out(
        self, examples: Examples, grounded: bool, share_prefixes: bool = False, sample: Sample | None = None
    ) -> MemoryBatch:
        source, targets = examples.source.append(EOS), examples.labels.values
        return MemoryBatch(
            source=PrefixTree.of(source) if share_prefixes else Sequences.of(source, self.vocabulary),
            bags=Bags.of(examples, self.vocabulary) if grounded else None,
            inputs=Sequences.of(examples.target.prepend(BOS), self.vocabulary),
            targets=indices(targets),
            candidates=Candidates.of(sample, targets),
        )

    def table_rows(self, batch: MemoryBatch) -> Rows:
        rows = {"source_table": batch.source.types, "target_table": batch.inputs.types}
        if batch.bags:
            rows |= {"facts_encoder.A": batch.bags.types, "facts_encoder.C": batch.bags.types}
        return rows | ({"output_weight": batch.candidates.ids} if batch.candidates else {})

    def _gather(self, batch: MemoryBatch) -> Rows:
        return {name: self.get_parameter(name).index_select(0, ids) for name, ids in self.table_rows(batch).items()}

    def _read_tree(self, vectors: Tensor, tree: PrefixTree) -> Tensor:
        levels = [vectors.new_zeros(1, self.config.layers * self.config.hidden_size)]
        for inputs, parents in zip(vectors.split(tree.level_sizes), tree.parents.split(tree.level_sizes)):
            levels.append(self.encoder.step(inputs, levels[-1][parents]))
        return torch.cat(levels[1:])[tree.last]

    def _encode(self, batch: MemoryBatch, rows: Rows) -> tuple[Tensor, Tensor | None]:
        """The decoder's first state, and the memory network's weights."""
        if isinstance(batch.source, PrefixTree):
            u = self._read_tree(rows["source_table"], batch.source)
        else:
            _, u = self.encoder(rows["source_table"], batch.source)
        if self.facts_encoder and batch.bags:
            return self.facts_encoder(u, batch.bags, rows["facts_encoder.A"], rows["facts_encoder.C"])
        return u, None

    def forward(self, batch: MemoryBatch, rows: Rows | None = None) -> Tensor:
        rows = rows or self._gather(batch)
        initial, _ = self._encode(batch, rows)
        states, _ = self.decoder(rows["target_table"], batch.inputs, initial)
        weight = rows.get("output_weight", self.output_weight)
        return self.generated(self.dropout(states), weight, batch.targets, batch.candidates)

    def start_decoding(self, examples: Examples) -> MemoryDecoder:
        batch = self.batch(examples)
        return MemoryDecoder(self, self._encode(batch, self._gather(batch))[0])

    @torch.no_grad()
    def fact_weights(self, examples: Examples) -> list[list[float]]:
        """p of equation 3."""
        batch = self.batch(examples)
        p = self._encode(batch, self._gather(batch))[1]
        return [[] if p is None else p[row, :count].tolist() for row, count in enumerate(examples.fact_counts)]
