"""The paper's experiment: train, decode, tune, rerank, tabulate. Each stage skips what it has done."""

import msgspec

from kgdist import files
from kgdist.cluster import stop
from kgdist.config import Config
from kgdist.experiment.plan import Layers, Plan, make_plan
from kgdist.experiment.report import html_report
from kgdist.experiment.results import Results, collect, replies_output, weights_output
from kgdist.experiment.tables import latex, make_tables, markdown
from kgdist.outputs import Output, versioned
from kgdist.progress import notice
from kgdist.reranking.generation import generate
from kgdist.reranking.writing import nbest_output
from kgdist.settings import updated
from kgdist.training.trainer import train


def _generate(plan: Plan) -> bool:
    """Whether this worker saw every list whole. The last of several workers to finish does."""
    whole = True
    for system, split, control in plan.decodes():
        paths = {
            "model": str(system.run),
            "reverse": str(plan.reverse.run),
            "out": str(plan.nbest(system, split, control)),
        }
        whole &= generate(updated(plan.config, {"paths": paths, "split": split, "control": control}))
    return whole or all(plan.nbest(*decode).exists() for decode in plan.decodes())


def _pages(plan: Plan) -> list[Output]:
    """The places of the tables and the report, once it is clear that none holds a file of the user's."""
    summary = Output(plan.out / "tables.json", True, versioned("kgdist-results"))
    from_first_release = summary.is_taken and msgspec.json.decode(summary.path.read_bytes())["version"] == 1
    pages = [Output(plan.out / name, True) for name in ("tables.md", "tables.tex", "report.html")]
    for page in pages:
        if from_first_release and page.is_taken:  # it kept no list of what it wrote
            page.note(page.path)
        page.require_own()
    return [summary, *pages]


def _report(plan: Plan, synthetic: bool) -> Results:
    with files.locked(plan.out, wait=True):
        results, replies = collect(plan, synthetic)
        tables = make_tables(results)
        texts = markdown(tables), latex(tables), html_report(plan, tables, replies)
        for page, content in zip(_pages(plan), (files.json_document(results), *map(str.encode, texts))):
            page.write(content)
    notice(f"the tables and report.html are in {plan.out}")
    return results


def run_experiment(config: Config, overrides: Layers = (), synthetic: bool = False) -> Results | None:
    """Run `config.stage`, or all stages. Returns the results if this process wrote the report."""
    plan = make_plan(config, overrides)
    _pages(plan)
    for system, split, control in plan.decodes():
        nbest_output(plan.nbest(system, split, control), config.overwrite)
        weights_output(plan, system)
        replies_output(plan, system.name if control == "none" else control)
    if config.stage in ("all", "train"):
        for system in (*plan.systems, plan.reverse):
            train(system.config)
    whole = config.stage in ("all", "generate") and _generate(plan)
    stop.check("what is finished is kept")
    return _report(plan, synthetic) if config.stage == "report" or (config.stage == "all" and whole) else None
