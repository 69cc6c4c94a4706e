"""Networks that compute their own sizes: one plan for every outcome, and what the tools show of it."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import xp
from rabbet.frontend.onnx import from_proto
from tests.support import need_backend, random
from tests.support.onnx_models import judge, parse

TWO_SIZES = parse(
    """g (float[N] x) => (y, z) {
        [sine] s = Sin (x)  [above] a = Greater (s, zero)  [first] kept = Compress (s, a)
        [cosine] c = Cos (kept)  [below] b = Less (c, most)  [second] y = Compress (c, b)
        [total] t = ReduceSum (y)  [shift] z = Add (s, t)
    }""",
    zero=np.float32(0),
    most=np.float32(0.9),
)
INPUTS = {"x": random(20)}


@pytest.mark.parametrize(
    "backends", [["reference"], ["on-device"], ["tvm-cpu"], ["xla"], ["tvm-opencl", "xla"]], ids=str
)
@pytest.mark.parametrize("memory", ["auto", "copy"])
def test_each_outcome_is_right_whether_it_is_new_or_known(backends, memory):
    need_backend(backends[0])
    model, expected = rb.compile(from_proto(TWO_SIZES), backends), judge(TWO_SIZES)
    for x in (INPUTS["x"], -INPUTS["x"], INPUTS["x"][::-1].copy(), -np.ones(3, "float32"), INPUTS["x"]):
        for got, want in zip(model.run({"x": x}, memory=memory).values(), expected({"x": x}), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, strict=True)


def test_no_layer_runs_twice():
    model = rb.compile(from_proto(TWO_SIZES), ["watched"])
    model.run(INPUTS)
    names = [layer.name for plan in model.plans for launch in plan.launches for layer in launch.layers]
    assert [names.count(name) for name in ("sine", "cosine")] == [1, 1]


def test_indexing_by_a_mask_computes_neither_the_array_nor_the_mask_again():
    model = rb.compile(rb.trace(lambda x: (y := xp.sin(x))[xp.cos(y) > 0.8]), ["watched"])
    np.testing.assert_array_equal(model(**INPUTS), (y := np.sin(INPUTS["x"]))[np.cos(y) > 0.8])
    names = [launch.name for plan in model.plans for launch in plan.launches]
    assert [names.count(name) for name in ("sin", "cos")] == [1, 1]


def test_only_the_sizes_leave_a_device(events):
    model = rb.compile(from_proto(TWO_SIZES), ["on-device"])
    copies = [x for x in model.explain(INPUTS).to_dict()["edges"] if x["strategy"] == "copy"]
    assert [x["bytes"] for x in copies if "caller" not in (x["source"], x["target"])] == [8, 8]


@pytest.mark.parametrize("backend", ["tvm-cpu", "reference"])
def test_a_size_that_is_too_large_is_refused_and_harms_nothing(backend):
    counting = parse("g (int64 n) => (y) { y = Range (zero, n, one) }", zero=np.int64(0), one=np.int64(1))
    model = rb.compile(from_proto(counting), [backend])
    for n in (3, 0, -2, 100_000):
        np.testing.assert_array_equal(model(n), np.arange(n))
        with pytest.raises(rb.InputError, match="elements"):
            model(2**40)


def test_the_tools_show_what_follows_a_computed_size():
    model = rb.compile(from_proto(TWO_SIZES), ["tvm-cpu"], keep=["s"])
    np.testing.assert_allclose(model.run(INPUTS)["s"], np.sin(INPUTS["x"]), rtol=1e-6)
    real = sorted(launch.name for plan in model.plans for launch in plan.launches)
    report = model.explain(INPUTS).to_dict()
    assert sorted(kernel["name"] for kernel in report["kernels"]) == real
    assert {"sine", "above", "cosine", "below", "shift"} <= {layer["name"] for layer in report["layers"]}
    assert sorted(x.name for x in model.profile(INPUTS, runs=1).timings if x.backend == "tvm-cpu") == real
    verdict = rb.verify(model, INPUTS)
    assert verdict.ok and verdict.kernels == len(real)
    seen = {}
    model.debug(INPUTS, lambda layer, x: seen.update({layer.name: x}))
    np.testing.assert_allclose(seen["sine"], np.sin(INPUTS["x"]), rtol=1e-6)


@pytest.mark.parametrize("backend", ["tvm-cpu", "xla"])
def test_a_constant_takes_a_shape_that_is_open(backend):
    network, table = rb.Network(), np.arange(12.0)
    x = network.input("x", ("rows", "columns"))
    network.output("y", xp.reshape(table, x.shape))
    model = rb.compile(network, [backend])
    for shape in [(3, 4), (2, 6)]:
        np.testing.assert_array_equal(model(np.zeros(shape, np.float32)), table.reshape(shape), strict=True)
