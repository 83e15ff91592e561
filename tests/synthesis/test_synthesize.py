import csv
import http.client
import json
import subprocess
import threading
import time
from collections import Counter

import pytest

from kgdist.cli.main import main
from kgdist.config import Config, Paths
from kgdist.synthesis import prompts
from kgdist.synthesis.teachers import LocalTeacher
from tests.helpers import (
    ENV,
    KGDIST,
    finish,
    free_port,
    from_hub,
    kgdist,
    prepared,
    read_rows,
    refused,
    start_ranks,
)
from tests.synthesis.lamps import BY_WORDS, NAMES, catalogue, completion, taught, teaching


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    return catalogue(tmp_path_factory.mktemp("lamps") / "lamps.md")


def command(facts, teacher, out, *more):
    return list(map(str, ["synthesize", "--facts", facts, "--teacher", teacher, "--out", out, *BY_WORDS, *more]))


@pytest.fixture(scope="module")
def unbroken(facts):
    with teaching() as (url, asked):
        main(command(facts, url, out := facts.with_name("rows.jsonl")))
    return out, asked


def test_rows_of_each_kind_are_kept_and_the_report_says_why_others_are_not(unbroken, facts):
    rows, report = read_rows(unbroken[0]), json.loads(unbroken[0].with_name("rows.jsonl.report.json").read_text())
    assert set(report["kept"]) == {"question", "rewording", "follow-up", "near miss"}
    assert sum(report["kept"].values()) == len(rows)
    assert report["dropped"]["the check does not pass its reply"] and "99 kg" not in unbroken[0].read_text()
    for row in rows:
        assert row["answerable"] == ("designed" not in row["context"][-1]) == ("response" in row)
        assert all(gold in facts.read_text() for gold in row.get("gold_facts", ()))
    replies = {row.get("response") for row in rows}
    assert f"The {NAMES[0]} lamp weighs 2 kg." in replies  # the teacher's own sentence
    assert f"The shade of the {NAMES[0]} lamp is made of woven linen." in replies and "linen" not in replies
    assert {row["context"][-1][0].islower() for row in rows} == {True, False}


def test_prepare_holds_out_whole_passages(unbroken, facts, tmp_path):
    data = prepared(tmp_path, {"holdout.share": 0.2}, train=unbroken[0], facts=facts)
    about = {split: {row.dialogue_id for row in data.rows("grounded", split)} for split in ("dev", "test")}
    held = [row for row in read_rows(unbroken[0]) if row["dialogue_id"] in about["dev"] | about["test"]]
    assert about["dev"] and about["dev"].isdisjoint(about["test"])
    assert data.manifest.streams["grounded/facts"] == len(read_rows(unbroken[0])) - len(held)
    assert len({row["dialogue_id"] for row in held}) == len(
        {name for name in NAMES for row in held if name in str(row)}
    )


def test_two_ranks_write_the_same_rows_and_a_finished_job_asks_nothing(unbroken, facts, tmp_path):
    with teaching() as (url, asked):
        finish(start_ranks(2, *command(facts, url, out := tmp_path / "rows.jsonl")))
        assert out.read_bytes() == unbroken[0].read_bytes() and not (tmp_path / "rows.jsonl.parts").exists()
        asked.clear()
        assert "kept: question" in kgdist("synthesize", "--facts", facts, "--teacher", url, "--out", out).stdout
        assert "questions (3 -> 1)" in refused(*command(facts, url, out, "--set=synthesize.questions=1"))
        out.write_text(out.read_text().replace("linen", "silk"))
        assert "never replaced" in refused(*command(facts, url, out, "--overwrite"))
        assert not asked


def test_a_killed_job_asks_again_only_what_was_in_flight(unbroken, facts, tmp_path):
    def respond(prompt, _):
        if len(asked) == 30:
            process.kill()
        return completion(taught(prompt))

    with teaching(respond) as (url, asked):
        arguments = command(facts, url, tmp_path / "rows.jsonl", "--set=synthesize.requests=1")
        process = subprocess.Popen([*KGDIST, *arguments], env=ENV, stderr=subprocess.DEVNULL)
        assert process.wait() == -9
        [journal] = tmp_path.glob("*.parts/*.journal")
        journal.write_bytes(journal.read_bytes() + b'{"half a li')
        main(arguments)
    assert (tmp_path / "rows.jsonl").read_bytes() == unbroken[0].read_bytes()
    assert Counter(asked) - Counter(unbroken[1]) == {asked[29]: 1}


def test_requests_in_flight_are_limited_and_the_key_is_sent_but_never_shown(facts, tmp_path):
    flying, seen, key = set(), [], "sk-not-for-the-log"

    def respond(prompt, request):
        flying.add(prompt)
        seen.append((len(flying), request.headers["Authorization"]))
        time.sleep(0.02)
        flying.remove(prompt)
        return completion(taught(prompt)) if len(seen) < 20 else (401, f'{{"error": "{key} is wrong"}}'.encode())

    with teaching(respond) as (url, asked):
        said = refused(
            *command(facts, url, tmp_path / "rows", "--set=synthesize.requests=3"), env={"OPENAI_API_KEY": key}
        )
    assert max(seen) == (3, f"Bearer {key}") and len(asked) < 24
    assert "401" in said and "OPENAI_API_KEY" in said and key not in said
    assert not any(key in path.read_text() for path in tmp_path.rglob("*") if path.is_file())


def test_a_real_server_teaches_through_a_429_a_cut_reply_and_a_restart(tmp_path):
    """`kgdist serve` quotes the rules' replies from a sheet. A relay before it brings the faults."""
    facts, port, lock, servers = catalogue(tmp_path / "lamps.md", 1), free_port(), threading.Lock(), []
    with teaching() as (url, script):
        main(command(facts, url, tmp_path / "expected"))
    with (tmp_path / "script.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *((prompt, taught(prompt)) for prompt in script)])

    def start():
        serve = [*KGDIST, "serve", "--facts", str(tmp_path / "script.csv"), "--port", str(port), *BY_WORDS]
        servers.append(subprocess.Popen([*serve, "--set=decode.check=false"], env=ENV, stdout=subprocess.PIPE))

    def relay(prompt, request):
        with lock:
            if len(asked) >= 6 and not servers[1:]:
                servers[0].kill()
                servers[0].wait()
                start()
        link = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        link.request("POST", request.path, request.body)
        status, body = (response := link.getresponse()).status, response.read()
        return {1: (429, b"{}"), 3: (200, body[:40], len(body))}.get(len(asked), (status, body))

    start()
    try:
        servers[0].stdout.readline()
        with teaching(relay) as (url, asked):
            main(command(facts, url, tmp_path / "rows", "--set=synthesize.requests=1"))
        assert (tmp_path / "rows").read_bytes() == (tmp_path / "expected").read_bytes()
        assert len(servers) == 2 and len(asked) >= len(script) + 3
        said = refused(*command(facts, f"http://127.0.0.1:{port}/v1", tmp_path / "cut", "--set=decode.max_tokens=3"))
        assert "no row could be kept (the teacher's reply was cut" in said
    finally:
        for server in servers:
            server.kill()
            server.wait()


@pytest.mark.parametrize(
    ("reply", "question"),
    [
        ('Here is one:\n\n1. **Question:** "When does it open?"', "When does it open?"),
        ("What is the main idea of the passage?", ""),
        ("It opens at nine.", ""),
    ],
)
def test_a_question_is_found_in_a_chatty_reply(reply, question):
    assert prompts.question_in(reply) == question


@pytest.mark.slow
def test_a_local_teacher_takes_documents_as_text():
    teacher, replies = LocalTeacher(Config(paths=Paths(teacher=from_hub("google/flan-t5-small")))), {}
    asked = [
        prompts.for_reply(f"{{text}} %s {mark} The shop opens at nine.", "When does the shop open?")
        for mark in ("</s>", "< /s>")
    ]
    teacher.ask(asked, (), replies.update)
    assert replies[asked[0]] == replies[asked[1]] and "nine" in replies[asked[0]]
