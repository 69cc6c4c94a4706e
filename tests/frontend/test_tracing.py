from collections import namedtuple
from functools import partial

import cloudpickle
import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.graph import TensorType
from tests.support import program_of

X = np.array([[1, -2, 3], [-4, 5, -6]], "float32")
compiled = partial(rb.compile, backends=["reference"])


def test_inputs_are_named_after_the_parameters():
    model = compiled(rb.trace(lambda image, offset: image + offset))
    assert [spec.name for spec in model.inputs] == ["image", "offset"]
    np.testing.assert_array_equal(model.run({"offset": X[0], "image": X})["output"], X + X[0])
    np.testing.assert_array_equal(model(X, offset=X[1]), X + X[1])


def test_the_function_runs_once_for_each_set_of_shapes():
    seen = []

    @rb.trace
    def total(x):
        seen.append(x.shape)
        return xp.sum(x)

    model = compiled(total)
    assert [model(x) for x in (X, X * 2, X[0], X)] == [-3, -6, 2, -3]
    assert seen == [(2, 3), (3,)]


def test_tuples_and_dicts_go_in_and_come_out():
    Pair = namedtuple("Pair", "low high")

    @rb.trace
    def mix(batch, bounds, *rest):
        clipped = xp.clip(batch["layer.0"][1], bounds.low, bounds.high)
        return {"clipped": clipped, "parts": (batch["layer.0"][0] + rest[0], [rest[1]])}

    result = compiled(mix)({"layer.0": [X, -X]}, Pair(X[0] * 0, X[0] * 0 + 2), X, X[0])
    np.testing.assert_equal(result, {"clipped": np.clip(-X, 0, 2), "parts": (X + X, [X[0]])})


def test_a_tuple_of_one_stays_a_tuple():
    (result,) = compiled(rb.trace(lambda x: (x + 1,)))(X)
    np.testing.assert_array_equal(result, X + 1)


def test_a_parameter_that_is_left_out_keeps_its_default():
    model = compiled(rb.trace(lambda x, axis=0, bias=None: xp.sum(x if bias is None else x + bias, axis=axis)))
    np.testing.assert_array_equal(model(X), X.sum(0))
    np.testing.assert_array_equal(model(X, bias=None), X.sum(0))
    np.testing.assert_array_equal(model(X, bias=X), 2 * X.sum(0))


def test_a_decorated_function_can_still_be_called_and_pickled():
    @rb.trace
    def double(x):
        """Twice x."""
        x *= 2
        return x

    assert (double.__name__, double.__doc__) == ("double", "Twice x.")
    given = X.copy()
    np.testing.assert_array_equal(double(given), 2 * X)
    np.testing.assert_array_equal(compiled(cloudpickle.loads(cloudpickle.dumps(double)))(given), 2 * X)
    np.testing.assert_array_equal(given, X)


def test_a_network_can_be_called_inside_a_traced_function_or_at_once():
    inner = rb.Network()
    inner.output("y", nn.relu(inner.input("x", X.shape)))
    np.testing.assert_array_equal(compiled(rb.trace(lambda x: inner(x) + inner(x=-x)))(X), np.abs(X))
    np.testing.assert_array_equal(inner(X), np.maximum(X, 0))
    with pytest.raises(rb.InputError, match=r"'x' has shape \(3,\)"):
        inner(X[0])


def test_captured_weights_are_shared_between_shapes_for_as_long_as_they_are_equal():
    weights = np.ones((100, 100), "float32")
    network = rb.trace(lambda x: x @ weights)

    def captured(rows):
        (only,) = program_of(network, x=TensorType((rows, 100), weights.dtype)).graph.constants
        return only

    first = captured(1)
    assert first.is_weight and captured(2) is first
    weights[0, 1] = 5
    assert (first.data[0, 1], captured(3).data[0, 1]) == (1, 5)


def test_a_stateful_network_refuses_to_be_called():
    counter = rb.Network()
    counter.output("y", counter.input("x", (), "float64") + counter.state("total", 0.0))
    with pytest.raises(rb.UnsupportedError, match=r"keeps state \(total\)"):
        counter(1.0)


def test_a_size_that_depends_on_the_data_follows_each_call():
    model = compiled(rb.trace(lambda x: x[x > 0]))
    for x in X, -X, np.abs(X), 0 * X, X:
        np.testing.assert_array_equal(model(x), x[x > 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model(X), "missing a required argument: 'y'"),
        (lambda model: model(X, X, X), "too many"),
        (lambda model: model.run({"x": X}), "'y' is missing"),
        (lambda model: model.run({"x": X, "y": X, "z(": X}), r"no input 'z\('"),
        (lambda model: model(X, {1: X}), "keys must be strings"),
    ],
)
def test_a_call_that_does_not_fit_is_refused(call, message):
    with pytest.raises(rb.InputError, match=message):
        call(compiled(rb.trace(lambda x, y: x + y)))


def test_a_result_that_is_not_an_array_is_refused():
    with pytest.raises(rb.ModelError, match="returns a NoneType as 'output_1'"):
        compiled(rb.trace(lambda x: (x, None)))(X)
