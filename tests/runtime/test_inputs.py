"""What callers pass is taken as it is meant, or refused by name."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import xp
from rabbet.frontend.onnx import from_proto
from tests.support.onnx_models import parse


def identity(dtype, shape=(1, 2)):
    network = rb.Network()
    network.output("y", network.input("x", shape, dtype))
    return rb.compile(network, ["reference"])


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        ("uint8", [np.int64([300, -1])]),
        ("uint8", [[np.int64(300), np.int64(1)]]),
        ("uint8", [np.uint16([300, 1])]),
        ("int8", (np.uint8([200, 1]),)),
        ("int64", [np.uint64([2**63, 1])]),
        ("uint64", [np.int8([-1, 1])]),
        ("float16", [[70000, 1]]),
        ("float32", [np.float64([1e300, 1])]),
    ],
)
def test_numbers_that_the_input_cannot_hold_are_refused(dtype, given):
    with pytest.raises(rb.InputError, match=f"'x'.*out of range for {dtype}"):
        identity(dtype)(given)


def test_numbers_that_it_can_hold_are_taken():
    assert identity("uint8")([np.int64([255, 0])]).tolist() == [[255, 0]]
    assert identity("float16")([[np.inf, 0.5]]).tolist() == [[np.inf, 0.5]]
    assert identity("int32", (0,))([]).shape == (0,)


@pytest.mark.parametrize("wrap", [lambda row: row[None], lambda row: [row]])
def test_masked_elements_are_refused(wrap):
    with pytest.raises(rb.InputError, match=r"'x'.*masked"):
        identity("float32")(wrap(np.ma.array(np.float32([1, 2]), mask=[0, 1])))
    assert identity("float32")(wrap(np.ma.array(np.float32([1, 2])))).tolist() == [[1, 2]]
    with pytest.raises(rb.ModelError, match="masked"):
        xp.ones(2) * wrap(np.ma.array([1.0, 2.0], mask=[0, 1]))


def encoder():
    graph = """g (float[batch, length] x, float[batch, other] mask) => (float[batch, length] y) {
        shape = Shape <start = 1> (x)
        places = Slice (table, zero, shape)
        placed = Add (x, places)
        y = Mul (placed, mask)
    }"""
    return from_proto(parse(graph, table=np.arange(8, dtype="float32"), zero=np.int64([0])))


@pytest.mark.parametrize(("length", "other", "name"), [(9, 9, "x"), (4, 5, "mask")])
def test_a_request_that_is_too_long_or_whose_inputs_disagree_is_the_callers_mistake(length, other, name):
    model = rb.compile(encoder(), ["reference"])
    with pytest.raises(rb.InputError, match=f"'{name}'") as caught:
        model(np.ones((2, length), "float32"), np.ones((2, other), "float32"))
    assert not isinstance(caught.value, rb.ModelError)
    assert model(np.ones((1, 2), "float32"), np.ones((1, 2), "float32")).tolist() == [[1, 2]]


def test_so_it_is_for_a_traced_function():
    with pytest.raises(rb.InputError, match=r"'a' of shape \(2,\) with 'b' of shape \(3,\)"):
        rb.compile(rb.trace(lambda a, b: a + b), ["reference"])(np.ones(2), np.ones(3))
