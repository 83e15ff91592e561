"""The server within this process, on a real socket, so that a test can hold its responder up."""

import contextlib
import http.client
import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvicorn

from kgdist.api import Responder
from kgdist.knowledge.index import FactIndex
from kgdist.serving import connection, watcher
from kgdist.serving.server import Server
from tests.helpers import wait_until, write_rows

PATH = "/v1/chat/completions"


def user(text):
    return {"role": "user", "content": text}


class Held(Responder):
    """It stops at a turn that begins with "wait", until it is released."""

    def replies(self, rows):
        self.asked += [row.context for row in rows]
        if any(row.context[-1].startswith("wait") for row in rows):
            self.released.wait(60)
        return super().replies(rows)


class Running:
    def __init__(self, responder, facts, port):
        self.responder, self.facts, self.port = responder, facts, port

    def send(self, body, path=PATH, **headers):
        link = http.client.HTTPConnection("127.0.0.1", self.port, timeout=20)
        link.request("POST" if body else "GET", path, body and json.dumps(body).encode(), headers)
        return link

    def get(self, body, path=PATH, **headers):
        with contextlib.closing(self.send(body, path, **headers)) as link:
            response = link.getresponse()
            return response.status, json.load(response)

    def ask(self, *messages, **fields):
        return self.get({"messages": [user(one) if isinstance(one, str) else one for one in messages], **fields})[1]

    def health(self):
        return self.get(None, "/health")[1]


@pytest.fixture
def start(models, tmp_path_factory, monkeypatch):
    servers, interval = [], sys.getswitchinterval()
    monkeypatch.setattr(uvicorn.Server, "capture_signals", lambda one: contextlib.nullcontext(servers.append(one)))
    monkeypatch.setattr(watcher, "_SECONDS_BETWEEN_LOOKS", 0.05)

    def start(key="", **settings):
        facts = tmp_path_factory.mktemp("facts") / "facts.jsonl"
        write_rows(facts, [{"entity": "luna", "text": "the doors close at 5"}])
        responder = Held(models("copy"), facts, settings=settings)
        responder.asked, responder.released = [], threading.Event()
        listener = socket.create_server(("127.0.0.1", 0))
        server = Server(responder, watcher.Watcher(responder, [str(facts)], watcher.state_of([str(facts)])), "m", key)
        threading.Thread(target=server.run, args=(listener,), daemon=True).start()
        return Running(responder, facts, listener.getsockname()[1])

    yield start
    for server in servers:
        server.should_exit = True
    sys.setswitchinterval(interval)


def test_a_large_request_holds_no_other_up(start):
    served = start()
    with ThreadPoolExecutor() as pool:
        large = pool.submit(served.ask, "wait", facts=["the doors close at 7"] * 1000)
        wait_until(lambda: served.responder.asked)
        assert (served.ask("luna ?")["facts"], large.done()) == (["the doors close at 5"], False)
        served.responder.released.set()
        assert set(large.result()["facts"]) == {"the doors close at 7"}


def test_each_limit_lets_its_size_in_and_refuses_one_more_before_any_work(start):
    served = start()
    for more in (1, 0):
        answers = {
            "a turn has": served.ask("a" * (20_000 + more)),
            "the turns have": served.ask(*["a" * 20_000] * 10, *["a"] * more),
            "facts and entities have": served.ask("a", facts=["a " * 100] * 1000, entities=["a"] * more),
            "length <= 1000": served.ask("a", facts=["a"] * (1000 + more)),
        }
        for cause, answer in answers.items():
            assert cause in answer["error"]["message"] if more else answer["choices"]
        assert len(served.responder.asked) == (0 if more else 4)


def test_a_request_whose_client_has_left_is_dropped_and_frees_its_place(start):
    served = start(serve={"max_queue": 1})
    with contextlib.closing(served.send({"messages": [user("wait")]})):
        wait_until(lambda: served.responder.asked)
        with contextlib.closing(served.send({"messages": [user("gone")]})):
            wait_until(lambda: served.health()["waiting"], 20)
        wait_until(lambda: not served.health()["waiting"], 20)
    served.responder.released.set()
    assert served.ask("luna ?")["choices"]
    assert served.responder.asked == [["wait"], ["luna ?"]]


@pytest.mark.parametrize(
    "said", [b"", b"GET /health HTTP/1.1\r\nHo", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nG"]
)
def test_a_silent_connection_is_closed_but_not_one_that_waits_for_its_reply(start, monkeypatch, said):
    monkeypatch.setattr(connection, "_SECONDS_BETWEEN_LOOKS", 0.3)
    served = start()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(served.ask, "wait")
        wait_until(lambda: served.responder.asked)
        for _ in range(2):
            with socket.create_connection(("127.0.0.1", served.port), 20) as link:
                link.sendall(said)
                with contextlib.suppress(ConnectionResetError):
                    assert link.makefile("rb").read().count(b"200 OK") == said.count(b"\r\n\r\n")
        served.responder.released.set()
        assert waiting.result()["choices"]


def test_endless_headers_are_refused(start):
    with socket.create_connection(("127.0.0.1", start().port), 20) as link:
        link.sendall(b"GET /health HTTP/1.1\r\nX: ".ljust(2**16 + 1, b"a"))
        assert b"headers are larger" in link.makefile("rb").read()


def test_without_a_key_a_foreign_origin_is_refused(start):
    body, served = {"messages": [user("hi")]}, start()
    foreign = ["https://pages.example", "null", "http://localhost.example", "http://[", "http://127.0.0.1@a.example"]
    assert {served.get(body, Origin=origin)[0] for origin in foreign} == {403}
    assert not served.responder.asked
    assert served.get(body, Origin=f"http://localhost:{served.port}")[0] == 200
    assert start("key").get(body, Origin=foreign[0], Authorization="Bearer key")[0] == 200


def test_a_file_is_taken_up_only_when_its_writer_closes_it_and_requests_go_on_while_it_is_indexed(start, monkeypatch):
    served, building, may_end, build = start(), threading.Event(), threading.Event(), FactIndex.build

    def slow_build(*arguments, **options):
        building.set()
        may_end.wait(60)
        return build(*arguments, **options)

    monkeypatch.setattr(FactIndex, "build", slow_build)
    with served.facts.open("w") as file:
        print(json.dumps({"entity": "luna", "text": "the doors close at 9"}), file=file, flush=True)
        wait_until(lambda: served.health()["facts"] == "stale", 20, 0.05)
        assert not building.is_set()
    assert building.wait(20)
    assert served.ask("luna ?")["facts"] == ["the doors close at 5"]
    may_end.set()
    wait_until(lambda: served.health()["facts"] == "current", 20, 0.05)
    assert (served.ask("luna ?")["facts"], served.health()["reloads"]) == (["the doors close at 9"], 1)


def test_histories_with_tools_functions_and_refusals(start):
    served = start()
    calls = [
        {"role": "assistant", "content": "Let me see.", "tool_calls": [{"id": "1", "type": "function"}]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "{}"}]},
        {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": "{}"}},
        {"role": "function", "name": "f", "content": None},
    ]
    served.ask("one", *calls, {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}, "two")
    served.ask("one", {"role": "assistant", "content": None, "refusal": "No."}, "two", *calls)
    assert served.responder.asked == [["one", "Let me see. No.", "two"], ["one", "No.", "two"]]


def test_no_facts_means_none(start):
    served = start()
    assert [served.ask("luna ?", facts=facts)["facts"] for facts in ([], None)] == [[], ["the doors close at 5"]]
    assert [served.responder.reply("luna ?", facts=facts).facts for facts in ([], None)] == [
        [],
        ["the doors close at 5"],
    ]


def test_why_a_reply_has_ended(start, toy):
    row = toy.rows("grounded", "test")[0]

    def ending(served, **fields):
        [choice] = served.ask(*row.context, facts=row.facts, **fields)["choices"]
        return choice["message"]["content"], choice["finish_reason"]

    whole, reason = ending(served := start())
    assert (reason, len(words := whole.split()) > 3) == ("stop", True)
    # The later stop begins before the earlier one ends.
    assert ending(served, stop=[f"{words[2]} ", f" {words[1]} {words[2]}"]) == (words[0], "stop")
    assert ending(served, max_tokens=len(words)) == (whole, "stop")
    assert ending(served, max_tokens=2, stop=words[-1]) == (" ".join(words[:2]), "length")
    assert ending(start(decode={"min_length": 2, "max_length": 2}))[1] == "length"
