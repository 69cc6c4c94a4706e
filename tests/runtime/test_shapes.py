"""Open dimensions: one plan for all sizes, `shapes=`, guards, and warming."""

import pickle

import numpy as np
import pytest

import rabbet as rb
from rabbet import xp
from rabbet.frontend.onnx import from_proto
from rabbet.runtime.compiling import plan_cache
from tests.runtime import processes
from tests.support import random
from tests.support.onnx_models import parse

POSITIONS = parse(
    """g (float[batch, length] x) => (y) {
        length = Shape <start = 1> (x)  [positions] some = Slice (table, zero, length)  [shift] y = Add (x, some)
    }""",
    table=np.arange(8, dtype="float32"),
    zero=np.int64([0]),
)


def doubling(*shape):
    network = rb.Network()
    network.output("y", network.input("x", shape) * 2)
    return network


def test_a_new_shape_compiles_and_traces_nothing(monkeypatch):
    model = rb.compile(from_proto(POSITIONS), ["tvm-cpu"])
    model(random(1, 5))
    monkeypatch.setattr(plan_cache, "specialize", None)
    for batch, length in [(3, 8), (1, 1), (100, 2), (5, 5)]:
        np.testing.assert_array_equal(model(x := random(batch, length)), x + np.arange(length, dtype="float32"))


def test_a_traced_function_sees_plain_ints_unless_shapes_opens_them():
    seen = []
    traced = rb.trace(lambda x: seen.append(x.shape[0]) or x + 1)
    for model in (rb.compile(traced, ["tvm-cpu"]), rb.compile(traced, ["tvm-cpu"], shapes={"x": ("n", 2)})):
        for n in (3, 4):
            np.testing.assert_array_equal(model(x := random(n, 2)), x + 1)
    assert [type(n) is int for n in seen] == [True, True, False]


def test_a_function_that_branches_on_an_open_size_gets_a_plan_for_each_side():
    traced = rb.trace(lambda x: xp.sin(x) if x.shape[0] > 4 else -x)
    model = rb.compile(traced, ["tvm-cpu"], shapes={"x": ("n",)})
    for n in (9, 4, 5, 1, 200, 2):
        np.testing.assert_allclose(model(x := random(n)), np.sin(x) if n > 4 else -x, rtol=1e-6)
    assert len(list(model.plans)) == 2


@pytest.mark.parametrize(
    ("shapes", "taken", "refused"),
    [
        ({"batch": 2}, (2, 9), (3, 9)),
        ({"length": range(4, 9)}, (1, 8), (1, 9)),
        ({"length": range(4, 9)}, (1, 4), (1, 3)),
        ({"length": range(32, 97, 32)}, (1, 64), (1, 65)),
        ({"x": (range(1, 3), 5)}, (2, 5), (3, 5)),
    ],
    ids=str,
)
def test_a_call_outside_shapes_is_refused_by_name(shapes, taken, refused):
    model = pickle.loads(pickle.dumps(rb.compile(doubling("batch", "length"), ["tvm-cpu"], shapes=shapes)))
    for _ in range(2):
        with pytest.raises(rb.InputError, match="'x'"):
            model(random(*refused))
        np.testing.assert_array_equal(model(x := random(*taken)), 2 * x)


@pytest.mark.parametrize(
    ("shapes", "problem"),
    [
        ({"width": 3}, "no such open dimension; it has 'batch'"),
        ({"batch": -1}, "takes a size"),
        ({"batch": range(5, 2)}, "takes a size"),
        ({"x": (1, 2, 3)}, "cannot have the shape"),
        ({"x": (1, 5)}, "cannot have the shape"),
        ({"z": (1, 4)}, "'z'"),
        ([1, 4], "takes a dict"),
    ],
    ids=str,
)
def test_wrong_shapes_are_named(shapes, problem):
    with pytest.raises(rb.InputError, match=problem):
        rb.compile(doubling("batch", 4), shapes=shapes)


def test_fixing_every_dimension_compiles_at_once_and_leaves_the_network_open():
    network = doubling("batch", 4)
    model = rb.compile(network, ["tvm-cpu"], shapes={"batch": 3})
    assert len(list(model.plans)) == 1
    assert (model.outputs[0].shape, network.inputs[0].shape) == ((3, 4), ("batch", 4))


@pytest.mark.parametrize("entry", [{"x": (range(1, 4), range(2, 9))}, {"batch": 2, "length": range(2, 9)}], ids=str)
def test_warming_a_range_leaves_nothing_to_compile(entry, monkeypatch):
    model = rb.compile(from_proto(POSITIONS), ["tvm-cpu"])
    model.warm(entry)
    monkeypatch.setattr(model.plans.compiler, "compile", None)
    assert [model(random(2, n)).shape for n in (2, 5, 8)] == [(2, 2), (2, 5), (2, 8)]


def test_explain_shows_the_symbols_and_the_layer_behind_a_guard():
    report = rb.compile(from_proto(POSITIONS), ["tvm-cpu"]).explain({"x": random(3, 5)})
    data = report.to_dict()
    assert [(x["name"], x["value"]) for x in data["symbols"]] == [("batch", 3), ("length", 5)]
    (guard,) = data["guards"]
    assert "length" in guard["condition"] and guard["layer"] == "shift"
    assert "axis 1 of x" in str(report) and "for layer shift" in str(report)


def test_a_call_that_no_plan_can_take_names_its_input_and_harms_nothing():
    model = rb.compile(from_proto(POSITIONS), ["tvm-cpu"])
    model(random(1, 5))
    with pytest.raises(rb.InputError, match="'x'"):
        model(random(1, 9))
    assert model(random(1, 8)).shape == (1, 8)


def test_empty_inputs_run():
    model = rb.compile(doubling("batch", "length"), ["tvm-cpu"])
    shapes = [(2, 3), (0, 3), (2, 0), (0, 0), (4, 1)]
    assert [model(np.ones(shape, "float32")).shape for shape in shapes] == shapes


def test_a_new_process_serves_any_shape_without_its_compilers(tmp_path, cache_folder):
    (path := tmp_path / "model.onnx").write_bytes(POSITIONS.SerializeToString())
    rb.compile(rb.load(path), ["tvm-cpu", "xla"])(random(1, 5))
    code = """
        import sys
        model = rb.compile(rb.load(sys.argv[1]), ["tvm-cpu", "xla"])
        print([int(model(np.ones((2, n), "float32")).sum()) for n in (1, 3, 8)], sys.modules.keys() & {"jax", "tvm"})
    """
    assert processes.run(code, path) == "[2, 12, 72] set()"
