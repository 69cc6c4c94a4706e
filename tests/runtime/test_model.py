import gc
import weakref

import numpy as np
import pytest

import rabbet as rb
from rabbet import xp
from rabbet.backends.base import Status
from rabbet.backends.reference import Reference
from rabbet.frontend.network import Built
from rabbet.frontend.sizes import concrete
from rabbet.runtime.compiling import plan_cache as plans
from tests.runtime.doubles import Watched
from tests.support import random

KINDS = ["reference", "watched", "on-device"]


def accumulator():
    network = rb.Network()
    x, index = network.input("x", (3,)), network.input("index", (1,), "int64")
    total = network.state("total", np.zeros(3, "float32")) + x
    network.update("total", total)
    network.output("total", total)
    network.output("picked", xp.take(total, index))
    return network


ONES = {"x": np.ones(3, "float32"), "index": np.array([0])}


@pytest.mark.parametrize("backend", KINDS)
@pytest.mark.parametrize("memory", ["auto", "copy"])
def test_outputs_are_the_callers_even_where_no_kernel_makes_them(backend, memory):
    def function(x):
        y = x + 1
        return x, xp.reshape(x, (-1,)), y, y, np.arange(3), x[:0]

    model, x = rb.compile(rb.trace(function), [backend]), random(2, 3)
    first = list(model.run({"x": x}, memory=memory).values())
    model.run({"x": x * 0}, memory=memory)["output_4"][:] = 9
    for got, want in zip(first, [x, x.ravel(), x + 1, x + 1, [0, 1, 2], x[:0]], strict=True):
        np.testing.assert_array_equal(got, want)
        assert got.flags.writeable and not any(np.shares_memory(got, y) for y in [x, *first] if y is not got)
    assert model(x)[4].tolist() == [0, 1, 2]


def test_a_positional_call_gives_back_the_functions_structure():
    model = rb.compile(rb.trace(lambda a, b: {"sum": a + b, "rest": [a - b, (a * b,)]}), ["reference"])
    assert model(np.float32(3), b=np.float32(2)) == {"sum": 5, "rest": [1, (6,)]}


@pytest.mark.parametrize("backend", KINDS)
def test_each_context_has_its_own_state(backend):
    model = rb.compile(accumulator(), [backend])
    model.run(ONES)["total"][:] = 100
    with model.context() as context:
        assert context.run(ONES)["picked"] == 1
        assert model.run(ONES)["picked"] == 2
        saved = context.state
        assert context.bind(ONES).run()["picked"] == 2
        context.reset(saved)
        assert context.run(ONES)["picked"] == 2
    model.reset()
    assert model.run(ONES)["picked"] == 1


@pytest.mark.parametrize("backend", KINDS)
def test_a_failed_check_leaves_the_state_alone(backend):
    model = rb.compile(accumulator(), [backend])
    with pytest.raises(rb.InputError, match="index out of range"):
        model.run({**ONES, "index": np.array([3])})
    assert model.run(ONES)["picked"] == 1


@pytest.mark.parametrize("backend", KINDS)
def test_one_plan_serves_every_size_that_depends_on_values(backend):
    traces = []
    model = rb.compile(rb.trace(lambda x: (traces.append(1), xp.nonzero(x)[0])[1]), [backend])
    for x in ([1, 0, 1], [1, 1, 1], [0, 1, 1], [0, 0, 0], [1, 1, 1]):
        assert model(np.array(x)).tolist() == np.nonzero(x)[0].tolist()
    assert len(traces) == 1


def test_numbers_that_a_recipe_must_know_pick_their_plan():
    def recipe(inputs, state):
        return Built({"y": xp.reshape(inputs["x"] * 2, tuple(concrete(inputs["shape"]).tolist()))})

    network = rb.Network.from_recipe(recipe, [rb.Spec("x"), rb.Spec("shape")], [rb.Spec("y")])
    network.defaults["shape"] = np.array([3, 2])
    model = rb.compile(network, ["reference"])
    assert model(random(6)).shape == (3, 2)
    shape = np.array([2, 3])
    bound = model.context().bind({"x": random(6), "shape": shape})
    assert bound.run()["y"].shape == (2, 3)
    shape[:] = 6, 1
    assert bound.run()["y"].shape == (6, 1)
    assert len(list(model.plans)) == 3


def test_plans_are_bounded_and_share_their_weights(monkeypatch):
    monkeypatch.setattr(plans, "MOST_PLANS", 3)
    weights = random(64, 64)
    model = rb.compile(rb.trace(lambda x: x @ weights), ["watched"])
    for rows in range(2, 9):
        np.testing.assert_allclose(model(random(rows, 64)), random(rows, 64) @ weights, atol=1e-4)
    assert len(list(model.plans)) == 3
    assert model.memory["host"].weights == weights.nbytes


def test_warm_compiles_ahead(events, cache_folder):
    model = rb.compile(rb.trace(xp.sin), ["watched"])
    model.warm([{"x": (2, 3)}, {"x": random(5, dtype="float64")}])
    assert events["compile"] == 2
    model(random(2, 3)), model(random(5, dtype="float64"))
    assert events["compile"] == 2
    with pytest.raises(rb.InputError, match="no input 'y'"):
        model.warm({"y": (1,)})


def test_keep_adds_outputs():
    model = rb.compile(rb.trace(lambda x: xp.cos(xp.sin(x))), ["reference"], keep=["sin_1"])
    np.testing.assert_array_equal(model.run({"x": random(3)})["sin_1"], np.sin(random(3)))
    with pytest.raises(rb.InputError, match="keep names 'tan_1'"):
        rb.compile(accumulator(), ["reference"], keep=["tan_1"])


@pytest.mark.parametrize(
    ("inputs", "problem"),
    [
        ({"x": ONES["x"]}, "'index' is missing"),
        ({**ONES, "y": 1}, "no input 'y'"),
        ({**ONES, "x": np.ones(4, "float32")}, r"'x' has shape \(4,\)"),
        ({**ONES, "x": np.ones(3)}, "'x' has dtype float64"),
        ({**ONES, "index": [0.5]}, "'index' has dtype float64"),
        ({**ONES, "x": None}, "'x'"),
        ({**ONES, "x": [[1], [2, 3]]}, "'x' cannot be read"),
        (ONES["x"], "takes a dict"),
    ],
)
def test_wrong_inputs_are_named(inputs, problem):
    with pytest.raises(rb.InputError, match=problem):
        rb.compile(accumulator(), ["reference"]).run(inputs)


def test_lists_take_the_inputs_dtype():
    assert rb.compile(accumulator(), ["reference"])([1, 2, 3.5], [2])[1] == 3.5


@pytest.mark.parametrize(
    "option",
    [
        {"backends": []},
        {"backends": [1]},
        {"precision": "half"},
        {"threads": 0},
        {"threads": 1.5},
        {"device": -1},
        {"fusion": "no"},
        {"float32_layers": 3},
        {"allocators": {"host": 1}},
        {"allocators": {"gpu": bytearray}},
    ],
    ids=str,
)
def test_wrong_options_are_named(option):
    with pytest.raises(rb.InputError, match=next(iter(option))):
        rb.compile(accumulator(), **{"backends": ["reference"], **option})


def test_an_unknown_backend_is_named():
    with pytest.raises(rb.BackendUnavailableError, match=r"no backend 'tpu'.*reference"):
        rb.compile(accumulator(), ["tpu"])


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_memory_is_freed_without_a_collection(ending):
    weights = random(64, 64)
    model = rb.compile(rb.trace(lambda x: xp.sin(x @ weights)), ["watched"])
    context = model.context()
    bound = context.bind({"x": random(2, 64)})
    bound.run()
    arena = weakref.ref(context.workspace.arenas["host"][0].base)
    gc.disable()
    try:
        if ending == "close":
            model.close()
            assert model.memory["host"].weights == 0
            for use in (bound.run, model.context, lambda: model(random(2, 64)), lambda: model.submit({})):
                with pytest.raises(rb.Error, match="closed"):
                    use()
        else:
            del model, context, bound
        assert arena() is None
    finally:
        gc.enable()


class Broken(Watched):
    name = "broken"
    error = RuntimeError("out of registers")
    status = classmethod(lambda cls: Status(True, ""))

    def compile(self, region):
        if self.error is not None:
            raise self.error
        return super().compile(region)


def test_a_region_that_fails_to_compile_goes_to_the_next_default_backend(add_backends):
    add_backends(Broken, Reference, alone=True)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="'broken' was passed over.*out of registers"):
            model = rb.compile(accumulator())
    assert model.run(ONES)["picked"] == 1
    report = model.explain()
    assert "out of registers" in str(report)
    for layer in report.to_dict()["layers"]:
        assert layer["backend"] == "reference" and "out of registers" in layer["refused"]["broken"]


def test_a_region_that_fails_to_compile_is_an_error_where_backends_were_chosen(add_backends):
    add_backends(Broken)
    with pytest.raises(rb.Error, match=r"'broken'.*out of registers"):
        rb.compile(accumulator(), ["broken", "reference"])


def test_ctrl_c_in_a_compile_or_a_run_leaves_the_model_usable(add_backends, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    add_backends(Broken)
    monkeypatch.setattr(Broken, "error", KeyboardInterrupt())
    model = rb.compile(rb.trace(lambda x: x * 7), ["broken"])
    with pytest.raises(KeyboardInterrupt):
        model(1.0)
    monkeypatch.setattr(Broken, "error", None)
    assert model(1.0) == 7

    model = rb.compile(accumulator(), ["broken"])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Broken, "after_launch", interrupt)
        model.run(ONES)
    assert model.run(ONES)["picked"] == 1
