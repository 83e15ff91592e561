import pytest

from tests.helpers import BIN, ROOT, run


@pytest.mark.slow
def test_a_machine_with_a_gpu_runs_the_pretrained_zero_and_lora_tests():
    listed = run(BIN / "pytest", "--collect-only", "-q", "tests/pretrained", env={"KGDIST_TEST_GPU": "1"}, cwd=ROOT)
    for name in ("export_stands_alone", "checkpointed_activations", "a_lora_run", "step_that_overflows"):
        assert name in listed.stdout
    assert "no_pickle_is_loaded" not in listed.stdout
