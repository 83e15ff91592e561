"""The config, the command line, the experiment and the package."""

import json
import sys
import zipfile

import pytest

from kgdist.cli.interface import COMMANDS
from kgdist.config import Config
from kgdist.errors import KgdistError
from kgdist.experiment.tables import Table, latex, markdown
from kgdist.settings import PRESETS, as_tree, flatten, load_config
from tests.helpers import ROOT, kgdist, refused, run, sets, write_rows

KEYS = dict(flatten(as_tree(Config())))


def test_set_wins_over_the_file():
    config = load_config(
        ["paper"],
        ["train.batch_size=7", "train.learning_rate=1e-4", "paths.out=2024", "model.copy=True", "paths.facts=f"],
    )
    assert (config.train.batch_size, config.train.learning_rate, config.model.vector_size) == (7, 1e-4, 512)
    assert (config.paths.out, config.model.copy, config.paths.facts) == ("2024", True, ("f",))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.step=3", "unknown config key train.step; did you mean train.steps"),
        ("train.steps=0", "train.steps"),
        ("model.dropout=nan", "model.dropout"),
        ("tokenizer.type=char", "choose from word, bpe, unigram"),
        ("decode={min_length=40, max_length=30}", "exceeds decode.max_length"),
        ("seed", "key=value"),
    ],
)
def test_a_bad_setting_is_named(setting, message):
    with pytest.raises(KgdistError, match=message):
        load_config([], [setting])


def test_every_recipe_loads():
    recipes = [
        *ROOT.glob("launch/*.toml"),
        *ROOT.glob("shards/*.toml"),
        *(path.stem for path in PRESETS.glob("*.toml")),
    ]
    assert len(recipes) == 15
    assert all(load_config([recipe]) != load_config() for recipe in recipes)


def test_every_flag_has_a_key_and_every_key_is_documented():
    assert {flag.key for command in COMMANDS.values() for flag in command.flags} <= set(KEYS)
    page = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in page and not key.startswith("paths.")] == []


def test_light_commands_do_not_import_torch(tmp_path):
    replies = write_rows(tmp_path / "replies.jsonl", [{"reply": "a b", "references": ["a b"]}])
    for arguments, ok in [
        (["--help"], True),
        (["evaluate", "--replies", replies], True),
        (["rerank", "--nbest", replies, "--out", "x"], False),
    ]:
        assert " torch" not in kgdist(*arguments, ok=ok, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr


def test_a_mistake_gives_one_line(tmp_path):
    assert refused("generate", "--model", tmp_path) == "kgdist: error: generate needs --data and --out\n"
    assert refused("prepare", "--train", "nowhere", "--out", tmp_path) == "kgdist: error: nowhere: no such file\n"


def test_the_demo_ends_with_the_tables_and_a_second_call_redoes_nothing(tmp_path):
    arguments = [
        "demo",
        "--out",
        tmp_path,
        *sets({"train.steps": 6, "model.hidden_size": 8, "decode.beam_size": 2, "decode.max_length": 4}),
    ]
    printed, out = kgdist(*arguments).stdout, tmp_path / "experiment"
    names = [system["name"] for system in json.loads((out / "tables.json").read_text())["systems"]]
    assert names == [
        "seq2seq",
        "seq2seq-s",
        "mtask",
        "mtask-r",
        "mtask-f",
        "mtask-rf",
        "copy",
        "wrong-facts",
        "changed-facts",
        "missing-facts",
        "constant",
        "top-fact",
        "quotes",
    ]
    assert "Synthetic" in printed
    assert printed.strip() == (out / "tables.md").read_text().strip()
    assert "http" not in (out / "report.html").read_text().partition("base64,")[0]

    def stamps():
        return {
            path: path.stat().st_mtime_ns
            for pattern in ("runs/*/*/*.safetensors", "nbest/*.jsonl", "cache/*")
            for path in out.glob(pattern)
        }

    before = stamps()
    (out / "nbest/copy.dev.jsonl").unlink()
    assert kgdist(*arguments).stdout == printed
    assert [path.name for path, stamp in stamps().items() if before[path] != stamp] == ["copy.dev.jsonl"]


def test_users_text_stays_text_in_tables():
    tables = [Table("Table 1: x", "50% <b>", ["Model", "BLEU"], [[r"[a_b] & \input{x} | $", "1"]])]
    assert r"{[}a\_b{]} \& \textbackslash{}input\{x\} \textbar{} \$ & 1" in latex(tables)
    assert r"\[a\_b\] \& \\input{x} \| \$" in markdown(tables)
    assert r"\<b\>" in markdown(tables)


def test_the_wheel_works_without_the_checkout(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    program = "from kgdist.settings import *; print(PRESETS, load_config(['paper']).model.hidden_size)"
    assert run(sys.executable, "-c", program, cwd=tmp_path / "site").stdout.split() == [
        str(tmp_path / "site/kgdist/presets"),
        "512",
    ]
    assert (tmp_path / "site/kgdist/experiment/report.html").exists()
