import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.lowering.options import Options
from rabbet.lowering.precision import apply_precision
from tests.support import program_of, random, relative_error

W = random(16, 16) / 4


def run(function, *inputs, **options):
    return rb.compile(rb.trace(function), backends=["reference"], **options)(*inputs)


def block(x):
    hidden = nn.gelu(nn.linear(x, W, random(16)))
    return nn.layer_norm(x + nn.linear(hidden, W), random(16), random(16, seed=1))


def dtypes_by_op(function, x, pinned=()):
    graph = program_of(rb.trace(function), x=x).graph
    names = tuple(layer.name for node in graph.nodes if node.op.name in pinned for layer in node.layers)
    nodes = apply_precision(graph, Options("float16", float32_layers=names)).nodes
    return [(node.op.name, node.output.dtype.name) for node in nodes]


@pytest.mark.parametrize(("precision", "least", "most"), [("float16", 1e-5, 3e-3), ("bfloat16", 1e-4, 2e-2)])
def test_halves_are_used_inside_and_the_outputs_keep_their_type(precision, least, most):
    x = random(4, 16)
    got = run(block, x, precision=precision)
    assert got.dtype == np.float32
    assert least < relative_error(got, run(block, x)) < most


def test_a_transformer_block_is_cast_only_at_its_edges():
    nodes = dtypes_by_op(block, random(4, 16))
    assert [node for node in nodes if node[0] == "cast"] == [("cast", "float16"), ("cast", "float32")]
    assert {dtype for _, dtype in nodes[:-1]} == {"float16"}


def test_a_pinned_layer_stays_in_float32():
    def function(x):
        return nn.conv1d((x @ W)[None], W[None])

    nodes = dtypes_by_op(function, random(4, 16), pinned=["conv"])
    assert ("matmul", "float16") in nodes
    assert ("conv", "float32") in nodes


def masked_softmax(x, keep):
    return nn.softmax(x @ W + (1 - keep) * np.finfo(np.float32).min)


def masked_attention(x, keep):
    heads = xp.reshape(x @ W, (1, 16, 2, 8))
    return nn.attention(heads, heads, heads, (1 - keep) * np.finfo(np.float32).min)


@pytest.mark.parametrize("function", [masked_softmax, masked_attention])
def test_a_mask_that_hides_a_whole_row_gives_no_nan(function):
    x, keep = random(16, 16), np.tri(16, k=-1, dtype=np.float32)
    assert relative_error(run(function, x, keep, precision="float16"), run(function, x, keep)) < 3e-3


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y / xp.sqrt(xp.mean(y * y, axis=-1, keepdims=True)),
        lambda y: xp.sum(xp.abs(xp.tile(y, (1, 64))), axis=-1),
        lambda y: xp.exp(y / 100),
        lambda y: y * 1e6,
        lambda y: y * 1e-9,
        lambda y: 1 / (nn.relu(y) * 0.5 + 1e-12),
        nn.layer_norm,
    ],
    ids=["squares", "sums", "exponentials", "large constants", "small constants", "epsilons", "layer norm"],
)
def test_what_would_leave_the_range_of_halves_is_done_in_float32(function):
    x = 500 * random(4, 16)
    got, want = (run(lambda x: function(x @ W), x, precision=precision) for precision in ("float16", "float32"))
    assert relative_error(got, want) < 1e-2


@pytest.mark.parametrize(("is_residual", "dtype"), [(True, "float16"), (False, "float32")])
def test_faint_weights_are_scaled_into_halves_only_where_they_adjust_a_tensor_in_halves(is_residual, dtype):
    def function(x):
        y = x @ W
        faint = nn.linear(y * 4096, W * np.float32(1e-6), random(16) * np.float32(1e-6))
        return y + faint if is_residual else faint

    x = random(4, 16)
    assert [found for op, found in dtypes_by_op(function, x) if op == "matmul"] == ["float16", dtype]
    assert relative_error(run(function, x, precision="float16"), run(function, x)) < 1e-3


def test_an_average_pool_sums_in_float32_and_gives_halves():
    def function(x):
        return nn.relu(nn.avg_pool(nn.conv2d(x, np.eye(16, dtype=np.float32)[None, None]), 2))

    x = np.full((1, 2, 2, 16), 60000, np.float32)
    assert {("window_reduce", "float32"), ("relu", "float16")} <= set(dtypes_by_op(function, x))
    assert (run(function, x, precision="float16") == 60000).all()


def test_weights_that_halves_cannot_hold_keep_their_layer_in_float32():
    x = random(4, 16)
    np.testing.assert_array_equal(run(lambda x: x @ (W * 1e6), x, precision="float16"), run(lambda x: x @ (W * 1e6), x))


def test_work_that_no_product_touches_is_exact():
    x = np.array([1e10, 1.0001], np.float32)
    np.testing.assert_array_equal(run(lambda x: x + 1, x, precision="float16"), x + 1)


def test_float64_is_left_alone():
    x = random(4, 16, dtype="float64")
    np.testing.assert_allclose(run(lambda x: x @ x.T, x, precision="float16"), x @ x.T, rtol=1e-12)


def test_a_misspelt_pin_is_an_error():
    model = rb.compile(rb.trace(lambda x: x @ x), ["reference"], precision="float16", float32_layers=["matmol_1"])
    with pytest.raises(rb.InputError, match="'matmol_1'"):
        model(np.ones((2, 2), np.float32))
