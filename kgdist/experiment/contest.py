"""A model trained on documents against its backbone, its teacher and quoting: each as it would be served."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from kgdist import files
from kgdist.config import Config
from kgdist.evaluation.metrics import Figures, measure, summarise
from kgdist.experiment.results import Entry, cached
from kgdist.formats import Versioned
from kgdist.outputs import REPLIES, Output, versioned
from kgdist.progress import progress_bar
from kgdist.records import Conversation
from kgdist.reranking.calibration import calibrate, can_calibrate, wrong_against_answered
from kgdist.reranking.nbest import NBestRow
from kgdist.reranking.weights import Expected
from kgdist.synthesis import prompts
from kgdist.synthesis.journal import Journal
from kgdist.synthesis.rows import Replier
from kgdist.synthesis.teachers import Teacher

QUOTES = "quotes"
_ROWS_AT_ONCE = 64
_LEAST_GAIN = 2.0  # points of accuracy, for which a model is worth its slower replies


class Standing(msgspec.Struct):
    name: str
    title: str
    model: str | None  # what `--model` takes: "" to quote, and None if kgdist cannot serve it
    as_it_comes: Figures
    calibrated: Expected | None
    weights: str

    @property
    def expected(self) -> Figures | Expected:
        return self.calibrated or self.as_it_comes


class Verdict(Versioned, kw_only=True):
    format: str = "kgdist-verdict"
    version: int = 1
    serve: str  # a system's name
    real_questions: bool  # or else the teacher's, about passages that were held out
    systems: list[Standing]


def best_to_serve(standings: Sequence[Standing], real_questions: bool) -> str:
    """Quoting, unless real questions show a model to be clearly more accurate, and no more often wrong."""
    quotes = next(one.expected for one in standings if one.name == QUOTES)
    better = [
        one
        for one in standings
        if real_questions
        and one.model
        and (one.expected.accuracy or 0) >= (quotes.accuracy or 0) + _LEAST_GAIN
        and (one.expected.wrong or 0) <= (quotes.wrong or 0)
    ]
    return max(better, key=lambda one: one.expected.accuracy or 0).name if better else QUOTES


@dataclass(frozen=True)
class Contest:
    config: Config
    rows: list[Conversation]

    @property
    def out(self) -> Path:
        return Path(self.config.paths.out)

    def _lists(self, name: str, key: object, work: Callable[[list[Conversation]], list[NBestRow]]) -> list[NBestRow]:
        lists: list[NBestRow] = []
        with progress_bar(name, "rows", len(self.rows)) as bar:
            for start in range(0, len(self.rows), _ROWS_AT_ONCE):
                rows = self.rows[start : start + _ROWS_AT_ONCE]
                lists += cached(self.out, [key, rows], list[NBestRow], functools.partial(work, rows))
                bar.update(len(rows))
        return lists

    def _judged(
        self, name: str, title: str, model: str | None, lists: list[NBestRow], replier: Replier
    ) -> tuple[Standing, Entry]:
        config, usual = self.config, replier.chooser
        replies, fitted, path = list(map(usual.reply, lists)), usual.weights, self.out / "weights" / f"{name}.json"
        if config.evaluate.max_wrong or can_calibrate(lists):
            fitted = calibrate(lists, usual, config.evaluate.max_wrong, config.seed)
        fitted = replace(fitted, model=replier.models[0], checker=replier.checker)
        Output(path, True, versioned("kgdist-weights")).write(files.json_document(fitted))
        Output(self.out / "replies" / f"{name}.jsonl", True, REPLIES).write(files.json_lines(replies))
        figures = summarise([measure(replies, config.evaluate, config.seed, usual.language, overlaps=False)])
        entry = Entry(name, title, replies, curve=wrong_against_answered(lists, usual))
        return Standing(name, title, model, figures, fitted.expected, str(path)), entry

    def of(self, name: str, title: str, model: str, replier: Replier) -> tuple[Standing, Entry]:
        lists = self._lists(name, replier.fingerprint, lambda rows: list(replier.lists(rows)))
        return self._judged(name, title, model, lists, replier)

    def of_remote(self, name: str, title: str, teacher: Teacher, quoting: Replier) -> tuple[Standing, Entry]:
        """It reads the fact that quoting would, and its replies pass the same check."""
        lists = self._lists(name, quoting.fingerprint, lambda rows: list(quoting.lists(rows)))
        ask = Journal(teacher, self.out / "cache" / f"{files.fingerprint(teacher.identity)}.journal")
        asked = {
            number: prompts.for_reply(row.facts[row.evidence.facts[0]], row.context[-1])
            for number, row in enumerate(lists)
            if row.evidence and row.evidence.facts
        }
        for number, said in zip(asked, ask(list(asked.values()))):
            row, declines = quoting.with_candidate(lists[number], prompts.answer_in(said)), prompts.declines(said)
            lists[number] = replace(row, declined=declines, declining=float(declines))
        return self._judged(name, title, None, lists, quoting)
