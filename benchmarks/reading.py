"""How the time and memory of reading facts grow with a file's size: python -m benchmarks.reading [--megabytes 1 10]"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

from benchmarks.harness import hardware, timed
from kgdist.inputs.documents.restructured import MAX_BYTES

PROSE = (
    "The workshop repairs every bike that we sell, and most others too. Bring the receipt if you still have it. " * 3
)
SECTIONS = {
    "txt": "Shop {n}\n=========\n\n{p}\n\n{p}\n\nIt does not cover:\n\n- tyres\n- brake pads\n\n",
    "md": "# Shop {n}\n\n{p}\n\n{p}[More](https://a.b/{n}).\n\nIt does not cover:\n\n- tyres\n- brake pads\n\n",
    "html": "<h1>Shop {n}</h1>\n<p>{p}</p>\n<p>{p}<a href='https://a.b/{n}'>More</a>.</p>\n"
    "<table><tr><th>Size<th>Price\n<tr><td>S<td>$9\n<tr><td>M<td>$12</table>\n",
    "rst": "Shop {n}\n============\n\n{p}\n\n{p}\n\nIt does not cover:\n\n- tyres\n- brake pads\n\n",
    "csv": 'Is shop {n} open?,"{p}{n}"\n',
}
READ = """
import sys, time
from kgdist.inputs.readers import read_facts
began = time.process_time()
print(sum(1 for _ in read_facts(sys.argv[1:])), time.process_time() - began)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])  # in kB; getrusage would count the parent's too
"""


def write_text(path: Path, size: int) -> None:
    """reStructuredText has a lower limit, so it becomes several files."""
    kind, numbers = path.suffix[1:], count()
    step = MAX_BYTES - 10_000 if kind == "rst" else size
    for part, start in enumerate(range(0, size, step)):
        with path.with_stem(str(part)).open("w") as file:
            written = file.write("question,answer\n" * (kind == "csv"))
            while written < min(step, size - start):
                written += file.write(SECTIONS[kind].format(n=next(numbers), p=PROSE))


def shops(size: int) -> Iterator[str]:
    return (f"Shop {n}" for n in range(size // (2 * len(PROSE))))


def write_word(path: Path, size: int) -> None:
    import docx
    from docx.oxml import parse_xml
    from docx.oxml.ns import nsdecls

    document, line = docx.Document(), "<w:p {}><w:pPr><w:pStyle w:val='{}'/></w:pPr><w:r><w:t>{}</w:t></w:r></w:p>"
    end = document.element.body[-1]
    for shop in shops(size * 3 // 4):  # the rest is markup
        for style, text in (("Heading1", shop), ("Normal", PROSE), ("Normal", PROSE)):
            end.addprevious(parse_xml(line.format(nsdecls("w"), style, text)))
    document.save(path)


def write_pdf(path: Path, size: int) -> None:
    """Of that much text, on copies of a page."""
    import pypdfium2

    from tests.inputs.samples import pdf

    page = pypdfium2.PdfDocument(pdf([(40, 760 - 12 * n - n // 5 * 8, PROSE[:100]) for n in range(50)]))
    document = pypdfium2.PdfDocument.new()
    document.import_pages(page, [0] * (size // 5_000))
    document.save(path)


def write_workbook(path: Path, size: int) -> None:
    import openpyxl

    sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
    sheet.append(["entity", "text"])
    for shop in shops(size):
        sheet.append([shop, PROSE * 2 + shop])
    book.save(path)


WRITERS: dict[str, Callable[[Path, int], None]] = dict.fromkeys(SECTIONS, write_text)
WRITERS |= {"docx": write_word, "pdf": write_pdf, "xlsx": write_workbook}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[10, 100], help="unpacked")
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    options = parser.parse_args()
    print(f"{hardware()}\n\n| Format | MB | Facts | CPU seconds | Seconds per MB | Peak GB |\n{'|---' * 6}|")
    for kind in options.formats:
        for size in options.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                WRITERS[kind](Path(folder) / f"facts.{kind}", int(size * 1e6))
                run = timed(sys.executable, "-c", READ, folder)
            facts, seconds, peak = map(float, run.output.split()[-3:])
            cells = kind, f"{size:g}", f"{facts:,.0f}", f"{seconds:.1f}", f"{seconds / size:.2f}", f"{peak / 1e6:.1f}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
