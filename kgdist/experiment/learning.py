"""`learn`: from documents to rows, a trained model, and a report. Each stage skips what it has done."""

import json
import shlex
from collections.abc import Callable
from dataclasses import replace as changed
from pathlib import Path

from msgspec.structs import replace

from kgdist import files
from kgdist.cluster import stop
from kgdist.config import Config
from kgdist.credentials import is_url
from kgdist.data.dataset import Dataset, stored_settings
from kgdist.errors import KgdistError
from kgdist.evaluation.bootstrap import spread
from kgdist.evaluation.correctness import is_labelled
from kgdist.evaluation.metrics import Figures
from kgdist.experiment.contest import QUOTES, Contest, Standing, Verdict, best_to_serve
from kgdist.experiment.report import EXAMPLES, cited, rendered, wrong_against_answered_plot
from kgdist.experiment.tables import Table, figure_cell
from kgdist.inputs.readers import read_conversations
from kgdist.models.card import read_vocabulary
from kgdist.models.families import family_vocabulary, untrained_name
from kgdist.outputs import Output, versioned
from kgdist.preparing.prepare import prepare
from kgdist.progress import notice
from kgdist.records import Conversation
from kgdist.reranking.calibration import labelled
from kgdist.reranking.weights import Expected
from kgdist.settings import Choices, as_tree, continued, flatten, updated
from kgdist.synthesis.job import Report
from kgdist.synthesis.rows import Replier
from kgdist.synthesis.teachers import teacher_of
from kgdist.training.run import folder as run_folder
from kgdist.training.trainer import train

RECIPE = "documents"
_OF_REPLIES = ("reader.", "knowledge.", "decode.")  # the settings that a server must be given too


def real_questions(config: Config) -> list[Conversation]:
    if not config.paths.input:
        return []
    rows = list(read_conversations([config.paths.input], config.reader))
    return labelled(rows, config.evaluate.max_wrong)


def _trained(choices: Choices, rows: Path) -> Config:
    config, out, typed = choices.config, Path(choices.config.paths.out), choices.typed()
    inputs = updated(config, {"paths": {"train": [str(rows)], "out": str(out / "data")}})
    stored = None if config.overwrite else stored_settings(out / "data")
    is_kept = stored and "model.backbone" not in typed
    vocabulary = read_vocabulary(out / "data") if is_kept else family_vocabulary(config)
    prepare(continued(inputs, stored, typed), vocabulary, alone=True)
    stop.check("what is finished is kept")
    run = updated(config, {"paths": {"data": str(out / "data"), "out": str(out / "run")}})
    train(run := continued(run, None if config.overwrite else run_folder.stored_settings(out / "run"), typed))
    return run


def _held_out(data: Dataset) -> list[Conversation]:
    """As they were asked, before retrieval."""
    rows = [row for split in ("dev", "test") if data.has("grounded", split) for row in data.rows("grounded", split)]
    if not (rows := list(filter(is_labelled, rows))):
        raise KgdistError("these documents give too few rows to hold any out; pass labelled questions as --input")
    return [replace(row, entities=None, facts=None, fact_entities=None, origins=None, question=None) for row in rows]


def _cell(figures: Figures | Expected | None, name: str) -> str:
    return figure_cell(getattr(figures, name), 1, (), figures.intervals.get(name, ())) if figures else "-"


def table(verdict: Verdict) -> Table:
    def cells(one: Standing) -> list[str]:
        own = [_cell(one.as_it_comes, name) for name in ("accuracy", "wrong", "declined")]
        return own + [_cell(one.calibrated, name) for name in ("accuracy", "wrong")]

    source = "that you gave" if verdict.real_questions else "that the teacher wrote about passages held out of training"
    return Table(
        "Right, wrong and declined",
        f"{verdict.systems[0].as_it_comes.replies:,} questions {source}. Brackets hold 95% intervals. The calibrated "
        "figures are cross-validated: each row is answered with weights that were fitted to the others.",
        ["System", "Accuracy %", "Wrong %", "Declined %", "Calibrated: accuracy %", "Calibrated: wrong %"],
        [[one.title, *cells(one)] for one in verdict.systems],
    )


def advice(verdict: Verdict, choices: Choices) -> tuple[str, str]:
    """In words, and as a command."""
    best = next(one for one in verdict.systems if one.name == verdict.serve)
    flags = [("--model", best.model), ("--weights", verdict.real_questions and best.calibrated and best.weights)]
    typed = {key for key in choices.typed() if key.startswith(_OF_REPLIES)}
    flags += [
        ("--set", f"{key}={json.dumps(own, ensure_ascii=False)}")
        for key, own in flatten(as_tree(choices.config))
        if key in typed
    ]
    words = [word for flag, value in flags if value for word in (flag, str(value))]
    if not verdict.real_questions:
        said = (
            "Serve quoting for now. The teacher's questions repeat the documents' words and were kept because the "
            "check passed them, so they cannot show that a model is better. Label real ones, and pass them as --input."
        )
    elif best.name == QUOTES:
        said = "Serve quoting. No model is two points more accurate on your questions without being wrong more often."
    else:
        said = (
            f"Serve {best.model}. It is the most accurate on your questions, and is wrong no more often than quoting."
        )
    return said, shlex.join(["kgdist", "serve", "--facts", *choices.config.paths.facts, *words])


def learn(
    choices: Choices, asked: list[Conversation], made: Report, quoting: Replier, replier_of: Callable[[str], Replier]
) -> Verdict:
    """`made` is the report on `rows.jsonl`, and `asked` are the real questions, if any."""
    config, out = choices.config, Path(choices.config.paths.out)
    summary, page = Output(out / "verdict.json", True, versioned("kgdist-verdict")), Output(out / "report.html", True)
    page.require_own()
    run = _trained(changed(choices, recipes=[RECIPE, *choices.recipes]), out / "rows.jsonl")
    rows = asked or _held_out(Dataset(run.paths.data))
    contest = Contest(config, [replace(row, id=number) if row.id is None else row for number, row in enumerate(rows)])

    teacher, backbone = config.paths.teacher, untrained_name(run.model)
    models = {"trained": ("Trained on the rows", run.paths.out)}
    models |= {"prompted": (f"{backbone}, only prompted", backbone)} if backbone else {}
    models |= {} if is_url(teacher) or teacher == backbone else {"teacher": (f"{teacher}, the teacher", teacher)}
    judged = [contest.of(QUOTES, "Quoting", "", quoting)]
    judged += [contest.of(name, title, model, replier_of(model)) for name, (title, model) in models.items()]
    if is_url(teacher):
        judged.append(contest.of_remote("teacher", "The teacher", teacher_of(config), quoting))

    standings, entries = map(list, zip(*judged))
    verdict = Verdict(serve=best_to_serve(standings, bool(asked)), real_questions=bool(asked), systems=standings)
    numbers = spread(range(len(contest.rows)), 2 * EXAMPLES)
    content = rendered(
        "learning.html",
        advice=advice(verdict, choices),
        table=table(verdict),
        risks=wrong_against_answered_plot(entries, quoting.config.knowledge.language),
        made=made,
        examples=[
            [(entry.title, entry.replies[number], cited(entry.replies[number])) for entry in entries]
            for number in numbers
        ],
    )
    summary.write(files.json_document(verdict))
    page.write(content.encode())
    notice(f"the report is {page.path}")
    return verdict
