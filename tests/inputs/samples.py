"""Small documents, and what is read from them."""

import ctypes
import io

import pypdfium2
from pypdfium2 import raw

from kgdist.config import ReaderConfig
from kgdist.inputs.readers import read_facts


def facts(folder, name, content, **settings):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_facts([folder / name], ReaderConfig(**settings)))


def texts(folder, name, content, **settings):
    return [fact.text for fact in facts(folder, name, content, **settings)]


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def pdf(*pages):
    """A page is a list of (x, y, text), perhaps with a size and a font; or None, for a picture."""
    document = pypdfium2.PdfDocument.new()
    for lines in pages:
        page = document.new_page(600, 800)
        if lines is None:
            image = pypdfium2.PdfImage.new(document)
            image.set_bitmap(pypdfium2.PdfBitmap.new_native(8, 8, raw.FPDFBitmap_BGR))
            image.set_matrix(pypdfium2.PdfMatrix().scale(600, 800))
            page.insert_obj(image)
        for x, y, text, *style in lines or ():
            size, font = (*style, *(10, "Helvetica")[len(style) :])
            line = raw.FPDFPageObj_NewTextObj(document, font.encode(), size)
            letters = ctypes.create_string_buffer(f"{text}\0".encode("utf-16-le"))
            raw.FPDFText_SetText(line, ctypes.cast(letters, raw.FPDF_WIDESTRING))
            raw.FPDFPageObj_Transform(line, 1, 0, 0, 1, x, y)
            raw.FPDFPage_InsertObject(page, line)
        page.gen_content()
        page.close()
    return saved(document)
