import numpy as np
import pytest

from rabbet.graph import Graph, Layer, ModelError, TensorType, Value, constant, dtypes, origin, weight
from rabbet.graph import primitives as p
from rabbet.graph.primitives.elementwise import add, multiply, negative
from tests.support import random


def placeholder(*shape, dtype=dtypes.float32):
    return Value(TensorType(shape, dtype))


def test_constants_fold_as_they_are_built():
    total = add(constant([1, 2]), constant([10, 20]))
    assert total.node is None
    assert total.data.tolist() == [11, 22]


def test_work_on_weights_is_deferred_and_has_a_key_without_being_done(monkeypatch):
    data = random(64, 32)
    w = weight(data)

    def scaled(factor):
        return multiply(p.transpose(w, axes=(1, 0)), constant([[factor]], dtypes.float32))

    with monkeypatch.context() as patch:
        patch.setattr(multiply, "meaning", None)
        assert scaled(2).is_constant
        assert scaled(2).key == scaled(2).key != scaled(3).key
    np.testing.assert_array_equal(scaled(2).data, 2 * data.T)


def test_a_graph_holds_only_what_its_outputs_need():
    x = placeholder(3)
    negative(x)
    assert [node.op for node in Graph((x,), (add(x, x),)).nodes] == [add]


def test_a_graphs_key_covers_constants_and_attributes_but_not_names():
    def key(factor=2.0, axes=(1, 0), name="a"):
        x = placeholder(2, 2)
        with origin([Layer(name, "Mul")]):
            return Graph((x,), (p.transpose(multiply(x, constant([[factor]], x.dtype)), axes=axes),)).key

    assert key() == key(name="b")
    assert len({key(), key(factor=3.0), key(axes=(0, 1))}) == 3


def test_a_copy_of_a_node_remembers_its_layers():
    x = placeholder(3)
    with origin([Layer("flip", "Neg")]):
        graph = Graph((x,), (negative(x),))
    (copy,) = graph.inline([placeholder(5)])
    assert (copy.shape, copy.node.layers) == ((5,), (Layer("flip", "Neg"),))


def test_deep_graphs_need_no_recursion():
    x = y = placeholder(1)
    for _ in range(20_001):
        y = negative(y)
    assert Graph((x,), (y,)).interpret([np.float32([2])])[0] == -2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: add(placeholder(2), placeholder(3)), r"add of float32\[2\], float32\[3\]: the shapes do not match"),
        (lambda: add(placeholder(2), placeholder(1, 2)), "the ranks differ"),
        (lambda: add(placeholder(2), placeholder(2, dtype=dtypes.int8)), "the dtypes differ"),
        (lambda: p.reshape(placeholder(6), shape=(4,)), "does not fit the shape"),
        (lambda: p.slice(placeholder(6), starts=(4,), steps=(1,), shape=(3,)), "leaves the tensor"),
        (lambda: p.matmul(placeholder(2, 3), placeholder(4, 5)), "inner extents differ"),
    ],
)
def test_primitives_are_strict(build, message):
    with pytest.raises(ModelError, match=message):
        build()


def test_a_cast_to_integers_saturates():
    x = constant([np.nan, -1e9, -1.9, 127.5, np.inf], dtypes.float32)
    assert p.cast(x, dtype=dtypes.int8).data.tolist() == [0, -128, -1, 127, 127]
