import json

import pytest

from kgdist.api import Responder
from kgdist.cli.main import main
from kgdist.experiment.contest import Standing, best_to_serve
from kgdist.reranking.weights import Expected
from tests.helpers import read_rows, sets, write_rows
from tests.pretrained.backbones import tiny_backbone
from tests.synthesis.lamps import BY_WORDS, NAMES, catalogue, teaching


@pytest.mark.parametrize(
    ("accuracy", "wrong", "model", "real", "served"),
    [
        (80, 10, "run", True, "other"),
        (76, 5, "run", True, "quotes"),
        (85, 13, "run", True, "quotes"),
        (95, 0, None, True, "quotes"),
        (95, 0, "run", False, "quotes"),
    ],
)
def test_a_model_is_advised_only_if_real_questions_show_it_better(accuracy, wrong, model, real, served):
    systems = ("quotes", "", 75, 12), ("other", model, accuracy, wrong)
    standings = [Standing(name, "", own, None, Expected(100, *figures, 50, {}), "") for name, own, *figures in systems]
    assert best_to_serve(standings, real) == served


@pytest.mark.slow
def test_one_command_goes_from_documents_to_a_report_and_then_takes_real_questions(tmp_path, capsys):
    facts, out = catalogue(tmp_path / "<b>lamps.md"), tmp_path / "out"
    tiny = {"model.backbone": tiny_backbone("t5", tmp_path / "t5"), "train.steps": 2, "decode.max_length": 3}
    real = [
        {"context": [f"<i>weight</i> of the {name} lamp"], "response": f"{n + 2} kg"} for n, name in enumerate(NAMES)
    ]
    real += [{"context": [f"is the {name} lamp dimmable?"], "answerable": False} for name in NAMES[:9]]
    with teaching() as (url, asked):
        command = ["learn", f"--facts={facts}", f"--teacher={url}", f"--out={out}", *BY_WORDS, *sets(tiny)]
        main(command)
        said = capsys.readouterr().out
        assert "Serve quoting for now" in said and """--set 'decode.checker="words"'""" in said
        asked.clear()
        main(command)
        assert not asked and "finished at step 2" in capsys.readouterr().err
        main([*command, f"--input={write_rows(tmp_path / 'real.jsonl', real)}", "--json"])
    verdict, page = json.loads(capsys.readouterr().out), (out / "report.html").read_text()
    assert [one["name"] for one in verdict["systems"]] == ["quotes", "trained", "prompted", "teacher"]
    assert all(one["calibrated"]["rows"] == len(real) for one in verdict["systems"])
    assert all(len(read_rows(path)) == len(real) for path in out.glob("replies/*"))
    assert "&lt;i&gt;weight" in page and "<i>" not in page and "<b>" not in page and "Dropped: " in page
    served = Responder(out / "run", facts, weights=out / "weights/trained.json", settings={"decode.checker": "words"})
    assert len(served.reply(real[0]["context"]).facts) == 2
