"""Progress and notices. They go to standard error, so that standard output holds results only."""

import contextlib
import re
import sys
from typing import Any

from kgdist.credentials import redacted

_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def escaped(message: str) -> str:
    """Messages quote users' text and file names. A terminal must not act on control codes, nor a log keep tokens."""
    return _CONTROL.sub(lambda control: ascii(control[0])[1:-1], redacted(message))


def notice(message: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # a dead launcher must not keep a rank from saving
        sys.stderr.write(escaped(message) + "\n")  # one write, so that lines of different ranks do not mix
        sys.stderr.flush()


def progress_bar(name: str, unit: str, total: int | None = None, shown: bool = True) -> Any:
    """A tqdm bar that stays out of short jobs and writes to log files sparingly."""
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 15.0
    return tqdm(desc=name, unit=f" {unit}", total=total, disable=not shown, mininterval=interval, delay=1.0)
