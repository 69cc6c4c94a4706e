"""Networks that compute their own sizes: what stages hand on, and what the tools show of them."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import xp
from rabbet.frontend.onnx import from_proto
from tests.runtime import doubles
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
    names = [launch.name for plan in model.plans for launch in plan.launches]
    assert [names.count(name) for name in ("sin", "cos")] == [1, 1]


def test_indexing_by_a_mask_computes_neither_the_array_nor_the_mask_again():
    model = rb.compile(rb.trace(lambda x: (y := xp.sin(x))[xp.cos(y) > 0.8]), ["watched"])
    np.testing.assert_array_equal(model(**INPUTS), (y := np.sin(INPUTS["x"]))[np.cos(y) > 0.8])
    names = [launch.name for plan in model.plans for launch in plan.launches]
    assert [names.count(name) for name in ("sin", "cos")] == [1, 1]


def test_what_is_handed_on_stays_on_its_device(events):
    model = rb.compile(from_proto(TWO_SIZES), ["on-device"])
    model.run(INPUTS)
    _, operands, *_ = model.context().resolve(INPUTS)
    assert len(operands) > 1 and all(model.plans.compiler.spaces.of(x) is doubles.DEVICE for x in operands[1:])


def test_the_tools_show_the_stages_too():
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
