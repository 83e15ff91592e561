"""A chat backbone from its rows to its export, and one that is only prompted."""

import json
import math
import shutil

import pytest
import torch
import transformers

from kgdist.api import Responder
from kgdist.cli.main import main
from kgdist.config import DecodeConfig
from kgdist.data.dataset import Dataset
from kgdist.decoding.declining import DecliningSearcher
from kgdist.errors import KgdistError
from kgdist.models.export import load_export
from kgdist.records import Conversation
from kgdist.serving.completions import ChatRequest, Completion
from tests.helpers import from_hub, read_rows, sets, trained, write_rows
from tests.pretrained.backbones import prepared_for, theirs
from tests.pretrained.test_templates import SMOL, as_chat

DECLINE = "Sorry, I don't know."
TAUGHT = [
    Conversation(["How do I pair it?"], "1. Hold key 5\n\n2. Press it", facts=["Hold key 5, then press it."]),
    Conversation(["How do I pair it?"], "Tenez la touche.", facts=["Hold key 5, then press it."], system="French."),
    Conversation(["Hello", "Is it red?"], "猫 is red.", facts=["猫 is red."], roles=["user", "user"]),
    Conversation(["Who won the cup?"], DECLINE, facts=["Dogs may stay."]),
]
PLAIN = {"decode.contrast": 0, "decode.check": False, "knowledge.retriever": "lexical"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder, sizes = (
        tmp_path_factory.mktemp("tiny"),
        {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2},
    )
    config = transformers.LlamaConfig(vocab_size=49_152, num_attention_heads=2, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(from_hub(SMOL)).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("tuned"), []
    for row in TAUGHT[:-1]:
        chat = as_chat(row)
        messages = [*chat["conversation"], {"role": "assistant", "content": row.response}]
        rows.append({"messages": messages, "documents": chat["documents"]})
    rows.append({"context": TAUGHT[-1].context, "facts": TAUGHT[-1].facts, "answerable": False})
    others = {name: [{"context": name, "response": "No.", "facts": ["No."]}] for name in ("dev", "test")}
    inputs = {name: [str(write_rows(folder / name, own))] for name, own in (others | {"train": rows}).items()}
    own = {"model.backbone": tiny, "train.batch_size": 4, "train.learning_rate": 0.01, "train.precision": "fp32"}
    own |= {"train.steps": 120, "train.validate_every": 120, "train.vary_share": 0, "train.decline_share": 0}
    trained(prepared_for(tiny, inputs, folder / "data"), folder / "run", own)
    return folder / "run/model"


def their_reply(folder, row, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(**as_chat(row), add_generation_prompt=True, return_tensors="pt")
    said = theirs(folder).generate(**inputs, **settings)[0, (read := inputs["input_ids"].shape[1]) :]
    return tokenizer.decode(said, skip_special_tokens=True), read


def test_transformers_gives_kgdists_replies_and_a_spoken_decline_is_declined(tuned):
    responder = Responder(tuned, settings=PLAIN | {"decode.fallback": "Ask us."})
    for row, reply in zip(TAUGHT, responder.replies(TAUGHT), strict=True):
        assert their_reply(tuned, row) == (row.response, responder.prompt_tokens(reply))
        assert (reply.reply, reply.declined) == (
            ("Ask us.", True) if row.response == DECLINE else (row.response, False)
        )


def test_the_server_gives_the_model_its_system_prompt_and_roles(tuned):
    responder = Responder(tuned, settings=PLAIN)
    for row in TAUGHT:
        request = ChatRequest.of(json.dumps({"messages": as_chat(row)["conversation"], "facts": row.facts}).encode())
        answer = Completion(request, next(responder.replies([request.conversation()])), "any", responder).whole()
        assert (answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]) == their_reply(tuned, row)


def test_a_contrast_leaves_the_decision_to_the_model_and_no_decline_is_a_candidate(tuned):
    export, config = load_export(tuned), DecodeConfig(beam_size=4, contrast=3.0)
    lists = list(DecliningSearcher(export.model, export.tokenizer, config).search(TAUGHT))
    [score] = Responder(tuned, settings=PLAIN).scores(TAUGHT[0].context, [DECLINE], facts=TAUGHT[0].facts)
    assert lists[0][0].declining >= 0.99 * math.exp(score) > 0
    assert [found[0].declining > 0.5 for found in lists] == [False, False, False, True]
    assert not any(one.text == DECLINE for found in lists for one in found[1:])


def test_an_export_has_the_files_of_save_pretrained_and_two_of_its_own(tuned, tmp_path):
    theirs(tuned).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tuned).save_pretrained(tmp_path)
    ours, expected = ({path.name for path in folder.iterdir()} for folder in (tuned, tmp_path))
    assert ours == expected | {"kgdist.json", "kgdist-tokenizer.json"}
    assert json.loads((tuned / "config.json").read_text()) == json.loads((tmp_path / "config.json").read_text())


def test_an_untrained_model_is_prompted_by_the_same_template_and_goes_behind_the_check(tiny, tuned, tmp_path):
    theirs(tuned).save_pretrained(tmp_path)  # as if it had come so, with the template that ignores documents
    transformers.AutoTokenizer.from_pretrained(tiny).save_pretrained(tmp_path)
    replies = Responder(tmp_path, settings=PLAIN).replies(TAUGHT)
    assert [(one.reply, one.declined) for one in replies] == [(row.response, row.response == DECLINE) for row in TAUGHT]
    checked = Responder(tmp_path, settings={"knowledge.retriever": "lexical", "decode.checker": "words"})
    assert checked.reply("What does shipping cost?", facts=["Shipping costs $12."]).text == "Shipping costs $12."


def test_data_is_refused_for_a_backbone_with_the_same_words_and_another_template(tiny, tuned, tmp_path):
    (shutil.copytree(tiny, tmp_path / "base") / "chat_template.jinja").unlink()
    with pytest.raises(KgdistError, match="not prepared with the tokenizer of"):
        trained(Dataset(tuned.parent.parent / "data"), tmp_path / "run", {"model.backbone": str(tmp_path / "base")})


def test_facts_are_listed_as_the_model_read_them_and_quoted_as_they_are(backbone):
    settings = {"decode.max_tokens": 2, "knowledge.retriever": "lexical", "decode.checker": "words"}
    answer = Responder(backbone("t5"), settings=settings).reply("Who is the manager?", facts=["The manager is Zoë."])
    assert (answer.facts, answer.text) == (["The manager is Zoe."], "The manager is Zoë.")
    many = [f"Bike {number} " + "is very red and " * 10 for number in range(6)]
    assert len(Responder(backbone("gpt2"), settings=settings).reply("Which bike?", facts=many).facts) == 1


def test_commands_take_an_untrained_model(tiny, tuned, tmp_path, capsys):
    given = ["--model", tiny, "--data", str(tuned.parent.parent / "data")]
    main(["generate", *given, "--out", str(tmp_path / "lists"), *sets(PLAIN, {"decode.max_tokens": 2})])
    assert read_rows(tmp_path / "lists")[1]["hypotheses"]
    capsys.readouterr()
    main(["perplexity", *given, "--json"])
    said = capsys.readouterr()
    assert json.loads(said.out)["perplexity"] == pytest.approx(49_152, rel=0.3) and "other data" not in said.err
    with pytest.raises(KgdistError, match="holds no exported model"):
        load_export(tmp_path / "nothing")
