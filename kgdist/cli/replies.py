"""The commands that work on N-best lists and replies. None imports torch, but for a trained checker."""

import re
from pathlib import Path

import msgspec

from kgdist import files
from kgdist.cli.request import Request, columns, expectation, printable
from kgdist.errors import KgdistError
from kgdist.formats import read_versioned
from kgdist.inputs.readers import read_replies
from kgdist.outputs import REPLIES, Output, versioned
from kgdist.progress import notice
from kgdist.reranking import choice
from kgdist.reranking.weights import read_weights


def _output(request: Request, kind: re.Pattern[bytes] | None = None) -> Output:
    return Output(request.config.paths.out, request.config.overwrite, kind)


def tune(request: Request) -> None:
    from kgdist.reranking import mert

    config, output = request.config, _output(request, versioned("kgdist-weights"))
    weights = mert.tune(Path(config.paths.nbest), config.evaluate, config.seed)
    if not weights.reverse:
        notice(f"{config.paths.nbest} has no reverse scores, so only gamma is tuned; `kgdist rescore` adds them")
    if not weights.bleu:
        notice(
            "no weights give any BLEU on these lists, so the tuned ones mean nothing; use more rows or a better model"
        )
    output.write(files.json_document(weights))
    tuned = f"lambda {weights.lambda_:.4f}, gamma {weights.gamma:.4f}: dev BLEU {weights.bleu:.2f}"
    request.show(weights, f"{tuned}\n{expectation(weights)}".rstrip())


def rerank(request: Request) -> None:
    paths, output = request.config.paths, _output(request, REPLIES)
    weights = read_weights(paths.weights) if paths.weights else None
    output.write(files.json_lines(choice.rerank(Path(paths.nbest), weights)))


def evaluate(request: Request) -> None:
    from kgdist.evaluation import metrics
    from kgdist.models.checker.judge import Judge, checker_fingerprint

    config, checker = request.config, request.config.decode.checker
    if not (is_trained := checker_fingerprint(checker)) and checker:
        notice(f"{checker} is no run of `kgdist train --variant checker`, so there is no figure `supported`")
    baseline = read_replies(config.paths.baseline, config.reader) if config.paths.baseline else None
    figures = metrics.evaluate(
        read_replies(config.paths.replies, config.reader),
        config.evaluate,
        config.seed,
        baseline,
        config.knowledge.language,
        Judge(checker, config.device) if is_trained else None,
    )
    rows = [("", "value", "95% interval", *(("baseline", "p") if baseline else ("", "")))]
    for name, value in msgspec.structs.asdict(figures).items():
        if isinstance(value, float):
            interval, test = figures.intervals.get(name), figures.against_baseline.get(name)
            against = (f"{test.baseline:.2f}", f"{test.p_value:.3f}") if test else ("", "")
            rows.append((name, f"{value:.2f}", f"{interval[0]:.2f} to {interval[1]:.2f}" if interval else "", *against))
    notes = [f"{figures.replies:,} replies"]
    if figures.faithfulness is not None:
        notes.append(f"faithfulness rests on {figures.numbers_said:,} numbers")
    if figures.accuracy is not None:
        notes.append(
            f"accuracy and wrong are shares of the {figures.labelled:,} that have references or are not answerable"
        )
    on_references = f"BLEU over the {figures.with_references:,} with references: {figures.bleu_signature}"
    notes.append("no references, so no BLEU" if figures.bleu is None else on_references)
    request.show(figures, f"{columns(rows)}\n{'; '.join(notes)}")


def pairs(request: Request) -> None:
    from kgdist.evaluation import human

    config, paths = request.config, request.config.paths
    if Path(paths.key).resolve() == Path(paths.out).resolve():
        raise KgdistError("--key and --out must be different files")
    system, baseline = read_replies(paths.replies, config.reader), read_replies(paths.baseline, config.reader)
    names = Path(paths.replies).stem, Path(paths.baseline).stem
    names = names if names[0] != names[1] else (paths.replies, paths.baseline)
    sheet, key = human.blind_pairs(system, baseline, names, config.evaluate.pairs, config.seed)
    sheet_file, key_file = _output(request), Output(paths.key, config.overwrite, versioned("kgdist-pairs-key"))
    sheet_file.check(sheet)  # before its key is replaced
    key_file.write(files.json_document(key))
    sheet_file.write(sheet)
    print(f"{paths.out}: {len(key.pairs)} pairs. Under each question, judges write one of: {', '.join(human.ANSWERS)}")


def judgements(request: Request) -> None:
    from kgdist.evaluation import human

    paths = request.config.paths
    verdict = human.judge(paths.answers, read_versioned(Path(paths.key), human.Key), request.config.reader.encoding)
    if paths.out:
        _output(request).write(human.vote_histograms(verdict))
    rows = [("", printable(verdict.system), printable(verdict.baseline), "95%", "p", "pairs")]
    for question, one in verdict.questions.items():
        margin, p_value = ("-", "-") if one.margin is None else (f"±{one.margin:.3f}", f"{one.p_value:.3g}")
        rows.append((question, f"{one.mean:.3f}", f"{1 - one.mean:.3f}", margin, p_value, str(one.pairs)))
    dropped = printable(", ".join(verdict.dropped_judges)) or "none"
    request.show(
        verdict,
        f"{columns(rows)}\n{verdict.judges} judges; dropped for their variance: {dropped}; "
        f"blank answers: {verdict.blank_answers}",
    )


def submission(request: Request) -> None:
    from kgdist.inputs.importers.dstc import dstc7_submission
    from kgdist.inputs.importers.knowledge_track import knowledge_track_submission

    paths, reader, output = request.config.paths, request.config.reader, _output(request)
    asked, replies = Path(paths.input), read_replies(paths.replies, reader)
    if paths.knowledge:
        output.write(knowledge_track_submission(asked, Path(paths.knowledge), replies, reader.encoding))
    elif ".json" in map(str.lower, asked.suffixes):
        raise KgdistError("a submission to DSTC9, 10 or 11 names the facts that were used, so it needs --knowledge")
    else:
        output.write(dstc7_submission(asked, replies, reader.encoding))
