"""Operators that draw random numbers."""

import numpy as np
import pytest
from scipy import special, stats

import rabbet as rb
from tests.support.tflite import Layer, Subgraph, Tensor, fed, load, serialize, stored


def drawing(op="RANDOM_UNIFORM", shape=(8,), **seeds):
    return Layer(op, [stored(shape)], [Tensor()], ("Random", seeds))


def compiled(folder, *layers, backends=("reference",)):
    graph = Subgraph(list(layers), outputs=[layer.outputs[0] for layer in layers])
    return rb.compile(load(folder, serialize(graph)), backends=backends)


@pytest.mark.parametrize(("op", "distribution"), [("RANDOM_UNIFORM", "uniform"), ("RANDOM_STANDARD_NORMAL", "norm")])
def test_the_distribution_is_right_and_the_same_on_each_backend(op, distribution, tmp_path):
    first, second = (compiled(tmp_path, drawing(op, (100, 200)), backends=b)() for b in (["reference"], None))
    assert (first.shape, first.dtype) == ((100, 200), np.float32)
    assert stats.kstest(first.ravel(), distribution).pvalue > 0.001
    np.testing.assert_allclose(first, second, atol=1e-5)


def test_each_call_draws_anew_until_a_reset(tmp_path):
    model = compiled(tmp_path, drawing())
    first = model()
    assert (model() != first).all()
    model.reset()
    np.testing.assert_array_equal(model(), first)


def test_only_layers_with_equal_seeds_draw_equal_numbers(tmp_path):
    seeded = [
        drawing(seed=1, seed2=2),
        drawing(seed=1, seed2=2),
        drawing(seed=1, seed2=3),
        drawing(seed=2**40, seed2=2),
    ]
    first, *others = compiled(tmp_path, *seeded, drawing(), drawing())()
    np.testing.assert_array_equal(first, others[0])
    assert len({x.tobytes() for x in others}) == 5


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_classes_are_drawn_by_their_logits(dtype, tmp_path):
    logits = np.float32([[-1e4, 1e4, -1e4], [0, 1, 2], [np.nan, np.inf, -5], [3, -np.inf, -np.inf]])
    drawn = compiled(tmp_path, Layer("MULTINOMIAL", [fed(logits), 10000], [Tensor(dtype)]))(logits)
    assert (drawn.shape, drawn.dtype) == ((4, 10000), dtype)
    assert [set(row) for row in drawn.tolist()] == [{1}, {0, 1, 2}, {2}, {0}]
    assert stats.chisquare(np.bincount(drawn[1]), 10000 * special.softmax([0.0, 1, 2])).pvalue > 0.001


def test_each_pass_of_a_loop_draws_anew(tmp_path):
    count, total, noise = Tensor("int32"), Tensor(shape=(8,)), drawing(seed=5)
    options = ("While", {"condSubgraphIndex": 1, "bodySubgraphIndex": 2})
    main = Subgraph([Layer("WHILE", [fed(np.int32(0)), [0.0] * 8], [Tensor("int32"), Tensor()], options)])
    condition = Subgraph([Layer("LESS", [count, 3], [Tensor("bool")])], [count, total])
    step, add = Layer("ADD", [count, 1], [Tensor("int32")]), Layer("ADD", [total, *noise.outputs], [Tensor()])
    body = Subgraph([step, noise, add], [count, total], step.outputs + add.outputs)
    _, got = rb.compile(load(tmp_path, serialize(main, condition, body)), backends=["reference"])(np.int32(0))
    alone = compiled(tmp_path, drawing(seed=5))
    np.testing.assert_array_equal(got, alone() + alone() + alone())
