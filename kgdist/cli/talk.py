"""`respond`, `calibrate`, `chat` and `serve`."""

import contextlib
import itertools
import os
import sys
from pathlib import Path

from msgspec.structs import replace

from kgdist import files
from kgdist.api import Answer, Responder
from kgdist.cli.request import Request, expectation, printable
from kgdist.errors import KgdistError
from kgdist.extras import require_extra
from kgdist.inputs.readers import read_conversations
from kgdist.models.card import read_card
from kgdist.outputs import REPLIES, Output, versioned
from kgdist.progress import notice, progress_bar
from kgdist.records import MAX_TURNS
from kgdist.reranking import calibration
from kgdist.serving.batch import answer_file
from kgdist.settings import Layer


def _responder(request: Request, *defaults: Layer) -> Responder:
    paths, settings = request.config.paths, [*defaults, *request.layers()]
    if not (paths.model or paths.facts or paths.input):
        raise KgdistError("give --facts to quote from, or a --model")
    responder = Responder(paths.model, paths.facts, reverse=paths.reverse, weights=paths.weights, settings=settings)
    if paths.facts and responder.export and not responder.export.card.reads_facts:
        notice(f"{paths.model} is a {responder.export.card.variant} model, which does not read facts")
    return responder


def respond(request: Request) -> None:
    config = request.config
    output = Output(config.paths.out, config.overwrite, REPLIES)
    rows = list(read_conversations([config.paths.input], config.reader))
    replies = answer_file(_responder(request), rows, output)
    if ungrounded := sum(not reply.facts for reply in replies):
        notice(f"no fact was found for {ungrounded:,} of {len(replies):,} contexts")
    if declined := sum(reply.declined for reply in replies):
        notice(f"{declined:,} of {len(replies):,} were declined, since their facts seem not to hold the answer")


def calibrate(request: Request) -> None:
    config = request.config
    output = Output(config.paths.out, config.overwrite, versioned("kgdist-weights"))
    rows = calibration.labelled(
        list(read_conversations([config.paths.input], config.reader)), config.evaluate.max_wrong
    )
    responder, lists = _responder(request), []
    if not responder.config.decode.check:
        raise KgdistError(f"{config.paths.model} replies without a check to calibrate; pass --set decode.check=true")
    with progress_bar("answering", "rows", len(rows)) as bar:
        for row in responder.lists(rows):
            lists.append(row)
            bar.update()
    fitted = calibration.calibrate(lists, responder.chooser, config.evaluate.max_wrong, config.seed)
    weights = replace(fitted, model=responder.models[0], checker=responder.checker)
    output.write(files.json_document(weights))
    request.show(weights, f"{expectation(weights)}\nTo use them, pass --weights {config.paths.out}")


def _dimmed(lines: list[str]) -> str:
    text = "".join(f"{line}\n" for line in lines)
    return f"\033[2m{text}\033[0m" if sys.stdout.isatty() else text


def _cited(answer: Answer) -> str:
    """Each source once. A fact that has none is shown itself."""
    shown = dict.fromkeys(one.source or answer.facts[one.fact] for one in answer.citations)
    return _dimmed([f"  from {printable(source)}" for source in shown])


def _explained(answer: Answer) -> str:
    lines = [
        f"  entities: {printable(', '.join(answer.entities))}"
        if answer.entities
        else "  no entity found; " + ("these facts are nearest" if answer.facts else "answering without facts")
    ]
    for fact, weight in itertools.zip_longest(answer.facts, answer.fact_weights):
        lines.append(f"  {'   -' if weight is None else format(weight, '.2f')}  {printable(fact)}")
    return _dimmed(lines)


def chat(request: Request) -> None:
    # A conversation moves on, so all of its mentions at once would never do here.
    model = request.config.paths.model
    links_all = bool(model) and read_card(model).knowledge.turns != "latest"
    responder = _responder(request, *[{"knowledge.turns": "latest"}] * links_all)
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` line editing)
    notice("Ready. /reset forgets the conversation; /quit or Ctrl-D ends it.")
    turns: list[str] = []
    while True:
        try:
            said = input("you> " if sys.stdin.isatty() else "").encode(errors="replace").decode().strip()
        except (EOFError, KeyboardInterrupt):
            print()
            return
        if said == "/quit":
            return
        if said == "/reset":
            turns = []
        elif said:
            turns = [*turns, said][-MAX_TURNS:]
            # The model reads the last few turns, but a subject lasts until another is named.
            answer = responder.reply(turns[-responder.config.history :], entities=responder.link(turns) or None)
            turns.append(answer.text)
            text = "\n     ".join(map(printable, answer.text.splitlines()))
            print(f"{_explained(answer) if model else ''}bot> {text}\n{_cited(answer)}", end="", flush=True)


def serve(request: Request) -> None:
    require_extra("serve", "kgdist serve", "starlette", "uvicorn")
    from kgdist.serving import server, watcher

    config, key = request.config, os.environ.get(server.KEY_VARIABLE, "").strip()
    with server.listen(config.serve, key) as listener:
        loaded = watcher.state_of(config.paths.facts)
        responder = _responder(request, {"decode.precision": "fp32"})  # half precision rounds with the batch's size
        responder.reply("Hello")  # the first search sets its libraries up, and shows a wrong setting now
        run = Path(config.paths.model).resolve()
        name = (run.parent if run.name == "model" else run).name if config.paths.model else "quotes"
        answering = server.Server(responder, watcher.Watcher(responder, config.paths.facts, loaded), name, key)
        host, port = listener.getsockname()[:2]
        print(f"http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)
        notice(f"serving {name}; Ctrl-C ends it")
        with contextlib.suppress(KeyboardInterrupt):
            answering.run(listener)
