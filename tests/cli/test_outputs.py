"""No command removes or replaces what it did not write, or its own input, and each finds that out first."""

import gzip
import json
import shutil
import signal
from pathlib import Path

import pytest

from kgdist.cli.main import main
from kgdist.data.dataset import Dataset
from kgdist.preparing.destination import Destination
from kgdist.serving.responder import Responder
from tests.helpers import TINY, finish, kgdist, numbered, prepared, read_rows, sets, start_ranks, wait_until, write_rows

QUICK = sets({"decode.beam_size": 2, "decode.max_length": 3})
MINE = b'{"id": 1, "context": ["mine"], "reply": "mine", "facts": []}\n'


def call(*arguments):
    main(list(map(str, arguments)))


@pytest.fixture
def refuses(capsys):
    def check(*arguments):
        with pytest.raises(SystemExit):
            call(*arguments)
        return capsys.readouterr().err

    return check


@pytest.fixture(scope="module")
def commands(toy, models, tmp_path_factory):
    """Each command that writes a file, without its --out."""
    folder = tmp_path_factory.mktemp("inputs")
    generate = ["generate", "--model", models("mtask"), "--data", toy.folder, "--split", "dev", *QUICK]
    call(*generate, "--out", folder / "lists")
    call("rerank", "--nbest", folder / "lists", "--out", replies := folder / "replies.jsonl")
    (folder / "convos").write_text("dev-0\tb\tc\td\te\tf\t__UNDISCLOSED__\n")
    return {
        "generate": generate,
        "rescore": ["rescore", "--model", models("reverse"), "--nbest", folder / "lists"],
        "tune": ["tune", "--nbest", folder / "lists"],
        "rerank": ["rerank", "--nbest", folder / "lists"],
        "respond": ["respond", "--model", models("mtask"), "--input", replies, *QUICK],
        "pairs": ["pairs", "--replies", replies, "--baseline", replies, "--key", folder / "key.json"],
        "submission": ["submission", "--replies", replies, "--input", folder / "convos"],
    }


NAMES = ["generate", "rescore", "tune", "rerank", "respond", "pairs", "submission"]


@pytest.mark.parametrize("name", NAMES)
def test_a_users_file_an_input_and_a_folder_are_refused_as_out(commands, refuses, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("mine").write_bytes(MINE)
    assert "did not write" in refuses(*commands[name], "--out", "mine", "--overwrite")
    assert "is a folder" in refuses(*commands[name], "--out", ".")
    assert "is a file, not a folder" in refuses(*commands[name], "--out", "mine/x")
    for source in [
        word for word in commands[name] if isinstance(word, Path) and word.is_file() and word.name != "key.json"
    ]:
        Path("link").unlink(missing_ok=True)
        Path("link").symlink_to(source)
        assert "is an input of this command" in refuses(*commands[name], "--out", "link", "--overwrite")
    assert Path("mine").read_bytes() == MINE


@pytest.mark.parametrize("name", NAMES)
def test_its_own_result_is_compressed_by_name_found_done_and_replaced_on_request(commands, tmp_path, name):
    for out in ("plain", "packed.gz", "packed.gz"):
        call(*commands[name], "--out", tmp_path / out)
    assert gzip.decompress((tmp_path / "packed.gz").read_bytes()) == (tmp_path / "plain").read_bytes()
    call(
        *commands[name],
        "--out",
        tmp_path / "packed.gz",
        "--overwrite",
        "--set",
        "seed=1",
        "--set",
        "decode.max_length=2",
    )
    if name == "pairs":
        commands[name][-1].unlink()


def test_a_filled_in_sheet_and_its_key_stay(commands, refuses, tmp_path):
    arguments = [*commands["pairs"], "--key", tmp_path / "key", "--out", sheet := tmp_path / "sheet.csv"]
    call(*arguments)
    sheet.write_bytes(sheet.read_bytes().replace(b'"","",""', b'"Maybe #1","",""', 1))
    before = sheet.read_bytes(), (tmp_path / "key").read_bytes()
    assert "has been edited" in refuses(*arguments, "--overwrite", "--set", "seed=1")
    assert (sheet.read_bytes(), (tmp_path / "key").read_bytes()) == before


@pytest.mark.parametrize("name", ["generate", "respond"])
def test_a_users_parts_folder_stays(commands, refuses, tmp_path, name):
    (tmp_path / "x.parts").mkdir()
    (tmp_path / "x.parts/header.json").write_bytes(MINE)
    assert "x.parts is not kgdist's" in refuses(*commands[name], "--out", tmp_path / "x", "--overwrite")
    assert (tmp_path / "x.parts/header.json").read_bytes() == MINE


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("demo", "corpus/train.jsonl"),
        ("import", "conversations.jsonl"),
        ("experiment", "report.html"),
        ("experiment", "replies/mtask.jsonl"),
    ],
)
def test_a_users_file_in_an_output_folder_stays_and_no_work_is_done_first(toy, refuses, tmp_path, command, name):
    (mine := tmp_path / "out" / name).parent.mkdir(parents=True)
    mine.write_bytes(MINE)
    (tmp_path / "in").write_text("1 q\ta\n")
    more = {
        "demo": [],
        "import": ["fbdialog", tmp_path / "in", "--overwrite"],
        "experiment": ["--data", toy.folder, "--overwrite"],
    }
    assert "is never replaced" in refuses(command, *more[command], "--out", tmp_path / "out")
    assert mine.read_bytes() == MINE
    assert not (tmp_path / "out/runs").exists()


def test_train_replaces_only_its_own_files_and_never_with_the_toy_run(toy, refuses, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train = ["train", "--out", "run", "--overwrite", *sets(TINY, {"train.checkpoint_every": 2})]
    call(*train, "--data", toy.folder)
    names = (
        "model/README.md",
        "checkpoints/step-000000001-mine.safetensors",
        "tensorboard/events.out.tfevents.1.host",
        ".a.notmine!.tmp",
    )
    for name in names:
        (tmp_path / "run" / name).write_bytes(MINE)
    call(*train, "--data", toy.folder, "--set", "seed=1")
    assert [(tmp_path / "run" / name).read_bytes() for name in names] == [MINE] * 4
    assert "--data is empty" in refuses(*train, "--data", "")
    assert "never replaced by the toy run" in refuses(*train, "--set", "paths.data=")
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["seed"] == 1


def test_prepare_fills_a_folder_in_place_and_keeps_its_inputs(refuses, tmp_path, monkeypatch):
    rows = write_rows(tmp_path / "rows.jsonl", numbered(50))
    (out := tmp_path / "mounted/lost+found").mkdir(parents=True)
    monkeypatch.chdir(out.parent)
    inode, prepare = out.parent.stat().st_ino, ["prepare", "--train", rows, "--out", ".", *sets({"prepare.workers": 1})]
    call(*prepare)
    assert "an input of this command" in refuses(*prepare, "--overwrite", "--test", "grounded/test.jsonl")

    def killed(self):
        (self.out / "manifest.json").unlink()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Destination, "_move_in", killed)
        refuses(*prepare, "--overwrite", "--set", "seed=1")
    call(*prepare, "--set", "seed=1")
    assert (Dataset(".").manifest.recipe["seed"], out.parent.stat().st_ino) == (1, inode)
    assert sorted(path.name for path in Path().iterdir()) == [
        "facts",
        "grounded",
        "lost+found",
        "manifest.json",
        "tokenizer.model",
    ]


def test_rescore_notices_that_its_input_has_changed(commands, refuses, tmp_path):
    lists = shutil.copy(commands["rescore"][-1], tmp_path / "lists")
    arguments = [*commands["rescore"][:-1], lists, "--out", tmp_path / "scored"]
    call(*arguments)
    header, *rows = read_rows(lists)
    rows[-1]["hypotheses"][0]["text"] = "edited"
    write_rows(lists, [header, *rows])
    assert f"row {len(rows)} of the input has changed" in refuses(*arguments)
    call(*arguments, "--overwrite")
    assert read_rows(tmp_path / "scored")[-1]["hypotheses"][0]["text"] == "edited"


def test_respond_refuses_other_replies_at_once(commands, refuses, tmp_path, monkeypatch):
    call(*commands["respond"], "--out", tmp_path / "out")
    monkeypatch.setattr(Responder, "replies", None)
    other = write_rows(tmp_path / "in.jsonl", numbered(3))
    assert "pass --overwrite" in refuses(*commands["respond"], "--input", other, "--out", tmp_path / "out")


def test_a_stopped_respond_continues(models, tmp_path):
    arguments = [
        "respond",
        "--model",
        models("mtask"),
        "--input",
        write_rows(tmp_path / "in.jsonl", numbered(3000)),
        *QUICK,
    ]
    [job] = start_ranks(1, *arguments, "--out", tmp_path / "broken")
    wait_until(lambda: list(tmp_path.glob("broken.parts/[0-9]*")), pause=0.001)
    job.send_signal(signal.SIGTERM)
    assert "finished parts are kept" in finish([job], 75)[0]
    assert "continuing" in kgdist(*arguments, "--out", tmp_path / "broken").stderr
    call(*arguments, "--out", tmp_path / "unbroken")
    assert (tmp_path / "broken").read_bytes() == (tmp_path / "unbroken").read_bytes()
    assert not list(tmp_path.glob("*.parts"))


def test_an_experiment_keeps_its_names_its_data_and_its_tables_on_one_entity(refuses, toy, tmp_path, capsys):
    data = prepared(tmp_path, train=numbered(60, entities=["e"]), facts=[{"entity": "e", "text": "say n1"}])
    own = sets({"train.steps": 2, "model.hidden_size": 4, "experiment.systems": ["mtask-r", "copy"]})
    experiment = ["experiment", "--config", "copy", "--out", out := tmp_path / "out", *own, *QUICK]
    call(*experiment, "--data", data.folder)
    assert "leaving out a control: wrong facts" in capsys.readouterr().err
    cards = {name: json.loads((out / "runs" / name / "model/config.json").read_text()) for name in ("facts", "copy")}
    assert {name: card["model"]["copy"] for name, card in cards.items()} == {"facts": False, "copy": True}
    tables = (out / "tables.md").read_text()
    other = prepared(tmp_path / "other", train=numbered(61, entities=["e"]), facts=[{"entity": "e", "text": "say n1"}])
    assert "give the same --data" in refuses(*experiment, "--data", other.folder, "--stage", "report")
    assert "COPY, missing facts" in tables == (out / "tables.md").read_text()


def test_train_records_the_datas_settings_and_says_which_it_ignores(toy, tmp_path, capsys):
    call(
        "train",
        "--data",
        toy.folder,
        "--out",
        tmp_path,
        *sets(TINY, {"tokenizer.vocab_size": 999, "knowledge.top_k": 2}),
    )
    assert "tokenizer.vocab_size=999 (it has 150), knowledge.top_k=2 (it has 10)" in capsys.readouterr().err
    recorded = json.loads((tmp_path / "config.json").read_text())
    assert (recorded["tokenizer"]["vocab_size"], recorded["knowledge"]["top_k"]) == (150, 10)
