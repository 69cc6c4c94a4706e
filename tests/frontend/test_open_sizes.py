"""The operators' own cases with every axis open: one plan must be right for other sizes, and mostly be enough."""

import numpy as np
import onnx
import pytest

import rabbet as rb
from rabbet import xp
from rabbet.backends.testing import PRODUCTS, STRUCTURAL
from rabbet.frontend.network import Built
from rabbet.frontend.onnx import from_proto
from tests.frontend.onnx import test_node_cases
from tests.frontend.tflite import cases as tflite_cases
from tests.frontend.xp import cases as xp_cases
from tests.support import random
from tests.support.open_sizes import eager, of_any_shape, opened
from tests.support.tflite import Subgraph, load, serialize

LARGEST = 20_000


def of_function(function, *arrays):
    def recipe(inputs, _):
        results = function(*inputs.values())
        return Built({f"y{i}": y for i, y in enumerate(results if isinstance(results, tuple | list) else [results])})

    feeds = {f"x{i}": x for i, x in enumerate(arrays)}
    return rb.Network.from_recipe(recipe, [rb.Spec(name, None, x.dtype) for name, x in feeds.items()], []), feeds


def array_functions(_):
    x, y = (np.round(random(6, 4, seed=seed) * 2) for seed in (0, 1))
    for table in (xp_cases.MOVING, xp_cases.REDUCING, xp_cases.CREATING, xp_cases.SIZED_BY_DATA):
        for name, function in table.items():
            yield name, *of_function(lambda x, y, function=function: function(xp, x, y), x, y)


def layers(_):
    for case in (*STRUCTURAL, *PRODUCTS):
        # The judge rounds halves after each layer, and a model does not.
        if not any(x.dtype in (xp.float16, xp.bfloat16) for x in case.inputs):
            yield case.name, *of_function(case.function, *case.inputs)


def tflite_operators(folder):
    for name, layer in {x.op: x for family in tflite_cases.FAMILIES for x in family(tflite_cases.Draw(0))}.items():
        graph = Subgraph([layer])
        network = load(folder, serialize(graph))
        yield name, network, {spec.name: x.data for spec, x in zip(network.inputs, graph.inputs, strict=True)}


def onnx_operators(_):
    single = (case for case in reversed(test_node_cases.cases()) if len(case.model.graph.node) == 1)
    for name, case in {case.model.graph.node[0].op_type: case for case in single}.items():
        arrays = [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in case.data_sets[0][0]]
        if not all(x.type.HasField("tensor_type") for x in case.model.graph.input):
            continue
        try:
            network = from_proto(case.model)
        except rb.UnsupportedError:
            continue
        yield name, network, {spec.name: np.asarray(x) for spec, x in zip(network.inputs, arrays, strict=True)}


def resized(feeds, old, new):
    """Every axis of one extent gets another, but for those of short lists of integers, which hold sizes and axes."""
    return {
        name: x
        if x.dtype == np.int64 and x.ndim < 2
        else x[np.ix_(*(np.arange(new if n == old else n) % max(n, 1) for n in x.shape))][...]
        for name, x in feeds.items()
    }


def plans_for_other_sizes(name, network, feeds):
    """How many it takes, other than for an extent of 1 or 0."""
    model, judge = opened(of_any_shape(network)), eager(network)
    extents = sorted({n for x in feeds.values() for n in x.shape if n > 1})[:3]

    def check(calls):
        for call in calls:
            try:
                wanted = judge(call)
            except rb.Error:
                continue
            model.reset()
            for got, want in zip(model.run(call).values(), wanted, strict=True):
                assert (got.shape, got.dtype) == (want.shape, want.dtype), name
                if want.dtype.kind in "fc":
                    np.testing.assert_allclose(got, want, 1e-3, 1e-4, err_msg=name)
                else:
                    assert got.tobytes() == want.tobytes(), name

    check([feeds, *(resized(feeds, n, 2 * n + 12) for n in extents)])
    plans = len(list(model.plans))
    check(resized(feeds, extents[0], n) for n in (1, 0) if extents)
    return plans


@pytest.mark.parametrize("source", [array_functions, layers, tflite_operators, onnx_operators])
def test_operators_are_right_at_sizes_that_their_plan_was_not_made_for(source, tmp_path):
    cases = [case for case in source(tmp_path) if 0 < sum(x.size for x in case[2].values()) < LARGEST]
    several = [case[0] for case in cases if plans_for_other_sizes(*case) > 1]
    assert len(cases) > 40
    assert len(several) < len(cases) / 10, several
