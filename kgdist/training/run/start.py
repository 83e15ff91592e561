"""What a run starts from: a new model with its streams, and perhaps the weights of an earlier one."""

import math
from pathlib import Path

import numpy as np

from kgdist.cluster.identity import Identity
from kgdist.config import USUAL_MAX_LENGTH, Config, Variant
from kgdist.data.dataset import TOKENIZER, Dataset
from kgdist.data.streams import Stream
from kgdist.decoding.search import TOKENS_PER_WORD
from kgdist.errors import KgdistError
from kgdist.models.card import ModelCard
from kgdist.models.export import load_export
from kgdist.models.families import build_model, size_settings
from kgdist.models.protocol import Model
from kgdist.training.batches.augmentation import Augmenter
from kgdist.training.batches.sampler import BatchSampler, first_targets, target_counts


def _longest_reply(dataset: Dataset, streams: list[Stream]) -> int:
    """In words: enough for all but one in a thousand training responses, or their tokens, and never below the usual."""
    longest = [USUAL_MAX_LENGTH]
    for targets in map(first_targets, streams):
        words = np.bincount(targets.owners, dataset.tokenizer.starts_word[targets.values], len(targets))
        longest.append(math.ceil(np.quantile(np.maximum(words, targets.lengths / TOKENS_PER_WORD), 0.999)))
    return max(longest)


def model_card(config: Config, dataset: Dataset, name: str, variant: Variant, sampler: BatchSampler) -> ModelCard:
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
        max_length=config.decode.max_length or _longest_reply(dataset, sampler.streams),
        search=sampler.model.search,
        data=manifest.fingerprint,
        ordinary_words=manifest.ordinary_words,
    )


def new_sampler(config: Config, dataset: Dataset, variant: Variant, me: Identity) -> BatchSampler:
    """With a model that has its first weights."""
    train, vocabulary = config.train, dataset.manifest.vocabulary
    if train.batch_size < me.size * train.accumulation:
        raise KgdistError(
            f"train.batch_size ({train.batch_size}) is the global batch, and must be at least "
            f"ranks ({me.size}) x train.accumulation ({train.accumulation})"
        )
    streams = [Stream(dataset, mix, config.seed, config.model.reverse_target) for mix in variant.mix]
    model = build_model(config.model, dataset.tokenizer, variant.reads_facts)
    model.initialise(config.seed, target_counts(streams, vocabulary) if train.unigram_start else None)
    if train.activation_checkpointing:
        model.checkpoint_activations()
    vary = model.vary_share if train.vary_share is None else train.vary_share
    decline = model.decline_share if train.decline_share is None else train.decline_share
    augmenter = (
        Augmenter(dataset.tokenizer, dataset.manifest.knowledge, vary, decline, train.thin_share)
        if vary or decline or train.thin_share
        else None
    )
    return BatchSampler(model, streams, train, config.seed, me.rank, me.size, augmenter)


def warm_start(model: Model, parent: str, run: Path, dataset: Dataset, leader: bool) -> tuple[str, str]:
    """Copy the weights that both models have. Returns the parent's fingerprint, and a note for the user."""
    start = load_export(parent)
    if start.path.resolve() in (run.resolve(), run.resolve() / "model"):
        raise KgdistError("--init-from names the run itself; to continue a run, repeat its command")
    if start.tokenizer.fingerprint != dataset.tokenizer.fingerprint:
        raise KgdistError(
            f"{start.path} has another tokenizer than {dataset.location}; "
            f"prepare the data with --tokenizer {start.path}"
        )
    theirs, ours = start.model.weights(), model.weights()
    if not ours.keys() & theirs.keys():
        raise KgdistError(f"{start.path} is another kind of model, and has none of this one's weights")
    if any(name in theirs and theirs[name].shape != value.shape for name, value in ours.items()):
        raise KgdistError(f"{start.path} has other sizes: {size_settings(start.card.model)}")
    if leader:
        start.note_other_data(dataset)
    model.load_weights({name: value for name, value in theirs.items() if name in ours})
    kept = {name.partition(".")[0] for name in ours if name in theirs}
    fresh = sorted({name.partition(".")[0] for name in ours} - kept)
    return start.fingerprint, f"warm start from {start.path}" + (f"; new: {', '.join(fresh)}" if fresh else "")
