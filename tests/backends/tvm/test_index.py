import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rabbet.backends.tvm.index import Division, Index, Variable, flatten, lane, unflatten


def counter(extent):
    return Index.of(Variable(None, 0, extent - 1))


def evaluate(index, values):
    def atom(x):
        return divmod(evaluate(x.dividend, values), x.divisor)[x.remainder] if isinstance(x, Division) else values[x]

    return index.offset + sum(k * atom(x) for x, k in index.terms.items())


def test_a_reshape_and_its_inverse_cancel():
    i = counter(2 * 7 * 5)
    assert flatten(unflatten(i, (2, 7, 5)), (2, 7, 5)) == i


def test_a_vector_stays_contiguous_when_its_axis_is_split():
    head, element = unflatten(counter(24) * 16 + lane(16), (12, 32))
    assert not head.varies_by_lane
    assert element.as_ramp()[1:] == (1, 16)


def test_a_vector_that_straddles_rows_is_not_a_ramp():
    assert ((counter(9) * 16 + lane(16)) % 3).as_ramp() is None


@settings(derandomize=True, max_examples=300)
@given(
    st.lists(st.integers(-40, 40), min_size=3, max_size=3), st.integers(-99, 99), st.integers(1, 48), st.integers(1, 9)
)
def test_division_and_its_bounds_agree_with_pythons(factors, offset, divisor, second):
    variables = [Variable(None, low, high) for low, high in ((0, 3), (2, 9), (-1, 5))]
    grids = dict(zip(variables, np.meshgrid(*(np.arange(x.low, x.high + 1) for x in variables)), strict=True))
    index = sum((Index.of(x) * k for x, k in zip(variables, factors, strict=True)), Index(offset))
    for part, exact in zip(divmod(index, divisor), divmod(evaluate(index, grids), divisor), strict=True):
        for result, want in zip(divmod(part, second), divmod(exact, second), strict=True):
            assert np.all(evaluate(result, grids) == want)
            assert result.low <= np.min(want) and np.max(want) <= result.high
