"""The toy corpus, prepared."""

from pathlib import Path

from kgdist import files
from kgdist.data.dataset import stored_settings
from kgdist.preparing.prepare import prepare
from kgdist.preparing.toy import write_toy_corpus
from kgdist.progress import notice
from kgdist.settings import PRESETS, Choices, continued

DEMO_FOLDER = "runs/demo"
DEMO_RECIPE = PRESETS / "demo.toml"


def toy_data(folder: Path) -> str:
    """Of several ranks that call this, one does the work."""
    notice(f"using the synthetic toy corpus in {folder}; its figures say nothing about real data")
    with files.locked(folder, wait=True):
        paths = write_toy_corpus(folder / "corpus") | {"out": str(folder / "data")}
        config = Choices([DEMO_RECIPE], [{"paths": paths, "prepare.workers": 1}]).config
        prepare(continued(config, stored_settings(folder / "data"), ()), alone=True)
    return str(folder / "data")
