"""Networks with other outputs or input shapes, and running them on one model."""

import pickle

import numpy as np
import pytest

import rabbet as rb
from rabbet import xp
from tests.support import random
from tests.support.onnx_models import parse
from tests.support.tflite import Layer, Subgraph, Tensor, fed, put_and_get, serialize

X = np.float32([[1, -2, 0], [0, 5, 6]])


def branching():
    graph = """g (float[1, 3] x) => (float[1, 3] y, int64[2, ?] places, seq(float[1, 1]) columns)
    { inner = Neg (x) y = Relu (inner) places = NonZero (x) columns = SplitToSequence <axis = 1> (x) }"""
    return rb.load(parse(graph).SerializeToString())


def test_only_the_chosen_outputs_are_computed():
    network = branching()
    model = rb.compile(network.with_outputs(["y"]))
    assert [x.name for x in model.outputs] == list(model.run({"x": X[:1]})) == ["y"]
    assert "places" not in str(model.explain())
    assert list(rb.compile(network).run({"x": X[:1]}))[:2] == ["y", "places"]


def test_inner_tensors_and_sequences_can_be_chosen_in_any_order():
    columns, inner = rb.compile(branching().with_outputs(["columns", "inner"]), ["reference"])(X[:1])
    assert ([x.item() for x in columns], inner.tolist()) == ([1, -2, 0], [[-1, 2, 0]])


def test_a_traced_function_s_outputs_can_be_chosen():
    network = rb.trace(lambda x: {"low": xp.min(x), "high": xp.max(x)})
    assert rb.compile(network.with_outputs("high"), ["reference"])(X) == 6


def test_an_unknown_output_is_refused():
    with pytest.raises(rb.InputError, match="with_outputs names 'z'"):
        rb.compile(branching().with_outputs(["z"]))(X[:1])


def test_a_fixed_batch_can_be_opened():
    network = branching().with_outputs(["y"])
    model = rb.compile(network.with_input_shapes({"x": ("batch", 3)}), shapes={"batch": range(1, 9)})
    assert (model(X) == np.maximum(-X, 0)).all()
    assert network.inputs[0].shape == (1, 3)
    with pytest.raises(rb.InputError, match="cannot have the extent -1"):
        network.with_input_shapes({"x": (-1, 3)})


def test_a_resized_tflite_file_may_be_far_larger_than_it_declares():
    network = rb.load(serialize(Subgraph([Layer("NEG", [fed(random(1, 3))], [Tensor(shape=(1, 3))])])))
    shapes = {network.inputs[0].name: (2**26, 3)}
    assert [x.shape for x in network.with_input_shapes(shapes).infer(shapes).values()] == [(2**26, 3)]


def test_shapes_are_inferred_but_for_those_that_values_decide():
    found = branching().with_input_shapes({"x": (None, 3)}).infer({"x": (7, 3)})
    assert [found[name].shape for name in ("y", "places", "columns[2]")] == [(7, 3), (2, None), (7, 1)]


def test_a_sequence_is_given_as_a_list_or_by_its_items_names():
    graph = "g (seq(float[n]) items) => (float[m] y) { y = ConcatFromSequence <axis = 0> (items) }"
    model = rb.compile(rb.load(parse(graph)), ["reference"])
    assert model([X[0], X[1, :1]]).tolist() == [1, -2, 0, 0]
    assert model.run({"items[1]": X[0], "items[0]": X[1, :1]})["y"].tolist() == [0, 1, -2, 0]
    with pytest.raises(rb.InputError, match="is a sequence"):
        model.run({"items[1]": X[0]})


def test_an_added_signature_shares_the_weights():
    weights = random(64, 64)
    network = rb.load(
        parse("g (float[8, 64] x) => (float[8, 64] y, float[8, 64] z) { y = MatMul (x, w) z = Neg (y) }", w=weights)
    )
    model, x = rb.compile(network), random(8, 64)
    before = model.memory["host"].weights
    model.add_signature("y", network.with_outputs(["y"]))
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert each.run({"x": x}, signature="y")["y"] == pytest.approx(x @ weights, abs=1e-4)
    assert (model.memory["host"].weights, list(network.signatures)) == (before, [])


def test_an_added_signature_shares_the_state():
    network = rb.load(put_and_get())
    model = rb.compile(network, ["reference"])
    model.add_signature("put a row", network.signatures["put"].with_input_shapes({"x": (1, 3)}))
    model.run({"x": X[:1]}, signature="put a row")
    assert model().tolist() == X[0].tolist()
    with pytest.raises(rb.InputError, match="already has a signature 'put'"):
        model.add_signature("put", network)
    with pytest.raises(rb.InputError, match="other state variables"):
        model.add_signature("other", branching())
