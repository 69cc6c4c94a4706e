"""One model has one set of weights, wherever its function keeps them and however they change afterwards."""

import pickle
import sys
import threading
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import rabbet as rb
from rabbet import xp

GLOBAL = np.ones(3, "float32")
PARAMETERS = ModuleType("parameters")


def ones():
    return np.ones(3, "float32")


def written_in_place():
    w = ones()
    return lambda x: x * w, lambda: w.fill(2)


def computed_with_numpy():
    w = np.ones((3, 2), "float32")
    return lambda x: x * w.T.mean(0), lambda: w.fill(2)


def assigned_anew():
    w = ones()

    def change():
        nonlocal w
        w = w * 2

    return lambda x: x * w, change


def an_array_of_xp():
    w = xp.asarray(ones())
    return lambda x: x * w, lambda: w.__setitem__(..., 2)


def in_containers():
    layers = [{"dense": SimpleNamespace(w=ones())}]
    return lambda x: x * layers[0]["dense"].w, lambda: layers[0].update(dense=SimpleNamespace(w=2 * ones()))


def scale(x):
    return x * GLOBAL


def a_helpers_global():
    globals()["GLOBAL"] = ones()
    return lambda x: scale(x), lambda: globals().update(GLOBAL=2 * ones())


def a_modules_attribute():
    PARAMETERS.w = ones()
    return lambda x: x * PARAMETERS.w, lambda: PARAMETERS.w.fill(2)


@dataclass(frozen=True, slots=True)
class Layer:
    w: np.ndarray
    lock: object

    def __call__(self, x):
        with self.lock:
            return scale(x * self.w)


def an_attribute():
    globals()["GLOBAL"] = ones()
    layer = Layer(ones(), threading.Lock())
    return layer.__call__, lambda: layer.w.fill(2)


def a_methods_global():
    globals()["GLOBAL"] = ones()
    return Layer(ones(), threading.Lock()), lambda: GLOBAL.fill(2)


def a_default():
    w = ones()
    return lambda x, w=w: x * w, lambda: w.fill(2)


def a_partial():
    w = ones()
    return partial(lambda w, x: x * w, w), lambda: w.fill(2)


def another_traced_function():
    w = ones()
    inner = rb.trace(lambda x: x * w)
    return lambda x: inner(x), lambda: w.fill(2)


@pytest.mark.parametrize(
    "make",
    [
        written_in_place, computed_with_numpy, assigned_anew, an_array_of_xp, in_containers, a_helpers_global,
        a_modules_attribute, an_attribute, a_methods_global, a_default, a_partial, another_traced_function,
    ],
)  # fmt: skip
def test_a_model_keeps_its_weights_and_a_new_one_sees_the_change(make):
    function, change = make()
    network = rb.trace(function)
    model = rb.compile(network, ["reference"])
    assert (model(np.ones((1, 3), "float32")) == 1).all()
    change()
    assert (model(np.ones((2, 3), "float32")) == 1).all()
    assert (rb.compile(network, ["reference"])(np.ones((2, 3), "float32")) == 2).all()


def test_the_weights_are_pickled_with_the_model():
    function, change = written_in_place()
    model = rb.compile(rb.trace(function), ["reference"])
    model(ones())
    change()
    assert (pickle.loads(pickle.dumps(model))(np.ones((2, 3), "float32")) == 1).all()


def test_what_holds_no_array_stays_shared():
    w, shapes, count = ones(), [], 0

    def function(x):
        nonlocal count
        count += 1
        shapes.append(x.shape)
        print(end="", file=sys.stderr)
        return x * w

    model = rb.compile(rb.trace(function), ["reference"])
    model(ones()), model(np.ones((2, 3), "float32"))
    assert (count, shapes) == (2, [(3,), (2, 3)])
