"""The `kgdist` command: parse, call, and turn a user's mistake into one message."""

import argparse
import atexit
import contextlib
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import NoReturn

from kgdist import __version__
from kgdist.cli.interface import COMMANDS, Command
from kgdist.cli.request import Request
from kgdist.cluster import identity, stop
from kgdist.credentials import redacted
from kgdist.errors import KgdistError, Stopped, first_line
from kgdist.inputs import sources
from kgdist.outputs import require_apart
from kgdist.progress import escaped, notice
from kgdist.settings import parse_setting

STOPPED_STATUS = 75  # EX_TEMPFAIL: not done, and worth running again
_IN_TRAINING = (
    "raise train.accumulation, which the run can continue with, or lower train.batch_size or model.hidden_size"
)
_LESS_MEMORY = dict.fromkeys(("train", "doctor"), _IN_TRAINING) | {
    "experiment": f"{_IN_TRAINING}; in a search, lower decode.batch_size",
    "prepare": "lower prepare.workers or prepare.shard_rows",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escaped(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("kgdist", description="Train and run conversation models that answer from facts.")
    parser.add_argument("--version", action="version", version=f"kgdist {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        own = commands.add_parser(name, help=command.summary, description=command.summary, allow_abbrev=False)
        if name == "import":
            own.add_argument(
                "format",
                metavar="FORMAT",
                help="dstc7, dstc9, dstc10, dstc11, parlai, fbdialog, messages, sharegpt or lines",
            )
            own.add_argument("files", metavar="FILE", nargs="+")
        for flag in command.flags:
            spellings = dict.fromkeys(f"--{word}" for word in (flag.name, flag.name.replace("_", "-")))
            how: dict = {"action": "store_const", "const": True} if flag.switch else {"metavar": flag.name.upper()}
            how |= {"action": "extend", "nargs": "+"} if flag.many else {}
            own.add_argument(*spellings, dest=flag.key, help=f"{flag.help} [{flag.key}]", **how)
        own.add_argument(
            "--config", action="append", default=[], metavar="FILE", help="a TOML file, or a built-in recipe's name"
        )
        own.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="one setting; it wins over --config"
        )
        own.add_argument(
            "--local_rank", "--local-rank", "--deepspeed", nargs="?", help=argparse.SUPPRESS
        )  # launchers add these
    return parser


def _listed(value: object) -> list:
    return list(value) if isinstance(value, list | tuple) else [value]


def _run(command: Command, arguments: dict) -> None:
    flags = {flag.key: arguments[flag.key] for flag in command.flags if arguments[flag.key] is not None}
    if empty := [flag.name for flag in command.flags if "" in _listed(flags.get(flag.key, ()))]:
        raise KgdistError(f"--{empty[0]} is empty, perhaps from a shell variable that is not set")
    operands = [arguments["format"], *arguments["files"]] if "files" in arguments else []
    request = Request(arguments["config"], [*map(parse_setting, arguments["set"]), flags], operands)
    values = {flag: attrgetter(flag.key)(request.config) for flag in command.flags}
    if missing := [f"--{flag.name}" for flag, value in values.items() if flag.required and not value]:
        raise KgdistError(f"{arguments['command']} needs {' and '.join(missing)}")
    paths = {flag: _listed(value) for flag, value in values.items() if flag.key.startswith("paths.") and value}
    inputs = [*arguments["config"], *(name for flag, names in paths.items() if not flag.written for name in names)]
    outputs = [Path(name) for flag, names in paths.items() if flag.written for name in names]
    require_apart(outputs, (path for name in inputs for path in sources.matches(name)))
    module, function = command.handler.split(".")
    getattr(importlib.import_module(f"kgdist.cli.{module}"), function)(request)


def _leave_job(status: int) -> None:
    """End a rank of a multi-rank job at once; do nothing in any other process.

    An orderly shutdown would wait for ranks that are gone, and gloo's threads can abort it even when none is.
    """
    distributed, mpi = sys.modules.get("torch.distributed"), sys.modules.get("mpi4py.MPI")
    in_group = distributed and distributed.is_initialized() and distributed.get_world_size() > 1
    if not (in_group or (status and mpi and mpi.COMM_WORLD.Get_size() > 1)):
        return
    if not status:
        atexit._run_exitfuncs()
        if mpi:
            mpi.Finalize()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def _is_out_of_memory(error: Exception) -> bool:
    """torch has no type of its own for this on a CPU."""
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "_alloc_failed")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


def _fail(message: str, status: int) -> None:
    notice(f"kgdist: {message}")
    _leave_job(status)
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = vars(_parser().parse_args(argv))
    command = COMMANDS[arguments["command"]]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch's large tensors in huge pages: far fewer page faults
    try:
        # The handlers go in before the slow imports, so that an early signal is not fatal.
        with stop.deferred_signals() if command.stops_safely else contextlib.nullcontext():
            _run(command, arguments)
    except Stopped as stopped:
        identity.report_stop(stopped.signal.name)
        _fail(str(stopped), STOPPED_STATUS)
    except KeyboardInterrupt:
        _fail("interrupted", 130)
    except BrokenPipeError:
        os._exit(141)
    except (KgdistError, OSError) as error:
        _fail(f"error: {error}", 1)
    except Exception as error:
        if _is_out_of_memory(error):
            advice = _LESS_MEMORY.get(arguments["command"], "lower decode.batch_size or decode.beam_size")
            _fail(f"error: {identity.identify()} is out of memory ({first_line(error)[:300]}); {advice}", 1)
        sys.stderr.write(redacted(traceback.format_exc()))
        _leave_job(1)  # or the other ranks would wait for this one until their timeout
        sys.exit(1)
    _leave_job(0)
