"""The CPU's kernels for sorting, top-k, NonZero and non-maximum suppression, at sizes that are open."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from tests.support import random

LENGTHS = [1, 2, 7, 16, 17, 100, 1021, 5000]


def assert_same_as_reference(function, shapes, calls):
    model, reference = rb.compile(rb.trace(function), ["tvm-cpu"], shapes=shapes), rb.trace(function)
    reference = rb.compile(reference, ["reference"])
    for inputs in calls:
        for got, want in zip(model.run(inputs).values(), reference.run(inputs).values(), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
    assert len(list(model.plans)) == 1


def with_ties(length, dtype):
    rng = np.random.default_rng(length)
    x = rng.integers(-40, 40, (3, length)).astype(dtype)
    if x.dtype.kind == "f":
        x[0] = random(length)
        x[1, rng.integers(length, size=6)] = [np.nan, -np.nan, np.inf, -np.inf, -0.0, 0.0]
    return x


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint8", "int32", "int64"])
def test_sorting_is_stable_in_both_directions(dtype):
    def function(x):
        return xp.argsort(x), xp.argsort(x, descending=True), xp.sort(x, axis=0)

    assert_same_as_reference(function, {"x": (3, None)}, [{"x": with_ties(n, dtype)} for n in LENGTHS])


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("k", [2, 7, 300])
def test_the_first_of_equals_is_on_top(k, largest):
    calls = [{"x": with_ties(n, "float32")} for n in [k, *LENGTHS] if n >= k]
    assert_same_as_reference(lambda x: nn.top_k(x, k, largest=largest), {"x": (3, None)}, calls)


def test_true_elements_are_found_however_few_or_many():
    rng = np.random.default_rng(0)
    calls = [{"x": rng.random((n % 5 + 1, n)) < share} for n in LENGTHS for share in (0, 0.002, 0.5, 1)]
    assert_same_as_reference(lambda x: xp.nonzero(x), {"x": (None, None)}, calls)


@pytest.mark.parametrize("limit", [1, 20])
@pytest.mark.parametrize("inclusive", [False, True])
def test_suppression_keeps_the_same_boxes(limit, inclusive):
    def function(boxes, scores):
        options = {"iou_threshold": 0.25, "score_threshold": 0.5, "inclusive": inclusive}
        return tuple(nn.non_max_suppression(boxes, scores, limit, **options))

    # On a coarse grid, scores tie, overlaps hit the threshold, and some boxes are empty or upside down.
    rng = np.random.default_rng(0)
    calls = [
        {"boxes": np.float32(rng.integers(0, 12, (n, 4))), "scores": np.float32(rng.integers(0, 9, (3, n))) / 8}
        for n in LENGTHS
    ]
    assert_same_as_reference(function, {"boxes": ("n", 4), "scores": (3, "n")}, calls)
