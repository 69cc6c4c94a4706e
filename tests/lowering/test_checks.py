"""An index out of range is an error on every backend: never a clamp, and never a read outside the tensor."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.graph import Role
from rabbet.lowering.plan import Loop
from tests.support import BACKENDS, need_backend

TABLE = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_negative_indices_count_from_the_end_and_others_are_checked(backend):
    need_backend(backend)
    model = rb.compile(rb.trace(lambda x, i: nn.gather_nd(x, i)), backends=[backend])
    assert model(TABLE, np.array([[-1, -1], [0, -2]])).tolist() == [11, 2]
    for index in (3, -4, 2**62, -(2**63)):
        with pytest.raises(rb.InputError, match="out of range for an axis of size 3"):
            model(TABLE, np.array([[index, 0], [0, 0]]))


@pytest.mark.parametrize("backend", ["reference", "xla"])
def test_an_index_inside_a_loop_is_checked_and_ends_the_loop(backend):
    def chase(start):
        return nn.while_loop(lambda i: i != 0, lambda i: xp.asarray([0, 0, 1, 7])[i], start)

    model = rb.compile(rb.trace(chase), backends=[backend])
    assert model(np.int64(2)) == 0
    with pytest.raises(rb.InputError, match="out of range"):
        model(np.int64(3))


@pytest.mark.parametrize("backend", ["reference", "xla"])
def test_only_the_branch_that_is_taken_is_checked(backend):
    model = rb.compile(rb.trace(lambda x, i: nn.cond(i < 5, lambda: x[i], lambda: x[0])), backends=[backend])
    assert model(TABLE, np.int64(9)).tolist() == [0, 1, 2, 3]
    with pytest.raises(rb.InputError, match="out of range"):
        model(TABLE, np.int64(4))


def test_nothing_can_be_taken_from_an_empty_axis():
    with pytest.raises(rb.InputError, match="axis of size 0"):
        rb.compile(rb.trace(lambda x, i: x[i]))(np.zeros((0, 2), np.float32), np.array([0]))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shapes", [{}, {"x": ("time", 3)}], ids=["fixed", "open"])
def test_a_scan_is_counted_and_needs_no_checks(shapes, reverse):
    network = rb.trace(lambda x: nn.scan(lambda total, row: (total + row,) * 2, x[0] * 0, x, reverse=reverse)[1])
    model, x = rb.compile(network, ["tvm-cpu"], shapes=shapes), np.ones((5, 3), np.float32)
    np.testing.assert_array_equal(model(x)[:: -1 if reverse else 1, 0], [1, 2, 3, 4, 5])
    (plan,) = model.plans
    assert [port.role for port in plan.exits] == [Role.OUTPUT]
    assert [str(step.passes) for step in plan.steps if isinstance(step, Loop)] == ["time" if shapes else "5"]
