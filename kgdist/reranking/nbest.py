"""N-best files: JSON Lines, a header and then a row for each source, in input order."""

from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec

from kgdist.cluster.parts import parts_folder, parts_record
from kgdist.compression import decompressed
from kgdist.config import Config, DecodeConfig
from kgdist.errors import KgdistError
from kgdist.formats import Versioned, decode_versioned
from kgdist.records import NO_HABITS, Habits, Name, Origin, Role
from kgdist.settings import as_tree, continued
from kgdist.text import count_words

LAYOUT = {"batch_size": 0, "part_size": 1}  # settings that do not change the lists, as a header has them


class Hypothesis(msgspec.Struct, omit_defaults=True, gc=False):
    text: str
    log_prob: float  # log P(R | S, F)
    words: int
    reverse_log_prob: float | None = None  # log P(S | R)
    support: float | None = None  # by the facts, from 0 to 1
    shortened: str = ""  # what is left of it, if the check took out a repeat or a sentence without grounds
    missed: int = 0  # how many parts of the question it leaves out, though facts answer them
    cut_short: bool = False  # by the search's limit on its length

    @property
    def said(self) -> str:
        return self.shortened or self.text

    @property
    def features(self) -> tuple[float, float, int]:
        """The paper's three. Words that are taken back earn nothing."""
        return (
            self.log_prob,
            self.reverse_log_prob or 0.0,
            count_words(self.shortened) if self.shortened else self.words,
        )


class Evidence(msgspec.Struct):
    """Of whether a row's facts answer its question."""

    signs: dict[str, float] = {}  # none, if nothing could
    facts: list[int] = []  # the places of those that may, the best first
    quote: str = ""  # from the best
    parts: list[list[int]] = []  # of a question that asks several things: the facts that answer each
    act: str = "question"  # or `chat`, `nod` ("Okay"), `greeting`, `thanks` or `goodbye`

    @property
    def is_entry(self) -> bool:
        return "entry" in self.signs or "spelt_entry" in self.signs


class NBestRow(msgspec.Struct, omit_defaults=True):
    id: Name
    context: list[str]
    references: list[str]
    entities: list[str]
    facts: list[str]
    hypotheses: list[Hypothesis]
    declined: bool = msgspec.field(default_factory=bool)  # the model would rather not answer
    evidence: Evidence | None = None  # None if the list is not checked
    declining: float = 0.0  # the chance that the model gives to not answering, as far as the search has found
    fact_entities: list[str] = []  # the rest are a grounded `Conversation`'s
    origins: list[Origin] = []
    question: str | None = None
    gold_facts: list[str] = []
    answerable: bool | None = None
    system: str | None = None
    roles: list[Role] | None = None


class Header(Versioned, kw_only=True):
    """Where the lists came from. Models and data are named by fingerprint."""

    format: str = "kgdist-nbest"
    version: int = 4
    rows: int
    model: str
    data: str
    corpus: str
    split: str
    control: str
    seed: int
    decode: DecodeConfig
    reverse: str = ""
    checker: str = ""  # if `decode.checker` is a trained one
    language: str = "english"  # of the facts
    habits: Habits = NO_HABITS  # the model's
    recipes: list[str] | None = None  # the built-in ones that were named


def continuing(config: Config, typed: Collection[str]) -> Config:
    """With the settings of the lists, whole or begun, under `paths.out`. Which rows they answer is an input."""
    path = Path(config.paths.out)
    for begun in (path, parts_record(path)) if path.name and not config.overwrite else ():
        try:
            header = read_header(begun)
        except KgdistError:
            continue
        decode = {key: value for key, value in as_tree(header.decode).items() if key not in LAYOUT}
        return continued(config, {"seed": header.seed, "decode": decode, "recipes": header.recipes}, typed)
    return config


def read_header(path: Path) -> Header:
    if not path.is_file():
        if path.name and parts_record(path).is_file():
            raise KgdistError(
                f"{path} is unfinished: parts are missing from {parts_folder(path)}; run its command again"
            )
        raise KgdistError(f"{path}: no such N-best file")
    with decompressed(path) as file:
        return decode_versioned(file.readline(1 << 20), Header, path)


def parse_row(line: bytes, where: str) -> NBestRow:
    try:
        row = msgspec.json.decode(line, type=NBestRow)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise KgdistError(f"{where} is damaged: {error}") from None
    if not row.hypotheses:
        raise KgdistError(f"{where} has no hypotheses")
    sizes, places = {len(row.facts), 0}, row.evidence.facts if row.evidence else []
    if not {len(row.origins), len(row.fact_entities)} <= sizes or not set(places) <= set(range(len(row.facts))):
        raise KgdistError(f"{where} is damaged: its `facts` do not match its `origins`, `fact_entities` or `evidence`")
    return row


def read_rows(path: Path) -> Iterator[NBestRow]:
    """A file with rows missing is an error, raised at its end."""
    expected, rows = read_header(path).rows, 0
    with decompressed(path) as file:
        file.readline()
        for number, line in enumerate(file, 2):
            if not line.isspace():
                rows += 1
                yield parse_row(line, f"{path}, line {number}")
    if rows != expected:
        raise KgdistError(f"{path} is damaged: it has {rows} rows, and its header says {expected}")
