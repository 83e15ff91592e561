"""Current architectures, as tiny models from `prepare` to export."""

import pytest
import torch
import transformers

from kgdist.cli.main import main
from kgdist.config import DecodeConfig, ModelConfig
from kgdist.data.examples import encode_rows
from kgdist.data.tokenizer import SPECIALS
from kgdist.decoding.search import Searcher
from kgdist.errors import KgdistError
from kgdist.models.export import load_export
from kgdist.models.families import build_model, family_vocabulary
from kgdist.models.scoring import score_examples
from kgdist.settings import build_config
from tests.helpers import finish, losses, sets, start_ranks, trained
from tests.pretrained.backbones import STACKED, UNUSUAL, prepared_for, recipe, theirs

FEW = {"variant": "facts", "train.steps": 2, "train.batch_size": 2, "train.log_every": 1, "train.validation_rows": 2}
QUICK = ["qwen3_5", "gemma3", "t5gemma", "mbart", "m2m_100", "rwkv"]


def their_log_prob(network, prompt, labels):
    if network.config.is_encoder_decoder:
        inputs = {"input_ids": [prompt], "labels": [labels]}
    else:
        inputs = {"input_ids": [prompt + labels], "labels": [[-100] * len(prompt) + labels]}
    return -float(network(**{name: torch.tensor(value) for name, value in inputs.items()}).loss) * len(labels)


@pytest.mark.parametrize(
    "kind", QUICK + [pytest.param(one, marks=pytest.mark.slow) for one in STACKED | UNUSUAL if one not in QUICK]
)
def test_it_trains_and_its_export_scores_and_searches_as_in_transformers(backbone, corpus, tmp_path, device, kind):
    data = prepared_for(backbone(kind), corpus, tmp_path / "data")
    trained(data, tmp_path / "run", FEW, {"model.backbone": backbone(kind), "train.learning_rate": 0.01})
    export, network = load_export(tmp_path / "run", device), theirs(tmp_path / "run/model")
    assert not torch.equal(*(one.get_input_embeddings().weight for one in (network, theirs(backbone(kind)))))
    examples = encode_rows(rows := data.rows("grounded", "test")[:3], export.tokenizer)
    prompts, labels = export.model.prompts(examples, True), export.model.replies(examples)[1]
    config = DecodeConfig(beam_size=2, min_length=1, max_length=6, max_tokens=6, precision="fp32", contrast=0)
    searched = Searcher(export.model, export.tokenizer, config).search(rows)
    with torch.no_grad():
        for number, (score, found) in enumerate(zip(score_examples(export.model, examples), searched, strict=True)):
            prompt, reply = prompts[number].tolist(), labels[number].tolist()
            assert score == pytest.approx(their_log_prob(network, prompt, reply), abs=2e-3)
            said = [token - SPECIALS for token in found[-1].tokens] + reply[-1:]
            assert found[-1].log_prob == pytest.approx(their_log_prob(network, prompt, said), abs=2e-3)


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3", "t5gemma", "m2m_100"])
def test_no_dropout_and_no_layer_drop_is_kept_from_a_config(backbone, data_for, kind):
    data = data_for(kind)
    model = build_model(ModelConfig(backbone=backbone(kind)), data.tokenizer, True)
    examples = encode_rows(data.rows("grounded", "test")[:2], data.tokenizer)
    with torch.no_grad():
        batch = model.batch(examples)
        in_training = [model(batch) for _ in range(4)]
        torch.testing.assert_close(in_training, [model.eval()(batch)] * 4)


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        ("recurrent_gemma", "a recurrent_gemma model keeps the state"),
        ("vit", "a vit model is neither"),
        ("t5", "this t5 model has no decoder_start_token_id"),
    ],
)
def test_prepare_refuses_by_name(tmp_path, kind, said):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(KgdistError, match=said):
        family_vocabulary(build_config(*recipe(str(tmp_path))))


def test_without_the_prompts_gradient_a_run_starts_alike_and_goes_its_own_way(backbone, data_for, tmp_path, device):
    own = FEW | {"model.backbone": backbone("llama"), "train.learning_rate": 0.02, "train.precision": "fp32"}
    for exact in (True, False):
        trained(data_for("llama"), tmp_path / str(exact), own, {"model.prompt_gradient": exact})
    (first, second), (other_first, other_second) = losses(tmp_path / "True"), losses(tmp_path / "False")
    assert (first, abs(second - other_second) > 1e-3) == (pytest.approx(other_first, abs=1e-4), True)
    for wrong in ({"model.backbone": backbone("t5")}, {"model.dropout": 0.1}):
        with pytest.raises(KgdistError, match="prompt_gradient=false needs"):
            trained(data_for("llama"), tmp_path / "refused", own, {"model.prompt_gradient": False}, wrong)


@pytest.mark.slow
def test_two_ranks_train_a_model_whose_config_drops_layers_as_one_does(backbone, data_for, tmp_path):
    data, own = data_for("m2m_100"), FEW | {"model.backbone": backbone("m2m_100"), "train.precision": "fp32"}
    command = ["train", f"--data={data.folder}", *sets(own)]
    main([*command, f"--out={tmp_path / 'one'}"])
    finish(start_ranks(2, *command, f"--out={tmp_path / 'two'}"))
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-4)
