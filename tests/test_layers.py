"""Imports point down the README's list of packages, never up."""

import ast
import re
import sys
from importlib.util import resolve_name

import pytest

from tests.helpers import ROOT

LAYERS = [
    *(
        "__main__",
        "train",
        "cli",
        "api",
        "serving",
        "experiment",
        "synthesis",
        "training",
        "reranking",
        "decoding",
        "evaluation",
    ),
    *("models", "kernels", "preparing", "data", "knowledge", "inputs", "cluster"),
    *(
        "outputs",
        "formats",
        "settings",
        "config",
        "records",
        "text",
        "compression",
        "files",
        "progress",
        "extras",
        "errors",
        "credentials",
        "__init__",
    ),
]


def imported(source, package):
    """The names directly under `kgdist` that a module imports, in any form and at any depth."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            name = node.args[0].values[0] if isinstance(node.args[0], ast.JoinedStr) else node.args[0]
            assert isinstance(name, ast.Constant), f"cannot tell what {ast.unparse(node)} imports"
            names.append(resolve_name(name.value, package))
    return {name.split(".")[1] for name in names if name.startswith("kgdist.")} - {"__version__"}


@pytest.mark.parametrize(
    "source",
    [
        "import kgdist.cli.main as m",
        "from kgdist import cli",
        "from kgdist.cli.main import main",
        "from .. import cli",
        "def late():\n    from ..cli.main import main",
        "importlib.import_module(f'kgdist.cli.{name}')",
        "import_module('..cli', __package__)",
        "__import__('kgdist.cli')",
    ],
)
def test_every_form_of_import_is_seen(source):
    assert imported(source, "kgdist.data") == {"cli"}


def test_imports_point_down_the_layers():
    for path in (ROOT / "kgdist").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        assert imported(path.read_text(), ".".join(parts[:-1])) <= set(LAYERS[LAYERS.index(parts[1]) :]), path
        assert parts[1] == "__main__" or parts[1] not in sys.stdlib_module_names


def test_only_the_models_ask_which_family_a_model_is():
    for path in (ROOT / "kgdist").rglob("*.py"):
        if not path.is_relative_to(ROOT / "kgdist" / "models"):
            assert not re.search(
                r"(config|\.model)\.copy\b|\.model\.(backbone|lora)|models\.(recurrent\.(copying|memory)|pretrained)",
                path.read_text(),
            ), path
