"""The commands that train and run models. Each imports its work when it runs, once its signal handlers are in."""

from pathlib import Path

from kgdist.cli.request import Request, columns
from kgdist.cluster.identity import identify
from kgdist.config import as_tree, read_recipe, updated
from kgdist.data.dataset import Dataset
from kgdist.errors import KgdistError
from kgdist.experiment.demo import DEMO_FOLDER, DEMO_RECIPE, toy_data
from kgdist.model.card import read_card
from kgdist.training.deepspeed_config import read_deepspeed_file


def train(request: Request) -> None:
    paths, me = request.config.paths, identify()
    below = {} if paths.data else read_recipe(DEMO_RECIPE) | {"paths": {"out": "runs/toy"}}
    if paths.init_from:  # the sizes come with the weights
        below["model"] = as_tree(read_card(paths.init_from).model)
    config = request.layered(below, read_deepspeed_file(paths.deepspeed_config, me.size).settings)
    if not config.paths.out:
        raise KgdistError("train needs --out")
    if not paths.data:
        config = updated(config, {"paths.data": toy_data(Path(DEMO_FOLDER))})

    from kgdist.training import trainer

    result = trainer.train(config)
    if me.rank == 0:
        dev = "" if result.dev_perplexity is None else f", dev perplexity {result.dev_perplexity:.2f}"
        request.show(result, f"{result.model}: {result.variant} at step {result.best_step} of {result.steps}{dev}")


def perplexity(request: Request) -> None:
    from kgdist.cluster.device import claim_device
    from kgdist.evaluation import perplexity as measure
    from kgdist.model.export import load_export

    config, dataset = request.config, Dataset(request.config.paths.data)
    rows = dataset.rows(dataset.main_corpus(config.corpus), config.split)
    result = measure.perplexity(
        load_export(config.paths.model, claim_device(identify())), rows, config.control, config.seed
    )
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
    from kgdist.decoding import generation

    bonus = read_card(request.config.paths.model).length_bonus
    if generation.generate(request.layered({"decode.length_bonus": bonus})):
        print(request.config.paths.out)


def rescore(request: Request) -> None:
    from kgdist.decoding import generation

    if generation.rescore(request.config):
        print(request.config.paths.out)


def experiment(request: Request, synthetic: bool = False) -> None:
    from kgdist.experiment.pipeline import run_experiment
    from kgdist.experiment.tables import make_tables, markdown

    if results := run_experiment(request.config, request.overrides, synthetic):
        request.show(results, markdown(make_tables(results)))


def demo(request: Request) -> None:
    folder = Path(request.config.paths.out or DEMO_FOLDER)
    paths = {"paths.data": toy_data(folder), "paths.out": str(folder / "experiment")}
    experiment(Request([read_recipe(DEMO_RECIPE), *request.recipes], [*request.overrides, paths], ()), synthetic=True)


def doctor(request: Request) -> None:
    from kgdist.training.doctor import diagnose

    findings = diagnose(request.config)
    if identify().rank == 0:
        rows = [("ok" if one.ok else "FAILED", one.check, line) for one in findings for line in one.detail.splitlines()]
        request.show({"findings": findings}, columns(rows, right=False))
    if failed := [one for one in findings if not one.ok]:
        raise KgdistError(f"{failed[0].check}: {failed[0].detail}")
