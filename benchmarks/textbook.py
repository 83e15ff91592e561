"""The paper's model written the obvious way: padded tensors, `nn.GRU`, `nn.Linear` and `cross_entropy`.

The tests take it as the truth for every tuned path, and the benchmarks as the baseline for grounded steps.
"""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

from kgdist.data.examples import Examples, Ragged, encode_rows
from kgdist.data.tokenizer import BOS, EOS, PAD, SPECIALS, Tokenizer
from kgdist.models.protocol import Model
from kgdist.records import Conversation


def _padded(sequences: Ragged, device: torch.device) -> Tensor:
    rows = torch.from_numpy(sequences.values.astype("int64")).split(sequences.lengths.tolist())
    return pad_sequence(list(rows), batch_first=True, padding_value=PAD).to(device)


class Textbook(nn.Module):
    def __init__(self, tuned: Model) -> None:
        """A copy of a tuned model's sizes and weights."""
        super().__init__()
        config, vocabulary = tuned.config, tuned.vocabulary
        size, hidden, layers = config.vector_size, config.hidden_size, config.layers
        self.source_table, self.target_table = nn.Embedding(vocabulary, size), nn.Embedding(vocabulary, size)
        self.encoder = nn.GRU(size, hidden, layers, batch_first=True)
        self.decoder = nn.GRU(size, hidden, layers, batch_first=True)
        self.output = nn.Linear(hidden, vocabulary)
        if tuned.reads_facts:
            self.A, self.C = nn.Embedding(vocabulary, layers * hidden), nn.Embedding(vocabulary, layers * hidden)
        self.projection = nn.Linear(2 * layers * hidden, layers * hidden) if config.combine == "concat" else None
        self.temperature = (layers * hidden) ** 0.5 if config.scale_attention else 1
        self.load_state_dict({self.name_of(name): value for name, value in tuned.state_dict().items()})

    @staticmethod
    def name_of(tuned: str) -> str:
        """This model's name for a parameter of the tuned one."""
        match tuned.removeprefix("facts_encoder.").split("."):
            case [stack, "layers", layer, name]:
                return f"{stack}.{name[:-1]}{layer}"
            case ["output_weight" | "output_bias" as name]:
                return name.replace("_", ".")
            case [table]:
                return f"{table}.weight"
            case parts:
                return ".".join(parts)

    def first_state(self, examples: Examples) -> Tensor:
        device, source = self.output.weight.device, examples.source.append(EOS)
        vectors = self.source_table(_padded(source, device))
        packed = pack_padded_sequence(vectors, source.lengths.tolist(), batch_first=True, enforce_sorted=False)
        state = self.encoder(packed)[1]
        if not len(examples.facts):
            return state
        u = state.transpose(0, 1).flatten(1)
        facts = _padded(examples.facts, device).split(examples.fact_counts.tolist())
        facts = pad_sequence(list(facts), batch_first=True, padding_value=PAD)  # [examples, facts, words]
        real = facts != PAD
        m, c = ((table(facts) * real[..., None]).sum(2) for table in (self.A, self.C))
        p = (m @ u[..., None].to(m.dtype) / self.temperature).masked_fill(~real.any(2, keepdim=True), -1e30).softmax(1)
        o = (p * c).sum(1)
        u = o + u if self.projection is None else self.projection(torch.cat([o, u], 1))
        return u.view(len(u), len(state), -1).transpose(0, 1).contiguous()

    def forward(self, examples: Examples) -> Tensor:
        """The mean loss of the target tokens."""
        inputs, targets = (
            _padded(part, self.output.weight.device)
            for part in (examples.target.prepend(BOS), examples.target.append(EOS))
        )
        logits = self.output(self.decoder(self.target_table(inputs), self.first_state(examples))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PAD)


@torch.inference_mode()
def beam_search(model: Textbook, examples: Examples, beam: int, words: int) -> tuple[Tensor, Tensor]:
    """Replies of a forced length, by `log_softmax` and a flat `topk`: scores [examples, beam] and tokens."""
    state = model.first_state(examples)  # [layers, hypotheses, hidden]
    scores = torch.zeros(len(examples), 1, device=state.device)
    tokens = torch.full((len(examples), 1), BOS, device=state.device)
    for step in range(words + 1):
        states, state = model.decoder(model.target_table(tokens[:, -1:]), state)
        log_probs = model.output(states).float().log_softmax(2).view(*scores.shape, -1)
        if step < words:
            log_probs[..., :SPECIALS] = -torch.inf
            size, sums = log_probs.shape[2], (scores[..., None] + log_probs).flatten(1)
            firsts = torch.arange(len(scores), device=state.device)[:, None] * scores.shape[1]
            scores, best = sums.topk(min(beam, sums.shape[1]))
            origins = (firsts + best // size).flatten()
            state, tokens = state[:, origins], torch.cat([tokens[origins], (best % size).view(-1, 1)], 1)
    scores, order = (scores + log_probs[..., EOS]).sort(descending=True)
    return scores, tokens[:, 1:].unflatten(0, scores.shape).take_along_dim(order[..., None], 1)


def search_with_text(
    model: Textbook, tokenizer: Tokenizer, rows: list[Conversation], beam: int, words: int, bf16: bool = False
) -> list:
    """All rows in one batch, and all text in one call; in bf16 if asked, and on a GPU."""
    device = model.output.weight.device.type
    with torch.autocast(device, torch.bfloat16, enabled=bf16 or device == "cuda"):
        scores, tokens = beam_search(model, encode_rows(rows, tokenizer), beam, words)
    return list(zip(tokenizer.decode_all(tokens.flatten(0, 1).tolist()), scores.flatten().tolist()))
