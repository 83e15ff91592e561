"""What a run starts from: its streams, a new model in its engine, and perhaps the weights of an earlier one."""

import contextlib
import math
from pathlib import Path

import numpy as np

from kgdist.cluster.group import Group
from kgdist.cluster.identity import Identity
from kgdist.config import BY_WORDS, USUAL_MAX_LENGTH, Config, Variant
from kgdist.data.dataset import TOKENIZER, Dataset
from kgdist.data.examples import Examples, Ragged
from kgdist.data.streams import Stream
from kgdist.data.tokenizer import EOS
from kgdist.decoding.search import TOKENS_PER_WORD
from kgdist.errors import KgdistError
from kgdist.models.card import ModelCard
from kgdist.models.export import load_export
from kgdist.models.families import build_model, size_settings, usual_check
from kgdist.models.protocol import Model
from kgdist.models.recurrent.network import RecurrentModel
from kgdist.models.sharding import BackboneModel, whole_shape
from kgdist.progress import notice
from kgdist.records import NO_HABITS, Habits
from kgdist.reranking.habits import learn_habits
from kgdist.training.batches.augmentation import Augmenter
from kgdist.training.batches.claims import ClaimMaker
from kgdist.training.batches.rewriting import as_text
from kgdist.training.batches.sampler import BatchSampler
from kgdist.training.engines.deepspeed_config import DeepSpeedFile
from kgdist.training.engines.dense import DenseEngine
from kgdist.training.engines.protocol import Engine
from kgdist.training.engines.recurrent.engine import RecurrentEngine
from kgdist.training.engines.sharded import ShardedEngine
from kgdist.training.engines.slices import Slices

_COUNTED_EXAMPLES, _READ_EXAMPLES = 16_000, 4_000


def _first_targets(stream: Stream) -> Ragged:
    """The shards are shuffled, so these are a fair sample."""
    return stream.select(0, min(stream.size, _COUNTED_EXAMPLES)).targets()


def _longest_reply(dataset: Dataset, streams: list[Stream]) -> int:
    """In words: enough for all but one in a thousand training responses, or their tokens, and never below the usual."""
    longest = [USUAL_MAX_LENGTH]
    for targets in map(_first_targets, streams):
        words = np.bincount(targets.owners, dataset.tokenizer.starts_word[targets.values], len(targets))
        longest.append(math.ceil(np.quantile(np.maximum(words, targets.lengths / TOKENS_PER_WORD), 0.999)))
    return max(longest)


def _first_examples(stream: Stream) -> Examples:
    return stream.read(0, min(stream.size, _READ_EXAMPLES))


def _habits(config: Config, dataset: Dataset, streams: list[Stream]) -> Habits:
    """Only a family that is checked by words needs them."""
    grounded = [
        stream for stream in streams if stream.mix.task == "facts" and usual_check(config.model) == (True, BY_WORDS)
    ]
    rows = (row for stream in grounded for row in as_text(_first_examples(stream), dataset.tokenizer))
    return learn_habits(rows, dataset.manifest.knowledge.language) if grounded else NO_HABITS


def model_card(
    config: Config, dataset: Dataset, name: str, variant: Variant, model: Model, streams: list[Stream]
) -> ModelCard:
    manifest = dataset.manifest
    return ModelCard(
        variant=name,
        reads_facts=variant.reads_facts,
        reverse=variant.mix[0].task == "reverse",
        model=config.model,
        tokenizer=manifest.tokenizer,
        knowledge=manifest.knowledge,
        tokenizer_checksum=manifest.files[TOKENIZER].checksum,
        length_bonus=config.decode.length_bonus,
        max_length=config.decode.max_length or _longest_reply(dataset, streams),
        search=model.search,
        data=manifest.fingerprint,
        ordinary_words=manifest.ordinary_words,
        habits=_habits(config, dataset, streams),
    )


def new_model(config: Config, dataset: Dataset, variant: Variant, me: Identity) -> tuple[Model, BatchSampler]:
    """With its first weights, and what it will be trained on."""
    train = config.train
    if train.batch_size < me.size * train.accumulation:
        raise KgdistError(
            f"train.batch_size ({train.batch_size}) is the global batch, and must be at least "
            f"ranks ({me.size}) x train.accumulation ({train.accumulation})"
        )
    streams = [Stream(dataset, mix, config.seed, config.model.reverse_target) for mix in variant.mix]
    model, counts = build_model(config.model, dataset.tokenizer, variant.reads_facts), None
    if train.unigram_start:
        targets = Ragged.join(list(map(_first_targets, streams))).append(EOS)
        counts = np.bincount(targets.values, minlength=dataset.manifest.vocabulary)
    model.initialise(config.seed, counts)
    if train.activation_checkpointing:
        model.checkpoint_activations()
    if config.model.judges:
        claims = ClaimMaker(_first_examples(streams[0]), dataset.tokenizer, dataset.manifest.knowledge.language)
        return model, BatchSampler(streams, train, config.seed, me.rank, me.size, claims)
    vary = model.vary_share if train.vary_share is None else train.vary_share
    decline = model.decline_share if train.decline_share is None else train.decline_share
    shares = vary, decline, train.thin_share
    augmenter = Augmenter(dataset.tokenizer, dataset.manifest.knowledge, *shares) if any(shares) else None
    return model, BatchSampler(streams, train, config.seed, me.rank, me.size, augmenter)


def new_engine(
    config: Config, dataset: Dataset, variant: Variant, group: Group, deepspeed_file: DeepSpeedFile
) -> tuple[Engine, BatchSampler]:
    """With a new model."""
    if config.model.judges and deepspeed_file.zero_stage == 3:
        raise KgdistError(f"{deepspeed_file.path}: a checker fits any card, and trains at a ZeRO stage below 3")
    slices = Slices(group, "offload_param" in deepspeed_file.offloaded) if deepspeed_file.zero_stage == 3 else None
    with slices.loading() if slices else contextlib.nullcontext():
        model, sampler = new_model(config, dataset, variant, group.me)
    if isinstance(model, RecurrentModel):
        return RecurrentEngine(model, sampler, group, deepspeed_file), sampler
    if slices and isinstance(model, BackboneModel):
        return ShardedEngine(model, sampler, group, deepspeed_file, slices), sampler
    return DenseEngine(model, sampler, group, deepspeed_file), sampler


def warm_start(engine: Engine, parent: str, run: Path, dataset: Dataset, leader: bool) -> str:
    """Copy the weights that both models have. Returns the parent's fingerprint."""
    with engine.loading():
        start = load_export(parent)
    if start.path.resolve() in (run.resolve(), run.resolve() / "model"):
        raise KgdistError("--init-from names the run itself; to continue a run, repeat its command")
    if start.tokenizer.fingerprint != dataset.tokenizer.fingerprint:
        raise KgdistError(
            f"{start.path} has another tokenizer than {dataset.location}; "
            f"prepare the data with --tokenizer {start.path}"
        )
    theirs, ours = start.model.weights(), engine.model.weights()
    if not ours.keys() & theirs.keys():
        raise KgdistError(f"{start.path} is another kind of model, and has none of this one's weights")
    if any(name in theirs and whole_shape(theirs[name]) != whole_shape(value) for name, value in ours.items()):
        raise KgdistError(f"{start.path} has other sizes: {size_settings(start.card.model)}")
    with engine.gathering(start.model) as weights:
        engine.load_weights(weights.only(name for name in theirs if name in ours))
    kept = {name.partition(".")[0] for name in ours if name in theirs}
    fresh = sorted({name.partition(".")[0] for name in ours} - kept)
    if leader:
        start.note_other_data(dataset)
        notice(f"warm start from {start.path}" + (f"; new: {', '.join(fresh)}" if fresh else ""))
    return start.fingerprint
