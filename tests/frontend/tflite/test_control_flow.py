"""Branches, loops and variables."""

import numpy as np
import pytest

import rabbet as rb
from rabbet.graph import TensorType, primitives
from tests.frontend.tflite.cases import Draw
from tests.support import program_of, random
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
    return [node.op for node in program_of(network, **types).graph.nodes]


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
    network = assert_agrees(tmp_path, branching(function("NEG"), function("EXP")), backends, *BOTH_WAYS)
    assert operators(network).count(primitives.cond) == 1


@ON_EACH
def test_branches_of_different_shapes(backends, tmp_path):
    assert_agrees(
        tmp_path, branching(function("NEG"), function("CONCATENATION", None, **DOUBLED)), backends, *BOTH_WAYS
    )


@ON_EACH
def test_a_loop_stays_a_loop(backends, tmp_path):
    assert primitives.loop in operators(assert_agrees(tmp_path, counting(function("COS")), backends, *FROM_EACH_COUNT))


@ON_EACH
def test_a_loop_whose_tensor_grows(backends, tmp_path):
    assert_agrees(tmp_path, counting(function("CONCATENATION", None, **DOUBLED)), backends, *FROM_EACH_COUNT)


def test_a_composite_is_its_decomposition(tmp_path):
    options = ("StableHLOComposite", {"name": "odml.negate", "decompositionSubgraphIndex": 1})
    main = Subgraph([Layer("STABLEHLO_COMPOSITE", [fed(random(3))], [Tensor()], options)])
    model = rb.compile(load(tmp_path, serialize(main, function("NEG"))), backends=["reference"])
    np.testing.assert_array_equal(model(random(3)), -random(3))


@ON_EACH
@pytest.mark.parametrize("last", [function("ABS"), function("CONCATENATION", None, **DOUBLED)], ids=["alike", "longer"])
def test_a_case_takes_its_last_branch_for_any_other_index(last, backends, tmp_path):
    options = ("StablehloCase", {"branchSubgraphIndices": [1, 2, 3]})
    main = Subgraph([Layer("STABLEHLO_CASE", [fed(np.int32(0)), fed(random(3))], [Tensor()], options)])
    model = rb.compile(load(tmp_path, serialize(main, function("NEG"), function("SQUARE"), last)), backends=backends)
    x = np.float32([1, -2, 3])
    (otherwise,) = LiteRT(serialize(last))(x)
    for index, want in [(0, -x), (1, x * x), (2, otherwise), (3, otherwise), (-1, otherwise)]:
        np.testing.assert_array_equal(model(np.int32(index), x), want)


def combining(op, dtype):
    """The body of a reduction or a scatter. Without an operator, it gives its second input."""
    inputs = [Tensor(dtype), Tensor(dtype)]
    return Subgraph([Layer(op, inputs, [Tensor(dtype)])], inputs) if op else Subgraph([], inputs, inputs[1:])


@ON_EACH
@pytest.mark.parametrize(
    ("op", "dtype"),
    [("STABLEHLO_ADD", "float32"), ("STABLEHLO_MULTIPLY", "int32"), ("MAXIMUM", "int8"), ("LOGICAL_OR", "bool")],
)
def test_a_window_is_reduced_by_its_body(op, dtype, backends, tmp_path):
    x, initial = Draw(0).data(dtype, 2, 5, 6), np.array(0 if dtype == "bool" else 2, dtype)
    plain = {"windowDimensions": [1, 2, 3], "bodySubgraphIndex": 1}
    spaced = {
        "windowStrides": [1, 2, 1], "baseDilations": [2, 1, 2], "windowDilations": [1, 2, 1],
        "padding": [0, 1, 2, -1, -2, 3],
    }  # fmt: skip
    inputs = [fed(x), initial]
    layers = [
        Layer("STABLEHLO_REDUCE_WINDOW", inputs, [Tensor(dtype)], ("StablehloReduceWindow", options))
        for options in (plain, plain | spaced)
    ]
    main = Subgraph(layers, outputs=[layer.outputs[0] for layer in layers])
    assert_agrees(tmp_path, [main, combining(op, dtype)], backends, [x])


def scattering(indices, updates, windows, inserted, mapped, vector):
    options = {
        "updateWindowDims": windows, "insertedWindowDims": inserted, "scatterDimsToOperandDims": mapped,
        "indexVectorDim": vector, "updateComputationSubgraphIndex": 1,
    }  # fmt: skip
    draw = Draw(0)
    inputs = [draw.input("int32", 3, 4, 5), fed(draw.rng.integers(-1, 5, indices)), draw.input("int32", *updates)]
    return Layer("STABLEHLO_SCATTER", inputs, [Tensor("int32")], ("StablehloScatter", options))


@ON_EACH
@pytest.mark.parametrize("op", [None, "STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM"])
def test_a_scatter_combines_by_its_body_and_drops_what_falls_outside(op, backends, tmp_path):
    layers = [
        scattering((2, 3, 2), (2, 3, 2, 2), [2, 3], [0], [1, 0], 2),
        scattering((2, 6), (3, 6, 2), [0, 2], [1], [2, 1], 0),
        scattering((7,), (7, 3, 4), [1, 2], [2], [2], 1),
    ]
    main = Subgraph(layers, outputs=[layer.outputs[0] for layer in layers])
    assert_agrees(tmp_path, [main, combining(op, "int32")], backends, [x.data for x in main.inputs])


def test_a_body_that_is_no_reduction_is_refused(tmp_path):
    main = Subgraph([scattering((7,), (7, 3, 4), [1, 2], [2], [2], 1)])
    with pytest.raises(rb.UnsupportedError, match="combines int32 by SUB"):
        load(tmp_path, serialize(main, combining("SUB", "int32")))(*(x.data for x in main.inputs))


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
