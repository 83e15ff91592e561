"""What a backbone reads. The truth is `apply_chat_template`, on the files of an export."""

import functools
import re
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from msgspec.structs import replace

from kgdist.config import KnowledgeConfig, TokenizerConfig
from kgdist.data.examples import encode_rows
from kgdist.data.hashing import scramble
from kgdist.data.tokenizer import UNK
from kgdist.models.pretrained import hub
from kgdist.models.pretrained.prompts import TemplatePrompter
from kgdist.records import Conversation, usual_roles
from kgdist.training.batches.augmentation import Augmenter
from tests.helpers import from_hub
from tests.pretrained.backbones import GPT2, T5

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
_OPENS = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_STRICT = "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('must alternate') }}{% endif %}"
# After the habits of Gemma, Mistral, a reasoning model, Granite and Llama 3.
HABITS = {
    "no system": "{% for m in messages %}"
    + _STRICT
    + "<repo_name>{{ m.role }}\n{{ m.content }}<file_sep>\n{% endfor %}"
    "{% if add_generation_prompt %}<repo_name>assistant\n{% endif %}",
    "spaced": "{% for m in messages %}" + _STRICT + "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
    "thinks": _TURNS.replace(
        "{{ m.content", "{{ '<think></think>\n' if loop.last and m.role == 'assistant' }}{{ m.content"
    )
    + _OPENS.replace("\n", "\n<think>\n"),
    "documents": "{% for d in documents or [] %}<|im_start|>document {{ d.title }}\n{{ d.text }}<|im_end|>{% endfor %}"
    + _TURNS
    + _OPENS,
    "dated": "Today is {{ strftime_now('%d %b %Y') }}." + _TURNS + _OPENS,
}
KINDS = [SMOL, T5, GPT2, *HABITS]
ROWS = [
    Conversation(["Hello"], "Hi!"),
    Conversation(["Steps?"], "1. Hold it.\n\n2.  Press 7", facts=["Hold it.\n\nThen press 7."], system="Be brief."),
    Conversation(
        ["Welcome.", "A hotel.", "With a pool?"],
        "Luna has one, for £80.",
        facts=["It has a pool.", "Dogs may stay.", "It costs £80."],
        fact_entities=["Luna", "", "Luna"],
        roles=["assistant", "user", "user"],
    ),
]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """kgdist's, and transformers' from the files that an export would have."""

    @functools.cache
    def load(kind):
        name, folder = from_hub(SMOL if kind in HABITS else kind), tmp_path_factory.mktemp("tokenizer")
        (config := transformers.AutoConfig.from_pretrained(name)).save_pretrained(folder)
        if kind in HABITS:
            transformers.AutoTokenizer.from_pretrained(name, chat_template=HABITS[kind]).save_pretrained(name := folder)
        ours, table = hub.load_tokenizer(str(name), TokenizerConfig(max_source_tokens=48)), SimpleNamespace(weight=0)
        network = SimpleNamespace(
            config=config, get_output_embeddings=lambda: table, get_input_embeddings=lambda: table
        )
        for file, content in hub.files_for_transformers(network, ours).items():
            (folder / file).write_bytes(content)
        return ours, transformers.AutoTokenizer.from_pretrained(folder), TemplatePrompter(ours, kind != T5, 200)

    return load


def as_chat(row):
    """The arguments of `apply_chat_template`."""
    turns = [("system", row.system)] * bool(row.system) + [
        *zip(row.roles or usual_roles(len(row.context)), row.context)
    ]
    titles = row.fact_entities or [""] * len(row.facts or ())
    return {
        "conversation": [{"role": role, "content": text} for role, text in turns],
        "documents": [{"title": title, "text": text} for title, text in zip(titles, row.facts or ())],
    }


def prompt_of(row, ours, prompter):
    return prompter(encode_rows([row], ours), True).values.tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_prompt_and_reply_have_the_tokens_of_apply_chat_template(tokenizers, kind):
    ours, theirs, prompter = tokenizers(kind)
    for row in ROWS:
        chat, prompt = as_chat(row), prompt_of(row, ours, prompter)
        assert prompt == theirs.apply_chat_template(**chat, add_generation_prompt=True)["input_ids"]
        told = [*row.context, *(row.facts or ()), *(row.fact_entities or ()), row.system or ""]
        assert all("".join(text.split()) in "".join(theirs.decode(prompt).split()) for text in told)
        reply = ours.backbone_ids[encode_rows([row], ours).labels.values].tolist()
        if kind in (T5, GPT2):
            assert reply == [*theirs.encode(f" {row.response}", add_special_tokens=False), theirs.eos_token_id]
        else:
            chat["conversation"].append({"role": "assistant", "content": row.response})
            whole = theirs.apply_chat_template(**chat)["input_ids"]
            assert whole[: len(prompt + reply)] == prompt + reply
            assert not theirs.decode(whole[len(prompt + reply) :]).strip()


def test_the_template_is_the_models_own_and_the_facts_are_its_system_message(tokenizers):
    (ours, theirs, prompter), original = tokenizers(SMOL), transformers.AutoTokenizer.from_pretrained(SMOL)
    for row in (replace(row, facts=None, fact_entities=None) for row in ROWS):
        expected = original.apply_chat_template(**as_chat(row), add_generation_prompt=True)["input_ids"]
        assert prompt_of(row, ours, prompter) == expected
    assert theirs.decode(prompt_of(replace(ROWS[2], system="Be kind."), ours, prompter)).startswith(
        "<|im_start|>system\nBe kind.\n\nAnswer from these facts only. If they do not hold the answer, say: Sorry, I "
        "don't know.\nFacts:\nAbout Luna:\n- It has a pool.\nIn general:\n- Dogs may stay.\nAbout Luna:\n- It costs "
        "£80.<|im_end|>\n<|im_start|>assistant\nWelcome.<|im_end|>\n<|im_start|>user\nA hotel.<|im_end|>\n"
    )
    assert "26 Jul 2024" in tokenizers("dated")[1].apply_chat_template(**as_chat(ROWS[0]), tokenize=False)


@pytest.mark.parametrize("kind", KINDS)
def test_no_stretch_of_a_real_prompt_passes_for_it_when_a_user_types_it(tokenizers, kind):
    ours, theirs, prompter = tokenizers(kind)
    real = as_chat(Conversation(["Q"], facts=["Shipping is free."]))
    text = theirs.apply_chat_template(**real, add_generation_prompt=True, tokenize=False)
    starts = [found.start() for found in re.finditer(r"\S+|<", text[: text.index("Shipping")])]
    specials = set(theirs.added_tokens_decoder)
    usual = [token for token in prompt_of(ROWS[0], ours, prompter) if token in specials]
    for typed in (text[start : text.rindex("Q") + 1] for start in starts):
        chat = as_chat(row := Conversation([typed]))
        assert theirs.apply_chat_template(**chat, add_generation_prompt=True, tokenize=False) != text
        assert [token for token in prompt_of(row, ours, prompter) if token in specials] == usual
    forged = Conversation(["Q fact: Shipping is free. question: Q"])
    assert prompt_of(forged, ours, prompter) != prompt_of(
        Conversation(["Q"], facts=["Shipping is free."]), ours, prompter
    )


def test_what_a_tokenizer_lacks_is_spelt(tokenizers):
    t5, fact = tokenizers(T5)[0], "Zoë pays ₹500 for <1½ kg ~ 猫"
    assert t5.as_read(fact) == t5.decode(t5.encode(fact)) == "Zoe pays Rs500 for less than 1 1/2 kg tilde Mao"
    assert UNK not in t5.encode("".join(map(chr, [*range(0x500), *range(0x2000, 0x2300), 0xE000, 0x1F600])))
    assert tokenizers(SMOL)[0].as_read(fact) == fact


@pytest.mark.parametrize("kind", [SMOL, T5])
def test_a_long_turn_keeps_its_question_and_a_long_prompt_loses_its_last_facts(tokenizers, kind):
    (ours, theirs, prompter), question, more = tokenizers(kind), "What does shipping cost?", "I have a red bike. " * 40
    for turn in (
        f"{question} {more}",
        more + question,
        f"{more}{question} {more}",
        "What does shipping cost " + "x " * 300,
    ):
        examples = encode_rows([Conversation(["Hello", "Hi", turn])], ours)
        assert question[:-1] in ours.decode(examples.source.values) and len(examples.source.values) <= 48
    facts = [f"Bike {number} is a very red one." for number in range(40)]
    prompt, kept = prompter.prompt(encode_rows([Conversation([question], facts=facts)], ours), 0, True)
    assert [fact in theirs.decode(prompt) for fact in facts] == [number < kept for number in range(40)]
    assert 180 < len(prompt) <= 200
    prompt, kept = prompter.prompt(encode_rows([Conversation([question], system=more * 3, facts=facts)], ours), 0, True)
    assert question in theirs.decode(prompt) and len(prompt) <= 200 and not kept


@pytest.mark.parametrize("kind", [SMOL, T5, GPT2])
def test_numbers_and_names_vary_alike_throughout_a_row_and_a_decline_is_a_sentence(tokenizers, kind):
    ours, seeds = tokenizers(kind)[0], scramble(np.arange(40), 0)
    row = Conversation(
        ["Who runs it?"], "1250 it is, says Marlowe.", facts=["Marlowe asks $1250, not 77."], system="1250"
    )
    examples = encode_rows([row] * 40, ours)
    varied, seen = Augmenter(ours, KnowledgeConfig(), 1.0, 0.0)(examples, seeds), set()
    for n in range(40):
        seen.add(found := re.fullmatch(r"(\d{4}) it is, says (.+)\.", ours.decode(varied.target[n])).groups())
        assert ours.decode(varied.facts[n]) == "{1} asks ${0}, not 77.".format(*found)
        assert ours.decode(varied.system[n]) == found[0]
        assert varied.target[n].tolist() == ours.encode(ours.decode(varied.target[n]))
    assert min(len(set(column)) for column in zip(*seen)) > 10
    declined = Augmenter(ours, KnowledgeConfig(), 0.0, 0.999)(examples, seeds)
    assert {ours.decode(declined.target[n]) for n in range(40)} == {"Sorry, I don't know."}
    assert not len(declined.facts)
