"""Which layers `cupy` leaves to generated kernels."""

import numpy as np
import pytest

from rabbet import nn
from rabbet.backends.cupy import rivals
from rabbet.backends.tvm.gpu.cuda import cuda_target
from tests.support.rewriting import graph_of

HOPPER = cuda_target(132, 90)


def conv(shape, weights, dtype="float16", **options):
    return graph_of(lambda x: nn.conv(x, np.ones(weights, dtype), **options), np.empty(shape, dtype)).nodes


@pytest.mark.parametrize(
    ("group", "is_left"),
    [
        (conv((1, 14, 14, 256), (3, 3, 256, 256), padding=1), True),
        (conv((64, 14, 14, 256), (3, 3, 256, 256), padding=1), False),
        (conv((1, 14, 14, 768), (1, 1, 768, 3072)), False),
        (conv((64, 14, 14, 116), (1, 1, 116, 116)), True),
        (conv((64, 28, 28, 144), (3, 3, 16, 144), padding=1, groups=9), True),
    ],
    ids=["one small image", "many", "a large product", "odd channels", "narrow groups"],
)
def test_the_libraries_keep_large_dense_products_of_halves(group, is_left):
    assert rivals.product_is_faster(group, "float16", HOPPER) == is_left


def test_float32_is_split_unless_it_may_be_rounded_or_there_are_no_tensor_cores():
    group = conv((64, 14, 14, 256), (1, 1, 256, 256), "float32")
    assert rivals.product_is_faster(group, "float32", HOPPER)
    assert not rivals.product_is_faster(group, "tf32", HOPPER)
    assert not rivals.product_is_faster(group, "float32", cuda_target(40, 75))


@pytest.mark.parametrize(
    ("shape", "is_left"), [((4096, 49, 3, 32), True), ((1, 197, 12, 64), True), ((64, 197, 12, 64), False)]
)
def test_cudnn_keeps_attention_with_much_work_in_long_rows(shape, is_left):
    (node,) = graph_of(lambda x: nn.attention(x, x, x), np.empty(shape, np.float16)).nodes
    assert rivals.attention_is_faster(node, HOPPER) == is_left


@pytest.mark.parametrize(("depth", "columns", "is_left"), [(196, 256, True), (256, 196, True), (200, 256, False)])
def test_the_libraries_keep_a_large_matmul_only_if_its_rows_are_aligned(depth, columns, is_left):
    group = graph_of(lambda x: x @ np.ones((depth, columns), "float16"), np.empty((32768, depth), "float16")).nodes
    assert rivals.product_is_faster(group, "float16", HOPPER) == is_left


@pytest.mark.parametrize(("rows", "is_left"), [(256, True), (1024, False)])
def test_cudnn_keeps_a_gated_matmul_of_many_rows(rows, is_left):
    operands = (np.empty((rows, columns), "float16") for columns in (320, 1280))
    group = graph_of(lambda x, gate: x @ np.ones((320, 1280), "float16") * gate, *operands).nodes
    assert rivals.product_is_faster(group, "float16", HOPPER) == is_left
