"""The commands that work on corpora."""

from pathlib import Path

from kgdist.cli.request import Request, columns, printable
from kgdist.cluster.identity import identify
from kgdist.data import inspection
from kgdist.data.dataset import Dataset, Manifest, Vocabulary, stored_settings
from kgdist.inputs.importers.convert import convert
from kgdist.models.card import read_vocabulary
from kgdist.models.families import family_vocabulary
from kgdist.preparing import prepare as preparation
from kgdist.preparing.leaks import IN_FACTS
from kgdist.preparing.stages import GOLD_RECALL, GOLD_ROWS
from kgdist.preparing.token_notes import RESPELT, UNREAD_SYSTEM
from kgdist.progress import notice
from kgdist.settings import continued


def import_(request: Request) -> None:
    result = convert(request.operands[0], request.operands[1:], request.config)
    lines = [f"{path}: {rows:,} rows" for path, rows in result.written.items()]
    request.show(
        result, "\n".join(lines + [f"left out {count:,}: {reason}" for reason, count in result.left_out.items()])
    )


def _report(manifest: Manifest) -> str:
    lines = []
    for name, report in manifest.report.items():
        lines.append(f"{name}: {report.read:,} read, {report.kept:,} kept")
        lines += [f"  dropped {count:,}: {reason}" for reason, count in report.dropped.items()]
        lines += [f"  {note}: {count:,}" for note, count in report.notes.items() if note != GOLD_RECALL]
        linked, unlinked = (report.notes.get(note, 0) for note in ("linked by the context", "linked to no entity"))
        if linked + unlinked:
            lines.append(f"  link coverage: {linked / (linked + unlinked):.1%} of the rows that were given no entities")
        if labelled := report.notes.get(GOLD_ROWS):
            recall = report.notes.get(GOLD_RECALL, 0) / labelled / 1e6
            lines.append(f"  recall at {manifest.knowledge.top_k} of the gold facts: {recall:.1%}, the mean over rows")
    lines.append(f"vocabulary: {manifest.vocabulary:,} ({manifest.tokenizer.type}); dev and test: {manifest.holdout}")
    sizes = [(name, f"{count:,}") for name, count in (manifest.streams | manifest.held_out).items()]
    return "\n".join([*lines, "", columns([("stream", "examples"), *sizes])])


def _vocabulary(request: Request, is_begun: bool) -> Vocabulary | None:
    """The one that the data takes over, if any. Data that is begun keeps its own, whatever today's recipe names."""
    paths = request.config.paths
    if paths.tokenizer:
        return read_vocabulary(paths.tokenizer)
    has_one = is_begun and Dataset(paths.out).manifest.recipe["inputs"]["tokenizer"]
    kept = read_vocabulary(paths.out) if has_one else None
    if is_begun and "model.backbone" not in request.typed():
        return kept
    new = family_vocabulary(request.config)
    return kept if kept and new and kept.tokenizer.has_ids_of(new.tokenizer) else new


def prepare(request: Request) -> None:
    stored = None if request.config.overwrite else stored_settings(Path(request.config.paths.out))
    config = continued(request.config, stored, request.typed())
    dataset = preparation.prepare(config, _vocabulary(request, is_begun=config is not request.config))
    if identify().rank == 0:
        if not dataset.has(dataset.main_corpus(), "dev"):
            notice("no dev rows could be held out, so training will not validate; pass --dev, or more varied dialogues")
        for name, report in dataset.manifest.report.items():
            if copied := report.notes.get(IN_FACTS):
                total = sum(rows for split, rows in dataset.manifest.held_out.items() if split.startswith("grounded/"))
                notice(
                    f"{copied:,} of {total:,} held-out responses stand word for word in the facts; "
                    "on those rows, perplexity and BLEU measure copying, not answering"
                )
            if unread := report.notes.get(UNREAD_SYSTEM):
                notice(
                    f"{unread:,} rows of --{name} have a system prompt, which only a pretrained model reads; "
                    "facts belong in --facts, or in a chat's `documents`"
                )
            lacked = sum(report.notes.get(note, 0) for note in ("unknown target tokens", RESPELT))
            unknown = lacked / report.notes.get("target tokens", 1)
            if unknown > 0.01 and dataset.manifest.tokenizer.type == "backbone":
                notice(
                    f"the backbone cannot write {unknown:.0%} of the tokens in --{name}; choose one for its language"
                )
        request.show(dataset.manifest, _report(dataset.manifest))


def inspect(request: Request) -> None:
    config, dataset = request.config, Dataset(request.config.paths.data)
    summaries = inspection.inspect(dataset, config.stream, config.examples, config.seed)
    rows = [("stream", "examples", "source mean/p95/max", "target mean/p95/max", "unknown", "with facts")]
    for name, one in summaries.items():
        source, target = (f"{n.mean:.1f}/{n.p95:.0f}/{n.longest}" for n in (one.source_tokens, one.target_tokens))
        rows.append(
            (name, f"{one.examples:,}", source, target, f"{one.unknown_rate:.2f}%", f"{one.link_coverage:.1f}%")
        )
    shown = config.stream or ("grounded/facts" if "grounded/facts" in summaries else next(iter(summaries)))
    lines = [
        columns(rows),
        "",
        f"Lengths are in tokens, of a vocabulary of {dataset.manifest.vocabulary:,}. From {shown}:",
    ]
    for row in summaries[shown].shown:
        parts = [
            *[("system", row.system)] * bool(row.system),
            *(("context", turn) for turn in row.context),
            *(("fact", fact) for fact in row.facts or ()),
            ("target", row.response),
        ]
        lines += ["", *(f"  {label:8} {printable(text or '')}" for label, text in parts)]
    request.show(summaries, "\n".join(lines))
