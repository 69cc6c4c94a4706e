"""Long causal masks, in each way that exporters write them, run in the plan and are never data."""

import tracemalloc

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn
from rabbet.graph import TensorType, dtypes
from rabbet.lowering.rewrites import optimize
from tests.support import CPU_BACKENDS, program_of, random
from tests.support.onnx_models import MICROSOFT, assert_agrees, parse

LONG, JUST_UNFOLDED = 16_500, 2_100

START = """
    n = Shape <start = 1, end = 2> (x)  length = Squeeze (n)  square = Concat <axis = 0> (n, n)
    places = Range (zero, length, one)  column = Unsqueeze (places, second)
"""
ATTEND = """
    keys = Transpose <perm = [0, 2, 1]> (x)  s = MatMul (x, keys)  b = Add (s, mask)  p = Softmax (b)  y = MatMul (p, x)
"""
MASKS = {
    "Trilu of ConstantOfShape": "full = ConstantOfShape <value = float[1] {-1e30}> (square)  mask = Trilu (full, one)",
    "Trilu of scaled ones": """
        ones = ConstantOfShape <value = int64[1] {1}> (square)  real = Cast <to = 1> (ones)  full = Mul (real, least)
        batched = Unsqueeze (full, first)  mask = Trilu (batched, one)""",
    "Trilu of bools": """
        ones = Expand (yes, square)  seen = Trilu <upper = 0> (ones)  hidden = Not (seen)
        mask = Where (hidden, least, nothing)""",
    "ranges and Where": """
        full = Expand (least, square)  next = Add (column, one)  seen = Less (places, next)
        flat = Where (seen, nothing, full)  size = Concat <axis = 0> (second, square)  mask = Expand (flat, size)""",
    "expanded ranges": """
        across = Expand (places, square)  down = Expand (column, square)  batched = Unsqueeze (down, first)
        hidden = Greater (across, batched)  real = Cast <to = 1> (hidden)  mask = Mul (real, least)""",
    "a sliding window": """
        distance = Sub (column, places)  early = GreaterOrEqual (distance, zero)  near = Less (distance, window)
        seen = And (early, near)  mask = Where (seen, nothing, least)""",
    "a stored range": """
        row = Slice (stored, first, n)  down = Unsqueeze (row, second)  seen = LessOrEqual (row, down)
        mask = Where (seen, nothing, least)""",
    "an assignment to a slice": """
        full = Expand (least, square)  upper = Trilu (full, one)  across = Expand (places, square)
        down = Expand (column, square)  rows = Unsqueeze (down, third)  columns = Unsqueeze (across, third)
        grid = Concat <axis = -1> (rows, columns)  mask = ScatterND (upper, grid, upper)""",
    "EyeLike": "full = Expand (least, square)  eye = EyeLike <k = 1> (full)  mask = Mul (eye, full)",
}
SPELLINGS = {
    **{name: f"{START} {mask} {ATTEND}" for name, mask in MASKS.items()},
    "is_causal": "y = Attention <is_causal = 1, q_num_heads = 1, kv_num_heads = 1> (x, x, x)",
    "MultiHeadAttention": f"y = {MICROSOFT}.MultiHeadAttention <num_heads = 1, unidirectional = 1> (x, x, x)",
    "fused Attention": f"y = {MICROSOFT}.Attention <num_heads = 1, unidirectional = 1> (x, w, shift)",
    "GroupQueryAttention": f"""
        {START} total = Cast <to = 6> (length)  before = Sub (n, second)  last = Cast <to = 6> (before)
        y, k, v = {MICROSOFT}.GroupQueryAttention <num_heads = 1, kv_num_heads = 1> (x, x, x, "", "", last, total)""",
}


def model(name):
    numbers = {"zero": 0, "one": 1, "window": 100, "first": [0], "second": [1], "third": [2], "yes": True}
    reals = {"least": np.float32(-1e30), "nothing": np.float32(0), "w": random(8, 24) / 4, "shift": random(24)}
    return parse(
        f"g (float[1, length, 8] x) => (y) {{ {SPELLINGS[name]} }}",
        opset=23,
        stored=np.arange(LONG),
        **numbers,
        **reals,
    )


def assert_holds_no_mask(network):
    tracemalloc.start()
    try:
        graph = optimize(program_of(network, x=TensorType((1, LONG, 8), dtypes.float32)).graph)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(x.size for x in graph.constants) <= 8 * LONG
    assert peak < LONG**2 // 10


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_long_mask_is_not_data(name):
    assert_holds_no_mask(rb.load(model(name)))


def test_nor_is_it_after_saving(tmp_path):
    rb.load(model("expanded ranges")).save(tmp_path / "model.rabbet", {"x": (1, LONG, 8)})
    assert_holds_no_mask(rb.load(tmp_path / "model.rabbet"))


def test_nor_is_that_of_a_traced_attention():
    assert_holds_no_mask(rb.trace(lambda x: nn.attention(*[x[:, :, None]] * 3, causal=True)))


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_mask_that_runs_in_the_plan_is_right(name, backend):
    backends = [backend, "reference"] if name == "GroupQueryAttention" else [backend]
    assert_agrees(model(name), {"x": random(1, JUST_UNFOLDED, 8)}, backends=backends)


def test_a_network_that_is_called_on_arrays_computes_its_mask_at_once():
    x = random(1, JUST_UNFOLDED, 8)
    np.testing.assert_allclose(np.asarray(rb.load(model("is_causal"))(x))[0, 0], x[0, 0], rtol=1e-6)


def test_a_short_mask_is_folded():
    graph = program_of(rb.load(model("ranges and Where")), x=TensorType((1, 512, 8), dtypes.float32)).graph
    assert (1, 512, 512) in [x.shape for x in graph.constants]


def test_a_mask_past_the_limit_on_tensors_is_refused():
    with pytest.raises(rb.UnsupportedError, match="at most 4,294,967,296 elements"):
        program_of(rb.load(model("is_causal")), x=TensorType((1, 70_000, 8), dtypes.float32))
