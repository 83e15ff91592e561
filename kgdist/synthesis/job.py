"""`synthesize` as a job: in parts, by any number of workers, and continued after a kill."""

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from random import Random

import msgspec
import xxhash

from kgdist import files
from kgdist.cluster.parts import PartedFile, parts_record
from kgdist.compression import read_bytes
from kgdist.config import Config, KnowledgeConfig
from kgdist.errors import KgdistError
from kgdist.formats import Versioned, read_versioned
from kgdist.outputs import Output, versioned
from kgdist.records import Fact
from kgdist.settings import Layer, as_tree, differences, flatten
from kgdist.synthesis.journal import Journal
from kgdist.synthesis.rows import Made, Replier, RowWriter
from kgdist.synthesis.teachers import Teacher

_PART_SIZE = 16  # passages


class Job(Versioned, kw_only=True):
    format: str = "kgdist-synthesis"
    version: int = 1
    teacher: str
    facts: str  # their fingerprint
    knowledge: KnowledgeConfig
    checker: str
    passages: int
    questions: int
    seed: int


class Report(Versioned, kw_only=True):
    format: str = "kgdist-synthesis-report"
    version: int = 1
    job: Job
    rows: str  # their checksum
    kept: dict[str, int]  # by kind
    dropped: dict[str, int]  # by reason


def report_path(rows: Path) -> Path:
    return rows.with_name(f"{rows.name}.report.json")


def _checksum(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def _commonest(items: Iterator[str]) -> dict[str, int]:
    return dict(Counter(items).most_common())


class _RowsFile(PartedFile):
    def __init__(self, output: Output, job: Job) -> None:
        super().__init__(output, job, job.passages, _PART_SIZE)
        self.report = Output(report_path(output.path), True, versioned("kgdist-synthesis-report"))

    def _is_same(self, job: Job, path: Path) -> bool:
        if (changed := differences(as_tree(job), as_tree(self.header))) and not self.output.overwrite:
            raise KgdistError(
                f"{path} was made differently: {'; '.join(changed)}. Choose another --out, or pass --overwrite"
            )
        return not changed

    def is_whole(self) -> bool:
        if self.output.is_taken and self.report.is_taken:
            report = read_versioned(self.report.path, Report)
            if report.rows == _checksum(read_bytes(self.output.path)) and self._is_same(report.job, self.output.path):
                return True
        self.output.require_replaceable()
        return False

    def continues(self) -> bool:
        return self._is_same(read_versioned(self.parts.record, Job), self.parts.folder)

    def content(self) -> Iterator[bytes]:
        made = msgspec.json.Decoder(Made).decode_lines(b"".join(super().content()))
        rows = [row for one in made for row in one.rows]
        dropped = _commonest(reason for one in made for reason in one.dropped)
        if not rows:
            reasons = "; ".join(f"{reason}: {count:,}" for reason, count in dropped.items())
            raise KgdistError(f"no row could be kept ({reasons}). Try a better teacher, with --overwrite")
        assert isinstance(self.header, Job)
        content, kept = files.json_lines(rows), _commonest(kind for one in made for kind in one.kept)
        self.report.write(
            files.json_document(Report(job=self.header, rows=_checksum(content), kept=kept, dropped=dropped))
        )
        yield content


def rows_output(config: Config) -> Output:
    output = Output(config.paths.out, config.overwrite)
    if output.is_stream:
        raise KgdistError(f"rows are made in parts, so --out must be a file, which {output.path} is not")
    output.require_own()
    return output


def stored_settings(config: Config, typed: Collection[str]) -> Layer:
    """Those of the rows, whole or begun, under `paths.out`, but for the ones that are typed."""
    begun, whole = parts_record(Path(config.paths.out)), report_path(Path(config.paths.out))
    if config.overwrite or not (begun.is_file() or whole.is_file()):
        return {}
    job = read_versioned(begun, Job) if begun.is_file() else read_versioned(whole, Report).job
    own = {"seed": job.seed, "knowledge": as_tree(job.knowledge), "decode.checker": job.checker}
    own["synthesize"] = {"questions": job.questions, "passages": job.passages}
    return {key: value for key, value in flatten(own) if key not in typed}


def _passages(quoting: Replier, config: Config) -> list[Fact]:
    """Each text once, so that none can be both trained on and held out."""
    facts = list({(fact.entity, fact.text[fact.heading :]): fact for fact in quoting.passages()}.values())
    count = min(config.synthesize.passages or len(facts), len(facts))
    return [facts[number] for number in sorted(Random(config.seed).sample(range(len(facts)), count))]


def synthesize(config: Config, quoting: Replier, teacher: Teacher) -> Report | None:
    """Write `paths.out`. Returns its report, unless other workers have parts left."""
    facts, count = _passages(quoting, config), config.synthesize.questions
    job = Job(
        teacher=teacher.identity,
        facts=files.fingerprint(list(quoting.passages())),
        knowledge=quoting.config.knowledge,
        checker=quoting.config.decode.checker,
        passages=len(facts),
        questions=count,
        seed=config.seed,
    )
    file = _RowsFile(rows_output(config), job)

    def work(spans: list[range]) -> Iterator[Made]:
        for span in spans:
            ask = Journal(teacher, file.parts.journal(span))
            yield from RowWriter(quoting, ask, count, config.seed)(facts[span.start : span.stop])

    return read_versioned(file.report.path, Report) if file.make(work) else None
