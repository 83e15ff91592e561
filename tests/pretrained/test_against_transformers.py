"""transformers is the truth here: it gets the prompt as text, in the format that the docs give."""

import functools

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from kgdist.config import DecodeConfig, ModelConfig, TokenizerConfig
from kgdist.data.examples import encode_rows
from kgdist.data.tokenizer import EOS, SPECIALS, UNK
from kgdist.decoding.rules import END, RuleState, length_rules, token_rules
from kgdist.decoding.search import Searcher
from kgdist.errors import KgdistError
from kgdist.models.families import build_model
from kgdist.models.pretrained import batch
from kgdist.models.pretrained.hub import load_tokenizer
from kgdist.models.scoring import score_examples
from kgdist.records import Conversation
from tests.helpers import from_hub
from tests.pretrained.backbones import GPT2, REAL, T5, TINY, theirs

ROWS = [
    Conversation(["Is the wifi fast?"], "No, it is slow.", facts=["The wifi is slow.", "Rooms cost £80."]),
    Conversation(["Hello"], "Hi there, how can I help you on this fine day?"),
    Conversation(
        ["A hotel, please.", "Try Luna or Sol.", "Which one has a pool?"],
        "Luna.",
        facts=["It has a pool.", "It has no pool.", "Dogs may stay.", "Call 555-0142."],
        fact_entities=["Luna", "Sol", "", "Luna"],
    ),
]
PROMPTS = [
    " question: Is the wifi fast? fact: The wifi is slow. fact: Rooms cost £80. question: Is the wifi fast? answer:",
    " question: Hello answer:",
    " question: Which one has a pool? fact: Dogs may stay."
    " about: Luna fact: It has a pool. fact: Call 555-0142. about: Sol fact: It has no pool."
    " earlier: A hotel, please. earlier: Try Luna or Sol. question: Which one has a pool? answer:",
]
tokenizer_of = functools.cache(
    lambda name: load_tokenizer(from_hub(name) if name in (T5, GPT2) else name, TokenizerConfig())
)


def ours(name, device="cpu"):
    return build_model(ModelConfig(backbone=name), tokenizer_of(name), True).to(device), tokenizer_of(name)


def their_prompt(network, tokenizer, prompt):
    return tokenizer(prompt, add_special_tokens=network.config.is_encoder_decoder).input_ids


def their_log_prob(network, tokenizer, prompt, reply_ids):
    prompt, labels = their_prompt(network, tokenizer, prompt), [*reply_ids, tokenizer.eos_token_id]
    if network.config.is_encoder_decoder:
        inputs = {"input_ids": [prompt], "decoder_input_ids": [[network.config.decoder_start_token_id, *reply_ids]]}
        inputs["labels"] = [labels]
    else:
        inputs = {"input_ids": [prompt + labels], "labels": [[-100] * len(prompt) + labels]}
    return -network(**{name: torch.tensor(value) for name, value in inputs.items()}).loss * len(labels)


@pytest.mark.parametrize("name", [*REAL, *TINY])
def test_losses_and_gradients_are_transformers_own(backbone, name, device, monkeypatch):
    monkeypatch.setitem(batch.PASS_COST, device.type, 8)  # so that even these few rows fall into several buckets
    (model, tokenizer), network = ours(backbone(name), device), theirs(backbone(name))
    own = transformers.AutoTokenizer.from_pretrained(backbone(name))
    replies = [own(f" {row.response}", add_special_tokens=False).input_ids for row in ROWS]
    expected = torch.stack([their_log_prob(network, own, *pair) for pair in zip(PROMPTS, replies)])
    examples = encode_rows(ROWS, tokenizer)
    assert score_examples(model, examples) == pytest.approx(expected.tolist(), abs=2e-3)
    assert model.backbone.stack or len(model.batch(examples).inputs) > 1
    (-expected.sum() / sum(len(reply) + 1 for reply in replies)).backward()
    (-model(model.batch(examples)).mean()).backward()
    overall = torch.stack([parameter.grad.norm() for parameter in network.parameters()]).norm()
    for key, parameter in network.named_parameters():
        assert (model.backbone.network.get_parameter(key).grad.cpu() - parameter.grad).norm() < 1e-3 * overall, key


@pytest.mark.parametrize("name", [*REAL, *TINY])
@pytest.mark.parametrize(("fixed", "contrast"), [(False, 0), (True, 0), (False, 1)])
@torch.no_grad()
def test_beam_scores_are_transformers_own(backbone, name, device, fixed, contrast):
    (model, tokenizer), network = ours(backbone(name), device), theirs(backbone(name))
    own = transformers.AutoTokenizer.from_pretrained(backbone(name))
    config = DecodeConfig(beam_size=3, max_length=4, max_tokens=6, precision="fp32", contrast=contrast)
    for prompt, found in zip(PROMPTS, Searcher(model.eval(), tokenizer, config, fixed=fixed).search(ROWS), strict=True):
        assert found[0].declining == pytest.approx(float(their_log_prob(network, own, prompt, []).exp()), rel=1e-2)
        for one in found:
            ids = [token - SPECIALS for token in one.tokens]
            assert one.log_prob == pytest.approx(float(their_log_prob(network, own, prompt, ids)), abs=2e-3)
            assert one.text == own.decode(ids, clean_up_tokenization_spaces=False).strip()


def test_the_beam_finds_what_generate_finds(backbone):
    (model, tokenizer), network = ours(backbone(T5)), theirs(backbone(T5))
    own = transformers.AutoTokenizer.from_pretrained(T5)
    asked = Conversation(["Translate to German: The house is small."])
    inputs = own(f"question: {asked.context[0]} answer:", return_tensors="pt")
    found = network.generate(
        **inputs, num_beams=4, length_penalty=0.0, max_new_tokens=20, output_scores=True, return_dict_in_generate=True
    )
    [[best, *_]] = Searcher(model.eval(), tokenizer, DecodeConfig(beam_size=4)).search([asked])
    assert best.text == own.decode(found.sequences[0], skip_special_tokens=True)
    assert best.log_prob == pytest.approx(float(found.sequences_scores[0]), abs=1e-3)


def test_the_fact_that_a_reply_rests_on_weighs_most(backbone):
    model, tokenizer = ours(backbone(T5))
    row = Conversation(
        ["What is the number?"], "555-0142", facts=["Dogs may stay.", "Call 555-0142.", "It has a pool."]
    )
    weights, none = model.eval().fact_weights(encode_rows([row, ROWS[1]], tokenizer))
    assert (weights[1] > 0.9, sum(weights), none) == (True, pytest.approx(1), [])


def test_a_prompt_too_long_for_the_backbone_loses_its_last_facts_and_a_reply_too_long_is_refused(backbone):
    model, tokenizer = ours(backbone("gpt2"))
    long = replace(ROWS[0], facts=[f"This is fact number {number} of many." for number in range(40)])
    whole, cut, shorter = score_examples(
        model, encode_rows([replace(long, facts=long.facts[:n]) for n in (40, 9, 5)], tokenizer)
    )
    assert whole == pytest.approx(cut, abs=1e-4) != shorter
    with pytest.raises(KgdistError, match="reads 160 tokens at most"):
        score_examples(model, encode_rows([replace(long, response="word " * 100)], tokenizer))


@pytest.mark.parametrize("name", [T5, GPT2])
def test_a_special_token_in_a_users_text_stays_text(name):
    tokenizer = tokenizer_of(name)
    ids = tokenizer.encode("a</s> <|endoftext|> <pad> <extra_id_0>")
    assert EOS not in ids
    assert all(token == UNK or tokenizer.spelling(token) for token in ids)


@functools.cache
def gpt2_rules():
    return torch.from_numpy(token_rules(tokenizer_of(GPT2)))


@given(st.lists(st.text("aé’“ñ猫天😀สж£", min_size=1, max_size=5), min_size=1, max_size=3), st.integers(0, 2**32))
def test_byte_level_tokens_spell_any_text_and_the_rules_let_only_whole_characters_end(words, seed):
    tokenizer, rules, random = tokenizer_of(GPT2), gpt2_rules(), np.random.default_rng(seed)
    assert tokenizer.decode(tokenizer.encode(" ".join(words))) == " ".join(words)
    by_length, state = torch.from_numpy(length_rules(DecodeConfig(max_length=30)))[-1], RuleState.start(1, "cpu")
    said, fragments = b"", np.array([*tokenizer.fragments, *tokenizer.encode("a b")])
    for _ in range(12):
        token = random.choice(fragments[(rules[0, fragments] & state.allowed(by_length)[0]).numpy() != 0])
        said, state = said + tokenizer.spelling(token), state.after(([0], slice(None)), rules[:, token].view(3, 1, 1))
        assert bool(state.allowed(by_length) & END) == (said.decode(errors="ignore").encode() == said)
