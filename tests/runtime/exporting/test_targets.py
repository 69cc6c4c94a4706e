"""Exports for other processors, run through the C example on qemu's."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn
from rabbet.backends.testing import CASES
from rabbet.backends.testing.case import Case, sample
from tests.backends.test_operators import NO_TVM_SCHEDULE
from tests.backends.tvm.test_bytes import clamping, looking_up, requantizing
from tests.backends.tvm.test_depthwise import convolution
from tests.support import relative_error, shared_model, shared_samples
from tests.support.exported import build, emulator, run_example

# Each target with the emulated processor that has its instructions and no more, but for the last.
ARM = {"cortex-a53": "cortex-a53", "cortex-a76": "cortex-a76", "neoverse-v1": "max,sve=off"}
BY_NAME = {case.name: case for case in CASES}
SAMPLE = ["matmul-odd", "conv-stem", "integer-conv-stem", "integer-conv-uint8", "integer-conv-int16", "cast-int64"]
SAMPLE += ["softmax-1001", "integer-matmul-run-time-weights", "fixed-point-multiply-right"]


def on_arm(network, target, folder, **options):
    """A function from inputs to outputs."""
    prefix, exported = emulator(ARM[target]), rb.export(network, folder, target=target, **options)
    program = build(exported, architecture="aarch64")
    return lambda inputs: run_example(program, inputs, prefix)


def check_together(cases, target, folder, **options):
    """As one network, so that they are linked once."""
    network = rb.Network()
    for case in cases:
        inputs = [network.input(f"{case.name} x{n}", x.shape, x.dtype) for n, x in enumerate(case.inputs)]
        results = case.function(*inputs)
        for n, y in enumerate(results if isinstance(results, tuple | list) else [results]):
            network.output(f"{case.name} y{n}", y)
    got = on_arm(network, target, folder, **options)([x for case in cases for x in case.inputs])
    wanted = [(case, y) for case in cases for y in case.expected()]
    wrong = {}
    for y, (case, want) in zip(got, wanted, strict=True):
        try:
            case._compare(y.view(want.dtype) if want.dtype == "bfloat16" else y, want)
        except AssertionError as error:
            wrong[case.name] = str(error)
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())


def integer_product(rows, depth, columns, left, right):
    w, zeros = sample(depth, columns, dtype=right), (np.array(5, left), np.array(0 if right == "int8" else 7, right))
    name = f"{rows}x{depth}x{columns} {left} {right}"
    return Case(name, lambda x: nn.integer_matmul(x, w, *zeros), [sample(rows, depth, dtype=left)])


@pytest.mark.parametrize("target", ARM)
def test_a_sample_of_the_operator_table(target, tmp_path):
    products = [integer_product(1, 264, 3, "int8", "int8"), integer_product(7, 43, 21, "uint8", "uint8")]
    operands = [sample(2, 7, 43, dtype="uint8"), sample(2, 43, 21, dtype="uint8")]
    products += [Case("two computed", lambda x, w: nn.integer_matmul(x, w, np.uint8(5), np.uint8(7)), operands)]
    check_together([*map(BY_NAME.get, SAMPLE), *products], target, tmp_path)


@pytest.mark.large
@pytest.mark.parametrize("target", ARM)
def test_the_operator_table(target, tmp_path):
    check_together([x for x in CASES if x.name not in NO_TVM_SCHEDULE], target, tmp_path)


@pytest.mark.parametrize(("target", "name"), [("cortex-a53", "tiny_kws_int8"), ("neoverse-v1", "tiny_kws_int8")])
def test_an_integer_model_gives_the_same_bits(target, name, tmp_path):
    network = rb.load(shared_model(name))
    ((inputs, expected),) = shared_samples(name)
    run = on_arm(network, target, tmp_path, shapes={network.inputs[0].name: inputs[0]})
    np.testing.assert_array_equal(run(inputs)[0], expected[0], strict=True)


def test_float16_sums_keep_their_digits(tmp_path):
    """One running sum in float16 would be off by percents here, as all the terms have one sign."""
    network, w = rb.Network(), np.abs(sample(4099, 20)) / 8
    shapes = {"many": (13, 4099), "one": (1, 4099)}
    for name, shape in shapes.items():
        network.output(f"{name} y", network.input(name, shape) @ w)
    inputs = [np.abs(sample(*shape)) for shape in shapes.values()]
    for y, x in zip(on_arm(network, "cortex-a76", tmp_path, precision="float16")(inputs), inputs, strict=True):
        assert relative_error(y, x @ w) < 1e-3


def small_product():
    network = rb.Network()
    network.output("y", network.input("x", (3, 8)) @ sample(8, 8))
    return network


@pytest.mark.parametrize(
    ("target", "architecture", "cpu", "lacks"),
    [("neoverse-v1", "aarch64", "cortex-a76", "fp16fml|i8mm"), ("x86-64-v3", "x86_64", "Nehalem", "movbe|avx")],
)
def test_a_lesser_processor_gets_an_error(target, architecture, cpu, lacks, tmp_path):
    program = build(rb.export(small_product(), tmp_path, target=target), architecture=architecture)
    with pytest.raises(RuntimeError, match=f"status 1: .*exported for {target}, and this processor lacks ({lacks})"):
        run_example(program, [sample(3, 8)], emulator(cpu, architecture))


def test_the_least_x86_level_runs_on_the_least_processor(tmp_path):
    cases = [BY_NAME[name] for name in ("integer-conv-uint8", "matmul-odd")]
    cases += [requantizing(0.5, "uint8", 254), clamping(-5, 31), convolution("int8", "3x3", 11, 1, 2)]
    for number, case in enumerate(cases):
        program = build(rb.export(case.network(), tmp_path / str(number), target="x86-64"), architecture="x86_64")
        case._compare(*run_example(program, case.inputs, emulator("qemu64", "x86_64")), *case.expected())


@pytest.mark.parametrize("target", ["cortex-a53", "cortex-a76"])
def test_bytes_and_narrow_groups_on_arm(target, tmp_path):
    cases = [looking_up(357), requantizing(0.5, "int8", -127), clamping(-5, 31), clamping(-6, 160)]
    cases += [convolution("int8", "strided", 11, 1, 2), convolution("float32", "3x3", 11, 2, 2)]
    check_together(cases, target, tmp_path)


def test_an_unknown_target_is_refused_with_near_ones(tmp_path):
    with pytest.raises(rb.InputError, match=r"no target 'Cortex-A75x'.*did you mean cortex-a75"):
        rb.export(small_product(), tmp_path / "out", target="Cortex-A75x")
    assert not list(tmp_path.iterdir())
