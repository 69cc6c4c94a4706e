"""What is particular to `tvm-cpu`: other processors, its math, and its threads."""

import gc
import threading
from functools import partial

import numpy as np
import pytest
import scipy.special

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.testing import CASES
from rabbet.backends.testing.case import Case, sample
from rabbet.backends.tvm import cpu
from rabbet.backends.tvm.cpu.codegen import llvm
from rabbet.backends.tvm.cpu.codegen.driver import driver_functions
from rabbet.backends.tvm.cpu.machine import Machine, arm_features, host_machine
from rabbet.backends.tvm.cpu.schedules.table import write_kernel
from rabbet.lowering.sketches import Sketch
from rabbet.runtime.inspecting.stepper import Stepper
from tests.support import random

BY_NAME = {case.name: case for case in CASES}
AVX2 = frozenset({"ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2"})
NEON = Machine("aarch64-unknown-linux-gnu", "cortex-a76", frozenset({"neon", "dotprod", "fullfp16"}))


@pytest.fixture
def lesser_processor(monkeypatch):
    host = host_machine()
    lesser = Machine(host.triple, "x86-64" if host.is_x86 else "generic", host.features & (AVX2 | {"neon"}))
    monkeypatch.setattr(cpu, "host_machine", lambda: lesser)
    return lesser


def kernels_of(case):
    model = rb.compile(case.network(), backends=["tvm-cpu"], threads=2)
    inputs = {spec.name: x for spec, x in zip(model.inputs, case.inputs, strict=True)}
    return Stepper(model.context(), inputs).compiled.kernels


@pytest.mark.parametrize(
    "name",
    [
        "exponential-float32", "gates", "softmax-1001", "matmul-odd", "matmul-bfloat16", "conv-stem", "conv-3x3-deep",
        "conv-depthwise", "integer-conv-stem", "integer-conv-uint8", "integer-conv-int16", "attention-key-mask",
    ],
)  # fmt: skip
def test_kernels_for_a_lesser_processor(name, lesser_processor):
    assert BY_NAME[name].check("tvm-cpu")


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(("channels", "tile"), [(51, 2), (917, 2), (918, 1)])
def test_integer_winograd_is_exact_up_to_the_largest_sums(dtype, channels, tile, lesser_processor):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, w = sample(2, 13, 11, channels, dtype=dtype), sample(3, 3, channels, 35, dtype=dtype, seed=1)
    x_zero, w_zero = np.array(low, dtype), sample(35, dtype=dtype, seed=2)
    x[0], w[..., :2], w_zero[:2] = high, [low, high], [high, low]
    attrs = {"strides": (1, 1), "padding": ((1, 1), (0, 2)), "dilation": (1, 1), "groups": 1}
    case = Case("extremes", lambda x: nn.integer_conv(x, w, x_zero, w_zero, **attrs), [x])
    (kernel,) = kernels_of(case)
    settings = write_kernel(Sketch(kernel.graph), lesser_processor, 2, {}).settings
    assert settings["winograd"] == (tile if lesser_processor.is_x86 else 1)
    assert case.check("tvm-cpu")


@pytest.mark.parametrize("lesser", [False, True], ids=["host", "lesser"])
@pytest.mark.parametrize(
    ("left", "right", "zero"), [("uint8", "uint8", 3), ("int8", "int8", 0), ("uint8", "int8", -128)]
)
def test_two_computed_tensors_of_bytes_are_multiplied_as_bytes(left, right, zero, lesser, request):
    if lesser:
        request.getfixturevalue("lesser_processor")
    network = rb.Network()
    x, w = network.input("x", (2, 3, "rows", "depth"), left), network.input("w", (1, 3, "columns", "depth"), right)
    network.output("y", nn.integer_matmul(x, w.mT, np.array(100, left), np.array(zero, right)))
    model = rb.compile(network, ["tvm-cpu"], threads=2)
    for rows, depth, columns in [(1, 1, 1), (5, 0, 3), (7, 3, 17), (50, 64, 70), (13, 197, 64), (2, 38, 5)]:
        inputs = {"x": sample(2, 3, rows, depth, dtype=left), "w": sample(1, 3, columns, depth, dtype=right, seed=1)}
        want = (inputs["x"].astype("int32") - 100) @ (inputs["w"].astype("int32") - zero).mT
        np.testing.assert_array_equal(model.run(inputs)["y"], want)
    assert any(launch.name.startswith("integer_matmul") for launch in model.explain(inputs).plan.launches)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_winograd_in_blocks_of_tiles(dtype, lesser_processor):
    x, w = sample(2, 61, 67, 33, dtype=dtype), sample(3, 3, 33, 41, dtype=dtype, seed=1)
    attrs = {"strides": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1), "groups": 1}
    if dtype == "uint8":
        case = Case("blocks", lambda x: nn.integer_conv(x, w, np.uint8(7), np.uint8(131), **attrs), [x])
    else:
        x[1, 30, 30, 5] = np.nan
        case = Case("blocks", lambda x: nn.conv(x, w, padding=1), [x])
    (kernel,) = kernels_of(case)
    settings = write_kernel(Sketch(kernel.graph), lesser_processor, 2, {}).settings
    assert settings.get("winograd_block") or not lesser_processor.is_x86
    assert case.check("tvm-cpu", threads=2)


@pytest.mark.parametrize(
    ("window", "options"), [((7, 32, 1), {"padding": 3}), ((3, 16, 6), {"groups": 2, "stride": 2})]
)
def test_a_convolution_to_few_channels(window, options):
    x, w = sample(2, 101, 32), sample(*window)
    x[1, 50, 31] = np.nan
    assert Case("narrow", lambda x: xp.tanh(nn.conv(x, w, **options) / 8), [x]).check("tvm-cpu", threads=2)


@pytest.mark.parametrize("groups", [2, 3, 4])
@pytest.mark.parametrize("start", [0, 1, 58])
def test_shuffled_channels(groups, start):
    def shuffled(x):
        return xp.reshape(xp.reshape(x, (9, groups, -1)).mT, x.shape)[:, start:] * 2

    assert Case("shuffled", shuffled, [sample(9, 58 * groups)]).check("tvm-cpu")


@pytest.mark.parametrize("widths", [(32, 16), (16, 5, 11, 32), (5, 27, 16, 3, 13), (16,) * 70, (3, 13) * 40])
def test_a_convolution_of_joined_channels(widths):
    w, pieces = sample(3, 3, sum(widths), 32), [sample(1, 12, 13, n, seed=i) for i, n in enumerate(widths)]
    assert Case("joined", lambda *xs: nn.conv(xp.concat(xs, axis=-1), w, padding=1), pieces).check("tvm-cpu")


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("matmul-tiles", "fmla"), ("conv-3x3-deep", "fmla"), ("attention-plain", "fmla"), ("integer-conv-uint8", "sdot")],
)
def test_kernels_cross_compile_for_neon(name, instruction):
    (kernel,) = kernels_of(BY_NAME[name])
    phases = write_kernel(Sketch(kernel.graph), NEON, 4, {}).phases
    assert any(instruction in llvm.build_module({"kernel": x.function}, NEON).inspect_source("asm") for x in phases)


def test_arm_s_features_come_from_the_kernel_s_bits():
    # AT_HWCAP and AT_HWCAP2 as Linux sets them for a Cortex-A72, a Cortex-A76 and a Neoverse V1.
    assert arm_features({16: 0x887, 26: 0}.get) == {"neon"}
    assert arm_features({16: 0x10119FFF, 26: 0}.get) == {"neon", "lse", "rdm", "dotprod", "fullfp16"}
    assert arm_features({16: 0xDFFFFFFF, 26: 0x1F201}.get) >= {"dotprod", "fp16fml", "i8mm"}


def test_the_driver_cross_compiles_for_neon():
    assert "isb" in llvm.build_module(driver_functions(NEON), NEON).inspect_source("asm")


@pytest.mark.parametrize(
    ("function", "exact", "low", "high", "ulps"),
    [
        (xp.exp, np.exp, -87, 88.7, 2),
        (xp.log, np.log, 0.01, 9, 2),
        (xp.expm1, np.expm1, -30, 88.7, 3),
        (xp.log1p, np.log1p, -0.9999, 1e9, 3),
        (xp.log1p, np.log1p, -0.9999, 2, 3),
        (xp.sin, np.sin, -20, 20, 2),
        (xp.cos, np.cos, -20, 20, 2),
        (xp.sin, np.sin, -1e6, 3e6, 2),
        (xp.tanh, np.tanh, -10, 10, 6),
        (nn.erf, scipy.special.erf, -5, 5, 6),
        (nn.sigmoid, scipy.special.expit, -80, 20, 3),
    ],
)
def test_vector_math_is_within_a_few_ulp(function, exact, low, high, ulps):
    x = np.concatenate([np.linspace(low, high, 400_000), np.geomspace(1e-30, high, 100_000)]).astype(np.float32)
    got, want = rb.compile(rb.trace(lambda x: function(x)), backends=["tvm-cpu"])(x), exact(x.astype(np.float64))
    assert np.max(np.abs(got - want) / np.spacing(np.abs(want).astype(np.float32))) <= ulps


def test_results_do_not_depend_on_the_number_of_threads():
    network = rb.trace(lambda x: nn.softmax(nn.conv2d(nn.conv2d(x, random(3, 3, 32, 48)), random(1, 1, 48, 80))))
    x = random(2, 31, 29, 32)
    alone, *shared = (rb.compile(network, backends=["tvm-cpu"], threads=n)(x) for n in (1, 2, 7))
    assert all(np.array_equal(alone, result) for result in shared)


def test_workers_end_with_their_model():
    gc.collect()
    before = threading.active_count()
    with rb.compile(rb.trace(lambda x: x @ random(256, 256)), backends=["tvm-cpu"], threads=3) as model:
        model(random(256, 256))
        assert threading.active_count() == before + 2
    gc.collect()
    assert threading.active_count() == before


def test_a_kernel_shows_its_source_also_when_its_plan_comes_from_the_cache():
    for _ in range(2):
        assert "llvm.fmuladd" in rb.compile(BY_NAME["matmul-tiles"].network(), ["tvm-cpu"]).explain().sources()


def test_the_source_of_a_division_by_zero_can_be_shown():
    model = rb.compile(rb.trace(lambda x: x / 0.0), ["tvm-cpu"], optimize=False)
    assert "T.Cast" in model.explain({"x": np.ones(1, "float32")}).sources() and model(np.float32([1])) == np.inf


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_an_image_of_bytes_is_interleaved_from_its_planes(channels):
    w, geometry = sample(3, 3, channels, 24, dtype="int8"), {"strides": (2, 2), "dilation": (1, 1), "groups": 1}

    def function(x):
        pixels = nn.quantize(xp.permute_dims(x, (0, 2, 3, 1)), 0.02, -7)
        return nn.integer_conv(pixels, w, np.int8(-7), np.int8(0), padding=((1, 2), (2, 1)), **geometry)

    assert Case("planes", function, [sample(2, channels, 5, 37)]).check("tvm-cpu")


@pytest.mark.parametrize("threads", [1, 3])
def test_the_extremes_of_a_whole_tensor_are_found_wherever_they_lie(threads):
    network = rb.Network()
    x = network.input("x", ("rows", 4099), "float32")
    network.output("y", xp.stack([xp.min(x), xp.max(x)]))
    model = rb.compile(network, ["tvm-cpu"], threads=threads, shapes={"rows": range(5, 9)})
    assert "extrema" in model.explain({"x": sample(5, 4099)}).sources()
    for rows, place, value in [(5, 0, 9), (5, -1, -9), (7, 15000, 9), (8, 20000, np.nan)]:
        x = sample(rows, 4099)
        x.flat[place] = value
        np.testing.assert_array_equal(model(x), [x.min(), x.max()])


@pytest.mark.parametrize(
    "function",
    [
        nn.sigmoid,
        nn.silu,
        nn.gelu,
        lambda x: nn.gelu(x, approximate=True),
        lambda x: nn.quantize(x, 0.5, 3, "int8"),
        lambda x: nn.quantize(x, 0.5, 255, "uint8"),
    ],
)
def test_layers_in_their_short_forms_equal_their_expansions(function):
    edges = [np.nan, np.inf, -np.inf, 1e30, -1e30, 88.0, -87.0, -100.0, 1e-30]
    x = np.float32([*edges, *np.arange(-140, 70, 0.25)])
    got, want = (rb.compile(rb.trace(lambda x: function(x)), [name])(x) for name in ("tvm-cpu", "reference"))
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(("x_shape", "w_shape"), [((2, 13, 70), (2, 70, 200)), ((1, 9, 8, 66), (2, 2, 66, 200))])
def test_pairs_of_bytes_never_saturate(dtype, x_shape, w_shape, lesser_processor):
    x, w, zeros = sample(*x_shape, dtype=dtype), sample(*w_shape, dtype="int8") // 2, (np.array(3, dtype), np.int8(0))
    # Only the first columns are sampled, so the others may hold any pairs.
    x[0, :4], w[..., 128:] = np.iinfo(dtype).max, sample(*w_shape[:-1], 72, dtype="int8")
    w[..., 150:154], w[..., 10:12, 0] = [-128, 127, 64, 65], 127
    attrs = {"strides": (1, 1), "padding": ((1, 0), (0, 1)), "dilation": (1, 1), "groups": 1}
    product = partial(nn.integer_conv, **attrs) if w.ndim == 4 else nn.integer_matmul
    case = Case("pairs", lambda x: product(x, w, *zeros), [x])
    (kernel,) = kernels_of(case)
    settings = write_kernel(Sketch(kernel.graph), lesser_processor, 2, {}).settings
    assert settings.get("byte_pairs", False) is lesser_processor.is_x86
    assert case.check("tvm-cpu")


@pytest.mark.parametrize("shape", [(2, 19, 17, 37), (1, 9001, 16)])
def test_a_group_norm_stores_only_its_statistics(shape):
    x, network = 3 + sample(*shape), rb.trace(lambda x: nn.instance_norm(x))
    alone, shared = (rb.compile(network, ["tvm-cpu"], threads=n) for n in (1, 3))
    np.testing.assert_allclose(alone(x), np.asarray(nn.instance_norm(x.astype("float64"))), atol=1e-5)
    np.testing.assert_array_equal(alone(x), shared(x))
    assert [kernel.graph.outputs[0].size for kernel in Stepper(alone.context(), {"x": x}).compiled.kernels].count(
        x.size
    ) == 1


@pytest.mark.parametrize("queries", [1, 20])
def test_a_query_that_sees_no_key_still_shows_a_value_that_is_not_finite(queries):
    q, k, v = sample(1, queries, 4, 8), sample(1, 6, 2, 8), sample(1, 6, 2, 8)
    v[0, 3, 1, 5] = np.inf
    network = rb.trace(lambda q, k, v, seen: nn.attention(q, k, v, seen, nan_to_zero=True))
    wanted = np.zeros_like(q)
    wanted[0, :, 2:, 5] = np.nan
    np.testing.assert_array_equal(rb.compile(network, ["tvm-cpu"])(q, k, v, np.zeros(6, bool)), wanted)


@pytest.mark.parametrize("pool", [nn.max_pool, lambda x, *args, **options: -nn.max_pool(-x, *args, **options)])
@pytest.mark.parametrize("padding", [0, 1])
def test_a_pool_keeps_nan_and_infinities_in_their_windows(pool, padding):
    x = random(2, 9, 11, 20)
    x[0, 0, 0, 1], x[0, 4, 4, 2], x[1, 3, 3:5, 19], x[1, 8, 9:, 0] = np.nan, np.nan, [np.inf, -np.inf], 3e38
    assert Case("pool", lambda x: pool(x, (3, 3), stride=2, padding=padding), [x]).check("tvm-cpu")


def back_and_forth(y):
    return xp.permute_dims(
        xp.reshape(xp.permute_dims(xp.reshape(y.mT, (2, 48, 4, 2, 16)), (0, 1, 3, 2, 4)), (2, 48, 128)), (0, 2, 1)
    )


@pytest.mark.parametrize(
    ("then", "kernels"),
    [(lambda y, z: nn.relu(y).mT + z, 2), (lambda y, z: y + z.mT, 2), (lambda y, z: back_and_forth(y), 1)],
    ids=["the result", "a residual", "one that is undone"],
)
def test_a_large_transpose_after_a_product_has_a_kernel_of_its_own(then, kernels):
    case = Case("turned", lambda x, z: then(x @ random(24, 48), z), [random(2, 128, 24), random(2, 48, 128)])
    assert len(kernels_of(case)) == kernels
    assert case.check("tvm-cpu")


@pytest.mark.parametrize("function", [nn.softmax, nn.layer_norm, nn.rms_norm])
def test_lines_that_go_through_a_norm_together_do_not_mix(function):
    x = sample(203, 37)
    x[5, 0], x[6, 36], x[7], x[8, 3], x[202, 20] = np.nan, np.nan, -np.inf, np.inf, np.nan
    got, want = (rb.compile(rb.trace(lambda x: function(x)), [name])(x) for name in ("tvm-cpu", "reference"))
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_gelu_is_within_a_few_steps_of_its_input():
    x = np.linspace(-7, 7, 100_003, dtype="float32")
    got = rb.compile(rb.trace(lambda x: nn.gelu(x)), ["tvm-cpu"])(x)
    assert (abs(got - np.asarray(nn.gelu(x.astype("float64")))) <= 2.5e-7 * abs(x)).all()
