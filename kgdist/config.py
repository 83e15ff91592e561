"""The one typed, strict config that every command shares. `docs/configuration.md` explains each key."""

import codecs
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, field
from msgspec.structs import asdict, force_setattr

from kgdist.credentials import hidden

USUAL_MAX_LENGTH = 30  # words of a reply
BY_WORDS = "words"  # the checker that needs no model
CHECKER = "checker"  # the variant that trains one, and its recipe
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"

Positive = Annotated[int, Meta(ge=1, le=2**62)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Amount = Annotated[float, Meta(ge=0, le=1e300)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Corpus = Literal["general", "grounded"]
Task = Literal["nofacts", "facts", "autoencoder", "reverse"]
Split = Literal["dev", "test"]
BestBy = Literal["perplexity", "accuracy", "bleu", "knowledge_f1", "faithfulness", "number_recall", "number_precision"]


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Paths(Section, frozen=True):
    data: str = ""
    out: str = ""
    model: str = ""
    reverse: str = ""
    nbest: str = ""
    weights: str = ""
    replies: str = ""
    baseline: str = ""
    input: str = ""
    key: str = ""
    knowledge: str = ""
    teacher: str = ""
    tokenizer: str = ""
    init_from: str = ""
    deepspeed_config: str = ""
    general: tuple[str, ...] = ()
    train: tuple[str, ...] = ()
    dev: tuple[str, ...] = ()
    test: tuple[str, ...] = ()
    facts: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():  # so that whatever stores or shows a config can leak no token
            force_setattr(self, name, tuple(map(hidden, value)) if isinstance(value, tuple) else hidden(str(value)))


class ReaderConfig(Section, frozen=True):
    columns: dict[str, str | tuple[str, ...]] = {}
    quotes: bool | None = None
    encoding: str = "utf-8"
    sheet: str = ""

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding).decode(codecs.lookup(self.encoding).name)
        except LookupError:
            raise ValueError(f"reader.encoding: {self.encoding} is no text encoding; try cp1252 or shift_jis") from None


class KnowledgeConfig(Section, frozen=True):
    top_k: Annotated[int, Meta(ge=1, le=1000)] = 10
    retriever: Literal["lexical", "dense", "tfidf"] = "lexical"
    language: str = "english"
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    rank_own_facts: bool = True
    query: Literal["last", "context"] = "last"
    match: Literal["names", "handles"] = "names"
    turns: Literal["latest", "all", "first"] = "latest"
    min_facts: Positive = 1
    split_sentences: bool = False
    name_facts: bool = False


class PrepareConfig(Section, frozen=True):
    require_link: bool = False
    drop_entity_authors: bool = False
    shard_rows: Positive = 400_000
    workers: Count = 0


class HoldoutConfig(Section, frozen=True):
    method: Literal["random", "unseen", "informative"] = "random"
    seed: Count = 0
    rows: Count = 2_000
    share: Annotated[float, Meta(ge=0, le=0.4)] = 0.05
    pool: Positive = 15_000
    sample: Positive = 10_000


class TokenizerConfig(Section, frozen=True):
    type: Literal["word", "bpe", "unigram", "backbone"] = "bpe"
    vocab_size: Annotated[int, Meta(ge=8, le=1_000_000)] = 8_000
    lowercase: bool = False
    split_digits: bool = True
    sample_rows: Positive = 1_000_000
    max_source_tokens: Annotated[int, Meta(ge=2, le=4096)] = 128
    max_target_tokens: Annotated[int, Meta(ge=2, le=4096)] = 128
    max_fact_tokens: Annotated[int, Meta(ge=2, le=4096)] = 64


class ModelConfig(Section, frozen=True):
    hidden_size: Annotated[int, Meta(ge=1, le=16_384)] = 128
    embedding_size: Annotated[int, Meta(ge=0, le=16_384)] = 0
    layers: Annotated[int, Meta(ge=1, le=16)] = 2
    dropout: Share = 0.0
    combine: Literal["sum", "concat"] = "sum"
    scale_attention: bool = True
    copy: bool = False
    hops: Annotated[int, Meta(ge=1, le=16)] = 2
    heads: Annotated[int, Meta(ge=1, le=64)] = 2
    long_runs: bool = True
    reverse_target: Literal["message", "history"] = "message"
    backbone: str = ""
    lora_rank: Annotated[int, Meta(ge=0, le=1024)] = 0
    lora_base: Literal["bf16", "fp32"] = "bf16"
    prompt_gradient: bool = True
    judges: bool = False

    @property
    def vector_size(self) -> int:
        return self.embedding_size or self.hidden_size


class TrainConfig(Section, frozen=True):
    steps: Positive | None = 10_000  # None follows `epochs`
    epochs: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    min_steps: Positive = 1
    max_minutes: Amount = 0.0
    batch_size: Annotated[int, Meta(ge=1, le=1_000_000)] = 32
    accumulation: Positive = 1
    optimizer: Literal["lazy_adam", "adam", "sgd"] = "lazy_adam"
    learning_rate: Amount = 0.001
    betas: tuple[Share, Share] = (0.9, 0.999)
    epsilon: Annotated[float, Meta(gt=0, le=1)] = 1e-8
    weight_decay: Amount = 0.0
    warmup_steps: Count = 0
    decay_steps: Count | None = None
    unigram_start: bool = True
    clip_norm: Amount = 5.0
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    vary_share: Annotated[float, Meta(ge=0, le=1)] | None = None
    decline_share: Share | None = None
    thin_share: Annotated[float, Meta(ge=0, le=1)] = 0.0
    softmax_samples: Count = 0
    cuda_graphs: bool | None = None
    activation_checkpointing: bool = False
    deterministic: bool = False
    validate_every: Positive | None = None
    validation_rows: Positive = 5_000
    decode_rows: Count = 0
    best_by: BestBy = "perplexity"
    patience: Count = 5
    max_skipped_steps: Positive = 25
    log_every: Positive = 20
    checkpoint_every: Positive = 1_000
    checkpoint_minutes: Amount = 30.0
    keep_checkpoints: Annotated[int, Meta(ge=2)] = 2
    timeout_seconds: Annotated[float, Meta(gt=0, le=1e7)] = 600.0
    stage_to: str = ""


class DecodeConfig(Section, frozen=True):
    method: Literal["beam", "greedy", "top-k", "nucleus"] = "beam"
    beam_size: Annotated[int, Meta(ge=1, le=10_000)] = 200
    min_length: Count = 1
    max_length: Annotated[int, Meta(ge=1, le=5000)] | None = None
    max_tokens: Annotated[int, Meta(ge=0, le=10_000)] = 0
    length_bonus: Annotated[float, Meta(ge=-1e6, le=1e6)] = 0.0
    contrast: Annotated[float, Meta(ge=0, le=10)] = 0.0
    decline_above: Annotated[float, Meta(ge=0, le=1)] = 0.5
    needs_facts: bool = False
    check: bool | None = None  # None follows the model's family
    checker: str = ""  # likewise
    fallback: Annotated[str, Meta(pattern=r"\S")] = "Sorry, I don't know."
    block_ngrams: Count = 0
    shortlist: Count = 0
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    top_k: Positive = 10
    top_p: Annotated[float, Meta(gt=0, le=1)] = 0.9
    temperature: Annotated[float, Meta(gt=0, le=100)] = 1.0
    samples: Annotated[int, Meta(ge=1, le=10_000)] = 1
    batch_size: Count = 0
    part_size: Positive = 64

    def __post_init__(self) -> None:
        if self.max_length and self.min_length > self.max_length:
            raise ValueError(f"decode.min_length ({self.min_length}) exceeds decode.max_length ({self.max_length})")


class EvaluateConfig(Section, frozen=True):
    tokenizer: Literal["auto", "13a", "intl", "zh", "char", "none"] = "auto"
    resamples: Annotated[int, Meta(ge=0, le=100_000)] = 1_000
    restarts: Count = 20
    pairs: Positive = 500
    max_wrong: Annotated[float, Meta(ge=0, lt=100)] = 0.0


class ExperimentConfig(Section, frozen=True):
    systems: tuple[str, ...] = ("seq2seq", "seq2seq-s", "mtask", "mtask-r", "mtask-f", "mtask-rf", "copy")
    recipes: dict[str, str] = {}
    data: dict[str, str] = {}
    seeds: Annotated[tuple[Count, ...], Meta(max_length=100)] | Annotated[int, Meta(ge=1, le=100)] = 1

    def __post_init__(self) -> None:
        force_setattr(self, "data", {system: hidden(location) for system, location in self.data.items()})


class SynthesizeConfig(Section, frozen=True):
    questions: Annotated[int, Meta(ge=1, le=100)] = 3
    passages: Count = 0
    model: str = ""
    requests: Annotated[int, Meta(ge=1, le=256)] = 8
    retries: Annotated[int, Meta(ge=0, le=1000)] = 12


class ServeConfig(Section, frozen=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535)] = 8000
    max_body_bytes: Positive = 1 << 20
    max_queue: Positive = 256
    max_batch: Positive = 32


class Mix(Section, frozen=True):
    """One task instance of multi-task training, with its mixing ratio alpha."""

    corpus: Corpus
    task: Task
    ratio: Annotated[float, Meta(gt=0, le=1e300)] = 1.0
    optional: bool = False

    @property
    def stream(self) -> str:
        return f"{self.corpus}/{self.task}"


class Variant(Section, frozen=True):
    mix: Annotated[tuple[Mix, ...], Meta(min_length=1)]
    stop_on: str = ""

    def __post_init__(self) -> None:
        streams = [entry.stream for entry in self.mix]
        if len(set(streams)) < len(streams):
            raise ValueError("a stream is listed twice")
        if self.stop_on not in ("", *streams):
            raise ValueError(f"stop_on must be one of {', '.join(streams)}")
        if len({entry.task == "reverse" for entry in self.mix}) > 1:
            raise ValueError("the reverse task cannot be mixed with the others")

    @property
    def reads_facts(self) -> bool:
        return any(entry.task in ("facts", "autoencoder") for entry in self.mix)


class Config(Section, frozen=True):
    seed: Annotated[int, Meta(ge=0, le=2**62)] = 0
    recipes: tuple[str, ...] | None = ()  # the built-in ones that were named; None if stored work does not say
    variant: str = ""
    split: Split = "test"
    corpus: Literal["", "general", "grounded"] = ""
    control: Literal["none", "no-facts", "wrong-facts", "changed-facts", "missing-facts", "gold-facts"] = "none"
    stream: str = ""
    examples: Count = 3
    history: Positive = 4
    stage: Literal["all", "train", "generate", "report", "count"] = "all"
    json: bool = False
    overwrite: bool = False
    device: Literal["auto", "cpu"] = "auto"
    paths: Paths = Paths()
    reader: ReaderConfig = field(default_factory=ReaderConfig)
    knowledge: KnowledgeConfig = KnowledgeConfig()
    prepare: PrepareConfig = PrepareConfig()
    holdout: HoldoutConfig = HoldoutConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    decode: DecodeConfig = DecodeConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    experiment: ExperimentConfig = field(default_factory=ExperimentConfig)
    synthesize: SynthesizeConfig = SynthesizeConfig()
    serve: ServeConfig = ServeConfig()
    variants: dict[str, Variant] = {}
