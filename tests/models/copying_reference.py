"""The copying model as docs/model.md tells it: one example and one step at a time, with none of kgdist's code."""

import math

import torch
from torch.nn import functional as F

from kgdist.data.tokenizer import BOS, EOS, SEP


class CopyingReference:
    def __init__(self, model):
        self.config = model.config
        self.weights = {name: value.detach().clone().requires_grad_() for name, value in model.named_parameters()}
        self.table = self.weights["target_table"]
        self.scale = math.sqrt(self.table.shape[1])

    def linear(self, name, x):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name, x):
        return F.layer_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def gru(self, name, tokens, states):
        """The top layer's state after each token, and every layer's last."""
        states, tops = list(states), []
        for token in tokens:
            x = self.table[token] * self.scale
            for n, h in enumerate(states):
                w = {part: self.weights[f"{name}.layers.{n}.{part}_l0"] for part in PARTS}
                x_r, x_z, x_n = F.linear(x, w["weight_ih"], w["bias_ih"]).chunk(3)
                h_r, h_z, h_n = F.linear(h, w["weight_hh"], w["bias_hh"]).chunk(3)
                z = torch.sigmoid(x_z + h_z)
                x = states[n] = (1 - z) * torch.tanh(x_n + torch.sigmoid(x_r + h_r) * h_n) + z * h
            tops.append(x)
        return tops, states

    def memory(self, source, facts):
        zero, context, facts = torch.zeros(self.config.hidden_size), [*source, EOS], [[*fact, EOS] for fact in facts]
        tops, last = self.gru("encoder", context, [zero] * self.config.layers)
        turns = [context[place + 1 :].count(SEP) for place in range(len(context))]
        asked = {token for token, turn in zip(context, turns) if turn == 0}
        entries = [
            (token, self.linear("copier.from_context", top), 2 * min(turn, 5) + any(token in fact for fact in facts))
            for token, top, turn in zip(context, tops, turns)
        ]
        for rank, fact in enumerate(facts):
            tops = self.gru("facts_encoder.gru", fact, [zero])[0]
            for token, top in zip(fact, tops):
                read = self.linear("facts_encoder.so_far", top) + self.linear("facts_encoder.whole", tops[-1])
                entries.append((token, read, 2 * (6 + min(rank, 9)) + (token in asked)))
        roles = self.weights["copier.roles"]
        vectors = [read + (self.table[token] + roles[role]) * self.scale / 2 for token, read, role in entries]
        vectors = self.norm("copier.memory_norm", torch.stack(vectors))
        last_turn = vectors[[place for place, turn in enumerate(turns) if turn == 0]]
        question = self.linear("copier.from_question", self.linear("copier.question.0", last_turn).relu().amax(0))
        return [token for token, _, _ in entries], vectors, question, last

    def cues(self, tokens, said):
        def run(place, steps):
            """How many tokens before a place, 16 at most, are the last ones of the first so many said."""
            longest = min(16, place, steps)
            return max(n for n in range(longest + 1) if tokens[place - n : place] == said[steps - n : steps])

        places, steps = range(len(tokens)), range(1, len(said) + 1)
        covered = [any(run(place + 1, step) > 1 for step in steps) for place in places]
        runs = [run(place, len(said)) for place in places]
        cues = [[min(own, 3) for own in runs], covered]
        if self.config.long_runs:
            cues += [[min(own, cap) * (own == max(runs)) for own in runs] for cap in (1, 3)]
        return torch.tensor(cues, dtype=torch.float32)

    def scores(self, name, x, vectors, cues):
        queries = self.linear(f"{name}.query", x).view(-1, len(x) + len(cues))
        return queries[:, : len(x)] @ vectors.T / self.scale + queries[:, len(x) :] @ cues

    def log_probs(self, source, facts, target):
        tokens, vectors, question, states = self.memory(source, facts)
        said, results = [BOS, *target], []
        for step, (top, wanted) in enumerate(zip(self.gru("decoder", said, states)[0], [*target, EOS]), 1):
            cues = self.cues(tokens, said[:step])
            x = self.norm("copier.query_norm", self.linear("copier.from_decoder", top) + question)
            for hop in (f"copier.hops.{n}" for n in range(self.config.hops)):
                read = self.scores(f"{hop}.scorer", x, vectors, cues).softmax(1) @ vectors
                mixed = self.linear(f"{hop}.mix.2", F.gelu(self.linear(f"{hop}.mix.0", torch.cat([x, *read]))))
                x = self.norm(f"{hop}.norm", x + mixed)
            ways = torch.cat([self.linear("copier.sentinel", x), *self.scores("copier.pointer", x, vectors, cues)])
            generate, *copy = ways.softmax(0)
            generated = F.linear(x, self.table, self.weights["output_bias"]).softmax(0)[wanted]
            results.append(generate * generated + sum(p for p, token in zip(copy, tokens) if token == wanted))
        return torch.stack(results).log()

    def loss(self, examples):
        facts = ([examples.facts[n].tolist() for n in examples.fact_numbers[row]] for row in range(len(examples)))
        rows = ((examples.source[n].tolist(), own, examples.target[n].tolist()) for n, own in enumerate(facts))
        return -torch.cat([self.log_probs(*row) for row in rows]).mean()


PARTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
