"""The two ways in which a command ends early without a traceback."""

import signal

from kgdist.credentials import redacted


class KgdistError(Exception):
    """Something the user can mend. The message names the file, line or key, and what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(redacted(message))


class Stopped(Exception):
    """A signal ended the work at a safe point. The same command continues it."""

    def __init__(self, signum: int, saved: str) -> None:
        self.signal = signal.Signals(signum)
        super().__init__(f"stopped by {self.signal.name}; {saved}. Run the same command to continue.")


def first_line(error: BaseException) -> str:
    """A library's own words for what went wrong, without its stack or advice."""
    return f"{type(error).__name__}: {next(filter(None, map(str.strip, redacted(str(error)).splitlines())), '')}"
