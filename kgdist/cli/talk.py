"""`respond` and `chat`."""

import contextlib
import itertools
import sys
from pathlib import Path

from kgdist import files
from kgdist.api import Answer, Responder
from kgdist.cli.request import Request, printable
from kgdist.inputs.readers import read_conversations
from kgdist.progress import notice, progress_bar


def _responder(request: Request) -> Responder:
    paths, settings = request.config.paths, [*request.recipes, *request.overrides]
    responder = Responder(paths.model, paths.facts, reverse=paths.reverse, weights=paths.weights, settings=settings)
    if paths.facts and not responder.export.card.reads_facts:
        notice(f"{paths.model} is a {responder.export.card.variant} model, which does not read facts")
    return responder


def respond(request: Request) -> None:
    config = request.config
    rows = list(read_conversations([config.paths.input], config.reader))
    replies = []
    with progress_bar("responding", "rows", len(rows)) as bar:
        for reply in _responder(request).replies(rows):
            replies.append(reply)
            bar.update()
    files.write_result(Path(config.paths.out), files.json_lines(replies), config.overwrite)
    if ungrounded := sum(not reply.facts for reply in replies):
        notice(f"no entity found in {ungrounded:,} of {len(replies):,} contexts; those were answered without facts")


def _explained(answer: Answer) -> str:
    lines = [
        f"  entities: {printable(', '.join(answer.entities))}"
        if answer.facts
        else "  no entity found; answering without facts"
    ]
    for fact, weight in itertools.zip_longest(answer.facts, answer.fact_weights):
        lines.append(f"  {'   -' if weight is None else format(weight, '.2f')}  {printable(fact)}")
    text = "\n".join(lines)
    return f"\033[2m{text}\033[0m" if sys.stdout.isatty() else text


def chat(request: Request) -> None:
    responder = _responder(request)
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` line editing)
    notice("Ready. /reset forgets the conversation; /quit or Ctrl-D ends it.")
    turns: list[str] = []
    focus: list[str] = []
    while True:
        try:
            said = input("you> " if sys.stdin.isatty() else "").encode(errors="replace").decode().strip()
        except (EOFError, KeyboardInterrupt):
            print()
            return
        if said == "/quit":
            return
        if said == "/reset":
            turns, focus = [], []
        elif said:
            focus = responder.link(said) or focus  # a subject lasts until the user names another
            turns = [*turns, said][-responder.config.history :]
            answer = responder.reply(turns, entities=focus)
            turns.append(answer.text)
            print(f"{_explained(answer)}\nbot> {printable(answer.text)}", flush=True)
