"""A table's cell as text, or as a list of texts. What cannot be read for certain raises a ValueError that says why."""

import ast
import json
import re
from typing import Any

from kgdist.text import well_formed

_NOTHING = "None|null|nan|NaN"
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ITEM = re.compile(rf"(?:np\.str_\()?(?P<string>{_STRING})\)?|(?P<number>-?\d++\.?\d*+)|{_NOTHING}", re.DOTALL)
_GAP = re.compile(r"\s*+,?\s*+")  # NumPy, and so Hugging Face's `to_csv`, puts no commas between items
_FIRST, _LAST = rf"""["']|np\.str_|\{{["']|(?:{_NOTHING})[,\s]""", rf"""["')}}\d]|{_NOTHING}"""
_LIST = re.compile(rf"\[\s*+(?:(?:{_FIRST}).*(?:{_LAST})[,\s]*+|[\d.,\s]*+)\]", re.DOTALL)


class Uncomputed:
    """A formula that was saved without its value, as programs other than spreadsheets write them."""


def _written_list(text: str) -> list[Any]:
    """As JSON, Python or NumPy writes one."""
    try:
        return well_formed(json.loads(text, parse_constant=lambda _: None))
    except ValueError:
        items, place = [], _GAP.match(text, 1).end()  # type: ignore[union-attr]
    while item := _ITEM.match(text, place):
        try:
            items.append(well_formed(ast.literal_eval(item["string"] or item["number"] or "None")))
        except SyntaxError:
            break
        place = _GAP.match(text, item.end()).end()  # type: ignore[union-attr]
    if text[place:] != "]":
        raise ValueError(
            f"looks like a list, but cannot be read from {text[place : place + 20]!r} on; write it as JSON"
        )
    return items


def _plain(cell: Any) -> str:
    if isinstance(cell, Uncomputed):
        raise ValueError("is a formula without a saved value; open the file in a spreadsheet program and save it")
    if isinstance(cell, dict | list | tuple):
        raise ValueError("holds a nested value, not text; flatten that column first")
    if isinstance(cell, float):  # a column of ids with gaps is stored as floats
        return "" if cell != cell else str(int(cell) if cell.is_integer() else cell)
    return cell.decode() if isinstance(cell, bytes) else "" if cell is None else str(cell)


def as_list(cell: Any) -> list[str] | None:
    """A cell holds one item or a list. An empty cell gives None, which is not the same as an empty list."""
    if not isinstance(cell, list):
        text = _plain(cell)
        if not _LIST.fullmatch(text.strip()):
            return [text] if text.strip() else None
        cell = _written_list(text.strip())
    return [_plain(item) for item in cell if item is not None]


def as_text(cell: Any) -> str:
    """A list of one text counts as that text."""
    if not isinstance(cell, list) and not re.match(r"""\s*\[["']""", text := _plain(cell)):
        return text
    if len(items := as_list(cell) or []) > 1:
        raise ValueError(f"holds a list of {len(items)} texts, where one is needed")
    return "".join(items)
