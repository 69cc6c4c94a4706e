"""float16 files get past 65,504 between their nodes, as they do in ONNX Runtime."""

import numpy as np
import pytest

import rabbet as rb
from rabbet.frontend.onnx import from_proto
from tests.support import CPU_BACKENDS, need_backend
from tests.support.onnx_models import parse

X = np.float16([[300, -300, 300, -300]])
ANYWHERE = {
    "rms norm": ("p = Pow (x, two) m = ReduceMean <axes = [-1]> (p) s = Sqrt (m) y = Div (x, s)", [1, -1, 1, -1]),
    "square": ("p = Mul (x, x) t = Transpose (p) r = Sqrt (t) y = Transpose (r)", [300] * 4),
    "softmax": ("d = Div (x, twenty) e = Exp (d) s = ReduceSum (e) y = Div (e, s)", [0.5, 0, 0.5, 0]),
    "a cast rounds": ("w = Cast <to = 1> (x) p = Mul (w, w) h = Cast <to = 10> (p) y = Sqrt (h)", [np.inf] * 4),
}
ON_THE_CPU = {
    "product": ("t = Transpose (x) p = MatMul (x, t) y = Div (p, twenty)", [18000]),
    "sum": ("a = Mul (x, many) s = Add (a, a) y = Div (s, twenty)", [6000, -6000, 6000, -6000]),
}


def check(nodes, want, backend, **options):
    need_backend(backend)
    numbers = {"two": np.float16(2), "twenty": np.float16(20), "many": np.float16(200)}
    network = from_proto(parse(f"g (float16[1, 4] x) => (float16[1, n] y) {{ {nodes} }}", opset=17, **numbers))
    got = rb.compile(network, [backend], **options)(X)
    assert got.dtype == np.float16 and got.tolist() == [want]


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("backend", [*CPU_BACKENDS, pytest.param("tvm-cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ANYWHERE)
def test_powers_and_sums_do_not_overflow(name, backend, optimize):
    check(*ANYWHERE[name], backend, optimize=optimize)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("name", ON_THE_CPU)
def test_nothing_does_on_the_cpu(name, backend):
    check(*ON_THE_CPU[name], backend)
