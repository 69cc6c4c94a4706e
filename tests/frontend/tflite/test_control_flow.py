"""Branches, loops and variables."""

import numpy as np
import pytest

import rabbet as rb
from rabbet.graph import TensorType
from tests.support import random
from tests.support.tflite import Layer, LiteRT, Subgraph, Tensor, fed, load, run, serialize

ON_EACH = pytest.mark.parametrize("backends", [["reference"], None], ids=["reference", "default"])


def assert_agrees(folder, subgraphs, backends, *calls):
    contents = serialize(*subgraphs)
    network = load(folder, contents)
    ours, theirs = rb.compile(network, backends=backends), LiteRT(contents)
    for inputs in calls:
        for got, want in zip(run(ours, *inputs), theirs(*inputs), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)
    return network


def operators(network):
    types = {spec.name: TensorType(spec.shape, spec.dtype) for spec in network.inputs}
    return [node.op.name for node in network.specialize(types, None).graph.nodes]


def function(op, *constants, options=None):
    """A subgraph of one layer, on a vector."""
    x = Tensor(shape=(3,))
    return Subgraph([Layer(op, [x, *(x if c is None else c for c in constants)], [Tensor(shape=(3,))], options)], [x])


def branching(then, otherwise):
    flag, x = fed(np.array([True])), fed(random(3))
    options = ("If", {"thenSubgraphIndex": 1, "elseSubgraphIndex": 2})
    return [Subgraph([Layer("IF", [flag, x], [Tensor()], options)]), then, otherwise]


def counting(body):
    """A loop that applies a layer to a vector until a counter, which starts at the first input, reaches 4."""
    count, x = Tensor("int32"), Tensor(shape=(3,))
    options = ("While", {"condSubgraphIndex": 1, "bodySubgraphIndex": 2})
    main = Subgraph([Layer("WHILE", [fed(np.int32(0)), fed(random(3))], [Tensor("int32"), Tensor()], options)])
    step = Layer("ADD", [count, 1], [Tensor("int32")], ("Add", {}))
    condition = Subgraph([Layer("LESS", [count, 4], [Tensor("bool")])], [count, x])
    return [main, condition, Subgraph([step, *body.layers], [count, *body.inputs], step.outputs + body.outputs)]


DOUBLED = {"options": ("Concatenation", {})}
BOTH_WAYS = [(np.array([flag]), random(3)) for flag in (True, False)]
FROM_EACH_COUNT = [(np.array(start, "int32"), random(3)) for start in (0, 3, 9)]


@ON_EACH
def test_a_branch_stays_a_branch(backends, tmp_path):
    assert (
        operators(assert_agrees(tmp_path, branching(function("NEG"), function("EXP")), backends, *BOTH_WAYS)).count(
            "cond"
        )
        == 1
    )


@ON_EACH
def test_branches_of_different_shapes(backends, tmp_path):
    assert_agrees(
        tmp_path, branching(function("NEG"), function("CONCATENATION", None, **DOUBLED)), backends, *BOTH_WAYS
    )


@ON_EACH
def test_a_loop_stays_a_loop(backends, tmp_path):
    assert "loop" in operators(assert_agrees(tmp_path, counting(function("COS")), backends, *FROM_EACH_COUNT))


@ON_EACH
def test_a_loop_whose_tensor_grows(backends, tmp_path):
    assert_agrees(tmp_path, counting(function("CONCATENATION", None, **DOUBLED)), backends, *FROM_EACH_COUNT)


def test_a_composite_is_its_decomposition(tmp_path):
    options = ("StableHLOComposite", {"name": "odml.negate", "decompositionSubgraphIndex": 1})
    main = Subgraph([Layer("STABLEHLO_COMPOSITE", [fed(random(3))], [Tensor()], options)])
    model = rb.compile(load(tmp_path, serialize(main, function("NEG"))), backends=["reference"])
    np.testing.assert_array_equal(model(random(3)), -random(3))


def handle():
    return Layer("VAR_HANDLE", [], [Tensor("resource")], ("VarHandle", {"sharedName": "total"}))


def accumulating():
    """A subgraph that adds its input to the variable, and gives the input back."""
    x, held, total, found = Tensor(shape=(3,)), Tensor(shape=(3,)), Tensor(shape=(3,)), handle()
    layers = [
        found,
        Layer("READ_VARIABLE", found.outputs, [held]),
        Layer("ADD", [held, x], [total], ("Add", {})),
        Layer("ASSIGN_VARIABLE", [*found.outputs, total], []),
        Layer("MUL", [x, 1.0], [Tensor(shape=(3,))], ("Mul", {})),
    ]
    return Subgraph(layers, [x])


@ON_EACH
@pytest.mark.parametrize("where", ["branch", "loop"])
def test_a_variable_that_is_assigned_inside(where, backends, tmp_path):
    main, *others = branching(accumulating(), function("NEG")) if where == "branch" else counting(accumulating())
    first, second = handle(), handle()
    start = Subgraph([first, Layer("ASSIGN_VARIABLE", [*first.outputs, [1.0, 2.0, 3.0]], [])])
    once, read = (
        Layer("CALL_ONCE", [], [], ("CallOnce", {"initSubgraphIndex": 3})),
        Layer("READ_VARIABLE", second.outputs, [Tensor()]),
    )
    calls = 2 * (BOTH_WAYS if where == "branch" else FROM_EACH_COUNT)
    network = assert_agrees(tmp_path, [Subgraph([once, *main.layers, second, read]), *others, start], backends, *calls)
    assert network.initial_state["total"].tolist() == [1, 2, 3]


def test_a_subgraph_that_calls_itself_is_refused(tmp_path):
    main, *_ = branching(None, None)
    with pytest.raises(rb.ModelError, match="calls itself"):
        load(tmp_path, serialize(main, main, main))
