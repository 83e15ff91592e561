"""The commands and their flags. Every flag sets one config key."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Flag:
    name: str
    key: str
    help: str
    required: bool = False
    many: bool = False
    switch: bool = False
    written: bool = False  # a path that the command writes


@dataclass(frozen=True)
class Command:
    handler: str  # module.function under kgdist.cli; imported only when it runs
    summary: str
    flags: tuple[Flag, ...]
    stops_safely: bool = False  # whether it turns signals into a save and a stop


def _path(name: str, help: str, required: bool = True) -> Flag:
    return Flag(name, f"paths.{name.replace('-', '_')}", help, required, written=name == "out")


def _files(name: str, help: str, required: bool = False) -> Flag:
    return Flag(name, f"paths.{name}", f"{help}; files or globs", required, many=True)


_JSON = Flag("json", "json", "print the result as one JSON object", switch=True)
_OVERWRITE = Flag("overwrite", "overwrite", "replace a different result under --out", switch=True)
_DATA = _path("data", "a folder made by `kgdist prepare`, or its URL")
_MODEL = _path("model", "a run folder, an export, or a pretrained model's folder or hub name")
_NBEST = _path("nbest", "an N-best file")
_REVERSE = _path("reverse", "a reverse model, for log P(S|R)", required=False)
_WEIGHTS = _path("weights", "weights from `kgdist tune` or `kgdist calibrate`", required=False)
_REPLIES = _path("replies", "a replies file")
_ROWS = (
    Flag("split", "split", "dev or test"),
    Flag("corpus", "corpus", "general or grounded"),
    Flag("control", "control", "no-facts, wrong-facts, changed-facts, missing-facts or gold-facts"),
)
_MAX_WRONG = Flag("max-wrong", "evaluate.max_wrong", "answer all that it can with at most this per cent of rows wrong")
_CHECKER = Flag("checker", "decode.checker", "a run of the variant `checker`, a cross-encoder's name, or `words`")
_FACTS = _files("facts", "facts, sheets, documents, or folders of them", required=True)
_TEACHER = _path("teacher", "a transformers model's hub name or folder, or an OpenAI-compatible URL")
_ANSWERING = (
    _path(
        "model",
        "a run, an export, or a pretrained model's folder or hub name (default: replies are quotes)",
        required=False,
    ),
    _files("facts", "facts to answer from, or a prepared folder"),
    _REVERSE,
    _WEIGHTS,
    _CHECKER,
    Flag("method", "decode.method", "beam, greedy, top-k or nucleus"),
)

COMMANDS = {
    "demo": Command(
        "models.demo",
        "run the whole experiment on a synthetic corpus",
        (_path("out", "default: runs/demo", False), _JSON),
        True,
    ),
    "import": Command(
        "corpora.import_", "convert a corpus from another format", (_path("out", "a folder"), _OVERWRITE, _JSON)
    ),
    "synthesize": Command(
        "documents.synthesize",
        "have a teacher write questions and replies from facts",
        (_FACTS, _TEACHER, _CHECKER, _path("out", "the rows' file"), _OVERWRITE, _JSON),
        True,
    ),
    "learn": Command(
        "documents.learn",
        "train on documents alone, and say whether to serve that model or to quote",
        (
            _FACTS,
            _TEACHER,
            _path("input", "real questions to judge by, each with a response or `answerable: false`", required=False),
            _CHECKER,
            _MAX_WRONG,
            _path("out", "the folder for the rows, the model and the report"),
            _OVERWRITE,
            _JSON,
        ),
        True,
    ),
    "prepare": Command(
        "corpora.prepare",
        "turn conversations and facts into shards",
        (
            _files("general", "conversations without facts"),
            _files("train", "grounded conversations"),
            _files("dev", "held-out conversations (default: split off)"),
            _files("test", "held-out conversations (default: split off)"),
            _files("facts", "facts, sheets, documents, or folders of them"),
            _files("answers", "judges' selection sheets"),
            _path("tokenizer", "reuse the vocabulary of this run, export or prepared folder", required=False),
            _path("out", "the folder to make"),
            _OVERWRITE,
            _JSON,
        ),
    ),
    "inspect": Command(
        "corpora.inspect",
        "show what prepared data holds",
        (
            _DATA,
            Flag("stream", "stream", "such as grounded/facts"),
            Flag("examples", "examples", "how many to decode"),
            _JSON,
        ),
    ),
    "train": Command(
        "models.train",
        "train a model, or continue a run",
        (
            _path("data", "a prepared folder or its URL (default: a synthetic toy corpus)", required=False),
            _path("out", "the run's folder", required=False),
            Flag(
                "variant",
                "variant",
                "seq2seq, seq2seq-s, mtask, mtask-r (default), mtask-f, mtask-rf, reverse, facts, checker",
            ),
            _path("init-from", "start from the weights of this run or export", required=False),
            _path("deepspeed_config", "a DeepSpeed JSON file", required=False),
            Flag("stage-to", "train.stage_to", "keep the shards in this node-local folder"),
            _OVERWRITE,
            _JSON,
        ),
        True,
    ),
    "perplexity": Command("models.perplexity", "score held-out responses", (_MODEL, _DATA, *_ROWS, _JSON)),
    "generate": Command(
        "models.generate",
        "write N-best lists",
        (_MODEL, _DATA, *_ROWS, _REVERSE, _CHECKER, _path("out", "the N-best file"), _OVERWRITE),
        True,
    ),
    "rescore": Command(
        "models.rescore",
        "add log P(S|R), or the check's features, to N-best lists",
        (
            _path("model", "the reverse model", required=False),
            _CHECKER,
            _NBEST,
            _path("out", "the new N-best file"),
            _OVERWRITE,
        ),
        True,
    ),
    "tune": Command(
        "replies.tune",
        "find reranking weights by MERT",
        (_NBEST, _MAX_WRONG, _path("out", "the weights file"), _OVERWRITE, _JSON),
    ),
    "rerank": Command(
        "replies.rerank",
        "choose a reply from each list",
        (_NBEST, _WEIGHTS, _path("out", "the replies file"), _OVERWRITE),
    ),
    "evaluate": Command(
        "replies.evaluate",
        "score replies",
        (
            _REPLIES,
            _path("baseline", "another system's replies, for a paired test", required=False),
            Flag("checker", "decode.checker", "a run of the variant `checker`, for the figure `supported`"),
            _JSON,
        ),
    ),
    "experiment": Command(
        "models.experiment",
        "train and compare the paper's systems",
        (
            _DATA,
            _path("out", "the experiment's folder"),
            Flag("stage", "stage", "only train, generate or report; count prints the number of training jobs"),
            _OVERWRITE,
            _JSON,
        ),
        True,
    ),
    "respond": Command(
        "talk.respond",
        "answer a file of contexts",
        (*_ANSWERING, _path("input", "rows with a context"), _path("out", "the replies file"), _OVERWRITE),
        True,
    ),
    "calibrate": Command(
        "talk.calibrate",
        "fit the check to labelled questions, and say what to expect",
        (
            *_ANSWERING,
            _path("input", "questions, each with a response or `answerable: false`"),
            _MAX_WRONG,
            _path("out", "the weights file"),
            _OVERWRITE,
            _JSON,
        ),
    ),
    "chat": Command("talk.chat", "ask questions in the terminal", _ANSWERING),
    "serve": Command(
        "talk.serve",
        "answer over HTTP, as OpenAI's chat API does",
        (
            *_ANSWERING,
            Flag("port", "serve.port", "default: 8000; 0 takes a free one"),
            Flag("host", "serve.host", "default: 127.0.0.1; any other needs a key in KGDIST_API_KEY"),
        ),
    ),
    "pairs": Command(
        "replies.pairs",
        "write blind pairs of replies for human judges",
        (_REPLIES, _path("baseline", "the other system's replies"), _path("out", "the judges' CSV sheet"))
        + (Flag("key", "paths.key", "the key; keep it from the judges", required=True, written=True), _OVERWRITE),
    ),
    "judgements": Command(
        "replies.judgements",
        "sum up the judges' answers",
        (_files("answers", "filled-in sheets", required=True), _path("key", "from `kgdist pairs`"))
        + (_path("out", "a PNG file for the vote histograms", required=False), _OVERWRITE, _JSON),
    ),
    "submission": Command(
        "replies.submission",
        "write replies as a submission to DSTC7, 9, 10 or 11",
        (
            _REPLIES,
            _path("input", "DSTC7's test convos, or logs.json"),
            _path("knowledge", "knowledge.json, for all but DSTC7", required=False),
            _path("out", "the submission"),
            _OVERWRITE,
        ),
    ),
    "doctor": Command(
        "models.doctor",
        "check this machine or allocation",
        (_path("data", "a prepared folder", required=False), _path("out", "a run folder", required=False), _JSON),
    ),
}
