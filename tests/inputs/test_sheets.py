"""Sheets of facts: cells as they are shown, questions with answers, and sources."""

import datetime
import json

import openpyxl
import pytest

from kgdist.errors import KgdistError
from kgdist.inputs.shown import as_shown
from tests.inputs.samples import facts, saved, texts

EVENING = datetime.datetime(2026, 3, 4, 21, 5, 9)
ACCOUNTING = openpyxl.styles.numbers.BUILTIN_FORMATS[44]


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        (0.15, "0%", "15%"),
        (0.0725, "0.0%", "7.3%"),
        (2134, "00000", "02134"),
        (21.989, '"$"#,##0.00', "$21.99"),
        (2.675, "0.00", "2.68"),
        (-1234567.5, "$#,##0", "-$1,234,568"),
        (-5, "0.00;(0.00)", "(5.00)"),
        (-5, "0.00;[Red]0.00", "-5.00"),
        (0, '0;-0;"free"', "free"),
        (1250, ACCOUNTING, "$ 1,250.00"),
        (-3, ACCOUNTING, "$ (3.00)"),
        ("n/a", ACCOUNTING, "n/a"),
        (0, ACCOUNTING, "$ -"),
        (9.5, "#,##0.00\\ [$€-407]", "9.50 €"),
        (5550101, "[<=9999999]###-####;(###) ###-####", "555-0101"),
        (2125550101, "[<=9999999]###-####;(###) ###-####", "(212) 555-0101"),
        (1.5, "# ?/?", "1 1/2"),
        (0.3, "# ?/8", "2/8"),
        (12345, "0.00E+00", "1.23E+04"),
        (1_260_000, '0.0,," M"', "1.3 M"),
        (2.5, '0.## "kg"', "2.5 kg"),
        (0.1 + 0.2, "General", "0.3"),
        (441223987654, "General", "441223987654"),
        (12, "@", "12"),
        (True, "General", "TRUE"),
        ("007", "0.00", "007"),
        (EVENING, "d mmmm yyyy", "4 March 2026"),
        (EVENING, "ddd, mm/dd/yy hh:mm:ss", "Wed, 03/04/26 21:05:09"),
        (EVENING, "mm-dd-yy", "2026-03-04"),
        (EVENING.time(), "h:mm AM/PM", "9:05 PM"),
        (datetime.timedelta(hours=36, minutes=5), "[h]:mm", "36:05"),
    ],
)
def test_a_value_is_what_its_format_shows(value, form, shown):
    assert as_shown(value, form) == shown


def book(*rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    return workbook


def test_a_merged_cell_holds_for_all_its_rows(tmp_path):
    workbook = book(["Our venues"], ["Entity", "Text"], ["Nopa", 0.15], [None, "Late."], [], [None, "Cards."])
    workbook.active["B3"].number_format = "0%"
    for cells in ("A1:B1", "A3:A5"):
        workbook.active.merge_cells(cells)
    workbook.copy_worksheet(workbook.active).sheet_state = "hidden"
    assert [(fact.entity, fact.text, fact.source[-5:]) for fact in facts(tmp_path, "a.xlsx", saved(workbook))] == [
        ("Nopa", "15%", "row 3"),
        ("Nopa", "Late.", "row 4"),
        ("", "Cards.", "row 6"),
    ]


def test_a_formula_without_a_value_is_no_blank(tmp_path):
    assert texts(tmp_path, "a.xlsx", saved(book(["text", "sum"], ["a", "=1+1"]))) == ["a"]
    with pytest.raises(KgdistError, match="row 2: text is a formula without a saved value"):
        facts(tmp_path, "a.xlsx", saved(book(["text"], ["=1+1"])))


ANSWER = "At ten.\n\n- Sundays:  noon"
FAQ = [("When do you open?", ANSWER), ("Dogs?", "Yes."), ("opening hours", ANSWER), ("Cards?", "Yes."), ("Why?", "")]


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.csv", "Questions;Answers\n" + "".join(f'{one};"{other}"\n' for one, other in FAQ), "row 5"),
        ("a.xlsx", saved(book(("Question", "Answer"), *FAQ)), "row 5"),
        ("a.jsonl", "\n".join(json.dumps({"question": one, "answer": other}) for one, other in FAQ), "line 4"),
    ],
    ids=["csv", "xlsx", "jsonl"],
)
def test_rows_with_one_answer_are_one_entry(tmp_path, capsys, name, content, place):
    hours, dogs, cards = (fact for fact in facts(tmp_path, name, content) if fact.text)
    assert (hours.text[: hours.heading], hours.text[hours.heading :]) == ("When do you open? ", ANSWER)
    assert hours.questions == ("When do you open?", "opening hours")
    assert (dogs.text, cards.text, cards.source) == ("Dogs? Yes.", "Cards? Yes.", f"{tmp_path / name}, {place}")
    assert "the question has no answer" in capsys.readouterr().err


def test_entities_keep_their_own_entries_and_a_mapping_still_rules(tmp_path):
    sheet = "entity,question,answer\nA,When?,At ten.\nB,Hours?,At ten.\nA,Open?,At ten.\n"
    assert [fact.questions for fact in facts(tmp_path, "a.csv", sheet)] == [("When?", "Open?"), ("Hours?",)]
    mapped = texts(tmp_path, "a.csv", sheet, columns={"text": ("question", "answer")})
    assert mapped == ["When? At ten.", "Hours? At ten.", "Open? At ten."]


def test_a_row_may_name_its_source(tmp_path):
    rows = [{"source": "Menu"}, {"url": "https://a.b"}, {"source": {"id": 1}, "heading": "x", "answer": [1]}]
    read = facts(tmp_path, "a.jsonl", "\n".join(json.dumps(row | {"text": "a"}) for row in rows))
    assert [fact.source for fact in read] == ["Menu", "https://a.b", f"{tmp_path}/a.jsonl, line 3"]
    read = facts(tmp_path, "a.csv", "text,URL\na,https://a.b\nb,\n")
    assert [fact.source for fact in read] == ["https://a.b", f"{tmp_path}/a.csv, row 3"]
