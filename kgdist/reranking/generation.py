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
from kgdist.evaluation.perplexity import apply_control
from kgdist.models.export import Export, load_export
from kgdist.models.scoring import score_examples
from kgdist.records import Conversation
from kgdist.reranking.nbest import Header, Hypothesis, NBestRow, read_header, read_rows
from kgdist.reranking.parts import PartedFile
from kgdist.text import count_words

_HYPOTHESES_AT_ONCE = 800


def n_best_row(row: Conversation, found: Sequence[Finished]) -> NBestRow:
    hypotheses = [Hypothesis(one.text, one.log_prob, count_words(one.text)) for one in found]
    return NBestRow(
        "" if row.id is None else row.id,
        row.context,
        row.all_references,
        row.entities or [],
        row.facts or [],
        hypotheses,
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


def load_on_this_rank(path: str, reverse: bool) -> Export:
    return load_export(path, claim_device(identify())).require_direction(reverse)


def generate(config: Config) -> bool:
    """Search `split` of `paths.data` into `paths.out`. Returns whether the file is whole yet."""
    dataset, export = Dataset(config.paths.data), load_on_this_rank(config.paths.model, reverse=False)
    reverse = load_on_this_rank(config.paths.reverse, reverse=True) if config.paths.reverse else None
    corpus = dataset.main_corpus(config.corpus)
    rows = dataset.rows(corpus, config.split)
    shown = apply_control(rows, config.control, config.seed)  # the file keeps the true facts, for evaluation
    searcher = Searcher(export.model, export.tokenizer, config.decode, config.seed)
    header = Header(
        edition=config.edition,
        rows=len(rows),
        model=export.fingerprint,
        data=dataset.manifest.fingerprint,
        corpus=corpus,
        split=config.split,
        control=config.control,
        seed=config.seed,
        decode=replace(searcher.config, batch_size=0, part_size=1),  # neither changes the lists
        reverse=reverse.fingerprint if reverse else "",
    )

    def work(spans: list[range]) -> Iterator[NBestRow]:
        found = searcher.search_parts(shown[span.start : span.stop] for span in spans)
        for span in spans:
            lists = map(n_best_row, rows[span.start : span.stop], found)
            yield from with_reverse_scores(reverse, lists) if reverse else lists

    return PartedFile(Path(config.paths.out), header, config.decode.part_size, config.overwrite).make(work)


def rescore(config: Config) -> bool:
    """Copy `paths.nbest` to `paths.out` with the scores of the reverse model `paths.model`."""
    path = Path(config.paths.nbest)
    header, reverse = read_header(path), load_on_this_rank(config.paths.model, reverse=True)
    numbered = enumerate(read_rows(path))
    for _ in read_rows(path):  # find a damaged file before hours are spent on it
        pass

    def work(spans: list[range]) -> Iterator[NBestRow]:
        for span in spans:
            own = (row for number, row in numbered if number >= span.start)
            yield from with_reverse_scores(reverse, itertools.islice(own, len(span)))

    header = replace(header, reverse=reverse.fingerprint)
    return PartedFile(Path(config.paths.out), header, config.decode.part_size, config.overwrite).make(work)
