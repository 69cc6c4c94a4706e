"""Loops, branches and sequences whose lengths and shapes are open, against ONNX Runtime."""

import numpy as np
import pytest

import rabbet as rb
from rabbet.frontend.onnx import from_proto
from rabbet.graph.program import Caution
from tests.support import random
from tests.support.onnx_models import judge, parse
from tests.support.open_sizes import assert_serves, eager, opened

ON_EACH = pytest.mark.parametrize("backend", ["reference", "tvm-cpu"])
NUMBERS = {"zero": 0, "axis": [0], "one": [1], "four": [4], "nought": np.float32(0), "bound": np.float32(1.5)}


def over_rows(body, results="y", carried="", start="", before="", after=""):
    """A loop with a pass for each row of `x`. The body gives `on` and the results, whose names end in 1 there."""
    names = ", ".join(f"{name}1" for name in results.split(", "))
    text = f"""g (float[N, 3] x) => ({"z" if after else results}) {{
        shape = Shape (x)  count = Gather (shape, zero)  yes = Constant <value = bool {{1}}> ()  {before}
        {results} = Loop (count, yes {start}) <body = b (int64 i, bool go {carried}) => (bool on, {names}) {{
            row = Gather (x, i)  place = Unsqueeze (i, axis)  {body}  {"" if "on =" in body else "on = Identity (go)"}
        }}>
        {after}
    }}"""
    return parse(text, **NUMBERS)


GROWS = {"carried": ", float[?, 3] s", "start": ", x"}
COLLECTS = {"carried": ", seq(float) s", "start": ", empty", "before": "empty = SequenceEmpty ()"}
STOPS = "peak = ReduceMax <keepdims = 0> (row)  on = Less (peak, bound)"
TOTAL = "y1 = ReduceSum <keepdims = 0> (part)"
LOOPS = {
    "filters": over_rows(f"keep = Greater (row, nought)  part = Compress (row, keep)  {TOTAL}"),
    "prefixes": over_rows(f"end = Add (place, one)  part = Slice (x, axis, end)  {TOTAL}"),
    "stops": over_rows(f"y1 = Neg (row)  {STOPS}"),
    "grows": over_rows("mean = ReduceMean (s, axis)  t = Add (mean, row)  y1 = Concat <axis = 0> (s, t)", **GROWS),
    "grows and stops": over_rows(f"y1 = Concat <axis = 0> (x, s)  {STOPS}", **GROWS),
    "stacks a list": over_rows(
        "t = Tanh (row)  u = SequenceInsert (s, t)  y1 = SequenceInsert (u, row)",
        **COLLECTS,
        after="z = ConcatFromSequence <axis = 1, new_axis = 1> (y)",
    ),
    "joins a list": over_rows(
        f"t = SequenceAt (rows, i)  y1 = SequenceInsert (s, t)  {STOPS}",
        **COLLECTS | {"before": "rows = SplitToSequence (x)  empty = SequenceEmpty ()"},
        after="z = ConcatFromSequence <axis = -1> (y)",
    ),
}


def rows(*counts):
    return [{"x": random(count, 3)} for count in counts]


@ON_EACH
@pytest.mark.parametrize("name", LOOPS)
def test_one_loop_serves_every_length(name, backend):
    assert_serves(opened(from_proto(LOOPS[name]), backend), judge(LOOPS[name]), rows(5, 1, 40, 7))


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_on_constants_is_computed_at_once(name):
    for feeds in rows(3, 35):
        np.testing.assert_allclose(eager(from_proto(LOOPS[name]))(feeds), judge(LOOPS[name])(feeds), atol=1e-5)


@ON_EACH
def test_a_window_that_is_cut_short_takes_a_more_cautious_plan(backend):
    model = over_rows(f"end = Add (place, four)  part = Slice (x, place, end)  {TOTAL}")
    ours = opened(from_proto(model), backend)
    assert_serves(ours, judge(model), rows(9, 2, 30), plans=2)
    assert [plan.caution for plan in ours.plans] == [Caution.NONE, Caution.CLAMPED]


def test_a_tensor_that_doubles_is_unrolled():
    model = over_rows("y1 = Concat <axis = 0> (s, s)", **GROWS)
    assert_serves(opened(from_proto(model)), judge(model), rows(3, 4, 3), plans=2)


def branching(condition, then, otherwise):
    text = f"""g (float[N, 3] x, bool flag) => (y) {{
        shape = Shape <end = 1> (x)  long = Greater (shape, four)
        y = If ({condition}) <then_branch = a () => (z) {{ {then} }}, else_branch = b () => (z) {{ {otherwise} }}>
    }}"""
    return parse(text, **NUMBERS, square=[6, 2], fifth=4)


def flagged(*calls):
    return [{"x": random(count, 3), "flag": np.array(flag)} for count, flag in calls]


@ON_EACH
def test_branches_of_different_lengths_share_a_plan(backend):
    model = branching("long", "z = Slice (x, axis, four)", "z = Concat <axis = 0> (x, x)")
    assert_serves(opened(from_proto(model), backend), judge(model), flagged(*((n, True) for n in (9, 1, 4, 5, 3))))


@pytest.mark.parametrize(
    ("model", "plans"),
    [
        (branching("long", "z = Gather (x, fifth)", "z = ReduceSum <keepdims = 0> (x, axis)"), 2),
        (branching("flag", "z = Reshape (x, square)", "z = Neg (x)"), 2),
    ],
    ids=["index", "reshape"],
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_branch_for_other_sizes_costs_one_more_plan(model, plans, order):
    calls = flagged((4, True), (4, False), *((n, False) for n in (9, 1, 2, 3, 7, 12)))[::order]
    assert_serves(opened(from_proto(model)), judge(model), calls, plans)


def test_a_branch_that_does_not_fit_fails_only_the_call_that_takes_it():
    model = opened(from_proto(branching("flag", "z = Reshape (x, square)", "z = Neg (x)")))
    fitting, untaken, taken = flagged((4, True), (5, False), (5, True))
    assert [model.run(feeds)["y"].shape for feeds in (fitting, untaken)] == [(6, 2), (5, 3)]
    with pytest.raises(rb.InputError, match="Reshape"):
        model.run(taken)
