"""State that is updated where it lies, and state that several signatures share."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn
from rabbet.graph import Role
from rabbet.lowering.plan import Copy, flattened
from tests.support import BACKENDS, need_backend
from tests.support.tflite import put_and_get

ROWS, WIDTH = 2000, 64


def table():
    """Adds `x` to some rows, and gives one row of the result."""
    network = rb.Network()
    rows, x = network.input("rows", (2, 1), "int64"), network.input("x", (2, WIDTH))
    updated = nn.scatter_nd(network.state("table", np.zeros((ROWS, WIDTH), "float32")), rows, x, "add")
    network.update("table", updated)
    network.output("y", updated[network.input("shown", (), "int64")])
    return network


def call(first, second, shown):
    return {"rows": [[first], [second]], "x": np.ones((2, WIDTH), "float32"), "shown": shown}


def test_a_few_rows_are_updated_without_a_copy_of_the_rest():
    (plan,) = rb.compile(table(), ["tvm-cpu"]).plans
    before, after = (x.tensor for x in (*plan.entries, *plan.exits) if x.role is Role.STATE)
    assert before.buffer == after.buffer
    assert not [x.name for x in flattened(plan.steps) if isinstance(x, Copy) and x.target.type.shape[:1] == (ROWS,)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_call_that_fails_after_its_update_leaves_the_state_as_it_was(backend):
    need_backend(backend)
    context = rb.compile(table(), [backend, "reference"]).context()
    assert [context.run(call(5, other, 5))["y"][0] for other in (5, 6)] == [2, 3]
    kept = context.state
    for wrong in (call(5, 5, ROWS), call(5, ROWS, 0)):
        with pytest.raises(rb.InputError):
            context.run(wrong)
        np.testing.assert_array_equal(context.state["table"], kept["table"])
    assert context.run(call(5, 0, 5))["y"][0] == 4
    assert kept["table"].sum() == 4 * WIDTH


def test_neither_the_tools_nor_other_contexts_disturb_it():
    model = rb.compile(table(), ["tvm-cpu"])
    model.run(inputs := call(1, 2, 1))
    assert rb.verify(model, inputs).ok
    model.profile(inputs, runs=2), model.debug(inputs, lambda layer, x: None)
    assert model.context().run(inputs)["y"][0] == 1
    assert model.run(inputs)["y"][0] == 2
    model.reset()
    assert model.run(inputs)["y"][0] == 1


@pytest.mark.parametrize("backend", ["reference", "tvm-cpu", "xla"])
def test_signatures_run_on_one_state(backend):
    model, x = rb.compile(rb.load(put_and_get(), signature="get"), [backend]), np.float32([7, 8, 9])
    assert model.run({"x": x}, signature="put")["old"].tolist() == [1, 2, 3]
    assert model.run({})["y"].tolist() == [7, 8, 9]
    assert model.submit({"x": -x}, signature="put").result()["old"].tolist() == [7, 8, 9]
    assert model.run({}, signature="get")["y"].tolist() == [-7, -8, -9]
    with model.context() as context:
        context.bind({"x": x * 2}, {"old": rb.empty((3,))}, signature="put").run()
        assert context.run({})["y"].tolist() == [14, 16, 18]
    with pytest.raises(rb.InputError, match="'get', 'put'"):
        model.run({}, signature="take")
