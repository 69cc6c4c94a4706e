"""Kernels whose loops MetaSchedule chose."""

import json
import math
from itertools import islice, product
from types import SimpleNamespace

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn
from rabbet.backends.testing import CASES
from rabbet.backends.testing.case import Case, sample
from rabbet.backends.tvm.cpu.machine import host_machine
from rabbet.backends.tvm.cpu.schedules.table import write_kernel
from rabbet.backends.tvm.gpu.cuda import cuda_target
from rabbet.backends.tvm.gpu.schedules.table import write_function
from rabbet.backends.tvm.gpu.schedules.tilings import Problem
from rabbet.backends.tvm.search import Nest, space
from rabbet.lowering.sketches import Sketch
from rabbet.runtime.compiling.records import KernelRecord, Records, store
from rabbet.runtime.inspecting.stepper import Stepper
from rabbet.runtime.tuning import run
from tests.support import need_backend

BY_NAME = {case.name: case for case in CASES}
FLOAT_PRODUCTS = ["matmul-odd", "conv-stem", "conv-3x3-deep"]
NEST = Nest(1, 48, 4, 2, 1, 32, "cpu", 2, 14)


@pytest.fixture(autouse=True)
def _own_records(tmp_path, monkeypatch):
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path))


@pytest.fixture(autouse=True)
def _repeatable_search():
    # The cost model remembers earlier searches, and until it is trained it draws from NumPy's global generator.
    space._cost_model.cache_clear()
    np.random.seed(0)


def product_of(case, backend):
    """A compiled case's backend, and its kernel that can be tuned."""
    model = rb.compile(case.network(), [backend], threads=2)
    stepper = Stepper(model.context(), {spec.name: x for spec, x in zip(model.inputs, case.inputs, strict=True)})
    return model.plans.compiler.backends[backend], next(x for x in stepper.compiled.kernels if x.tuning_key)


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        *product(["tvm-cpu", "tvm-opencl"], [*FLOAT_PRODUCTS, "integer-conv-stem"]),
        *(pytest.param("tvm-cuda", name, marks=pytest.mark.gpu) for name in FLOAT_PRODUCTS),
    ],
)
def test_recorded_candidates_are_followed_and_are_right(backend, name):
    need_backend(backend)
    stack, usual = product_of(case := BY_NAME[name], backend)
    sketch = Sketch(usual.graph)
    if backend == "tvm-cpu":
        knobs = {"winograd_block": 0}
        nest = write_kernel(sketch, host_machine(), 2, knobs).nest
    else:
        knobs, nest = {}, Problem.of(sketch.anchor).nest(stack.target)
    found = list(islice(space.search(nest, 8, lambda: 1.0, seed=1), 2))
    assert len(found) == 2
    store(Records({usual.tuning_key: KernelRecord(knobs or None, 1.0)}))
    unsearched = product_of(case, backend)[1].code.source()
    for decisions in found:
        store(Records({usual.tuning_key: KernelRecord({**knobs, "search": decisions}, 1.0)}))
        assert product_of(case, backend)[1].code.source() != unsearched
        assert case.check(backend, threads=2)


@pytest.mark.parametrize("columns", [224, 480])
def test_every_tile_is_right_where_the_last_panel_overhangs(columns):
    w = sample(40, columns)
    case = Case("overhang", lambda x: nn.relu(x @ w), [sample(30, 40)])
    kernel = product_of(case, "tvm-cpu")[1]
    for tile in write_kernel(Sketch(kernel.graph), host_machine(), 2, {}).knobs["tile"]:
        store(Records({kernel.tuning_key: KernelRecord({"tile": tile}, 1.0)}))
        assert case.check("tvm-cpu", threads=2)


def test_a_searched_kernel_is_written_for_cuda_without_a_device():
    sketch = Sketch(product_of(BY_NAME["conv-stem"], "tvm-cpu")[1].graph)
    target = cuda_target(132)
    decisions = next(space.search(Problem.of(sketch.anchor).nest(target), 32, lambda: 1.0, seed=1))
    function = write_function(sketch, target, {"search": decisions})
    assert "__syncthreads" in function.text and 32 <= function.threads <= 256


@pytest.mark.parametrize(
    "spoil", [lambda x: x[:-1], lambda x: [7, *x[1:]], lambda x: [x[0], x[1], [5] * 4, *x[3:]], str]
)
def test_decisions_from_another_space_are_not_followed(spoil):
    decisions = json.loads(json.dumps(next(space.search(NEST, 32, lambda: 1.0, seed=1))))
    assert space.scheduled(NEST, decisions) is not None
    assert space.scheduled(NEST, spoil(decisions)) is None


def test_the_search_moves_towards_what_is_measured_to_be_fast():
    heights = []
    for decisions in space.search(NEST, 60, lambda: 1e-3 * math.exp(abs(heights[-1] - 6)), seed=1):
        heights.append(decisions[2][-1])
    assert np.mean(np.equal(heights[-20:], 6)) > 2 * np.mean(np.equal(heights[:15], 6))


@pytest.mark.parametrize(("level", "searches"), [("rapid", False), ("normal", True)])
def test_the_level_decides_whether_there_is_a_search(level, searches):
    backend, kernel = product_of(BY_NAME["matmul-odd"], "tvm-cpu")
    variants = backend.variants(kernel, SimpleNamespace(level=level, best={}, latest=1.0))
    assert any("search" in choice for choice, _ in variants) == searches


def test_without_xgboost_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(run, "find_spec", lambda name: None)
    with pytest.raises(rb.Error, match=r"rabbet\[tuning\]"):
        rb.tune(BY_NAME["matmul-odd"].network())
