"""A made-up catalogue, and a teacher on loopback that follows rules."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.helpers import sets

BY_WORDS = sets({"decode.checker": "words", "knowledge.retriever": "lexical"})
NAMES = [
    first + last
    for first in ("Bal", "Cor", "Dun", "Fen", "Gar", "Hol")
    for last in ("dor", "mik", "tas", "vex", "wyn", "zum")
]
QUESTIONS = {"weighs": "How much does the {} lamp weigh?", "shade": "What is the shade of the {} lamp made of?"}


def catalogue(path, count=None):
    pages = (
        f"# {name}\n\nThe {name} lamp weighs {number + 2} kg with its cord. The shade of the {name} lamp is made of "
        f"woven linen. {' '.join(['Nothing more needs saying about this one.'] * 4)}\n"
        for number, name in enumerate(NAMES[:count])
    )
    path.write_text("\n".join(pages))
    return path


def taught(prompt):
    name = next((name for name in NAMES if name.lower() in prompt.lower()), "")
    text, _, instruction = prompt.partition("\n\n")
    if "starts with" in prompt:
        return f"Who designed the {name} lamp?"
    if "different words" in instruction:
        return f"Sure!\nQuestion: {text.removeprefix('Question: ').replace('How much does', 'What does')}"
    if "unanswerable" not in instruction:
        return next((question.format(name) for word, question in QUESTIONS.items() if word in text), "Hm.")
    if "weigh" in instruction and (weight := re.search(r"\d+ kg", text)):
        return (
            f"The {name} lamp weighs {weight[0]}." if name != NAMES[1] else f"The {name} lamp weighs 99 kg with a cord."
        )
    return "linen" if "shade" in instruction and "linen" in text else "unanswerable"


def completion(text):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return 200, json.dumps({"choices": [choice]}).encode()


@contextlib.contextmanager
def teaching(respond=lambda prompt, request: completion(taught(prompt))):
    """`respond` gives a status and a body, and perhaps the length to promise for it."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, body, length=None):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(length or len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            self.send(200, b'{"data": [{"id": "rules"}]}')

        def do_POST(self):
            self.body = self.rfile.read(int(self.headers["Content-Length"]))
            asked.append(prompt := json.loads(self.body)["messages"][0]["content"])
            with contextlib.suppress(OSError):
                self.send(*respond(prompt, self))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", asked
        finally:
            server.shutdown()
