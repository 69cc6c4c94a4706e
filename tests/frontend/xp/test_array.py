import copy
import gc
import pickle
import traceback
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import rabbet as rb
from rabbet import xp

DATA = np.arange(24.0).reshape(2, 3, 4)
ALL = slice(None)

ARRAY_INDICES = [
    [1, 0, -1],
    (ALL, [[0], [2]], [1, 3]),
    ([0, 1], ALL, [1, 2]),
    (0, ALL, [1, 2]),
    (ALL, 1, [1, 2]),
    (ALL, [0, 1], ..., [1, 2]),
    (slice(None, None, -1), None, [2, 0]),
    (..., np.array([3, 0], np.uint8)),
    DATA % 5 == 0,
    DATA[..., 0] > 6,
    (ALL, np.array([True, False, True]), slice(1, None, 2)),
    True,
    (0, False),
    [],
]


def check_index(key):
    np.testing.assert_array_equal(xp.asarray(DATA)[key], DATA[key], strict=True)
    for update in -DATA[key], -1.0:
        got, want = xp.asarray(DATA), DATA.copy()
        got[key] = want[key] = update
        np.testing.assert_array_equal(got, want, strict=True)


@settings(derandomize=True, database=None, deadline=None)
@given(st.data())
def test_slices_select_and_assign_as_in_numpy(data):
    check_index(data.draw(basic_indices(DATA.shape, allow_newaxis=True)))


@pytest.mark.parametrize("key", ARRAY_INDICES, ids=range(len(ARRAY_INDICES)))
def test_index_arrays_select_and_assign_as_in_numpy(key):
    check_index(key)


def test_assigning_changes_one_array_only():
    source = np.zeros(3)
    x = xp.asarray(source)
    relatives = [xp.reshape(x, (3,)), x[:], +x, xp.astype(x, x.dtype), copy.copy(x)]
    x[0] = 1
    x += 1
    source[2] = 9
    np.testing.assert_array_equal(x, [2, 1, 1])
    np.testing.assert_array_equal(relatives, np.zeros((5, 3)))


def test_elements_are_never_handed_out_writable():
    x = xp.asarray([1.0, 2.0])
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(x)[0] = 5
    np.array(x)[0] = 5
    np.from_dlpack(x)[0] = 5
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(x)), [1, 2])


def test_a_long_eager_computation_keeps_no_history():
    x = xp.ones(2000) + 1
    first = weakref.ref(x.value.data)
    for _ in range(3):
        x = xp.tanh(x) + 1
    gc.collect()
    assert first() is None


@pytest.mark.parametrize(
    ("dtype", "other", "expected"),
    [
        ("float32", 2.5, "float32"),
        ("bfloat16", 2.5, "bfloat16"),
        ("uint8", 2, "uint8"),
        ("uint8", 2.5, "float64"),
        ("float32", 1j, "complex64"),
        ("bool", 1, "int64"),
        ("int8", np.uint8(1), "int16"),
        ("bfloat16", np.float16(1), "float32"),
        ("float32", np.ones(2), "float64"),
    ],
)
def test_promotion(dtype, other, expected):
    x = xp.ones(2, dtype=dtype)
    assert (x + other).dtype == (other + x).dtype == xp.result_type(x, other) == expected
    assert isinstance(other + x, type(x))


def test_an_integer_beyond_the_dtype_compares_and_clips_by_its_value():
    x = xp.asarray([0, 255], dtype=xp.uint8)
    assert xp.all(x < 300) and xp.all(x > -1)
    np.testing.assert_array_equal(xp.clip(x, -5, 300), np.asarray(x), strict=True)


def test_a_half_precision_mean_accumulates_in_float32():
    assert float(xp.mean(xp.full(4096, 100, dtype=xp.float16))) == 100


def test_a_matrix_without_an_answer_gives_nan_and_spares_its_neighbours():
    stack = np.stack([np.eye(2) * 4, np.zeros((2, 2)), np.full((2, 2), np.inf)])

    def decompose(x):
        return xp.linalg.inv(x), xp.linalg.cholesky(x)

    for inverse, factor in decompose(stack), rb.compile(rb.trace(decompose), backends=["xla"])(stack):
        np.testing.assert_array_equal(inverse, [np.eye(2) / 4, *np.full((2, 2, 2), np.nan)])
        np.testing.assert_array_equal(factor, [np.eye(2) * 2, *np.full((2, 2, 2), np.nan)])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + np.ones(4, "float32"), r"add of float32\[2, 3\] and float32\[4\]"),
        (lambda x: x @ x, r"matmul of float32\[2, 3\] and float32\[2, 3\]"),
        (lambda x: x & x, r"bitwise_and of float32\[2, 3\] .* not defined for this dtype"),
        (lambda x: xp.sum(x, axis=2), r"axis 2 is out of range for float32\[2, 3\]"),
        (lambda x: xp.reshape(x, (4, -1)), r"float32\[2, 3\].* \(4, -1\)"),
        (lambda x: xp.concat([x, x.T]), r"float32\[2, 3\], float32\[3, 2\]"),
        (lambda x: x[2], r"index 2 is out of range for axis 0 of float32\[2, 3\]"),
        (lambda x: x[:, [0, 3]], r"index 3 is out of range for axis 1"),
        (lambda x: x[0, 0, 0], r"too many entries for float32\[2, 3\]"),
        (lambda x: x[x], r"does not hold integers"),
        (lambda x: xp.astype(x, xp.uint8) + 300, r"300 does not fit uint8"),
        (lambda x: x if x[0, 0] > 0 else -x, r"bool\[\] depends on the network's inputs.*nn\.cond"),
        (lambda x: np.asarray(x), r"cannot become a NumPy array"),
        (lambda x: xp.linalg.inv(x), r"float32\[2, 3\].*not square"),
    ],
)
def test_a_mistake_is_raised_at_its_line_with_the_types(mistake, message):
    with pytest.raises(rb.ModelError, match=message) as caught:
        rb.compile(rb.trace(mistake), backends=["reference"])(np.ones((2, 3), "float32"))
    assert mistake.__code__ in [frame.f_code for frame, _ in traceback.walk_tb(caught.tb)]


def test_the_namespace_imports_under_its_public_name():
    import rabbet.xp.fft
    from rabbet.xp import linalg
    from rabbet.xp.linalg import svd

    assert rabbet.xp is xp.ones(1).__array_namespace__() is xp
    assert (linalg, svd, rabbet.xp.fft) == (xp.linalg, xp.linalg.svd, xp.fft)
