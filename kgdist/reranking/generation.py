"""`generate` and `rescore`: N-best lists with the paper's three features."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from kgdist.cluster.device import claim_device
from kgdist.cluster.identity import identify
from kgdist.config import Config
from kgdist.data.dataset import Dataset
from kgdist.data.examples import encode_rows
from kgdist.decoding.finished import Finished
from kgdist.decoding.search import Searcher
from kgdist.evaluation.controls import KEEP_TRUE_FACTS, apply_control
from kgdist.files import fingerprint
from kgdist.models.export import Export, load_export
from kgdist.models.scoring import score_examples
from kgdist.records import Conversation
from kgdist.reranking.nbest import LAYOUT, Header, Hypothesis, NBestRow, read_header, read_rows
from kgdist.reranking.writing import NBestWriter, nbest_output
from kgdist.text import count_words

_HYPOTHESES_AT_ONCE = 800


def n_best_row(row: Conversation, found: Sequence[Finished], decline_above: float = 1.0) -> NBestRow:
    hypotheses = [Hypothesis(one.text, one.log_prob, count_words(one.text)) for one in found]
    return NBestRow(
        "" if row.id is None else row.id,
        row.context,
        row.all_references,
        row.entities or [],
        row.facts or [],
        hypotheses,
        declined=found[0].declining > decline_above,
    )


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
    listed = rows if config.control in KEEP_TRUE_FACTS else shown
    searcher = Searcher(export.model, export.tokenizer, export.card.decoding(config.decode), config.seed)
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
        recipes=list(config.recipes or ()),
    )

    def work(spans: list[range]) -> Iterator[NBestRow]:
        found = searcher.search_parts(shown[span.start : span.stop] for span in spans)
        for span in spans:
            lists = map(
                n_best_row, listed[span.start : span.stop], found, itertools.repeat(config.decode.decline_above)
            )
            yield from with_reverse_scores(reverse, lists) if reverse else lists

    return NBestWriter(output, header, config.decode.part_size).make(work)


def _without_reverse_scores(row: NBestRow) -> str:
    return fingerprint(replace(row, hypotheses=[replace(one, reverse_log_prob=None) for one in row.hypotheses]))


def rescore(config: Config) -> bool:
    """Copy `paths.nbest` to `paths.out` with the scores of the reverse model `paths.model`."""
    path, output = Path(config.paths.nbest), nbest_output(config.paths.out, config.overwrite)
    header, reverse = read_header(path), load_on_this_rank(config.paths.model, True, config.device)
    numbered = enumerate(read_rows(path))
    given = list(map(_without_reverse_scores, read_rows(path)))  # it also finds damage before hours are spent

    def work(spans: list[range]) -> Iterator[NBestRow]:
        for span in spans:
            own = (row for number, row in numbered if number >= span.start)
            yield from with_reverse_scores(reverse, itertools.islice(own, len(span)))

    header = replace(header, reverse=reverse.fingerprint)
    writer = NBestWriter(
        output, header, config.decode.part_size, lambda n, row: given[n : n + 1] == [_without_reverse_scores(row)]
    )
    return writer.make(work)
