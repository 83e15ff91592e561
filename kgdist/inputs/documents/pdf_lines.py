"""The lines of a PDF's pages, each with where and how it is printed."""

import ctypes
import math
import re
import threading
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import Any

import pypdfium2
from pypdfium2 import raw

from kgdist.inputs.documents.elements import linked, raised, with_shifts
from kgdist.inputs.documents.structure import BULLET, Document, Unreadable
from kgdist.text import well_formed

HYPHEN = "\ufffe"  # at the end of a line, where it may be the word's own or the typesetter's
_WORD = re.compile(rf"[^\s\d{HYPHEN}]+{HYPHEN}?|\d+{HYPHEN}?|{HYPHEN}")
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_CELL_GAP = 1.1  # in units of the font's size
_PDFIUM = threading.Lock()  # it allows one thread at a time


@dataclass(slots=True)
class Span:
    text: str
    left: float
    right: float


@dataclass(slots=True)
class Line:
    spans: list[Span]  # parted by wide gaps
    page: int
    y: float  # of its baseline, from the bottom
    size: float
    is_bold: bool
    is_code: bool

    @property
    def text(self) -> str:
        return " ".join(span.text for span in self.spans)

    @property
    def left(self) -> float:
        return self.spans[0].left

    @property
    def right(self) -> float:
        return self.spans[-1].right


@dataclass(slots=True)
class _Word(Span):
    y: float
    size: float
    font: bytes
    is_spaced: bool


def _words(page: Any) -> list[_Word]:
    letters = page.get_textpage()
    handle, words = letters.raw, []
    codes = (raw.FPDFText_GetUnicode(handle, index) for index in range(letters.count_chars()))
    text = "".join(HYPHEN if code in (2, 0xAD) else chr(code) if 31 < code < 0x110000 else " " for code in codes)
    box, matrix, name = raw.FS_RECTF(), raw.FS_MATRIX(), ctypes.create_string_buffer(256)
    x, y = ctypes.c_double(), ctypes.c_double()
    for found in _WORD.finditer(text):
        start = found.start()
        raw.FPDFText_GetMatrix(handle, start, matrix)
        raw.FPDFText_GetCharOrigin(handle, start, x, y)
        raw.FPDFText_GetLooseCharBox(handle, found.end() - 1, box)
        name.value = b""
        raw.FPDFText_GetFontInfo(handle, start, name, len(name), None)
        size = raw.FPDFText_GetFontSize(handle, start) * math.hypot(matrix.c, matrix.d)
        place = x.value, box.right, y.value
        if abs(matrix.b) > abs(matrix.a):  # printed sideways, as on a page that is turned
            place = (y.value, box.top, -x.value) if matrix.b > 0 else (-y.value, -box.bottom, x.value)
        words.append(_Word(found[0], *place, size or 1, name.value, text[start - 1 : start].isspace()))
    return words


def _add_links(pdf: Any, page: Any, words: list[_Word]) -> None:
    index, link, box = ctypes.c_int(), raw.FPDF_LINK(), raw.FS_RECTF()
    address, marked = ctypes.create_string_buffer(2048), list[tuple[str, list[_Word]]]()
    while index.value < 1000 and raw.FPDFLink_Enumerate(page.raw, index, link):
        address.value = b""
        raw.FPDFAction_GetURIPath(pdf.raw, raw.FPDFLink_GetAction(link), address, len(address))
        if address.value and raw.FPDFLink_GetAnnotRect(link, box):
            low, high = sorted((box.bottom, box.top))
            own = [
                one
                for one in words
                if low <= one.y + 1 <= high and box.left < one.right - 2 and one.left + 2 < box.right
            ]
            if not marked or marked[-1][0] != address.value.decode(errors="replace"):  # or it goes on in the next line
                marked.append((address.value.decode(errors="replace"), []))
            marked[-1][1].extend(own)
    places = {id(word): place for place, word in enumerate(words)} if marked else {}
    for target, own in marked:
        if own:  # print often spells the address out after the link's words
            last, end = own[-1], places[id(own[-1])] + 1
            shown = "".join(word.text for word in [*own, *words[end : end + 1 + len(target) // 5]])
            stop = len(last.text.rstrip(".,;:")) or len(last.text)
            last.text = last.text[:stop] + linked(shown, target)[len(shown) :] + last.text[stop:]


def _is_mark(text: str) -> bool:
    return " " not in text and (text == "o" or BULLET.match(f"{text} x") is not None)


def _line(words: list[_Word], page: int) -> Line:
    sizes, fonts = Counter[float](), Counter[bytes]()
    for word in words:
        sizes[round(word.size, 1)] += len(word.text)
        fonts[word.font] += len(word.text)
    size = sizes.most_common(1)[0][0] or 1
    y = next((word.y for word in words if round(word.size, 1) == size), words[0].y)
    is_code = all(re.search(rb"(?i)mono|courier|consol|menlo|monl|tt\d|txtt|typewr", font) for font in fonts)
    spans: list[Span] = []
    for word in words:
        is_raised = word.size < 0.85 * size and word.y > y + 0.2 * size
        text, gap = raised(word.text) if is_raised else word.text, word.left - spans[-1].right if spans else 0
        is_item = len(spans) == 1 and len(spans[0].text) < 6 and _is_mark(spans[0].text)
        if not spans or (gap > _CELL_GAP * size and not is_code and not is_item):
            spans.append(Span(text, word.left, word.right))
        else:
            spaces = min(max(round(gap / (0.6 * size)), 1), 40) if is_code else 1
            spans[-1].text += " " * spaces * (word.is_spaced and not (is_raised and gap < 0.15 * size)) + text
            spans[-1].right = max(word.right, spans[-1].right)
    for span in spans:
        text = _LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), with_shifts(span.text))
        span.text = well_formed(text)
    bold = sum(count for font, count in fonts.items() if re.search(rb"(?i)bold|black|-medi\b|bx\d|heavy", font))
    return Line(spans, page, y, size, bold == fonts.total(), is_code)


def _page_lines(pdf: Any, page: Any, number: int) -> list[Line]:
    words, rows = _words(page), list[list[_Word]]()
    _add_links(pdf, page, words)
    for word in words:
        last = rows[-1][-1] if rows else None
        if last and abs(word.y - last.y) < 0.6 * max(word.size, last.size):
            rows[-1].append(word)
        else:
            rows.append([word])
    return [_line(row, number) for row in rows]


def pages_of(document: Document) -> list[list[Line]]:
    """Lines come in the order in which the file draws them, which is nearly always the order of reading."""
    content, pages, pictured = document.content(), [], set[int]()
    try:
        with _PDFIUM, pypdfium2.PdfDocument(content) as pdf:
            for number, page in enumerate(pdf, 1):
                pages.append(lines := _page_lines(pdf, page, number))
                if sum(len(line.text) for line in lines) < 60:  # a scanner may stamp its name, or a page number
                    whole = math.prod(page.get_size())
                    boxes = (image.get_bounds() for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
                    if any(not lines or (r - x) * (t - y) > whole / 2 for x, y, r, t in boxes):
                        pictured.add(number)
                page.close()
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Unreadable("is locked with a password; save a copy without one") from None
        raise Unreadable(f"is not a readable PDF: {error}") from None
    if all(not lines or number in pictured for number, lines in enumerate(pages, 1)):
        raise Unreadable("is a scan, or has only pictures: it holds no text; run OCR on it first, as ocrmypdf does")
    if pictured:
        document.left_out.add("scanned pages, which need OCR")
    return pages
