"""What many tests share."""

from pathlib import Path

import numpy as np
import pytest

import rabbet as rb
from rabbet.backends.testing.case import sample
from rabbet.frontend.specializing import Request, specialize
from rabbet.graph import TensorType

ROOT = Path(__file__).parents[2]
SHARED_MODELS = ROOT.parent / "shared" / "models"

CPU_BACKENDS = ["reference", "xla", "tvm-cpu"]
BACKENDS = [
    *CPU_BACKENDS,
    pytest.param("tvm-opencl", marks=pytest.mark.gpu(needed=False)),
    *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "tvm-cuda")),
]

random = sample


def relative_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), np.finfo(np.float64).tiny)


def need_backend(name):
    """Skip the test, with the reason, if a backend cannot be used here."""
    try:
        rb.compile(rb.trace(lambda x: x), backends=[name])
    except rb.BackendUnavailableError as error:
        pytest.skip(str(error))


def shared_model(name):
    """The file of one of the published models that lie beside the checkout."""
    if not SHARED_MODELS.is_dir():
        pytest.skip("needs the published models in ../shared/models")
    (path,) = (SHARED_MODELS / name).glob("model.*")
    return path


def shared_samples(name):
    """A shared model's samples: each a list of inputs, and a list of expected outputs or None."""

    def arrays(path):
        with np.load(path) as archive:
            return [archive[key] for key in sorted(archive, key=lambda key: (len(key), key))]

    for path in sorted(shared_model(name).parent.glob("input_*.npz")):
        expected = path.with_name(path.name.replace("input", "expected"))
        yield arrays(path), arrays(expected) if expected.exists() else None


def program_of(network, keep=(), **inputs):
    """A network's program for inputs of fixed types, each given by an array or a type."""
    types = {name: TensorType(x.shape, x.dtype) for name, x in inputs.items()}
    return specialize(network, Request(types, keep=keep))
