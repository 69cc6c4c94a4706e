"""Loops and branches as steps of a plan."""

from dataclasses import replace

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.lowering import plan_format
from rabbet.lowering.plan import Branch, Copy, Loop, flattened
from tests.support import random, relative_error

WIDTH = 16
INNER = random(WIDTH, WIDTH) / 4


def lstm(x):
    return nn.lstm(x, random(WIDTH, 4 * WIDTH) / 4, random(WIDTH, 4 * WIDTH) / 4, random(4 * WIDTH))[0]


def gru(x):
    return nn.gru(x, random(WIDTH, 3 * WIDTH) / 4, random(WIDTH, 3 * WIDTH) / 4, reverse=True)[0]


def halving(x):
    return nn.while_loop(lambda y: xp.sum(xp.abs(y)) > 1, lambda y: y @ INNER / 2, x)


def swapping(x):
    """Each carried array is made from the other's old contents."""
    (a, b), stacked = nn.scan(lambda carry, row: ((carry[1], carry[0] + row), carry[0]), (x[0], -x[0]), x)
    return a, b, stacked


def nested(x):
    def step(total, row):
        row = nn.cond(xp.sum(row) > 0, halving, lambda y: xp.tanh(y @ INNER), row)
        return total + row, row

    return nn.scan(step, xp.zeros_like(x[0]), x)


def counting(x):
    """A size is computed in every pass."""
    return nn.scan(lambda total, row: (total + xp.sum(xp.sort(row[row > 0])[:3]), total), xp.zeros(()), x)


def opened(function, backend="tvm-cpu"):
    return rb.compile(rb.trace(function), [backend], shapes={"x": ("length", "batch", WIDTH)}, threads=2)


@pytest.mark.parametrize("backend", ["tvm-cpu", "xla"])
@pytest.mark.parametrize("function", [lstm, gru, halving, swapping, nested, counting])
def test_a_loop_is_right_at_every_length(function, backend):
    model, reference = opened(function, backend), rb.compile(rb.trace(function), ["reference"])
    for shape in [(5, 2), (1, 1), (40, 3), (2, 7)]:
        inputs = {"x": random(*shape, WIDTH)}
        for got, want in zip(model.run(inputs).values(), reference.run(inputs).values(), strict=True):
            assert relative_error(got, want) < 1e-5
    assert backend == "xla" or len(list(model.plans)) == 1


@pytest.mark.parametrize("function", [lstm, gru, nested, counting])
def test_the_cpu_runs_loops_and_branches_without_python(function):
    model = opened(function)
    model(random(3, 2, WIDTH))
    (plan,) = model.plans
    loops = [step for step in plan.steps if isinstance(step, Loop)]
    assert loops and all(model.plans.compiler.backends["tvm-cpu"].runs_natively(step, plan) for step in loops)
    assert any(isinstance(step, Branch) for step in flattened(loops)) == (function is nested)


def test_a_pass_of_a_scan_writes_its_own_row_and_copies_no_others():
    model = opened(lstm)
    model(random(3, 2, WIDTH))
    (plan,) = model.plans
    inside = flattened(step for step in plan.steps if isinstance(step, Loop))
    assert not [x.name for x in inside if isinstance(x, Copy) and len(x.target.type.shape) == 3]


def test_the_tools_see_inside_a_loop():
    model, inputs = opened(lstm), {"x": random(6, 2, WIDTH)}
    assert any(line.split()[1:2] == ["loop"] for line in model.explain(inputs).details().splitlines())
    assert "(6 times)" in model.profile(inputs, runs=1).details()
    verdict = rb.verify(model, inputs)
    assert verdict.ok and verdict.kernels == len(model.explain(inputs).to_dict()["kernels"])


@pytest.mark.parametrize("function", [lstm, nested, counting])
def test_a_plan_is_the_same_after_it_was_json(function):
    model = opened(function)
    model(random(3, 2, WIDTH))
    (plan,) = model.plans
    text = plan_format.to_json(plan)
    again = replace(plan_format.from_json(text), code=plan.code)
    assert plan_format.to_json(again) == text
    assert [step.name for step in flattened(again.steps)] == [step.name for step in flattened(plan.steps)]


def test_a_loop_that_never_ends_is_stopped():
    model = rb.compile(rb.trace(lambda x: nn.while_loop(lambda y: y >= 0, lambda y: y * 2, x)), ["tvm-cpu"])
    with pytest.raises(rb.InputError, match="10,000,000"):
        model(np.float32(1))
    assert model(np.float32(-1)) == -1
