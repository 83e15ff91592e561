"""`generate` and `rescore`: N-best lists with the paper's three features, and the check's two."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from kgdist.cluster.device import claim_device
from kgdist.cluster.identity import identify
from kgdist.config import BY_WORDS, Config
from kgdist.data.dataset import Dataset
from kgdist.data.examples import encode_rows
from kgdist.decoding.declining import DecliningSearcher
from kgdist.errors import KgdistError
from kgdist.evaluation.controls import KEEP_TRUE_FACTS, apply_control
from kgdist.files import fingerprint
from kgdist.models.card import with_check
from kgdist.models.checker.judge import checker_fingerprint
from kgdist.models.export import Export, load_export
from kgdist.models.scoring import score_examples
from kgdist.records import Conversation, Origin
from kgdist.reranking.checking import Checker
from kgdist.reranking.choice import listed, with_hypotheses
from kgdist.reranking.nbest import LAYOUT, Header, NBestRow, read_header, read_rows
from kgdist.reranking.writing import NBestWriter, nbest_output

_HYPOTHESES_AT_ONCE = 800


def with_reverse_scores(reverse: Export, rows: Iterator[NBestRow]) -> Iterator[NBestRow]:
    """Adds log P(S | R). It starts from text, so the reverse model may have a tokenizer of its own."""
    while True:
        group, pairs = [], []
        for row in rows:
            group.append(row)
            pairs += [Conversation(row.context, hypothesis.text) for hypothesis in row.hypotheses]
            if len(pairs) >= _HYPOTHESES_AT_ONCE:
                break
        if not group:
            return
        examples = encode_rows(pairs, reverse.tokenizer).for_task(
            "reverse", np.arange(len(pairs)), reverse.card.model.reverse_target
        )
        scores = iter(score_examples(reverse.model, examples, share_prefixes=True).tolist())
        for row in group:
            yield replace(row, hypotheses=[replace(one, reverse_log_prob=next(scores)) for one in row.hypotheses])


def as_read(export: Export, row: NBestRow) -> NBestRow:
    """With its facts as they stood in the model's prompt. A quote keeps their own spelling."""
    spelt = export.tokenizer.as_read

    def moved(origin: Origin, fact: str) -> Origin:
        heading, body = (
            len(spelt(fact)) - len(spelt(fact[n:])) for n in (origin.heading, origin.heading + origin.lead)
        )
        return replace(origin, heading=heading, lead=body - heading)

    facts, names = list(map(spelt, row.facts)), list(map(spelt, row.fact_entities))
    return replace(row, facts=facts, fact_entities=names, origins=list(map(moved, row.origins, row.facts)))


def load_on_this_rank(path: str, reverse: bool, device: str = "auto") -> Export:
    return load_export(path, claim_device(identify(), device)).require_direction(reverse)


def generate(config: Config) -> bool:
    """Search `split` of `paths.data` into `paths.out`. Returns whether the file is whole yet."""
    output = nbest_output(config.paths.out, config.overwrite)
    dataset, export = Dataset(config.paths.data), load_on_this_rank(config.paths.model, False, config.device)
    export.note_other_data(dataset)
    reverse = load_on_this_rank(config.paths.reverse, True, config.device) if config.paths.reverse else None
    corpus = dataset.main_corpus(config.corpus)
    rows = dataset.rows(corpus, config.split)
    shown = export.fitted(apply_control(rows, config.control, config.seed, dataset.manifest.knowledge.language))
    shown = [one if one.facts == row.facts else replace(one, origins=None) for row, one in zip(rows, shown)]
    searcher = DecliningSearcher(export.model, export.tokenizer, export.card.decoding(config.decode), config.seed)
    header = Header(
        rows=len(rows),
        model=export.fingerprint,
        data=dataset.manifest.fingerprint,
        corpus=corpus,
        split=config.split,
        control=config.control,
        seed=config.seed,
        decode=replace(searcher.config, **LAYOUT),
        reverse=reverse.fingerprint if reverse else "",
        checker=checker_fingerprint(searcher.config.checker),
        language=dataset.manifest.knowledge.language,
        habits=export.card.habits,
        recipes=list(config.recipes or ()),
    )

    checker = (
        Checker(header.decode.checker, header.language, config.device, header.habits) if header.decode.check else None
    )

    def work(spans: list[range]) -> Iterator[NBestRow]:
        found = searcher.search_parts(shown[span.start : span.stop] for span in spans)
        for span in spans:
            lists = (with_hypotheses(listed(shown[number]), own, searcher) for number, own in zip(span, found))
            for number, row in zip(span, _with_features(lists, reverse, checker)):
                read = as_read(export, row)
                read = checker.with_support(read) if checker and read.facts != row.facts else read
                yield _with_true_facts(read, rows[number]) if config.control in KEEP_TRUE_FACTS else read

    return NBestWriter(output, header, config.decode.part_size).make(work)


def _with_features(rows: Iterator[NBestRow], reverse: Export | None, checker: Checker | None) -> Iterator[NBestRow]:
    rows = iter(checker(list(rows))) if checker else rows
    return with_reverse_scores(reverse, rows) if reverse else rows


def _with_true_facts(row: NBestRow, true: Conversation) -> NBestRow:
    """For scoring its replies. The check has seen the facts that the model did, and none of those can now be cited."""
    evidence = row.evidence and replace(row.evidence, facts=[])
    return replace(row, facts=true.facts or [], fact_entities=true.fact_entities or [], origins=[], evidence=evidence)


def _as_searched(row: NBestRow) -> str:
    searched = [replace(one, reverse_log_prob=None, support=None, shortened="", missed=0) for one in row.hypotheses]
    return fingerprint(replace(row, hypotheses=searched, evidence=None))


def rescore(config: Config) -> bool:
    """Copy `paths.nbest` to `paths.out` with the scores of the reverse model `paths.model`, and the check's."""
    path, output, asked = Path(config.paths.nbest), nbest_output(config.paths.out, config.overwrite), config.decode
    before = read_header(path)
    if not (config.paths.model or asked.checker or asked.check is not None):
        raise KgdistError("rescore needs --model, a reverse one, or --set decode.check=true")
    reverse = load_on_this_rank(config.paths.model, True, config.device) if config.paths.model else None
    decode = replace(before.decode, check=asked.check, checker=asked.checker)
    decode = with_check(
        decode, bool(before.decode.check or asked.checker), before.decode.checker or BY_WORDS, "english"
    )
    header = replace(before, decode=decode, reverse=reverse.fingerprint if reverse else before.reverse)
    if asked.checker or not decode.check:
        header.checker = checker_fingerprint(decode.checker)
    checks = decode.check and (decode.checker, header.checker) != (before.decode.checker, before.checker)
    if checks and header.control in KEEP_TRUE_FACTS:
        raise KgdistError(f"{path} lacks the facts that its model was given, so only `generate` can check it")
    checker = Checker(decode.checker, header.language, config.device, header.habits) if checks else None
    numbered = enumerate(row if decode.check else replace(row, evidence=None) for row in read_rows(path))
    given = list(map(_as_searched, read_rows(path)))  # it also finds damage before hours are spent

    def work(spans: list[range]) -> Iterator[NBestRow]:
        for span in spans:
            own = (row for number, row in numbered if number >= span.start)
            yield from _with_features(itertools.islice(own, len(span)), reverse, checker)

    writer = NBestWriter(output, header, asked.part_size, lambda n, row: given[n : n + 1] == [_as_searched(row)])
    return writer.make(work)
