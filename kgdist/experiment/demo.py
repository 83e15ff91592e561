"""The toy corpus, prepared."""

from pathlib import Path

from kgdist import files
from kgdist.data.dataset import stored_edition
from kgdist.preparing.prepare import prepare
from kgdist.preparing.toy import write_toy_corpus
from kgdist.progress import notice
from kgdist.settings import PRESETS, build_config, read_recipe

DEMO_FOLDER = "runs/demo"
DEMO_RECIPE = PRESETS / "demo.toml"


def toy_data(folder: Path) -> str:
    """Of several ranks that call this, one does the work."""
    notice(f"using the synthetic toy corpus in {folder}; its figures say nothing about real data")
    with files.locked(folder, wait=True):
        paths = write_toy_corpus(folder / "corpus") | {"out": str(folder / "data")}
        own = {"paths": paths, "prepare.workers": 1, "edition": stored_edition(folder / "data")}
        prepare(build_config(read_recipe(DEMO_RECIPE), own), alone=True)
    return str(folder / "data")
