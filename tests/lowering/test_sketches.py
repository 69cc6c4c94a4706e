"""Which nodes share a kernel."""

from rabbet import nn, xp
from rabbet.frontend.array import Array
from rabbet.graph import Graph, TensorType, Value, dtypes
from rabbet.lowering.sketches import Reads, form_sketches
from tests.support import random


def sketches(function, *shapes, reads=Reads.ANYTHING, fuse=True):
    inputs = tuple(Value(TensorType(shape, dtypes.float32)) for shape in shapes)
    results = function(*map(Array, inputs))
    outputs = tuple(x.value for x in (results if isinstance(results, tuple) else [results]))
    return form_sketches(Graph(inputs, outputs), lambda anchor, position: reads, fuse=fuse)


def kernels(*args, **options):
    return [" ".join(node.op.name for node in sketch.graph.nodes) for sketch in sketches(*args, **options)]


W = random(8, 8)


def test_an_anchor_takes_its_bias_residual_activation_and_layout():
    assert kernels(lambda x: nn.relu(x @ W + W[:1] + x).T, (4, 8)) == ["matmul add add relu transpose"]


def test_an_epilogue_stays_with_its_anchor_rather_than_go_to_the_next():
    assert kernels(lambda x: nn.softmax(nn.relu(x @ W)), (4, 8)) == ["matmul relu", "softmax"]


def test_a_tensor_that_is_returned_is_stored():
    assert kernels(lambda x: ((y := x @ W), nn.relu(y)), (4, 8)) == ["matmul", "relu"]


def test_index_arithmetic_needs_no_kernel():
    assert kernels(lambda x: xp.concat([x.T, -x[::2].T], axis=1), (4, 8)) == [
        "transpose slice transpose negative concat"
    ]


def test_nothing_is_computed_twice():
    assert kernels(lambda x: (y := xp.exp(x))[1:] + y[:-1], (9,)) == ["exp", "slice slice add"]
    assert kernels(lambda x, y: xp.exp(x) + y, (1, 8), (4, 8)) == ["exp", "add"]


def test_an_anchor_decides_what_fuses_into_its_operands():
    def function(x):
        return xp.sum(xp.exp(x).T, axis=0, keepdims=True)

    assert kernels(function, (4, 8)) == ["exp transpose reduce"]
    assert kernels(function, (4, 8), reads=Reads.VIEW) == ["exp", "transpose reduce"]
    assert kernels(function, (4, 8), reads=Reads.STORED) == ["exp transpose", "reduce"]


def test_without_fusion_each_node_is_a_kernel_and_a_reshape_is_a_view():
    formed = sketches(lambda x: xp.reshape(nn.relu(x @ W), (-1,)), (4, 8), fuse=False)
    assert [sketch.is_view for sketch in formed] == [False, False, True]


def test_the_key_ignores_weights_but_not_numbers_that_are_in_the_code():
    def key(weights, scale):
        (sketch,) = sketches(lambda x: x @ weights * scale, (4, 8))
        return sketch.key

    assert key(W, 2) == key(W + 1, 2) != key(W, 3)


def test_branches_that_never_meet_again_go_to_their_readers():
    def function(x):
        y = x @ W
        return nn.softmax(xp.exp(y)), nn.softmax(-y)

    assert kernels(function, (4, 8)) == ["matmul", "exp softmax", "negative softmax"]


def test_constants_times_one_number_need_no_kernel():
    assert kernels(lambda x, scale: (x @ W) * (scale * W[:1]), (4, 8), (1, 1)) == ["matmul multiply multiply"]
