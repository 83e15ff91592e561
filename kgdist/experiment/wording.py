"""What the report says in words: its findings, and what each system is."""

from collections.abc import Iterator

from kgdist.experiment.plan import System
from kgdist.experiment.results import Entry, Result, Results
from kgdist.models.families import DESCRIPTIONS, family_name

_LEVEL = 0.05
_TASKS = {
    "nofacts": "to reply in {} conversations without facts",
    "facts": "to reply in {} conversations from their facts",
    "autoencoder": "to repeat the facts of {} conversations",
}
_CONTROLS = {
    "wrong-facts": "is given the facts of another entity. If it reads its facts, it gets worse.",
    "changed-facts": "is given facts whose numbers were changed. If it reads them, its number precision holds.",
    "missing-facts": "is not given the facts that the person's reply rests on. It should decline.",
    "gold-facts": "is given exactly the facts that the person's reply rests on, as perfect retrieval would.",
    "constant": "No model: the same reply to everything, the one that did best on the dev rows.",
    "top-fact": "No model: the best-retrieved fact, word for word.",
    "quotes": "No model: it quotes the fact that answers, or declines. A trained model has to beat this.",
}


def _training(system: System) -> str:
    if system.untrained:
        return f"{system.untrained} as it comes, given its facts in a prompt. Training paid if it beats this."
    variant = system.config.variants.get(system.config.variant)
    tasks = [_TASKS[mix.task].format(mix.corpus) for mix in variant.mix] if variant else ["to reply from facts"]
    return f"{DESCRIPTIONS[family_name(system.config.model)]}, trained {', and '.join(tasks)}."


def description(entry: Entry) -> str:
    if entry.system is None:
        return _CONTROLS[entry.name]
    return _training(entry.system) if entry.control == "none" else f"{entry.system.title} {_CONTROLS[entry.control]}"


def _against_baseline(result: Result, baseline: str) -> str:
    if not (test := result.figures.against_baseline.get("bleu")):
        return ""
    verdict = "more than chance would give" if test.p_value < _LEVEL else "which chance could explain"
    return f" That is {test.difference:.1f} above {baseline}, {verdict}."


def _what_training_did(before: Result, after: Result) -> Iterator[str]:
    pairs = {name: [getattr(row.figures, name.lower()) for row in (before, after)] for name in ("accuracy", "BLEU")}
    if changes := [
        f"{name} from {old:.1f} to {new:.1f}" for name, (old, new) in pairs.items() if None not in (old, new)
    ]:
        yield f"Against the same model only prompted, training {after.title} took {', and '.join(changes)}."


def findings(results: Results, entries: list[Entry]) -> Iterator[str]:
    by_name, owners = {row.name: row for row in results.systems}, {entry.name: entry.system for entry in entries}
    models = [row for row in results.systems if not row.control]

    def with_its_system(control: str) -> Iterator[tuple[Result, Result]]:
        if owner := owners.get(control):
            yield by_name[control], by_name[owner.name]

    if results.synthetic:
        yield "This ran on a small made-up corpus, so it shows how the report works, and nothing about real data."
    if (surest := max(models, key=lambda row: row.figures.accuracy or 0)).figures.accuracy is not None:
        for row in filter(None, (surest, by_name.get("quotes"))):
            who = (
                f"Of the trained systems, {row.title} is most often right"
                if row is surest
                else "Quoting, with no model"
            )
            yield f"{who}: accuracy {row.figures.accuracy:.0f}%, with {row.figures.wrong:.0f}% of rows wrong."
    if (best := max(models, key=lambda row: row.figures.bleu or 0)).figures.bleu is not None:
        yield (
            f"Of the trained systems, {best.title} comes closest to what people replied, "
            f"with BLEU {best.figures.bleu:.1f} out of 100." + _against_baseline(best, results.baseline)
        )
        plain = max(
            (by_name[name] for name in ("constant", "top-fact", "quotes") if name in by_name),
            key=lambda row: row.figures.bleu or 0,
        )
        beaten = [row.title for row in models if (row.figures.bleu or 0) <= (plain.figures.bleu or 0)]
        yield f"With no model at all, the best baseline ({plain.title.lower()}) scores {plain.figures.bleu:.1f}." + (
            f" These do no better: {', '.join(beaten)}." if beaten else " Every system does better."
        )
    for name, owner in owners.items():
        if owner and owner.untrained:
            yield from _what_training_did(by_name[name], by_name[name.removesuffix("-prompted")])
    if exact := [row for row in models if row.figures.number_precision is not None]:
        top = max(exact, key=lambda row: row.figures.number_precision or 0)
        yield f"{top.title} has the most right numbers: {top.figures.number_precision:.0f}% of those that it says."
    for wrong, own in with_its_system("wrong-facts"):
        if own.figures.bleu is not None:
            change = f"from {own.figures.bleu:.1f} to {wrong.figures.bleu:.1f}"
            yield f"Given another entity's facts, the BLEU of {own.title} goes {change}."
    for missing, own in with_its_system("missing-facts"):
        yield (
            f"When the facts that it needs are taken away, {own.title} declines {missing.figures.declined:.0f}% of "
            f"questions; with them, {own.figures.declined:.0f}%."
        )
    if len(results.seeds) < 2:
        yield "Each system was trained once, so small gaps may be luck. The setting experiment.seeds trains it again."
