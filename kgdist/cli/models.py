"""The commands that train and run models. Each imports its work when it runs, once its signal handlers are in."""

import functools
from dataclasses import replace
from pathlib import Path

from kgdist.cli.request import Request, columns
from kgdist.cluster.identity import identify
from kgdist.config import CHECKER, Config
from kgdist.data.dataset import Dataset
from kgdist.errors import KgdistError
from kgdist.experiment.demo import DEMO_FOLDER, DEMO_RECIPE, toy_data
from kgdist.models.card import read_card
from kgdist.progress import notice
from kgdist.reranking import nbest
from kgdist.settings import as_tree, build_config, continued, flatten, merged, read_recipe
from kgdist.training.engines.deepspeed_config import read_deepspeed_file
from kgdist.training.run import folder as run_folder


def _note_prepared_settings(request: Request, data: str) -> None:
    """Say which settings are asked for in vain, because `prepare` has fixed them."""
    asked = dict(flatten(functools.reduce(merged, request.layers(), {})))
    wanted, fixed = dict(flatten(as_tree(request.config))), dict(flatten(Dataset(data).settings))
    ignored = [
        f"{key}={wanted[key]} (it has {fixed[key]})" for key in asked if key in fixed and fixed[key] != wanted[key]
    ]
    if ignored and identify().rank == 0:
        notice(f"{data} is already prepared, so these have no effect: {', '.join(ignored)}; give them to `prepare`")


def _training_config(request: Request) -> Config:
    """A run that is begun goes on from its own settings, unless it is to be replaced by a different one."""
    paths, out = request.config.paths, Path(request.config.paths.out)
    below = [] if paths.data else [read_recipe(DEMO_RECIPE)]
    request = request if paths.data else request.with_flags({"paths.data": toy_data(Path(DEMO_FOLDER))})
    if paths.init_from:  # the sizes come with the weights
        started = run_folder.warm_started(out, paths.init_from)
        below.append({"model": started["model"] if started else as_tree(read_card(paths.init_from).model)})
    from_file = read_deepspeed_file(paths.deepspeed_config, identify().size).settings
    new = build_config(*below, *request.layers(from_file))
    config = continued(new, run_folder.stored_settings(out), request.typed(from_file))
    data = Dataset(config.paths.data).manifest.fingerprint
    if not paths.data and not run_folder.is_on_data(out, data):
        raise KgdistError(f"{out} was trained on data of yours, and is never replaced by the toy run; pass --data")
    return new if new.overwrite and not run_folder.is_same_run(out, config, data) else config


def train(request: Request) -> None:
    if not request.config.paths.out:
        if request.config.paths.data:
            raise KgdistError("train needs --out")
        request = request.with_flags({"paths.out": "runs/toy"})
    request = request.under(CHECKER) if request.config.variant.lower() == CHECKER else request
    config = _training_config(request)
    _note_prepared_settings(request, config.paths.data)

    from kgdist.training import trainer

    result = trainer.train(config)
    if identify().rank == 0:
        dev = "" if result.dev_perplexity is None else f", dev perplexity {result.dev_perplexity:.2f}"
        request.show(result, f"{result.model}: {result.variant} at step {result.best_step} of {result.steps}{dev}")


def perplexity(request: Request) -> None:
    from kgdist.cluster.device import claim_device
    from kgdist.evaluation import perplexity as measure
    from kgdist.models.export import load_export

    config, dataset = request.config, Dataset(request.config.paths.data)
    _note_prepared_settings(request, config.paths.data)
    rows = dataset.rows(dataset.main_corpus(config.corpus), config.split)
    export = load_export(config.paths.model, claim_device(identify(), config.device))
    result = measure.perplexity(export, rows, config.control, config.seed)
    result.own_data = export.note_other_data(dataset)
    lines = [
        ("perplexity", f"{result.perplexity:.3f} ({result.interval[0]:.3f} to {result.interval[1]:.3f})"),
        ("word perplexity", f"{result.word_perplexity:.3f}, with {result.unknown_rate:.2f}% of tokens unknown"),
        (
            "measured on",
            f"{result.examples:,} rows, {result.tokens:,} tokens, {result.words:,} words; control: {result.control}",
        ),
    ]
    request.show(result, columns(lines, right=False))


def generate(request: Request) -> None:
    from kgdist.reranking import generation

    paths = request.config.paths
    _note_prepared_settings(request, paths.data)
    config = build_config(read_card(paths.model).defaults, *request.layers())
    if generation.generate(nbest.continuing(config, request.typed())):
        print(paths.out)


def rescore(request: Request) -> None:
    from kgdist.reranking import generation

    if generation.rescore(request.config):
        print(request.config.paths.out)


def experiment(request: Request, synthetic: bool = False) -> None:
    if request.config.stage == "count":
        from kgdist.experiment.plan import training_jobs

        print(training_jobs(request.config))
        return
    from kgdist.experiment.pipeline import run_experiment
    from kgdist.experiment.tables import make_tables, markdown

    _note_prepared_settings(request, request.config.paths.data)
    if results := run_experiment(request, synthetic):
        request.show(results, markdown(make_tables(results)))


def demo(request: Request) -> None:
    folder = Path(request.config.paths.out or DEMO_FOLDER)
    paths = {"paths.data": toy_data(folder), "paths.out": str(folder / "experiment")}
    experiment(replace(request, recipes=[DEMO_RECIPE, *request.recipes]).with_flags(paths), synthetic=True)


def doctor(request: Request) -> None:
    from kgdist.cli.doctor import diagnose

    findings = diagnose(request.config)
    if identify().rank == 0:
        rows = [("ok" if one.ok else "FAILED", one.check, line) for one in findings for line in one.detail.splitlines()]
        request.show({"findings": findings}, columns(rows, right=False))
    if failed := [one for one in findings if not one.ok]:
        raise KgdistError(f"{failed[0].check}: {failed[0].detail}")
