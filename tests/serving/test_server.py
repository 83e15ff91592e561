"""The real server, driven by OpenAI's own client."""

import contextlib
import http.client
import json
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from kgdist.api import Conversation, Responder
from kgdist.serving.worker import Worker
from tests.helpers import ENV, KGDIST, kgdist, read_rows, refused, sets, wait_until, write_rows


class Served:
    def __init__(self, process):
        self.process, url = process, process.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:"), process.stderr.read()
        self.client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60)

    def ask(self, *turns, **options):
        roles = ["assistant", "user"] * len(turns)
        messages = [{"role": role, "content": text} for role, text in zip(roles[-len(turns) :], turns)]
        return self.client.chat.completions.create(**{"model": "any", "messages": messages} | options)

    def raw(self, path, body=None, **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.client.base_url.port, timeout=60)) as link:
            link.request("GET" if body is None else "POST", path, body, headers)
            response = link.getresponse()
            return response.status, json.load(response)


@contextlib.contextmanager
def serving(model, facts, *more, **env):
    command = list(map(str, [*KGDIST, "serve", "--model", model, "--facts", facts, "--port", 0, *more]))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=ENV | env) as process:
        try:
            yield Served(process)
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=30)[1]
            assert process.returncode == 0
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(models, corpus):
    with serving(models("copy"), *corpus["facts"]) as served:
        yield served


@pytest.fixture(scope="module")
def expected(models, corpus, toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("respond")
    contexts = [row.context for row in toy.rows("grounded", "test")[:60]]
    contexts += [["hello", "hi", *contexts[0]], ["nothing known here"]]
    rows = write_rows(folder / "rows", [{"context": context} for context in contexts])
    kgdist("respond", "--model", models("copy"), "--facts", *corpus["facts"], "--input", rows, "--out", folder / "out")
    return read_rows(folder / "out")


def test_eight_clients_at_once_get_the_replies_of_respond_whatever_bad_requests_come_between(server, expected):
    def ask(row):
        with pytest.raises(openai.BadRequestError):
            server.ask(" ")
        answer = server.ask(*row["context"])
        return answer.choices[0].message.content, answer.facts, answer.declined

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, expected)) == [(row["reply"], row["facts"], row["declined"]) for row in expected]
    assert len({row["reply"] for row in expected}) > 5


def test_a_stream_has_the_same_reply(server, expected):
    row = expected[0]
    first, *words, last, usage = server.ask(*row["context"], stream=True, stream_options={"include_usage": True})
    assert [chunk.choices[0].delta.content.strip() for chunk in words] == row["reply"].split()
    assert (first.choices[0].delta.role, last.choices[0].finish_reason, last.facts) == (
        "assistant",
        "stop",
        row["facts"],
    )
    assert usage.usage.completion_tokens == len(words)
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": row["context"][0]}]},
    ]
    with server.client.chat.completions.stream(model="any", messages=messages) as stream:
        assert stream.get_final_completion().choices[0].message.content == row["reply"]


def test_limits_on_a_reply_and_facts_of_the_requests_own(server, expected):
    context, words = expected[0]["context"], expected[0]["reply"].split()
    [cut], [stopped] = server.ask(*context, max_tokens=2).choices, server.ask(*context, stop=f" {words[1]}").choices
    assert (cut.message.content, cut.finish_reason, stopped.message.content) == (
        " ".join(words[:2]),
        "length",
        words[0],
    )
    assert server.ask(*context, extra_body={"facts": ["the doors close at 5"]}).facts == ["the doors close at 5"]


def test_models_health_and_loopback(server):
    [model] = server.client.models.list()
    assert (model.id, server.client.models.retrieve("copy").id) == ("copy", "copy")
    assert server.raw("/health")[1]["status"] == "ok"
    assert {one.laddr.ip for one in psutil.Process(server.process.pid).net_connections()} == {"127.0.0.1"}
    assert server.raw("/v1/models", Host="pages.example")[0] == 403


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "malformed JSON"),
        (b"\xff", 400, "not UTF-8"),
        (b"[" * 100_000, 400, "nested too deeply"),
        (b'{"messages": []}', 400, "messages"),
        (b'{"messages": [{"role": "assistant", "content": "hi"}]}', 400, "from the user"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', 400, "image_url"),
        (b'{"messages": [{"role": "user", "content": "hi"}], "n": 2}', 400, "n must be 1"),
        (b" " * 2_000_000, 413, "serve.max_body_bytes"),
        ([b" " * 600_000] * 2, 413, "serve.max_body_bytes"),
    ],
    ids=range(9),
)
def test_a_bad_request_is_told_why(server, body, status, cause):
    got, answer = server.raw("/v1/chat/completions", body)
    assert (got, cause in answer["error"]["message"]) == (status, True), answer


def test_a_key_a_full_queue_and_changed_facts(models, tmp_path):
    facts = write_rows(tmp_path / "facts.jsonl", [{"entity": "luna", "text": "the doors close at 5"}])
    slow = sets({"serve.max_queue": 1, "serve.max_batch": 1, "decode.beam_size": 200, "decode.min_length": 30})
    with serving(models("copy"), facts, *slow, KGDIST_API_KEY="secret") as served:
        with pytest.raises(openai.AuthenticationError):
            served.client.models.list()
        served.client = served.client.with_options(api_key="secret")
        with ThreadPoolExecutor(8) as pool:
            errors = [job.exception() for job in [pool.submit(served.ask, "luna ?") for _ in range(8)]]
        assert set(map(type, errors)) == {type(None), openai.RateLimitError}

        facts.write_text('{"entity": "luna", "te')
        wait_until(lambda: served.raw("/health")[1]["facts"] == "stale", pause=0.1)
        assert served.ask("luna ?").facts == ["the doors close at 5"]
        write_rows(facts, [{"entity": "luna", "text": "the doors close at 9"}])
        wait_until(lambda: served.raw("/health")[1]["facts"] == "current", pause=0.1)
        assert served.ask("luna ?").facts == ["the doors close at 9"]


def test_it_refuses_other_machines_without_a_key_and_a_port_in_use(server, models):
    assert "needs a key" in refused("serve", "--model", models("copy"), "--host", "0.0.0.0", env={"KGDIST_API_KEY": ""})
    assert "cannot listen" in refused("serve", "--model", models("copy"), "--port", server.client.base_url.port)


def test_a_row_that_breaks_its_batch_fails_alone(models, corpus, expected):
    held, batches = threading.Event(), []

    class Held(Responder):
        def replies(self, rows):
            held.wait()
            batches.append(len(rows))
            return super().replies(rows)

    worker = Worker(Held(models("copy"), corpus["facts"]), max_queue=9, max_batch=9)
    jobs = [worker.submit(Conversation(row["context"])) for row in expected[:3]]
    bad = worker.submit(Conversation([7]))
    held.set()
    assert [job.result(60).reply for job in jobs] == [row["reply"] for row in expected[:3]]
    assert (max(batches) > 1, "context" in str(bad.exception(60))) == (True, True)
