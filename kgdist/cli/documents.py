"""The commands that start from documents alone."""

import functools
from pathlib import Path

from kgdist.cli.request import Request, columns, printable
from kgdist.cluster.identity import identify, work_share
from kgdist.errors import KgdistError
from kgdist.serving.responder import Responder
from kgdist.synthesis import job
from kgdist.synthesis.teachers import teacher_of


def _rows(request: Request) -> tuple[job.Report | None, Responder]:
    """With the responder that has judged them."""
    job.rows_output(request.config)
    request = request.with_flags(dict(job.stored_settings(request.config, request.typed()), **{"decode.check": True}))
    teacher, quoting = (
        teacher_of(request.config),
        Responder(None, request.config.paths.facts, settings=request.layers()),
    )
    return job.synthesize(request.config, quoting, teacher), quoting


def synthesize(request: Request) -> None:
    if report := _rows(request)[0]:
        rows = [(f"kept: {kind}", f"{count:,}") for kind, count in report.kept.items()]
        rows += [(f"dropped: {reason}", f"{count:,}") for reason, count in report.dropped.items()]
        made = f"{sum(report.kept.values()):,} rows from {report.job.passages:,} passages"
        request.show(report, f"{request.config.paths.out}: {made}\n{columns(rows)}")


def learn(request: Request) -> None:
    from kgdist.experiment import learning

    config = request.config
    if work_share(identify())[1] > 1:
        raise KgdistError("learn is one process; on a cluster, run its stages as docs/learning.md shows")
    asked = learning.real_questions(config)
    made, quoting = _rows(request.with_flags({"paths.out": str(Path(config.paths.out) / "rows.jsonl")}))
    assert made
    replier_of = functools.partial(Responder, facts=config.paths.facts, settings=request.layers())
    verdict = learning.learn(request, asked, made, quoting, replier_of)
    table, (words, command) = learning.table(verdict), learning.advice(verdict, request)
    rows = [table.header, *([printable(cell) for cell in row] for row in table.rows)]
    request.show(verdict, f"{columns(rows)}\n{table.note}\n\n{printable(words)}\n  {command}")
