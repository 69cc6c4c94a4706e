"""Signatures, and the state that they share."""

import pickle

import numpy as np
import pytest

import rabbet as rb
from rabbet.frontend.array import as_array
from tests.support import random
from tests.support.tflite import Layer, LiteRT, Subgraph, Tensor, fed, load, put_and_get, serialize, signature


def call(network, state, **inputs):
    """A network's outputs from this state, which is updated."""
    built = network.build(*({name: as_array(x) for name, x in arrays.items()} for arrays in (inputs, state)))
    state.update({name: np.asarray(x) for name, x in built.state.items()})
    return {name: np.asarray(x).tolist() for name, x in built.outputs.items()}


def unary(op):
    return Subgraph([Layer(op, [fed(random(3))], [Tensor()])])


def test_signatures_run_on_one_state_as_in_litert(tmp_path):
    contents = put_and_get()
    network, theirs = load(tmp_path, contents), LiteRT(contents).interpreter
    state = dict(network.initial_state)
    for name, inputs in [("get", {}), ("put", {"x": random(3)}), ("get", {}), ("put", {"x": -random(3)}), ("get", {})]:
        want = {key: y.tolist() for key, y in theirs.get_signature_runner(name)(**inputs).items()}
        assert call(network.signatures[name], state, **inputs) == want


@pytest.mark.parametrize("initial", [None, [4.0, 5.0, 6.0]])
@pytest.mark.parametrize("loaded", [None, "get", "put", "negate"])
def test_every_network_of_a_file_has_all_its_variables(loaded, initial, tmp_path):
    network = load(tmp_path, put_and_get(initial, also=[("negate", unary("NEG"))]), signature=loaded)
    assert list(network.signatures) == ["get", "put", "negate"]
    for each in (network, *network.signatures.values()):
        assert {name: x.tolist() for name, x in each.initial_state.items()} == {"held": initial or [0, 0, 0]}
    assert len({each.key for each in (load(tmp_path, put_and_get()), *network.signatures.values())} - {None}) == 4


def test_a_signature_that_is_refused_does_not_stop_the_others(tmp_path):
    network = load(tmp_path, put_and_get(also=[("flex", unary("FlexErf"))]))
    assert "flex" in network.signatures and "other" not in network.signatures
    with pytest.raises(rb.UnsupportedError, match="FlexErf"):
        network.signatures["flex"]
    with pytest.raises(KeyError):
        network.signatures["other"]
    assert call(network.signatures["get"], dict(network.initial_state)) == {"y": [1, 2, 3]}


def test_an_initialiser_that_fails_stops_only_the_signatures_that_call_it(tmp_path):
    once = Layer("CALL_ONCE", [], [], ("CallOnce", {"initSubgraphIndex": 2}))
    main, other = unary("NEG"), Subgraph([once, *unary("ABS").layers])
    start = Subgraph([Layer("ADD", [[1.0, 2.0], [1.0, 2.0, 3.0]], [Tensor()])])
    network = load(tmp_path, serialize(main, other, start, signatures=[signature("other", 1, other, ["x"], ["y"])]))
    np.testing.assert_array_equal(network(random(3)), -random(3))
    with pytest.raises(rb.ModelError, match="shapes"):
        network.signatures["other"]


def test_signatures_pickle_before_and_after_they_are_asked_for(tmp_path):
    network = pickle.loads(pickle.dumps(load(tmp_path, put_and_get(), signature="get")))
    state = dict(network.initial_state)
    assert call(network.signatures["put"], state, x=np.float32([7, 8, 9])) == {"old": [1, 2, 3]}
    assert call(network.signatures["get"], state) == {"y": [7, 8, 9]}
