"""ONNX's node cases, with each attribute and each operand that may be a size made huge in turn."""

import copy
import resource
import traceback
from collections import defaultdict

import numpy as np
import onnx
import psutil
import pytest

import rabbet as rb
from rabbet.frontend.onnx import from_proto
from rabbet.frontend.specializing import Request, specialize
from rabbet.graph import TensorType
from tests.frontend.onnx.test_node_cases import cases

HUGE = 2**31 - 1
CASES_AN_OPERATOR = 12


def enlarged(case):
    """Models like a case's, each with its feeds."""
    feeds = dict(zip((x.name for x in case.model.graph.input), case.data_sets[0][0], strict=False))
    if not all(isinstance(x, np.ndarray | np.generic) for x in feeds.values()):
        return
    for number, attribute in enumerate(case.model.graph.node[0].attribute):
        if attribute.type in (attribute.INT, attribute.INTS) and attribute.name != "to":
            model = copy.deepcopy(case.model)
            changed = model.graph.node[0].attribute[number]
            changed.i, changed.ints[-1:] = HUGE, [HUGE] * bool(attribute.ints)
            yield model, feeds
    for name, x in feeds.items():
        if 0 < x.size <= 8 and x.dtype.name in ("int32", "int64", "float32"):
            model, x = copy.deepcopy(case.model), np.array(x)
            x.flat[-1] = HUGE
            model.graph.initializer.append(onnx.numpy_helper.from_array(x, name))
            yield model, {key: value for key, value in feeds.items() if key != name}


def build(model, feeds):
    """Build the graph, without running it."""
    types = {name: TensorType(x.shape, x.dtype) for name, x in feeds.items()}
    network = from_proto(model)

    specialize(network, Request(types, values=lambda name: np.asarray({**network.initial_state, **feeds}[name])))


@pytest.fixture
def _little_memory():
    before = resource.getrlimit(resource.RLIMIT_DATA)
    cases()
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**30, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


@pytest.mark.usefixtures("_little_memory")
def test_no_number_in_a_file_makes_building_run_out_of_memory():
    by_operator, greedy, tried = defaultdict(list), set(), 0
    for case in cases():
        if len(case.model.graph.node) == 1:
            by_operator[case.model.graph.node[0].op_type].append(case)
    for op, some in by_operator.items():
        for model, feeds in (x for case in some[:: -(-len(some) // CASES_AN_OPERATOR)] for x in enlarged(case)):
            tried += 1
            try:
                build(model, feeds)
            except rb.Error as error:
                if isinstance(cause := error.__cause__, MemoryError):
                    greedy.add((op, *(f"{x.name}:{x.lineno}" for x in traceback.extract_tb(cause.__traceback__)[-3:])))
    assert tried > 500
    assert sorted(greedy) == []
