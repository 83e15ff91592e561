"""OpenNMT-py on the paper's NOFACTS model and kgdist's own tokens. `make benchmark` installs it apart."""

import json
import re
from pathlib import Path

from benchmarks.harness import Timed, timed
from kgdist.config import Mix
from kgdist.data.dataset import Dataset
from kgdist.data.examples import Ragged
from kgdist.data.streams import Stream

_MODEL = {
    "encoder_type": "rnn",
    "decoder_type": "rnn",
    "rnn_type": "GRU",
    "layers": 2,
    "hidden_size": 512,
    "word_vec_size": 512,
    "global_attention": "none",
    "input_feed": 0,
    "dropout": [0.0],
    "optim": "adam",
    "learning_rate": 0.001,
    "max_grad_norm": 5,
    "batch_size": 128,
    "batch_type": "sents",
    "bucket_size": 8192,  # it sorts a bucket by length, which spares it most padding
    "num_workers": 0,
    "src_vocab_size": 50_000,
    "tgt_vocab_size": 50_000,
    "seed": 1,
}


def write_tokens(path: Path, sequences: Ragged) -> Path:
    path.write_text("".join(" ".join(f"w{token}" for token in sequences[n]) + "\n" for n in range(len(sequences))))
    return path


class OpenNMT:
    def __init__(self, environment: Path, dataset: Dataset, work: Path) -> None:
        """It gets the examples of kgdist's first batches: one bucket of them."""
        self._bin, self._work = environment / "bin", work / "opennmt"
        self._work.mkdir(parents=True, exist_ok=True)
        vocabulary = self._work / "vocabulary"
        vocabulary.write_text("".join(f"w{token}\t1\n" for token in range(4, dataset.manifest.vocabulary)))
        examples = Stream(dataset, Mix("general", "nofacts"), 0).read(0, _MODEL["bucket_size"])
        paths = {
            "path_src": str(write_tokens(self._work / "corpus.source", examples.source)),
            "path_tgt": str(write_tokens(self._work / "corpus.target", examples.target)),
        }
        data = {"corpus": paths}
        self._settings = _MODEL | {"data": data, "src_vocab": str(vocabulary), "tgt_vocab": str(vocabulary)}

    def _train(self, steps: int, huge_pages: bool = True) -> tuple[Timed, list[tuple[int, float]]]:
        """The run, and the target tokens and seconds of each step, by its own count."""
        config = self._work / "config.yaml"
        own = {"train_steps": steps, "report_every": 1, "save_model": str(self._work / "model"), "keep_checkpoint": 1}
        config.write_text(json.dumps(self._settings | own))
        run = timed(self._bin / "onmt_train", "-config", config, THP_MEM_ALLOC_ENABLE=str(int(huge_pages)))
        reports = re.findall(r"bsz: *\d+/ *(\d+)/ *\d+; *\d+/ *(\d+) tok/s", run.output)
        return run, [(int(tokens), int(tokens) / int(rate)) for tokens, rate in reports]

    def train(self, steps: int, warm_up: int, huge_pages: bool = True) -> tuple[float, float]:
        """Target tokens a second after the warm-up, and peak memory."""
        run, reports = self._train(steps, huge_pages)
        tokens, seconds = map(sum, zip(*reports[warm_up:]))
        return tokens / seconds, run.peak_gb

    def search(self, sources: Ragged, batch_size: int, huge_pages: bool = True) -> tuple[float, float]:
        """Seconds a source for 30 forced steps at beam 200, by its own clock; and peak memory."""
        if not (models := sorted(self._work.glob("model_step_*.pt"))):
            self.train(2, 1)
            return self.search(sources, batch_size, huge_pages)
        run = timed(
            *(self._bin / "onmt_translate", "-model", models[-1], "-src", write_tokens(self._work / "input", sources)),
            *("-output", self._work / "output", "-batch_size", batch_size, "-batch_type", "sents", "-report_time"),
            *("-beam_size", 200, "-n_best", 200, "-max_length", 30, "-min_length", 29, "-max_length_ratio", 0),
            *("-length_penalty", "none"),
            TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1",
            THP_MEM_ALLOC_ENABLE=str(int(huge_pages)),
        )
        return float(re.search(r"Total translation time \(s\): ([\d.]+)", run.output)[1]) / len(sources), run.peak_gb
