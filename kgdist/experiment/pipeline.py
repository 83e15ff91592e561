"""The paper's experiment: train, decode, tune, rerank, tabulate. Each stage skips what it has done."""

from kgdist import files
from kgdist.cluster import stop
from kgdist.config import Config, updated
from kgdist.experiment.plan import Layers, Plan, make_plan
from kgdist.experiment.report import html_report
from kgdist.experiment.results import Results, collect
from kgdist.experiment.tables import latex, make_tables, markdown
from kgdist.progress import notice
from kgdist.reranking.generation import generate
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


def _report(plan: Plan, synthetic: bool) -> Results:
    with files.locked(plan.out, wait=True):
        results, replies = collect(plan, synthetic)
        tables = make_tables(results)
        files.write_json(plan.out / "tables.json", results)
        files.write_bytes(plan.out / "tables.md", markdown(tables).encode())
        files.write_bytes(plan.out / "tables.tex", latex(tables).encode())
        files.write_bytes(plan.out / "report.html", html_report(plan, tables, replies).encode())
    notice(f"the tables and report.html are in {plan.out}")
    return results


def run_experiment(config: Config, overrides: Layers = (), synthetic: bool = False) -> Results | None:
    """Run `config.stage`, or all stages. Returns the results if this process wrote the report."""
    plan = make_plan(config, overrides)
    if config.stage in ("all", "train"):
        for system in (*plan.systems, plan.reverse):
            train(system.config)
    whole = config.stage in ("all", "generate") and _generate(plan)
    stop.check("what is finished is kept")
    return _report(plan, synthetic) if config.stage == "report" or (config.stage == "all" and whole) else None
