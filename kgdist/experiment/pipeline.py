"""The paper's experiment: train, decode, tune, rerank, tabulate. Each stage skips what it has done."""

from pathlib import Path
from typing import Any

import msgspec

from kgdist import files
from kgdist.cluster import stop
from kgdist.cluster.identity import Identity, work_share
from kgdist.experiment.plan import Plan, make_plans
from kgdist.experiment.report import html_report
from kgdist.experiment.results import Results, collect, replies_output, weights_output
from kgdist.experiment.tables import latex, make_tables, markdown
from kgdist.models.card import read_card
from kgdist.outputs import Output, versioned
from kgdist.progress import notice
from kgdist.reranking.generation import generate
from kgdist.reranking.nbest import continuing
from kgdist.reranking.writing import nbest_output
from kgdist.settings import Choices, updated
from kgdist.training.trainer import train


def _generate(plans: list[Plan]) -> bool:
    """Whether this worker saw every list whole. The last of several workers to finish does."""
    unfinished = []
    for plan in plans:
        for system, split, control in plan.decodes():
            out = plan.nbest(system, split, control)
            paths = {"model": system.run, "reverse": plan.reverse.run, "data": system.dataset.location, "out": out}
            own: dict[str, Any] = {
                "paths": {key: str(path) for key, path in paths.items()},
                "split": split,
                "control": control,
            }
            # Where a family searches in its own way, it does not share the other systems' settings.
            search = read_card(system.run).search
            own["decode"] = {key: getattr(system.config.decode, key) for key in search}
            own["decode"] |= {
                key: search[key] for key in search if system.untrained and f"decode.{key}" not in system.typed
            }
            if plan.checker and not plan.config.decode.checker:
                own["decode"]["checker"] = str(plan.checker.run)
            if not generate(continuing(updated(plan.config, own), system.typed)):
                unfinished.append(out)
    return all(map(Path.exists, unfinished))


def _pages(out: Path) -> list[Output]:
    """The places of the tables and the report, once it is clear that none holds a file of the user's."""
    summary = Output(out / "tables.json", True, versioned("kgdist-results"))
    from_first_release = summary.is_taken and msgspec.json.decode(summary.path.read_bytes())["version"] == 1
    pages = [Output(out / name, True) for name in ("tables.md", "tables.tex", "report.html")]
    for page in pages:
        if from_first_release and page.is_taken:  # it kept no list of what it wrote
            page.note(page.path)
        page.require_own()
    return [summary, *pages]


def _report(out: Path, plans: list[Plan], synthetic: bool) -> Results:
    with files.locked(out, wait=True):
        results, entries = collect(plans, synthetic)
        tables = make_tables(results)
        texts = markdown(tables), latex(tables), html_report(plans[0], results, tables, entries)
        for page, content in zip(_pages(out), (files.json_document(results), *map(str.encode, texts))):
            page.write(content)
    notice(f"the tables and report.html are in {out}")
    return results


def _train(plans: list[Plan], shared: bool) -> None:
    """If they are `shared`, each task of a SLURM array takes its turn of the runs, with all its ranks."""
    task, tasks = work_share(Identity()) if shared else (0, 1)
    for system in [system for plan in plans for system in plan.runs][task::tasks]:
        train(system.config)


def run_experiment(choices: Choices, synthetic: bool = False) -> Results | None:
    """Run `config.stage`, or all stages. Returns the results if this process wrote the report."""
    config, plans, out = choices.config, make_plans(choices), Path(choices.config.paths.out)
    _pages(out)
    for plan in plans:
        for system, split, control in plan.decodes():
            nbest_output(plan.nbest(system, split, control), config.overwrite)
            weights_output(plan, system)
            replies_output(plan, system.name if control == "none" else control)
    if config.stage in ("all", "train"):
        _train(plans, shared=config.stage == "train")
    whole = config.stage in ("all", "generate") and _generate(plans)
    stop.check("what is finished is kept")
    return _report(out, plans, synthetic) if config.stage == "report" or (config.stage == "all" and whole) else None
