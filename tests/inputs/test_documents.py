"""Markdown, HTML, text and reStructuredText say what a reader sees, in passages that stand alone."""

import gzip
import itertools
import random
import re
import sys

import pytest

from kgdist.errors import KgdistError
from kgdist.inputs import sources
from kgdist.inputs.documents import reading
from kgdist.inputs.readers import fact_files, read_facts
from tests.inputs.samples import facts, texts

MARKDOWN = {
    "## Germany\n### Price\n9\n## France\n### Price\n8": ["Germany > Price: 9", "France > Price: 8"],
    "# Shop\n## Closed on Monday\n## Hours\nAll day.\n# Bye": [
        "Shop: Closed on Monday",
        "Shop > Hours: All day.",
        "Bye",
    ],
    "It is long. It does not cover:\n\n- tyres\n- pads": [
        "It is long.",
        "It does not cover: tyres",
        "It does not cover: pads",
    ],
    "We mend bikes. The following are not covered.\n\n- tyres": [
        "We mend bikes. The following are not covered.",
        "The following are not covered. tyres",
    ],
    "Hours:\n- Hill\n  - Saturday\n    - closed\n- Harbour": ["Hours: Hill: Saturday: closed", "Hours: Harbour"],
    "Do this:\n\n3. Stop.\n4. Go.": ["Do this: 3. Stop.", "Do this: 4. Go."],
    "Set the port.\n\nFor example:\n\n```\na:\n  b\n```\n\nwhere b is free.": [
        "Set the port. For example:\na:\n  b\nwhere b is free."
    ],
    "    a b\n\nwhere:\n\n- a is one": ["a b\nwhere:", "a is one"],
    "Tea\0 is hot.\n\n```\na \n b\n```": ["Tea is hot.\na\n b"],
    "Never send:\n\n> cash\n\nOur address is:\n\n2 Hill St": ["Never send: cash", "Our address is: 2 Hill St"],
    "**Is it free?**\n\nNo.\n\nIs it good?\n\nYes.\n\n# Z\nz": [
        "Is it free? No.",
        "Is it free? > Is it good? Yes.",
        "Z: z",
    ],
    "555-0101<br>555-0102": ["555-0101\n555-0102"],
    "| A | B |\n|-|-|\n| x | 4<br>5 |\n| y | |": ["A: x, B: 4; 5", "A: y"],
    "<del>$30</del> $20, ~~$9~~ $8": ["$20, $8"],
    "1<sup>1</sup>/<sub>2</sub> m<sup>2</sup>, 10<sup>-3</sup>, 2<sup>nd</sup>, 2<sup>n</sup>, H<sub>2</sub>O": [
        "1 1/2 m², 10⁻³, 2nd, 2^n, H₂O"
    ],
    "<div>Orders < 20 kg are free, and those > 20 kg cost $9</div>": [
        "Orders < 20 kg are free, and those > 20 kg cost $9"
    ],
    "[Go](https://a.b/c), <https://a.b>, [mail](mailto:x@a.b?subject=y), [up](#top), [it][r]\n\n[r]: /d": [
        "Go (https://a.b/c), https://a.b, mail (x@a.b), up, it (/d)"
    ],
    "a <!-- b --> c\n\n<script>\nd\n</script>\n\n<style>e{}</style>": ["a c"],
    "Run ssh <host> with a <title> and List<String>.\n\nMore.": [
        "Run ssh <host> with a <title> and List<String>.",
        "More.",
    ],
    "---\n\nFirst.\n\n---\n\nSecond.": ["First.", "Second."],
    "---\nNote: closed on Monday\n\n---\nSecond.": ["Note: closed on Monday", "Second."],
    "---\ntitle: 'Returns'\ntags:\n- a\n---\nFree.": ["Returns: Free."],
    "It is $5.[^1]\n\n[^1]: Untaxed": ["It is $5.[1]", "[1] Untaxed"],
    '!!! warning "Wet roads"\n\n    Go **slowly**.\n\nDry.': ["Wet roads: Go slowly.", "Dry."],
    ":::tip\nOil it.\n:::\n\n> [!NOTE]\n> Weekly.": ["Tip: Oil it.", "Note: Weekly."],
    "<details><summary>Is it free?</summary>\n\nNo.\n\n</details>\n\nBye.": ["Is it free? No.", "Bye."],
    "".join(f"{'  ' * n}- {n}\n" for n in range(12)) + "\nEnd.": [": ".join(map(str, range(12))), "End."],
}
HTML = {
    "<title>T</title><nav>Home</nav><h1>A<a href=#a>¶</a></h1><p>b<p>c</body></html>d": ["A: b", "A: cd"],
    "<title>Tea</title><ul><li><a href=#a>a</a><li><a href=#b>b</a><li><a href=#c>c</a></ul>Hot.": ["Tea: Hot."],
    "<style>.x{display:none} @media print{.y{display:none}} .z{text-decoration:line-through}</style>"
    "<p class=x>a<p class=y>b <i class=z>c</i><p hidden>d<p style='display: none'>e": ["b"],
    "<h3><button aria-controls=r>Free?</button></h3><div id=r hidden>No.</div>": ["Free? No."],
    "<h1>A</h1><h2>B</h2><aside><h2>C</h2>c</aside>b<footer>Call us.</footer>": ["A > C: c", "A > B: b", "A: Call us."],
    "<dl><dt>Tea</dt><dt>Chai<dd>Hot.<dd>Sweet.<dt>Ice</dl>": ["Tea, Chai: Hot.", "Tea, Chai: Sweet.", "Ice"],
    "<ul><li>Hill</li><ul><li>closed</li></ul></ul><ol type=a start=2><li>x</ol>": ["Hill: closed", "b. x"],
    "<div>a</div><div>b<br><br>c</div><pre> x\n  <b>y</b></pre>": ["a", "b", "c\n x\n  y"],
    "<table><caption>Fares</caption><tr><th rowspan=2>To<th colspan=2>Price<tr><th>Adult<th>Child"
    "<tr><td rowspan=2>Rome<td>9<td>4<tr><td colspan=2>free</table>": [
        "Fares: To: Rome, Price Adult: 9, Price Child: 4",
        "Fares: To: Rome, Price Adult, Price Child: free",
    ],
    "<table><tr><th>Day<th>Hours<tr><th colspan=2>Winter<tr><td>Mon<td>9<tr><td colspan=2>Ask us.</table>": [
        "Winter: Day: Mon, Hours: 9",
        "Ask us.",
    ],
    "<table><tr><td>Standard<td>Free<tr><td>Express<td>$9</table>": ["Standard: Free", "Express: $9"],
    "<table><tr><td>Size<td>Price<tr><td>S<td>$9</table>": ["Size: S, Price: $9"],
    "<table><tr><th>Bike<th>Sizes<tr><td>Heron<td><table><tr><th>S<th>M<tr><td>48<td>52</table></table>": [
        "Bike: Heron, Sizes: (S: 48, M: 52)"
    ],
    "<table><tr><td><h2>A</h2><p>a<td><h2>B</h2><p>b</table>": ["A: a", "B: b"],
    "<a href='https://a.b/x'><h2>Heron</h2><p>A bike.</p></a>": ["Heron: A bike. (https://a.b/x)"],
    "<p>$20<sup><a href=#n>1</a></sup> or $9<a href=#m><sup>[2]</sup></a> &amp; re&shy;turn": [
        "$20[1] or $9[2] & return"
    ],
}
TEXT = {
    "Shop\n====\n\nHours\n-----\nMon 9-5\nTue 9-6\n\nNot sold:\n- tyres that are\n  worn\n- pads\n  * red\nBye.": [
        "Shop > Hours: Mon 9-5\nTue 9-6",
        "Shop > Hours: Not sold: tyres that are worn",
        "Shop > Hours: Not sold: pads: red",
        "Shop > Hours: Bye.",
    ],
    "One fact.\nAnother fact.": ["One fact.", "Another fact."],
    "This paragraph was wrapped by an editor at a\nwidth where one of its lines ends a sentence.\nIt goes on.": [
        "This paragraph was wrapped by an editor at a width where one of its lines ends a sentence. It goes on."
    ],
    "Q: Is it free?\nA: No.\nQ: Is it good?\nA: Yes.": ["Q: Is it free? A: No.", "Q: Is it good? A: Yes."],
    "1.2. Setup\n\nTo start it, type:\n\n    a\n      b\n\nDone.": [
        "1.2. Setup: To start it, type:\na\n  b",
        "1.2. Setup: Done.",
    ],
}
RESTRUCTURED = {
    "A\n=\n\nB\n-\n\nSee :ref:`the rules <r>`, :py:func:`~a.b.go` and `us <https://a.b>`_.\n\n.. a comment": [
        "A > B: See the rules, go and us (https://a.b)."
    ],
    "To start it, type:\n\n.. code-block:: sh\n   :linenos:\n\n   a\n     b": ["To start it, type:\na\n  b"],
    ".. warning:: Hot.\n\n.. versionadded:: 2.1 It hums.\n\n.. py:function:: go(x)\n   :async:\n\n   Goes.": [
        "Warning: Hot.",
        "New in version 2.1: It hums.",
        "go(x): Goes.",
    ],
    ".. list-table:: Fares\n   :header-rows: 1\n\n   * - To\n     - Fare\n   * - Rome\n     - 9": [
        "Fares: To: Rome, Fare: 9"
    ],
    "Tea\n   Hot. [#]_\n\n.. [#] Very.\n\n.. toctree::\n\n   intro": ["Tea: Hot. [1]", "[1] Very."],
    ".. |p| replace:: $5\n\nIt is |p|.\n\n| 555\n| 556\n\n-a, --all  Everything.": [
        "It is $5.",
        "555\n556",
        "-a, --all: Everything.",
    ],
    "=== ===\na   b c d\nbroken": ["=== ===\na   b c d\nbroken"],
}
CASES = {"a.md": MARKDOWN, "a.html": HTML, "a.txt": TEXT, "a.rst": RESTRUCTURED}


@pytest.mark.parametrize(
    ("name", "content"), [(name, one) for name in CASES for one in CASES[name]], ids=lambda x: x[:24]
)
def test_it_says_what_a_reader_sees(tmp_path, name, content):
    assert texts(tmp_path, name, content) == CASES[name][content]
    assert texts(tmp_path, name, content.replace("\n", "\r\n").encode("utf-16")) == CASES[name][content]


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.md", "---\nid: 1\n---\n# Hill\n\nNot sold:\n\n- tyres", 8),
        ("a.html", "<h1>Hill</h1>" + "\n" * 70_000 + "<p>Not sold:\n<ul>\n<li>tyres</ul>", 70_003),
        ("a.txt", "Hill\n====\nNot sold:\n\n* tyres", 5),
        ("a.rst", "Hill\n====\n\nNot sold:\n\n* tyres", 6),
    ],
    ids=list(CASES),
)
def test_a_fact_knows_its_parts_and_its_line(tmp_path, name, content, line):
    [fact] = facts(tmp_path, name, content)
    assert (fact.text, fact.heading, fact.lead) == ("Hill: Not sold: tyres", 6, 10)
    assert fact.source == f"{tmp_path / name}, line {line}"


@pytest.mark.parametrize("seed", range(40))
def test_no_word_of_any_page_is_lost(tmp_path, seed):
    draw, words = random.Random(seed), itertools.count()
    tags = re.findall(
        r"\w+", "h1 h2 h3 p b ul ol li dl dt dd table tr td th caption pre details summary aside blockquote"
    )

    def element(depth):
        if not depth or draw.random() < 0.25:
            return f" w{next(words)}{draw.choice(['', '.', ':', '?', '. A'])} "
        tag = draw.choice(tags)
        spans = f"rowspan={draw.randint(1, 3)} colspan={draw.randint(1, 3)}"
        if tag == "table":
            cell = (f"<{draw.choice(['td', 'th'])} {spans * draw.randint(0, 1)}>{element(depth - 1)}" for _ in range(9))
            return f"<table>{''.join('<tr>' * draw.randint(0, 1) + one for one in cell)}</table>"
        return f"<{tag}>{''.join(element(depth - 1) for _ in range(draw.randint(0, 3)))}</{tag}>"

    page = "".join(element(3) for _ in range(12))
    assert set(re.findall(r"w\d+", " ".join(texts(tmp_path, "a.html", page)))) == set(re.findall(r"w\d+", page))


def test_a_page_is_read_in_the_encoding_that_it_declares(tmp_path):
    assert texts(tmp_path, "a.html", "<meta charset=iso-8859-1>Café, 5 €".encode("cp1252")) == ["Café, 5 €"]


def test_restructured_text_reads_no_other_file(tmp_path, capsys):
    (tmp_path / "secret").write_text("a,b\nsecret,secret")
    directives = ["include:: {}", "literalinclude:: {}", "raw:: html\n   :file: {}", "csv-table::\n   :file: {}"]
    for directive in directives:
        assert texts(tmp_path, "a.rst", f"Hello.\n\n.. {directive.format(tmp_path / 'secret')}") == ["Hello."]
        assert "what other files or programs would add" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.md", "> " * 300 + "a", "nested more than 200 deep"),
        ("a.md", "- " * 300 + "a", "nested more than 200 deep"),
        ("a.html", "<div>" * 100_000, "nested more than 200 deep"),
        ("a.txt", "".join(f"{' ' * n}- a\n" for n in range(300)), "nested more than 200 deep"),
        ("a.rst", "".join(f"{' ' * n}a\n\n" for n in range(300)), "nested more than 200 deep"),
        ("a.html", "<table><tr><td>a" + "<td>b" * 1_000, "more than 1,000 columns"),
        ("a.rst.gz", gzip.compress(b"a\n" * (3 << 20)), "more than 4 MiB"),
        ("a.md", "é".encode("cp1252"), "line 1: the text is not UTF-8"),
        ("a.txt", "a".encode("utf-16-be"), "zero bytes.*reader.encoding"),
        ("a.doc", "a", "save it as .docx"),
    ],
    ids=lambda value: value[:10] if isinstance(value, str) else "",
)
def test_or_else_it_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(KgdistError, match=f"{name}.*{message}"):
        facts(tmp_path, name, content)


def test_size_has_a_limit_and_so_has_repetition(tmp_path, monkeypatch):
    with (tmp_path / "a.md").open("wb") as file:
        file.truncate(sources.MAX_DOCUMENT_BYTES + 1)
    with pytest.raises(KgdistError, match="more than 128 MiB"):
        list(read_facts([tmp_path]))
    monkeypatch.setattr(reading, "MAX_CHARACTERS", 10_000)
    with pytest.raises(KgdistError, match="more than 10,000 characters"):
        facts(tmp_path, "b.md", "a" * 200 + ":\n" + "- b\n" * 100)


def test_only_the_heavy_formats_need_the_extra(tmp_path, monkeypatch):
    for package in ("docutils", "docx", "pypdfium2"):
        monkeypatch.setitem(sys.modules, package, None)
    assert [texts(tmp_path, name, "Tea.") for name in ("a.md", "a.txt", "a.html")] == [["Tea."]] * 3
    for name in ("a.rst", "a.docx", "a.pdf"):
        with pytest.raises(KgdistError, match="the extra `documents`"):
            facts(tmp_path, name, "Tea.")


def test_a_folder_is_read_whole_or_says_what_is_not(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    contents = {
        "docs/a.html": "<nav>Home</nav>One.",
        "docs/b.csv": "Question,Answer\nTwo?,Two.",
        "docs/c.jsonl": '\n{"text": "Three."}',
        "outside/d.md": "Four.",
        "docs/.git/e.md": "No.",
        "docs/~$f.docx": "No.",
        "docs/g.png": "No.",
        "docs/h.csv": "context,response\nNo,No",
        "docs/i.json": '{\n"text": "No."\n}',
        "docs/j.md": "",
    }
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    (tmp_path / "docs/linked").symlink_to("../outside")
    (tmp_path / "outside/ring").symlink_to("../docs")
    assert len(fact_files(["docs"])) == 7
    assert not capsys.readouterr().err
    assert {fact.source: fact.text for fact in read_facts(["docs"])} == {
        "docs/a.html, line 1": "One.",
        "docs/b.csv, row 2": "Two? Two.",
        "docs/c.jsonl, line 2": "Three.",
        "docs/linked/d.md, line 1": "Four.",
    }
    assert re.findall(r"docs/(\w)\.", capsys.readouterr().err) == list("ajghi")
