"""Word files and PDFs, as they read on the page."""

import docx
import pytest
from docx.opc.constants import CONTENT_TYPE, RELATIONSHIP_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from kgdist.errors import KgdistError
from tests.inputs.samples import facts, pdf, saved, texts


def run(text, settings=""):
    return f'<w:r><w:rPr>{settings}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def add(document, *parts):
    document.add_paragraph()._p.addnext(parse_xml(f"<w:p {nsdecls('w', 'r')}>{''.join(parts)}</w:p>"))


def test_word_headings_lists_and_tables(tmp_path):
    document = docx.Document()
    document.add_heading("Shop", 0)
    document.add_heading("Warranty", 1)
    document.add_paragraph("It does not cover:")
    document.add_paragraph("brakes", "List Bullet")
    document.add_paragraph("pads", "List Bullet 2")
    document.add_paragraph("Call.", "List Number")
    document.add_heading("Fares", 1)
    table = document.add_table(3, 3)
    for row, cells in zip(table.rows, (("To", "Class", "Fare"), ("Rome", "First", "9"), ("", "Second", "4\n5"))):
        for cell, text in zip(row.cells, cells):
            cell.text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    document.add_paragraph().add_run("Pets").bold = True
    document.add_paragraph("Ask.", "List Number")
    read = facts(tmp_path, "a.docx", saved(document))
    assert [fact.text for fact in read] == [
        "Shop > Warranty: It does not cover: brakes: pads",
        "Shop > Warranty: It does not cover: 1. Call.",
        "Shop > Fares: To: Rome, Class: First, Fare: 9",
        "Shop > Fares: To: Rome, Class: Second, Fare: 4; 5",
        "Shop > Fares > Pets: 2. Ask.",
    ]
    assert read[0].source.endswith("a.docx, paragraph 5")


def test_word_changes_links_and_notes(tmp_path):
    document = docx.Document()
    link = document.part.relate_to("https://a.b/c", RELATIONSHIP_TYPE.HYPERLINK, is_external=True)
    notes = (
        f'<w:footnotes {nsdecls("w")}><w:footnote w:id="2"><w:p>{run(" Not in May.")}</w:p></w:footnote></w:footnotes>'
    )
    part = Part(PackURI("/word/footnotes.xml"), CONTENT_TYPE.WML_FOOTNOTES, notes.encode(), document.part.package)
    document.part.relate_to(part, RELATIONSHIP_TYPE.FOOTNOTES)
    begin, middle, end = (f'<w:r><w:fldChar w:fldCharType="{kind}"/></w:r>' for kind in ("begin", "separate", "end"))
    field = '<w:r><w:instrText> HYPERLINK "https://d.e" </w:instrText></w:r>'
    raised = '<w:vertAlign w:val="superscript"/>'
    add(document, run("It is "), "<w:del><w:r><w:delText>$30</w:delText></w:r></w:del>", f"<w:ins>{run('$20')}</w:ins>")
    add(document, run("$9", "<w:strike/>"), run("$8", '<w:strike w:val="0"/>'), run(" to us", "<w:vanish/>"))
    add(
        document,
        f'<w:hyperlink r:id="{link}">{run("Here")}</w:hyperlink>',
        run(" or "),
        begin,
        field,
        middle,
        run("th"),
        run("ere"),
        end,
    )
    add(document, run("10"), run("3", raised), f'<w:r><w:rPr>{raised}</w:rPr><w:footnoteReference w:id="2"/></w:r>')
    assert texts(tmp_path, "a.docx", saved(document)) == [
        "It is $20",
        "$8",
        "Here (https://a.b/c) or there (https://d.e)",
        "10³ [Not in May.]",
    ]


def page(number, *lines):
    return [(50, 770, "Acme handbook"), *lines, (280, 30, f"Page {number} of 3")]


def test_a_pdf_has_headings_and_paragraphs_but_no_running_lines(tmp_path):
    content = pdf(
        page(
            1,
            (50, 720, "Returns", 18),
            (50, 690, "Germany", 10, "Helvetica-Bold"),
            (50, 670, "You may send back any bike that is well-kept, and we give a full re-"),
            (50, 658, "imbursement to all those customers whose bikes really were well-"),
            (50, 646, "kept."),
            (50, 100, "A courier comes to your door on a working day, and he will then take"),
        ),
        page(
            2,
            (50, 720, "the bike away."),
            (50, 690, "We do not take:"),
            (60, 675, "• tyres"),
            (60, 663, "• pads"),
            (80, 651, "– red"),
        ),
        page(
            3,
            (50, 720, "Fares", 18),
            *((x, 690, text) for x, text in ((50, "To"), (150, "Class"), (300, "Fare"))),
            *((50, 675, "Rome"), (150, 675, "First, with"), (150, 663, "a bed"), (300, 675, "9")),
            *((50, 648, "Oslo"), (300, 648, "4")),
            (50, 600, "To see them all, type:"),
            *((50, 585, "fares:", 10, "Courier"), (62, 573, "all", 10, "Courier")),
        ),
    )
    assert [(fact.source[-6:], fact.text) for fact in facts(tmp_path, "a.pdf", content)] == [
        (
            "page 1",
            "Returns > Germany: You may send back any bike that is well-kept, and we give a full reimbursement to all "
            "those customers whose bikes really were well-kept.",
        ),
        (
            "page 1",
            "Returns > Germany: A courier comes to your door on a working day, and he will then take the bike away.",
        ),
        ("page 2", "Returns > Germany: We do not take: tyres"),
        ("page 2", "Returns > Germany: We do not take: pads: red"),
        ("page 3", "Fares: To: Rome, Class: First, with a bed, Fare: 9"),
        ("page 3", "Fares: To: Oslo, Fare: 4"),
        ("page 3", "Fares: To see them all, type:\nfares:\n  all"),
    ]


def test_a_scanned_page_among_others_is_named(tmp_path, capsys):
    assert texts(tmp_path, "a.pdf", pdf([(50, 700, "Tea is hot.")], None)) == ["Tea is hot."]
    assert "scanned pages" in capsys.readouterr().err


def locked():
    keys = b"/O <" + b"11" * 32 + b"> /U <" + b"22" * 32 + b">"
    lock = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 " + keys + b" >> /Root"
    return pdf([(50, 700, "Tea")]).replace(b"/Root", lock)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", pdf(None, [], None), "is a scan.*OCR"),
        ("a.pdf", locked(), "is locked with a password"),
        ("a.pdf", b"Tea.", "is not a readable PDF"),
        ("a.docx", saved(docx.Document())[:-99], "is not a readable Word file"),
        ("a.docx", b"\xd0\xcf\x11\xe0" + bytes(99), "is locked with a password"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_or_else_it_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(KgdistError, match=f"{name} {message}"):
        facts(tmp_path, name, content)
