"""Which reductions a device takes in two steps."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import xp
from rabbet.graph import primitives as p
from rabbet.lowering.reductions import split_long_reductions
from tests.support import need_backend, random
from tests.support.rewriting import graph_of


@pytest.mark.parametrize(
    ("shape", "axis", "first_results"),
    [
        ((8, 128, 768), None, 1024),
        ((2**20,), None, 64),
        ((2, 1000, 1000), (1, 2), 2000),
        ((1024, 1024, 3), (0, 1), 3072),
        ((2**18, 3), None, 64),
        ((1, 128, 768), None, 1),
        ((64, 2**14), 1, 64),
        ((524309,), None, 1),
    ],
    ids=["whole", "one axis", "images", "channels", "short rows", "small", "many results", "a prime length"],
)
def test_only_a_long_reduction_with_few_results_is_split(shape, axis, first_results):
    x = np.random.default_rng(0).integers(-100, 100, shape, np.int32)
    graph = split_long_reductions(graph_of(lambda x: xp.sum(x, axis=axis, dtype=xp.int32), x))
    assert next(node for node in graph.nodes if node.op is p.reduce).output.size == first_results
    np.testing.assert_array_equal(*graph.interpret([x]), x.sum(axis=axis))


@pytest.mark.parametrize("backend", ["tvm-opencl", pytest.param("tvm-cuda", marks=pytest.mark.gpu)])
def test_the_extremes_and_the_sum_of_a_whole_tensor_at_any_size(backend):
    need_backend(backend)
    model = rb.compile(rb.trace(lambda x: (xp.max(x), xp.min(x), xp.sum(x))), [backend])
    for rows in (900, 1, 2, 3, 5, 70, 1100):
        x = random(rows, 600, seed=rows)
        x[0, 7] = np.nan if rows == 70 else 9
        np.testing.assert_allclose(model(x), (x.max(), x.min(), x.sum(dtype=np.float64)), atol=1e-3)
