"""Shards at a URL, from real servers on loopback."""

import base64
import contextlib
import functools
import json
import re
import shutil
import socket
import subprocess
import sys
import threading
import traceback
from collections import Counter
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kgdist.config import Mix
from kgdist.data import remote
from kgdist.data.dataset import Dataset
from kgdist.data.streams import Stream
from kgdist.errors import KgdistError
from kgdist.settings import build_config
from kgdist.training.trainer import train
from tests.helpers import (
    TINY,
    finish,
    free_port,
    kgdist,
    losses,
    numbered,
    prepared,
    refused,
    run,
    sets,
    start_ranks,
    tool,
    trained,
    wait_until,
)  # fmt: skip

LAST = "grounded/train-00002.tar"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepared(
        tmp_path_factory.mktemp("remote"), {"prepare.shard_rows": 600, "holdout.rows": 5}, train=numbered(1700)
    )


@pytest.fixture(scope="module")
def expected(data):
    trained(data, data.folder.parent / "run")
    return losses(data.folder.parent / "run")


@pytest.fixture
def served(data, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return shutil.copytree(data.folder, tmp_path / "bucket/data")


class Handler(SimpleHTTPRequestHandler):
    """It serves ranges too, unless told not to, and can drop or hold back the sending of a whole file."""

    def do_GET(self):
        server, (name, _, query) = self.server, self.path.removeprefix("/data/").partition("?")
        user = base64.b64decode((self.headers["Authorization"] or "").removeprefix("Basic ")).decode()
        if server.token and server.token not in (user.removeprefix("ann:"), query.removeprefix("sig=")):
            server.refusals += 1
            return self.send_error(403, f"{user or query} has expired")
        if not (path := server.folder / name).is_file():
            return self.send_error(404)
        content, span = (
            path.read_bytes(),
            server.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""),
        )
        if span:
            content = content[int(span[1]) : int(span[2]) + 1]
        elif not self.headers["Range"]:
            server.wholes[name] += 1
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if not span and name == server.held_back:
            server.released.wait(60)
        server.requests[name] += 1
        return self.wfile.write(content[: len(content) // 2] if server.requests[name] <= server.drops else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def http(served):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.url = served, f"http://127.0.0.1:{server.server_port}/data"
        server.has_ranges, server.drops, server.held_back, server.released = True, 0, None, threading.Event()
        server.wholes, server.requests, server.token, server.refusals = Counter(), Counter(), "", 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


def train_from(url, folder, name="run"):
    own = {"paths.data": url, "paths.out": str(folder / name), "train.stage_to": str(folder / "cache")}
    train(build_config(TINY, own))
    return losses(folder / name)


def test_training_starts_before_the_last_shard_has_arrived_and_later_jobs_use_the_copy(http, expected, tmp_path):
    http.held_back = LAST
    assert train_from(http.url, tmp_path) == expected
    assert not list(tmp_path.glob(f"cache/*/{LAST}"))
    http.released.set()
    wait_until(lambda: list(tmp_path.glob(f"cache/*/{LAST}")))
    http.requests.clear()
    assert train_from(http.url, tmp_path, "again") == expected
    assert set(http.requests) == {"manifest.json"}


@pytest.mark.parametrize("has_ranges", [True, False])
def test_dropped_connections_are_tried_again(http, expected, tmp_path, has_ranges):
    http.drops, http.has_ranges = 2, has_ranges
    assert train_from(http.url, tmp_path) == expected
    http.drops = 10**6
    with pytest.raises(KgdistError, match=r"cannot get http.*manifest\.json: ClientPayloadError"):
        Dataset(http.url)


def damage(path):
    content = bytearray(path.read_bytes())
    content[2000] ^= 1
    path.write_bytes(content)


def test_a_damaged_shard_is_named_and_never_kept_and_a_damaged_copy_is_replaced(http, expected, tmp_path):
    damage(http.folder / LAST)
    with pytest.raises(KgdistError, match=f"{http.url}/{LAST}: .*damaged"):
        train_from(http.url, tmp_path)
    assert not list(tmp_path.glob(f"cache/*/{LAST}"))
    damage(http.folder / LAST)
    dataset = Dataset(http.url, tmp_path / "cache")
    Stream(dataset, Mix("grounded", "nofacts"), 0)
    damage(wait_until(lambda: next(tmp_path.glob(f"cache/*/{LAST}"), None)))
    assert train_from(http.url, tmp_path) == expected


def test_the_ranks_of_a_node_fetch_each_file_once_and_other_commands_take_a_url(http, expected, tmp_path):
    arguments = ["train", "--data", http.url, "--out", tmp_path / "run", "--stage-to", tmp_path / "cache", *sets(TINY)]
    finish(start_ranks(2, *arguments))
    assert losses(tmp_path / "run") == pytest.approx(expected, abs=1e-4)
    assert {count for name, count in http.wholes.items() if name != "manifest.json"} == {1}
    scored = kgdist(
        "perplexity", "--model", tmp_path / "run", "--data", http.url, "--json", env={"TMPDIR": str(tmp_path)}
    )
    assert json.loads(scored.stdout)["own_data"]
    assert "nothing/manifest.json: FileNotFoundError" in refused("inspect", "--data", f"{http.url}/nothing")


FETCH = """import sys, urllib.request
print(sys.argv[1], file=sys.stderr)
sys.stdout.buffer.write(urllib.request.urlopen(sys.argv[1]).read())"""
WITH_A_TOKEN = {
    "password": lambda url, token: url.replace("://", f"://ann:{token}@"),
    "query": lambda url, token: f"{url}?sig={token}",
    "pipe": lambda url, token: f"pipe:{sys.executable} -Sc '{FETCH}' '{url}/{{}}?sig={token}'",
}


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file()).decode(errors="replace")


@pytest.mark.parametrize("kind", WITH_A_TOKEN)
def test_a_token_is_never_kept_or_shown_a_refusal_is_final_and_a_fresh_token_resumes(
    http, expected, tmp_path, capfd, kind
):
    first, fresh = (WITH_A_TOKEN[kind](http.url, f"s3cret-{kind}-{number}") for number in (1, 2))
    own = {"paths.out": str(tmp_path / "run"), "train.stage_to": str(tmp_path / "cache")}
    http.token = f"s3cret-{kind}-1"
    train(build_config(TINY, own, {"paths.data": first, "train.steps": 6}))
    wait_until(lambda: len(list(tmp_path.glob("cache/*/grounded/*.tar"))) == 3)
    http.token = f"s3cret-{kind}-2"
    with pytest.raises(KgdistError, match="403") as refusal:
        train_from(first, tmp_path)
    assert http.refusals == 1
    assert train_from(fresh, tmp_path)[:6] == expected[:6]
    shown = "".join([everything_in(tmp_path), *capfd.readouterr(), *traceback.format_exception(refusal.value)])
    assert ("s3cret" in shown, len(losses(tmp_path / "run"))) == (False, 12)


def test_a_stored_url_asks_for_its_token_and_a_traceback_has_none(http):
    assert "without its password or token" in refused("inspect", "--data", f"{http.url}?***")
    fault = "from kgdist.cli import corpora, main; corpora.inspect = lambda _: int(sys.argv[-1])"
    script = f"import sys; {fault}; main.main(sys.argv[1:])"
    said = run(sys.executable, "-c", script, "inspect", "--data", f"{http.url}?sig=abc", ok=False).stderr
    assert ("Traceback" in said, f"{http.url}?***" in said, "abc" in said) == (True, True, False)


@pytest.mark.parametrize("command", ["pipe:cat {folder}", "pipe:cat {folder}/{{}} | cat"])
def test_a_pipe(served, expected, tmp_path, command):
    assert train_from(command.format(folder=served), tmp_path) == expected


def test_a_manifest_cannot_name_a_path_or_a_command(served, tmp_path):
    manifest = (served / "manifest.json").read_text()
    for name in ("../escape.npy", "x; touch y"):
        (served / "manifest.json").write_text(manifest.replace("grounded/blocks.npy", name))
        with pytest.raises(KgdistError, match="is damaged: it names the file"):
            Dataset(f"pipe:cat {served}", tmp_path)


def relay(listener, port, dropped):
    """Passes connections on to a port. It cuts the first few answers that are long."""

    def pump(source, target, answers):
        with contextlib.suppress(OSError):
            while piece := source.recv(1 << 16):
                if answers and len(piece) > 4000 and len(dropped) < 3:
                    dropped.append(target.sendall(piece[:2000]))
                    break
                target.sendall(piece)
            target.shutdown(socket.SHUT_RDWR)

    with contextlib.suppress(OSError):
        while True:
            client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for ends in ((client, server, False), (server, client, True)):
                threading.Thread(target=pump, args=ends, daemon=True).start()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_s3_with_dropped_connections_a_damaged_shard_and_a_wrong_key(served, expected, tmp_path):
    port, dropped = free_port(), []
    serve = [
        "serve",
        "s3",
        tmp_path,
        "--addr",
        f"127.0.0.1:{port}",
        "--auth-key",
        "key,secret",
        "--config",
        "/dev/null",
    ]
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen([tool("rclone"), *serve, "--quiet"]) as server,
    ):
        try:
            wait_until(lambda: is_listening(port), 30)
            threading.Thread(target=relay, args=(listener, port, dropped), daemon=True).start()
            env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.getsockname()[1]}", "no_proxy": "127.0.0.1"}
            env |= {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_EC2_METADATA_DISABLED": "true"}
            arguments = ["train", "--data", "s3://bucket/data", *sets(TINY), "--out"]
            kgdist(*arguments, tmp_path / "run", "--stage-to", tmp_path / "a", env=env)
            assert (losses(tmp_path / "run"), len(dropped)) == (expected, 3)
            fails = functools.partial(refused, *arguments, tmp_path / "other", "--stage-to", tmp_path / "b")
            assert "cannot get s3://bucket/data/manifest.json" in fails(env=env | {"AWS_SECRET_ACCESS_KEY": "wrong"})
            damage(served / LAST)
            assert re.search(f"s3://bucket/data/{LAST}: .*damaged", fails(env=env))
        finally:
            server.kill()
