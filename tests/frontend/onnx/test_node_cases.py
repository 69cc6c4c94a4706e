"""ONNX's own node cases. Each either passes or is refused with UnsupportedError, and few may be refused."""

import random
import warnings
from functools import cache

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import rabbet as rb
from rabbet import onnx_backend

CHUNKS = 8
FEWEST_PASSES = {"reference": 2140, "xla": 2130}


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        everything = load_model_tests(kind="node")
    # These expect the very numbers that NumPy's generator drew.
    return sorted((case for case in everything if "bernoulli" not in case.name), key=lambda case: case.name)


def assert_same(got, want, case):
    if want is None or isinstance(want, list):
        assert type(got) is type(want)
        for pair in zip(got or (), want or (), strict=True):
            assert_same(*pair, case)
        return
    want = onnx.numpy_helper.to_array(want) if isinstance(want, onnx.TensorProto) else np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want)
    else:
        # As in ONNX's own runner, bfloat16 is allowed two units in its last place.
        rtol = max(case.rtol, 2**-6) if want.dtype == ml_dtypes.bfloat16 else case.rtol
        np.testing.assert_allclose(
            *(x if x.dtype.kind == "c" else x.astype(float) for x in (got, want)), rtol, case.atol
        )


def refused(chosen, backends):
    """The names of the cases that are refused. The others must pass."""
    names, wrong = [], {}
    for case in chosen:
        try:
            model = onnx_backend.prepare(case.model, backends=backends)
            for inputs, outputs in case.data_sets:
                assert_same(list(model.run(inputs)), list(outputs), case)
        except rb.UnsupportedError:
            names.append(case.name)
        except Exception as error:
            wrong[case.name] = error
    assert not wrong
    return names


@pytest.mark.parametrize("chunk", range(CHUNKS))
@pytest.mark.parametrize("backend", FEWEST_PASSES)
def test_on_one_backend(backend, chunk):
    chosen = cases()[chunk::CHUNKS]
    names = refused(chosen, [backend])
    print(f"{len(chosen) - len(names)} pass; refused:", *names)
    assert len(chosen) - len(names) >= FEWEST_PASSES[backend] / CHUNKS


@pytest.mark.parametrize("seed", range(2))
def test_a_sample_on_the_default_backends(seed):
    chosen = random.Random(seed).sample(cases(), 40)
    assert refused(chosen, None) == refused(chosen, ["reference"])
