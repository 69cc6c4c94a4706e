"""One table of operator cases, on every backend by itself. What a backend refuses is listed, so no gap is hidden."""

import pytest

from rabbet.backends.testing import CASES
from tests.support import BACKENDS, need_backend

NO_TVM_SCHEDULE = {"division-float32", "complex", "sort", "cond", "while-loop", "scan"}
NO_GPU_SCHEDULE = NO_TVM_SCHEDULE | {
    case.name for case in CASES if case.name.startswith(("scatter", "cumulative", "top-k"))
}
MAY_REFUSE = {
    "reference": set(),
    "xla": set(),
    "tvm-cpu": NO_TVM_SCHEDULE,
    "tvm-cuda": NO_GPU_SCHEDULE,
    "tvm-opencl": NO_GPU_SCHEDULE,
    "cupy": {"cond", "while-loop", "scan"},
}


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_operator(backend, case):
    need_backend(backend)
    assert case.check(backend, threads=2) or case.name in MAY_REFUSE[backend]
