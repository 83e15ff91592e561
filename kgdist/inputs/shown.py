"""A spreadsheet's value as its number format shows it."""

import datetime
import functools
import itertools
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from typing import Any

from openpyxl.styles.numbers import BUILTIN_FORMATS

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|(?i:General|AM/PM|A/P|E[-+]|y+|m+|d+|h+|s+)|.', re.DOTALL)
_CONDITION = re.compile(r"\[([<>=]+)(-?\d+\.?\d*)\]")
_TESTS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq}
_DIGITS = ("0", "#", "?")
_PADDING = {"0": "0", "#": "", "?": ""}
# These two are shown as each computer's region says. The ISO order cannot be misread.
_MEANT = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}
_MEANT[BUILTIN_FORMATS[44]] = r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'  # openpyxl lacks its `;`
_EXACT = Context(prec=800, rounding=ROUND_HALF_UP)


@functools.lru_cache(maxsize=1024)
def _sections(form: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(_MEANT.get(form, form)[:255]):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    if len(token) == 1:
        return token
    if token[0] == "[":  # a currency, or else a colour, a language or a condition
        return token[2:-1].partition("-")[0] if token[1] == "$" else ""
    return {'"': token[1:-1], "\\": token[1:], "_": " ", "*": " "}.get(token[0], token)


def _general(value: float) -> str:
    """With all the digits of a whole number, which a narrow column would hide."""
    return (
        str(int(value)) if value == int(value) and abs(value) < 1e21 else f"{value:.{10 if abs(value) < 1e6 else 15}G}"
    )


def _filled(tokens: list[str], digits: str) -> str:
    """The part before the point. Digits fill the places from the right, and the first place takes all that are left."""
    places = [n for n, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        return "".join(map(_literal, tokens)) + digits
    shown = list(map(_literal, tokens))
    for n in reversed(places):
        count = len(digits) if n == places[0] else 1
        shown[n], digits = digits[len(digits) - count :] or _PADDING[tokens[n]], digits[: len(digits) - count]
    inner = slice(places[0], places[-1] + 1)
    if "," in tokens[inner]:
        shown[inner] = [re.sub(r"(?<=\d)(?=(?:\d{3})+(?!\d))", ",", "".join(shown[inner]).replace(",", ""))]
    return "".join(shown)


def _fraction(tokens: list[str], value: Decimal) -> str:
    slash = tokens.index("/")
    start, end = slash, slash + 1
    while start and tokens[start - 1] in _DIGITS:
        start -= 1
    while end < len(tokens) and tokens[end] in (*_DIGITS, *"123456789"):
        end += 1
    below, has_whole = "".join(tokens[slash + 1 : end]), any(token in _DIGITS for token in tokens[:start])
    if below.isdecimal() and int(below):
        above, parts = int(_EXACT.to_integral_value(value * int(below))), int(below)
    else:
        above, parts = Fraction(value).limit_denominator(max(10 ** len(below) - 1, 1)).as_integer_ratio()
    whole, above = divmod(above, parts) if has_whole else (0, above)
    text = _filled(tokens[:start], str(whole) if whole or (has_whole and not above) else "")
    return text + (f"{above}/{parts}" if above or not has_whole else "") + "".join(map(_literal, tokens[end:]))


def _decimal(tokens: list[str], value: Decimal) -> str:
    last = max(n for n, token in enumerate(tokens) if token in _DIGITS)
    while tokens[last + 1 : last + 2] == [","]:  # in thousands
        tokens, value = tokens[: last + 1] + tokens[last + 2 :], value / 1000
    point = tokens.index(".") if "." in tokens else len(tokens)
    after = tokens[point + 1 :]
    places = [n for n, token in enumerate(after) if token in _DIGITS]
    whole, _, decimals = f"{_EXACT.quantize(value, Decimal(10) ** -len(places)):f}".partition(".")
    shown, decimals = list(map(_literal, after)), decimals.rstrip("0")
    for rank, n in enumerate(places):
        shown[n] = decimals[rank : rank + 1] or _PADDING[after[n]]
    return _filled(tokens[:point], whole.lstrip("0")) + "." * (point < len(tokens)) + "".join(shown)


def _number(tokens: list[str], number: float) -> str:
    value = Decimal(f"{number:.15g}") * 100 ** tokens.count("%")
    marks = [token.upper() for token in tokens]
    if "GENERAL" in marks or "@" in marks or not set(_DIGITS) & set(tokens):
        return "".join(_general(number) if token.upper() in ("GENERAL", "@") else _literal(token) for token in tokens)
    if (e := next((n for n, mark in enumerate(marks) if mark in ("E+", "E-")), 0)) and set(_DIGITS) & set(tokens[:e]):
        step = max(sum(token in _DIGITS for token in "".join(tokens[:e]).partition(".")[0]), 1)
        power = value.adjusted() // step * step if value else 0
        sign = "-" if power < 0 else "+" * (marks[e] == "E+")
        return f"{_decimal(tokens[:e], value.scaleb(-power))}E{sign}{_filled(tokens[e + 1 :], str(abs(power)))}"
    is_fraction = "/" in tokens and "?" in tokens
    return _fraction(tokens, value) if is_fraction else _decimal(tokens, value)


def _signed(sections: list[list[str]], value: float) -> str:
    """The sections are for positive numbers, negative ones and zero, unless they state their own conditions."""
    defaults = [(">=" if len(sections) == 2 else ">", "0"), ("<", "0")]
    for n, tokens in enumerate(sections[:3]):
        stated = next((found.groups() for token in tokens if (found := _CONDITION.fullmatch(token))), None)
        test, bound = stated or defaults[min(n, 1)]
        if n == min(len(sections), 3) - 1 or _TESTS.get(test, operator.ne)(value, float(bound)):
            break
    text = _number(tokens, abs(value)).strip()
    has_own_sign = len(sections) > 1 and (test[0] == "<" and float(bound) <= 0) and n < 2
    is_marked = not has_own_sign or not any(token.startswith("[") and token[1:2] != "$" for token in tokens)
    is_marked = is_marked or any(mark in text for mark in "-(−")  # a sign that only a colour gives would be lost
    return "-" * (value < 0 and not (has_own_sign and is_marked) and bool(re.search("[1-9]", text))) + text


def _moment(tokens: list[str], value: Any) -> str:
    zero = datetime.datetime(1899, 12, 30)
    if isinstance(value, datetime.timedelta):
        if value < datetime.timedelta():
            return f"-{_moment(tokens, -value)}"
        value = zero + value
    elif not isinstance(value, datetime.datetime):
        is_time = isinstance(value, datetime.time)
        value = datetime.datetime.combine(zero if is_time else value, value if is_time else zero.time())
    marks = [token.lower() for token in tokens]
    if "0" not in marks and value.year < 9999:
        value += datetime.timedelta(milliseconds=500)
    seconds, decimals = int((value - zero).total_seconds()), iter(f"{value.microsecond:06}")
    units = [(n, mark.strip("[")[0]) for n, mark in enumerate(marks) if re.fullmatch(r"\[?[ymdhs]+\]?", mark)]
    minutes = {n for (_, before), (n, _) in itertools.pairwise(units) if before == "h"}
    minutes |= {n for (n, _), (_, after) in itertools.pairwise(units) if after == "s"}
    hour = (value.hour % 12 or 12) if {"am/pm", "a/p"} & set(marks) else value.hour
    names = {"yyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "y": "%y", "yy": "%y", "yyyy": "%Y"}

    def shown(n: int, mark: str) -> str:
        if mark in ("am/pm", "a/p"):
            return tokens[n].upper().split("/")[value.hour >= 12]
        if re.fullmatch(r"\[(h+|m+|s+)\]", mark):
            return str(seconds // {"h": 3600, "m": 60, "s": 1}[mark[1]]).zfill(len(mark) - 2)
        if mark[:4] in names:
            return value.strftime(names[mark[:4]])[: 1 if mark == "mmmmm" else None]
        number = {"m": value.minute if n in minutes else value.month, "d": value.day, "h": hour, "s": value.second}
        if mark[0] in number:
            return str(number[mark[0]]).zfill(min(len(mark), 2))
        return next(decimals, "0") if mark == "0" else _literal(tokens[n])

    return "".join(shown(n, mark) for n, mark in enumerate(marks))


def as_shown(value: Any, form: str | None) -> str:
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).upper()
    sections = _sections(form or "General")
    if isinstance(value, str):
        tokens = sections[-1] if "@" in sections[-1] else ["@"]
        return "".join(value if token == "@" else _literal(token) for token in tokens if token[0] not in "_*")
    if isinstance(value, int | float):
        sections = sections[:-1] if len(sections) > 1 and "@" in sections[-1] else sections
        return " ".join(_signed(sections, value).split()) if abs(value) < 1e300 else str(value)
    return str(value) if form in (None, "General") else _moment(sections[0], value).strip()
