import json
import sys

import pytest

from tests.helpers import ROOT, run


@pytest.mark.parametrize(
    ("architecture", "shared_kib", "processors", "widths"),
    [
        pytest.param(80, 163, 108, {160, 512, 1024}, marks=pytest.mark.slow),  # A100
        (89, 99, 58, {160, 512}),  # L4
        pytest.param(90, 227, 132, {160, 512, 1024}, marks=pytest.mark.slow),  # H100
    ],
)
def test_the_kernels_compile_within_each_cards_shared_memory(architecture, shared_kib, processors, widths):
    arguments = architecture, shared_kib << 10, processors
    needs = json.loads(run(sys.executable, "-m", "tests.kernels.compile_for", *arguments, cwd=ROOT).stdout)
    assert set(needs) == {"loss", "search", *(f"gru {width}" for width in widths)}
    assert max(needs.values()) <= shared_kib << 10
