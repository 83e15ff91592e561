"""transformers' own files: a backbone's tokenizer from the hub or a folder, and what goes beside exported weights."""

import tempfile
from pathlib import Path
from typing import Any

import msgspec
import transformers
from msgspec.structs import replace

from kgdist.config import DecodeConfig, TokenizerConfig
from kgdist.data.backbone_tokenizer import BackboneTokenizer, StoredBackbone
from kgdist.data.verbatim_tokenizer import VerbatimTokenizer
from kgdist.files import fingerprint, json_document
from kgdist.knowledge.hub import NO_CODE, loading
from kgdist.models.pretrained.architectures import read_config
from kgdist.models.pretrained.template import Template, chat_template, plain_template, template_of
from kgdist.progress import notice

_SETTINGS, _DEFINITION, _TEMPLATE = "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"
_LEFT_OUT = ("chat_template", "is_local", "local_files_only", "name_or_path")


def _other_files(own: Any) -> dict[str, bytes]:
    """Those of `save_pretrained`, and any SentencePiece model, which llama.cpp's converter reads."""
    own.chat_template, own.pad_token = None, own.pad_token or own.eos_token
    with tempfile.TemporaryDirectory() as folder:
        own.save_pretrained(folder)
        files = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir()) if path.name != _DEFINITION}
    settings = msgspec.json.decode(files[_SETTINGS])
    files[_SETTINGS] = json_document({key: value for key, value in settings.items() if key not in _LEFT_OUT})
    if (pieces := Path(getattr(own, "vocab_file", None) or "")).suffix == ".model" and pieces.is_file():
        files[pieces.name] = pieces.read_bytes()
    return files


def _template(name: str, own: Any, names: dict[str, str], before: list[int], decline: str) -> Template:
    added = own.added_tokens_decoder.values()
    specials = [token.content for token in added if token.special]
    if own.chat_template:
        if template := chat_template(own.get_chat_template(), names, specials, list(map(str, added)), decline):
            return template
        notice(f"the chat template of {name} does not put a reply behind its prompt, so a plain prompt is used")
    return plain_template(specials, "".join(own.convert_ids_to_tokens(before)))


def load_tokenizer(name: str, config: TokenizerConfig, decline: str = DecodeConfig().fallback) -> BackboneTokenizer:
    with loading("model.backbone", name):
        size = read_config(name).get_text_config(decoder=True).vocab_size
        own = transformers.AutoTokenizer.from_pretrained(name, **NO_CODE)
        if not hasattr(own, "backend_tokenizer") or own.eos_token_id is None:
            raise ValueError("its tokenizer has no tokenizer.json form, or no token that ends a text")
        bare, whole = own("a", add_special_tokens=False).input_ids, own("a").input_ids
        start = whole.index(bare[0])
        before, after = whole[:start], whole[start + len(bare) :]
        names = {key: token for key, token in own.special_tokens_map.items() if isinstance(token, str)}
        template = _template(name, own, names, before, decline.strip())
        # A chat model may end its turn with another token than its texts.
        closing = own(template.closing.strip(), add_special_tokens=False).input_ids
        ends = [token for token in closing[:1] if token in own.added_tokens_decoder] or [own.eos_token_id]
        stored = StoredBackbone(
            definition=own.backend_tokenizer.to_str(),
            size=size,
            end=ends[0],
            unknown=None if own.unk_token_id == ends[0] else own.unk_token_id,
            before=before,
            after=after,
            template=template.text,
            own_template=fingerprint(own.get_chat_template()) if own.chat_template else "",
            names=names,
            marks=template.marks,
            spaced=template.spaced,
            decline=decline.strip(),
            files=_other_files(own),
        )
    return VerbatimTokenizer(msgspec.json.encode(stored), replace(config, type="backbone"))


def _tokenizer_files(tokenizer: BackboneTokenizer, is_causal: bool) -> dict[str, bytes]:
    stored = tokenizer.stored
    if stored.template:
        return stored.files | {_TEMPLATE: template_of(tokenizer, is_causal).encode()}
    end, unknown = map(tokenizer.backbone_token, (stored.end, stored.end if stored.unknown is None else stored.unknown))
    settings = {"tokenizer_class": "TokenizersBackend", "eos_token": end, "unk_token": unknown, "pad_token": end}
    return {_SETTINGS: json_document(settings | {"model_input_names": ["input_ids", "attention_mask"]})}


def files_for_transformers(network: Any, tokenizer: BackboneTokenizer) -> dict[str, bytes]:
    """With these beside the weights, `from_pretrained` loads the model and its tokenizer. It then searches greedily."""
    stored = tokenizer.stored
    config = msgspec.json.decode(network.config.to_json_string()) | {"architectures": [type(network).__name__]}
    if network.get_output_embeddings().weight is not network.get_input_embeddings().weight:
        config["tie_word_embeddings"] = False  # transformers says true of every T5
    generation = {
        "do_sample": False,
        "eos_token_id": stored.end,
        "pad_token_id": stored.end,
        "decoder_start_token_id": getattr(network.config, "decoder_start_token_id", None),
        "max_new_tokens": tokenizer.config.max_target_tokens,
    }
    return _tokenizer_files(tokenizer, not network.config.is_encoder_decoder) | {
        "config.json": json_document(config),
        "generation_config.json": json_document({key: one for key, one in generation.items() if one is not None}),
        _DEFINITION: stored.definition.encode(),
    }
