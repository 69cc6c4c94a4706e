"""The inner loops whose rates the benchmark simulates."""

import re

import pytest

from benchmarks import arm


@pytest.mark.parametrize("core", arm.CORES)
@pytest.mark.parametrize("name", ["float32 1x1 convolution, 96 to 576", "uint8 by int8 1x1 convolution, 384 to 96"])
def test_an_inner_loop_is_mostly_multiply_adds_and_spills_nothing(name, core):
    loop = arm.inner_loop(arm.assembly(arm.CASES[name](), core))
    assert sum(line.split()[0] in ("fmla", "sdot") for line in loop) > 0.7 * len(loop)
    assert not arm.spills(loop)


@pytest.mark.parametrize(
    ("core", "name", "precision", "instruction"),
    [
        ("cortex-a53", "int8 1x1 convolution, 96 to 576", "float32", "smlal"),
        ("neoverse-v1", "int8 1x1 convolution, 96 to 576", "float32", "smmla"),
        ("cortex-a76", "float32 1x1 convolution, 96 to 576", "float16", r"fmla\tv\d+\.8h"),
    ],
)
def test_a_core_gets_its_best_instruction(core, name, precision, instruction):
    assert re.search(instruction, arm.assembly(arm.CASES[name](), core, precision=precision))
