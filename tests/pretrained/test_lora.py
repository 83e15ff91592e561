"""LoRA: what its checkpoints hold, its two exports, and the architectures that need care."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from kgdist.config import ModelConfig
from kgdist.data.examples import encode_rows
from kgdist.errors import KgdistError
from kgdist.models.families import build_model
from kgdist.records import Conversation
from tests.helpers import losses, trained
from tests.pretrained.backbones import T5, TINY, theirs, tiny_backbone

FEW = {"train.steps": 2, "train.batch_size": 2, "train.validation_rows": 1, "train.learning_rate": 0.05}
FEW |= {"model.lora_rank": 2, "decode.check": False, "variant": "facts"}
_SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
_ATTENDS = _SMALL | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
_MIXER = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
SIZES = {
    "qwen3_moe": _ATTENDS | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mixtral": _ATTENDS | {"num_local_experts": 4},
    "mamba2": _SMALL | {"num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 16},
    "falcon_h1": _ATTENDS | _MIXER,
}
SIZES["qwen3_moe"]["mlp_only_layers"] = [0]


def zero(folder, stage):
    own = {"stage": stage} | ({"stage3_param_persistence_threshold": 0} if stage == 3 else {})
    (file := folder / "zero.json").write_text(json.dumps({"zero_optimization": own}))
    return {"paths.deepspeed_config": str(file)}


@torch.no_grad()
def logits(network):
    tokens = torch.arange(10, 16)[None]
    return network(
        input_ids=tokens, **{"decoder_input_ids": tokens} if network.config.is_encoder_decoder else {}
    ).logits


@pytest.mark.parametrize(("kind", "stage"), [("t5", 0), ("gpt2", 2), *zip(SIZES, (0, 3, 0, 3))])
def test_the_adapter_in_peft_gives_the_merged_export(data_for, tmp_path, monkeypatch, kind, stage):
    data = data_for("llama" if kind in SIZES else kind)
    monkeypatch.setitem(TINY, kind, (T5, SIZES[kind]) if kind in SIZES else TINY[kind])
    source = tiny_backbone(kind, tmp_path / "backbone")
    theirs(source).bfloat16().save_pretrained(source)  # as today's models come
    trained(data, run := tmp_path / "run", FEW, {"model.backbone": source}, zero(tmp_path, stage))

    saved = {name for path in (run / "checkpoints").iterdir() for name in load_file(path)}
    assert saved and all(".lora_" in name for name in saved)
    assert load_file(run / "model/model.safetensors").keys() == load_file(Path(source, "model.safetensors")).keys()
    merged = logits(theirs(run / "model"))
    assert (merged - logits(theirs(source))).abs().max() > 0.05
    loader = peft.AutoPeftModelForSeq2SeqLM if kind == "t5" else peft.AutoPeftModelForCausalLM
    adapted = loader.from_pretrained(run / "adapter", dtype=torch.float32)
    torch.testing.assert_close(logits(adapted), merged, atol=1e-3, rtol=0)


def test_the_frozen_layers_are_bf16_and_no_wide_copy_waits_for_the_backward_pass(backbone, data_for):
    tokenizer = data_for("llama").tokenizer
    narrow, wide = (
        build_model(ModelConfig(backbone=backbone("llama"), lora_rank=2, lora_base=base), tokenizer, True)
        for base in ("bf16", "fp32")
    )
    for model in (narrow, wide):
        model.initialise(0)
    frozen = {name: one for name, one in narrow.weights().items() if name.endswith("_proj.weight")}
    assert len(frozen) == 14 and {one.dtype for one in frozen.values()} == {torch.bfloat16}
    wide.load_weights(frozen)
    examples = encode_rows([Conversation(["Is it open?"], "It is.")], tokenizer)
    loss, later = (narrow(narrow.batch(examples)).sum() for _ in range(2))
    wide(wide.batch(examples)).sum().backward()
    loss.backward()
    gradients = [{name: one.grad.clone() for name, one in own.trained_parameters().items()} for own in (narrow, wide)]
    torch.testing.assert_close(*gradients)

    narrow.zero_grad()
    frozen["model.layers.1.mlp.down_proj.weight"].data.zero_()  # a kept copy would not show this
    later.backward()
    assert not any(one.grad.any() for name, one in narrow.trained_parameters().items() if "1.mlp.up_proj" in name)


@pytest.mark.parametrize("changed", ["model.safetensors", "config.json"])
def test_a_run_refuses_a_backbone_that_has_changed(backbone, data_for, tmp_path, changed):
    source = shutil.copytree(backbone("llama"), tmp_path / "backbone")
    own = FEW | {"model.backbone": str(source), "train.steps": 1}
    trained(data := data_for("llama"), tmp_path / "run", own)
    if changed == "config.json":
        (source / changed).write_text(json.dumps(json.loads((source / changed).read_text()) | {"rms_norm_eps": 0.1}))
    else:
        weights = {name: one.clone() for name, one in load_file(source / changed).items()}
        weights["model.norm.weight"][3] += 0.5
        save_file(weights, source / changed)
    with pytest.raises(KgdistError, match=f"the backbone {source} has changed"):
        trained(data, tmp_path / "run", own, {"train.steps": 2})
    theirs(backbone("llama")).save_pretrained(source, max_shard_size="1MB")  # the same again, in other files
    (source / "model.safetensors").unlink(missing_ok=True)
    assert trained(data, tmp_path / "run", own, {"train.steps": 2}).steps == 2


def test_after_a_warm_start_checkpoints_hold_the_base_since_the_parent_may_go(backbone, data_for, tmp_path):
    data, own = data_for("llama"), FEW | {"model.backbone": backbone("llama")}
    trained(data, tmp_path / "parent", own)
    own |= {"paths.init_from": str(tmp_path / "parent")}
    trained(data, tmp_path / "unbroken", own)
    trained(data, tmp_path / "run", own, {"train.steps": 1})
    shutil.rmtree(tmp_path / "parent")
    trained(data, tmp_path / "run", own)
    assert losses(tmp_path / "run") == losses(tmp_path / "unbroken")
    assert not (tmp_path / "run/adapter").exists()
