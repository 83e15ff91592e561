"""What a run shows of itself: progress lines, JSON Lines logs and TensorBoard events. Rank 0 keeps them."""

import html
import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
import psutil
import torch
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from kgdist.config import Config
from kgdist.evaluation.perplexity import exp_or_inf
from kgdist.progress import notice
from kgdist.settings import as_tree, flatten
from kgdist.training.batches.sampler import Step
from kgdist.training.engines.optimizer import Optimizer
from kgdist.training.engines.protocol import Outcome
from kgdist.training.run.checkpoints import Progress
from kgdist.training.run.folder import EVENTS, own_files
from kgdist.training.validation import DevLoss, Sample

METRICS, VALIDATION = "metrics.jsonl", "validation.jsonl"
_SECONDS_BETWEEN_LINES = 5.0


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """TensorBoard reads text as Markdown, but leaves a block of HTML alone."""

    def line(cells: Sequence[Any], tag: str) -> str:
        return (
            "<tr>" + "".join(f"<{tag}>{html.escape(' '.join(str(cell).split()))}</{tag}>" for cell in cells) + "</tr>"
        )

    return f"<table>{line(header, 'th')}{''.join(line(row, 'td') for row in rows)}</table>"


def _charts(title: str, by_stream: Mapping[str, float]) -> dict[str, float]:
    """One for each stream, and one for each corpus, which runs that reply with facts and without can share."""
    replying = ((stream.partition("/"), value) for stream, value in sorted(by_stream.items(), reverse=True))
    by_corpus = {corpus: value for (corpus, _, task), value in replying if task in ("nofacts", "facts")}
    return {f"{title}/{name}": value for name, value in (by_corpus | dict(by_stream)).items()}


class Monitor:
    def __init__(self, folder: Path, config: Config, progress: Progress, optimizer: Optimizer) -> None:
        """Cuts the logs back to where the checkpoint left them, so that each step stands in them once."""
        self._folder, self._config, self._optimizer = folder, config, optimizer
        (folder / "tensorboard").mkdir(exist_ok=True)
        self._sizes = dict(progress.log_sizes)
        for path in [folder / METRICS, folder / VALIDATION, *own_files(folder, EVENTS)]:
            if not (size := self._sizes.get(path.relative_to(folder).as_posix())):
                path.unlink(missing_ok=True)
            elif path.exists() and path.stat().st_size > size:
                os.truncate(path, size)
        events = f"tensorboard/events.out.tfevents.{int(time.time())}.{progress.step:09d}.{os.getpid()}"
        self._files = {name: (folder / name).open("ab") for name in (METRICS, VALIDATION, events)}
        self._events = RecordWriter(self._files[events])
        self._events.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        if not progress.step:
            settings = [(key, value) for key, value in flatten(as_tree(config)) if not key.startswith("variants.")]
            self._write(0, [summary.text("config", _table(("key", "value"), settings))])
        self._losses: dict[str, list[float]] = defaultdict(list)
        self._tokens, self._seconds, self._waited, self._last_line = 0, 0.0, 0.0, 0.0

    def _write(self, step: int, summaries: Sequence[Any], log: str = METRICS, rows: Sequence[Any] = ()) -> None:
        event = Event(wall_time=time.time(), step=step)
        for one in summaries:
            event.summary.MergeFrom(one)
        self._events.write(event.SerializeToString())
        self._files[log].write(msgspec.json.Encoder().encode_lines(rows))
        for file in self._files.values():
            file.flush()

    def step(self, step: Step, outcome: Outcome, progress: Progress, seconds: float, waited: float) -> None:
        self._losses[step.mix.stream].append(outcome.loss)
        self._tokens, self._seconds, self._waited = (
            self._tokens + step.tokens,
            self._seconds + seconds,
            self._waited + waited,
        )
        if step.number % self._config.train.log_every and step.number > 1:
            return
        figures = {
            "optimizer/gradient_norm": outcome.gradient_norm,
            "optimizer/learning_rate": outcome.learning_rate,
            "speed/tokens_per_second": self._tokens / self._seconds,
            "speed/data_wait_share": self._waited / self._seconds,
            "memory/host_gb": psutil.Process().memory_info().rss / 1e9,
            "memory/optimizer_gb": self._optimizer.nbytes / 1e9,
        }
        if torch.cuda.is_initialized():
            figures["memory/gpu_peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
        row = {"step": step.number, "task": step.mix.task, "corpus": step.mix.corpus, "loss": outcome.loss}
        row |= {"tokens": step.tokens, "skipped": not outcome.applied, "seconds": round(progress.seconds, 3)}
        row |= {name.partition("/")[2]: value for name, value in figures.items()}
        means = {stream: fmean(losses) for stream, losses in sorted(self._losses.items())}
        figures |= _charts("loss", means)
        figures |= {f"task_mix/{stream}": count / step.number for stream, count in progress.task_steps.items()}
        self._write(step.number, [summary.scalar(name, value) for name, value in figures.items()], METRICS, [row])
        if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            losses = "  ".join(f"{stream} {loss:.3f}" for stream, loss in means.items())
            rate = self._tokens / self._seconds
            notice(f"step {step.number}/{self._config.train.steps}  loss: {losses}  {rate:,.0f} tokens/s")
        self._losses.clear()
        self._tokens, self._seconds, self._waited = 0, 0.0, 0.0

    def validation(
        self,
        progress: Progress,
        losses: Mapping[str, DevLoss],
        figures: Mapping[str, Mapping[str, float]],
        samples: Sequence[Sample],
    ) -> None:
        """`figures` are those of decoded replies, by stream."""
        perplexities = {stream: exp_or_inf(result.loss) for stream, result in losses.items()}
        decoded = {name: value for own in figures.values() for name, value in own.items()}
        charts = _charts("dev_perplexity", perplexities) | {
            f"dev_replies/{name}": value for name, value in decoded.items()
        }
        summaries = [summary.scalar(name, value) for name, value in charts.items()]
        for number, sample in enumerate(samples, 1):
            row = sample.row
            lines = [("context", turn, "") for turn in row.context]
            lines += [("reply", sample.reply, ""), ("reference", row.response or "", "")]
            lines += [("fact", fact, f"{weight:.2f}") for fact, weight in zip(row.facts or (), sample.fact_weights)]
            summaries.append(summary.text(f"samples/{number}", _table(("", "text", "weight"), lines)))
        rows = [
            {"step": progress.step, "stream": stream, "loss": result.loss, "perplexity": perplexities[stream]}
            | {"tokens": result.tokens, "seconds": round(progress.seconds, 3)}
            | dict(figures.get(stream, {}))
            for stream, result in losses.items()
        ]
        self._write(progress.step, summaries, VALIDATION, rows)
        if losses:
            notice(
                f"step {progress.step}  dev perplexity: "
                + "  ".join(f"{s} {value:.2f}" for s, value in perplexities.items())
                + "".join(f"  {name} {value:.1f}" for name, value in decoded.items())
            )

    def sizes(self) -> dict[str, int]:
        """Put the logs on disk, and say how long they are, for a checkpoint to record."""
        for name, file in self._files.items():
            file.flush()
            os.fsync(file.fileno())
            self._sizes[name] = file.tell()
        return dict(self._sizes)

    def close(self) -> None:
        for file in self._files.values():
            file.close()
