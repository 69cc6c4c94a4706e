"""Every function against array-api-strict: eagerly, and compiled with run-time inputs."""

import inspect
import itertools
from dataclasses import dataclass

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays, from_dtype

import rabbet as rb
from rabbet import xp
from tests.frontend.xp import cases

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, np.inf, -np.inf, np.nan]
QUARTERS = st.integers(-16, 16).map(lambda n: n / 4)


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def small(dtype):
    """Numbers whose sums are exact, so that the order of summing does not matter."""
    if dtype.kind == "c":
        # Off the axes, where the branch cuts and the poles are.
        return st.builds(lambda real, imaginary: complex(real + 0.125, imaginary + 0.125), QUARTERS, QUARTERS)
    return QUARTERS if dtype.kind == "f" else from_dtype(dtype)


def small_or_special(dtype):
    return small(dtype) | st.sampled_from(SPECIAL) if dtype.kind == "f" else small(dtype)


def anything(dtype):
    return small_or_special(dtype) | from_dtype(dtype, allow_subnormal=False) if dtype.kind == "f" else small(dtype)


@dataclass(frozen=True)
class Table:
    cases: dict
    elements: object
    cancels: bool = False
    """Whether a result may be the small difference of large numbers."""
    share: float = 0.75
    """How many of its layers a backend must run itself. TVM leaves sorts, scatters and running totals to others."""


TABLES = {
    "elementwise": Table(cases.ELEMENTWISE, anything),
    "moving": Table(cases.MOVING | cases.CREATING, small_or_special),
    "reducing": Table(cases.REDUCING, small_or_special),
    "sized by data": Table(cases.SIZED_BY_DATA, small_or_special, share=0.5),
    "decomposing": Table(cases.DECOMPOSING, small, cancels=True),
}


def results(namespace, chosen, x, y):
    named = {}
    for name, case in chosen.items():
        result = case(namespace, x, y)
        parts = result if isinstance(result, tuple | list) else [result]
        named |= {f"{name} {position}": part for position, part in enumerate(parts)}
    return named


def defined_for(table, dtype, rows):
    """The cases that the standard defines for this dtype and size."""

    def is_defined(case):
        ones = strict.asarray(np.ones((rows, 4), dtype))
        try:
            case(strict, ones, ones)
        except (TypeError, ValueError):
            return False
        return True

    return {name: case for name, case in table.cases.items() if is_defined(case)}


def compare(run, table, chosen, dtype, rows, examples):
    matrices = arrays(dtype, (rows, 4), elements=table.elements(np.dtype(dtype)), fill=st.nothing())

    @seeded(examples)
    @given(matrices, matrices)
    def agree(x, y):
        got, expected = run(x, y), results(strict, chosen, strict.asarray(x), strict.asarray(y))
        assert list(got) == list(expected)
        for name in expected:
            have, want = np.asarray(got[name]), np.from_dlpack(expected[name])
            assert (have.shape, have.dtype) == (want.shape, want.dtype), name
            if want.dtype.kind in "biu":
                np.testing.assert_array_equal(have, want, err_msg=f"{name} of {x} and {y}")
            else:
                limits = np.finfo(np.result_type(dtype) if x.dtype.kind in "fc" else want.dtype)
                scale = np.abs(want).max(initial=1) if table.cancels or x.dtype.kind == "c" else 0
                tolerances = {"rtol": 64 * limits.eps, "atol": 64 * limits.eps * scale + limits.smallest_normal}
                np.testing.assert_allclose(have, want, **tolerances, err_msg=f"{name} of {x} and {y}")

    agree()


DTYPES = ["bool", "int8", "uint8", "int32", "int64", "uint64", "float32", "float64", "complex64", "complex128"]


def pairs(tables, dtypes):
    return [pair for pair in itertools.product(tables, dtypes) if pair[0] != "decomposing" or pair[1][0] in "fc"]


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize(("name", "dtype"), pairs(TABLES, DTYPES))
def test_eager_results_match(name, dtype, rows):
    chosen = defined_for(TABLES[name], dtype, rows)
    assert chosen

    def run(x, y):
        return results(xp, chosen, xp.asarray(x), xp.asarray(y))

    compare(run, TABLES[name], chosen, dtype, rows, examples=8)


GRAPHS = ["elementwise", "moving", "reducing"]
COMPILED = [
    *[("xla", *pair) for pair in pairs(GRAPHS, ["bool", "int32", "float32", "complex64"])],
    *[("xla", *pair) for pair in pairs(["elementwise"], ["uint8", "int64", "float64"])],
    *[("xla", *pair) for pair in pairs(["decomposing"], ["float32", "complex128"])],
    *[("tvm-cpu", *pair) for pair in pairs(GRAPHS, ["float32"])],
    *[("tvm-cpu", *pair) for pair in pairs(["elementwise"], ["bool", "uint8", "int64", "float64"])],
    ("tvm-cpu", "reducing", "int32"),
    *[(backend, "sized by data", "float32") for backend in ("xla", "tvm-cpu")],
]


@pytest.mark.parametrize(("backend", "name", "dtype"), COMPILED)
def test_compiled_results_match(backend, name, dtype):
    # All of a table's cases are the outputs of one network, as compiling each by itself would take minutes.
    table = TABLES[name]
    for rows, examples in (3, 2 if name == "sized by data" else 20), (0, 1):
        chosen = defined_for(table, dtype, rows)
        network = rb.trace(lambda x, y, chosen=chosen: results(xp, chosen, x, y))
        model = rb.compile(network, backends=[backend] if backend == "xla" else [backend, "reference"])
        compare(model, table, chosen, dtype, rows, examples)
        if rows:
            ones = np.ones((rows, 4), dtype)
            placed = [layer["backend"] for layer in model.explain({"x": ones, "y": ones}).to_dict()["layers"]]
            assert placed.count(backend) >= table.share * len(placed)


def standard_functions():
    for prefix, theirs, ours in ("", strict, xp), ("linalg.", strict.linalg, xp.linalg), ("fft.", strict.fft, xp.fft):
        for name in theirs.__all__:
            if inspect.isfunction(getattr(theirs, name)) and "strict" not in name:
                yield prefix + name, getattr(ours, name)


def test_every_function_has_a_case():
    covered = {name for table in TABLES.values() for name in table.cases} | cases.WITHOUT_ELEMENTS
    assert [name for name, _ in standard_functions() if not {name, name.removeprefix("linalg.")} & covered] == []


def test_every_function_has_a_docstring_and_a_typed_signature():
    for name, function in standard_functions():
        signature = inspect.signature(function)
        assert function.__doc__, name
        assert signature.return_annotation is not signature.empty, name
