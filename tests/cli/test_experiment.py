"""An experiment over several seeds, and its report."""

import html
import json
import statistics

import pytest

from kgdist.cli.main import main
from kgdist.experiment.tables import COLUMNS, rounded
from tests.helpers import read_rows, sets

SMALL = {"train.steps": 30, "model.hidden_size": 8, "decode.beam_size": 2, "decode.max_length": 6}
SMALL |= {"experiment.systems": ["mtask", "mtask-r"], "evaluate.resamples": 50}


@pytest.fixture(scope="module")
def out(toy, tmp_path_factory):
    """It begins with one seed, and is then given two more."""
    folder = tmp_path_factory.mktemp("experiment")
    arguments = ["experiment", "--config", "demo", "--data", str(toy.folder), "--out", str(folder), *sets(SMALL)]
    main(arguments)
    (folder / "tables.json").rename(folder / "one-seed.json")
    trained_at = (folder / "runs/mtask/model/model.safetensors").stat().st_mtime_ns
    main([*arguments, "--set", "experiment.seeds=3"])
    assert (folder / "runs/mtask/model/model.safetensors").stat().st_mtime_ns == trained_at
    return folder


def test_the_tables_give_the_mean_and_spread_of_the_seeds_own_figures(out, capsys):
    bleus = []
    for folder in (out, out / "seed-1", out / "seed-2"):
        main(["evaluate", "--replies", str(folder / "replies/mtask-r.jsonl"), "--json"])
        bleus.append(json.loads(capsys.readouterr().out)["bleu"])
    alone, together = (json.loads((out / name).read_text())["systems"][1] for name in ("one-seed.json", "tables.json"))
    assert (together["by_seed"]["bleu"], alone["figures"]["bleu"]) == (bleus, bleus[0])
    assert len(set(together["by_seed"]["perplexity/grounded"])) == 3
    assert f"{statistics.mean(bleus):.2f} ± {statistics.stdev(bleus):.2f}" in (out / "tables.md").read_text()
    assert "over rows and seeds" in (out / "tables.md").read_text()
    assert (out / "tables.tex").read_text().isascii()


def test_the_report_opens_with_its_findings_and_explains_itself(out, toy):
    page = html.unescape((out / "report.html").read_text())
    assert page.index("comes closest to what people replied") < page.index("The systems") < page.index("Table 1")
    assert all(meaning in page for _, meaning in COLUMNS.values())
    first = page.split('<table class="example">')[1]
    own, wrong = (
        first.split(f"<th>{title}</th>")[1].split("</tr>")[0] for title in ("MTASK-R", "MTASK-R, wrong facts")
    )
    facts = read_rows(out / "replies/mtask-r.jsonl")[0]["facts"]
    assert own.split("Drew on: ")[1].split("<")[0] in facts
    assert "given these facts instead" in wrong
    assert not all(fact in wrong for fact in facts)


def test_large_figures_lose_their_decimals():
    assert [rounded(value, 2) for value in (7.774, 24_737.26, 3_141_592.65)] == ["7.77", "24,737", "3.1e+06"]
