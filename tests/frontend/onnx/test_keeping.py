"""`keep=` gives any tensor or layer of a file: computed, folded, stored, or needed by no output."""

import numpy as np
import pytest

import rabbet as rb
from tests.support import CPU_BACKENDS, program_of, random
from tests.support.onnx_models import parse

X, W = random(2, 3), random(3, 400)
MODEL = parse(
    """g (float[2, 3] x) => (y) {
        [measure] size = Shape (x)
        [literal] two = Constant <value = float {2}> ()
        twos = Expand (two, size)
        flipped = Transpose (w)
        back = Transpose (flipped)
        [copy] same = Identity (x)
        [call] scaled = local.Times (same, twos)
        [halves] top, bottom = Split <num_outputs = 2> (scaled)
        joined = Concat <axis = 0> (bottom, top)
        product = MatMul (joined, back)
        y = If (yes) <then_branch = a () => (z) { inner = Neg (two)  z = Mul (product, inner) },
                      else_branch = b () => (z) { z = Neg (product) }>

        [head] sum = Add (more, spare)
        more = Add (x, twos)
        [mystery] unknown = local.Mystery (x)
        beyond = Neg (unknown)
        dangling = Neg (ghost)
        drawn = RandomUniformLike (x)
    }
    <domain: "local", opset_import: ["": 19]>
    Times (a, b) => (c) { [flip] size = Neg (b)  n = Mul (a, size)  c = Neg (n) }""",
    w=W, spare=np.float32(5), yes=True,
)  # fmt: skip
TWOS = np.full((2, 3), 2, np.float32)
KEPT = {
    "size": np.int64([2, 3]),
    "measure": np.int64([2, 3]),
    "two": np.float32(2),
    "literal": np.float32(2),
    "twos": TWOS,
    "w": W,
    "flipped": W.T,
    "copy": X,
    "call": 2 * X,
    "call/flip": -TWOS,
    "halves": 2 * X[:1],
    "inner": np.float32(-2),
    "spare": np.float32(5),
    "sum": X + 2 + 5,
    "head": X + 2 + 5,
}


@pytest.mark.parametrize("name", KEPT)
def test_a_tensor_or_a_layer_is_kept(name):
    outputs = rb.compile(rb.load(MODEL), ["reference"], keep=[name]).run({"x": X})
    np.testing.assert_array_equal(outputs[name], KEPT[name], strict=True)
    np.testing.assert_allclose(outputs["y"], -4 * X[::-1] @ W, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_all_are_kept_at_once(backend):
    outputs = rb.compile(rb.load(MODEL), [backend], keep=KEPT).run({"x": X})
    np.testing.assert_equal({name: outputs[name] for name in KEPT}, KEPT)


@pytest.mark.parametrize(
    ("name", "error", "problem"),
    [
        ("nothing", rb.InputError, "no such tensor or layer"),
        ("mystery", rb.UnsupportedError, "lacks local.Mystery"),
        ("beyond", rb.UnsupportedError, "needs 'unknown'.*lacks local.Mystery"),
        ("dangling", rb.ModelError, "nothing makes 'ghost'"),
        ("drawn", rb.UnsupportedError, "it is random"),
    ],
)
def test_what_cannot_be_built_is_refused_with_the_reason(name, error, problem):
    with pytest.raises(error, match=problem):
        rb.compile(rb.load(MODEL), ["reference"], keep=[name])


def test_a_tensor_of_a_loops_body_is_refused():
    body = "b (int64 i, bool go, float s) => (on, t) { on = Identity (go)  t = Neg (s) }"
    model = parse(f'g (float x) => (y) {{ y = Loop (three, "", x) <body = {body}> }}', three=3)
    with pytest.raises(rb.InputError, match="each pass of a loop"):
        rb.compile(rb.load(model), ["reference"], keep=["t"])


def test_only_the_constants_that_are_asked_for_are_held():
    program = program_of(rb.load(MODEL), ["twos"], x=X)
    assert [name for name, x in program.tensors.items() if x.is_constant] == ["twos"]
    assert "more" not in program.tensors
