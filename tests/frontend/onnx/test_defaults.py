"""From IR 4, an initializer that is also an input is a constant until a call gives it."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import onnx_backend
from tests.support import CPU_BACKENDS, program_of, random
from tests.support.onnx_models import assert_agrees, compiled, parse

X, W = random(2, 3), random(3, 400)


def model():
    graph = """g (float[2, 3] x, float[3, n] w, int64[k] shape, float idle) => (y) {
        n = Neg (w)  p = MatMul (x, n)  y = Reshape (p, shape)
    }"""
    return parse(graph, w=W, shape=[-1], idle=np.float32(0))


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_call_may_give_any_of_them(backend):
    given = [
        {},
        {"w": W * 2},
        {"w": W[:, :5].copy()},
        {"shape": np.int64([4, -1]), "w": -W},
        {"idle": X[0, 0, ...]},
        {},
    ]
    ours = assert_agrees(model(), *({**more, "x": X} for more in given), backends=[backend])
    assert [spec.name for spec in ours.inputs] == ["x"]
    assert ours.network.overridable[0] == rb.Spec("w", (3, "n"), np.dtype("float32"))
    np.testing.assert_allclose(ours(X, w=-W), (X @ W).ravel(), atol=1e-5)


def test_a_default_is_folded():
    program = program_of(rb.load(model()), x=X)
    assert [node.op.name for node in program.graph.nodes] == ["matmul", "reshape"]


def test_what_is_given_must_fit():
    with pytest.raises(rb.InputError, match=r"input 'w' has shape \(2, 3\)"):
        compiled(model())(X, w=X)


def test_before_ir_4_they_are_constants():
    old = model()
    old.ir_version = 3
    with pytest.raises(rb.InputError, match="no input 'w'"):
        compiled(old)(X, w=W)


def test_a_saved_file_takes_those_that_were_given_a_shape(tmp_path):
    rb.load(model()).save(tmp_path / "model.rabbet", {"w": (3, 2)})
    saved = rb.compile(rb.load(tmp_path / "model.rabbet"), ["reference"])
    np.testing.assert_allclose(saved(X, X.T), -(X @ X.T).ravel(), rtol=1e-6)


def test_the_onnx_backend_takes_them_by_name():
    (y,) = onnx_backend.prepare(model(), backends=["reference"]).run({"x": X, "w": X.T})
    np.testing.assert_allclose(y, -(X @ X.T).ravel(), rtol=1e-6)
