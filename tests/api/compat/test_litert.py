"""One table of calls on LiteRT and on rabbet in its place; and then where the two differ by design."""

from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import interpreter as theirs

from rabbet.compat import litert as ours
from tests.api.compat.table import assert_same, check
from tests.support import random, shared_model
from tests.support.tflite import Layer, Subgraph, Tensor, fed, put_and_get, serialize, signature, stored, variable

X, HIDDEN, Y = 0, 3, 4
"""The indices of `dense`'s input, inner tensor and output."""
ROW, ROWS = random(1, 3), random(5, 3)


def dense(*, is_open=False):
    x = fed(ROW, fields={"shapeSignature": [-1, 3]} if is_open else {})
    product = Layer("FULLY_CONNECTED", [x, random(2, 3), random(2)], [Tensor(shape=(1, 2))], ("FullyConnected", {}))
    graph = Subgraph([product, Layer("TANH", product.outputs, [Tensor(shape=(1, 2))])])
    return serialize(graph, signatures=[signature("serve", 0, graph, ["x"], ["y"])])


def recurrent():
    operands = [fed(ROW), random(2, 3), random(2, 2), random(2), variable(1, 2)]
    return serialize(Subgraph([Layer("RNN", operands, [Tensor(shape=(1, 2))], ("RNN", {}))]))


def quantized():
    x = fed(np.int8([[1, 2, 3]]), scale=0.5, zero_point=3)
    weights = stored(np.int8([[1, 2, 3], [4, 5, 6]]), scale=np.float32([0.5, 0.25]), zero_point=np.int64([0, 0]))
    y = Tensor("int8", scale=0.25, zero_point=-1, shape=(1, 2))
    return serialize(Subgraph([Layer("FULLY_CONNECTED", [x, weights, None], [y], ("FullyConnected", {}))]))


DENSE, OPEN, RECURRENT = dense(), dense(is_open=True), recurrent()
SUM = serialize(Subgraph([Layer("ADD", [fed(ROW), ROW], [Tensor(shape=(1, 3))], ("Add", {}))]))
WHERE = serialize(Subgraph([Layer("WHERE", [fed(np.zeros(4, bool))], [Tensor("int64", shape=(1, 1))])]))


def fresh(lite, model=DENSE, **options):
    kernels = lite.OpResolverType.BUILTIN_REF
    return lite.Interpreter(model_content=model, experimental_op_resolver_type=kernels, **options)


def ready(lite, model=DENSE, **options):
    (found := fresh(lite, model, **options)).allocate_tensors()
    return found


def call(found, x):
    found.set_tensor(found.get_input_details()[0]["index"], x)
    found.invoke()
    return found.get_tensor(found.get_output_details()[0]["index"])


def details(found):
    return found.get_input_details(), found.get_output_details(), found.get_tensor_details()


def resized(lite, shape, model=DENSE, *, allocate=True, **options):
    found = ready(lite, model)
    found.resize_tensor_input(X, shape, **options)
    if allocate:
        found.allocate_tensors()
    return found


def batches(lite):
    found, results = fresh(lite), []
    for count in (5, 1, 2, 5):
        found.resize_tensor_input(X, [count, 3])
        found.allocate_tensors()
        results += [found.get_output_details(), call(found, ROWS[:count])]
    return results


def through_views(lite):
    found = ready(lite)
    x, y = found.tensor(X), found.tensor(Y)
    x()[0] = ROW[0]
    found.invoke()
    first = y().copy()
    x().fill(2)
    found.invoke()
    return first, y().copy(), found.get_tensor(X)


def with_a_view_held(lite):
    found = ready(lite)
    row = found.tensor(X)()[0]
    found.invoke()
    return row


def copies(lite):
    found, x = ready(lite), ROW.copy()
    found.set_tensor(X, x)
    x[...] = 0
    found.invoke()
    found.get_tensor(Y)[...] = 0
    first = found.get_tensor(Y)
    return first, call(found, -ROW)


def inner(lite, **options):
    found = ready(lite, **options)
    return [(call(found, x), found.get_tensor(HIDDEN)) for x in (ROW, -ROW)]


def with_state(lite):
    found = ready(lite, RECURRENT)
    results = [call(found, ROW), call(found, ROW), found.get_tensor(4)]
    found.allocate_tensors()
    results.append(call(found, ROW))
    found.reset_all_variables()
    results.append(call(found, ROW))
    found.set_tensor(4, np.float32([[1, -1]]))
    return results, call(found, ROW)


def runner(lite):
    found = fresh(lite)
    run = found.get_signature_runner()
    before = run.get_input_details(), run.get_output_details()
    return found.get_signature_list(), before, run(x=ROWS), run.get_output_details(), run(x=ROW), found.get_tensor(Y)


def shared_variables(lite):
    found = fresh(lite, put_and_get())
    put, get = found.get_signature_runner("put"), found.get_signature_runner("get")
    results = [get(), put(x=ROW[0]), get()]
    found.reset_all_variables()
    return results, get(), found.get_signature_list(), found.num_subgraphs(), put.get_input_details()


def from_a_path(lite):
    (path := Path("model.tflite")).write_bytes(DENSE)
    found = lite.Interpreter(path, num_threads=2)
    found.allocate_tensors()
    return call(found, ROW)


def computed_sizes(lite):
    found, masks = ready(lite, WHERE), ([1, 0, 1, 1], [1, 1, 1, 0], [0, 1, 0, 0], [1, 1, 1, 1])
    return [(call(found, np.bool_(x)), found.get_output_details()) for x in masks]


CALLS = {
    "resolvers": lambda lite: [(x.name, x.value) for x in lite.OpResolverType],
    "a path": from_a_path,
    "custom registerers": lambda lite: lite.InterpreterWithCustomOps(model_content=DENSE).get_input_details(),
    "refuses no model": lambda lite: lite.Interpreter(),
    "refuses two models": lambda lite: lite.Interpreter("model.tflite", DENSE),
    "refuses a missing file": lambda lite: lite.Interpreter("none.tflite"),
    "refuses damage": lambda lite: fresh(lite, DENSE[:100]),
    "refuses no threads": lambda lite: fresh(lite, num_threads=0),
    "refuses an operator": lambda lite: ready(lite, serialize(Subgraph([Layer("Odd", [fed(ROW)], [Tensor()], b"")]))),
    "details": lambda lite: (details(fresh(lite)), details(ready(lite, OPEN))),
    "details of scales": lambda lite: details(fresh(lite, quantized())),
    "details of operators": lambda lite: fresh(lite)._get_ops_details(),
    "refuses the details of no subgraph": lambda lite: fresh(lite).get_tensor_details(1),
    "a call": lambda lite: call(ready(lite), ROW),
    "a call on integers": lambda lite: call(ready(lite, quantized()), np.int8([[9, -7, 5]])),
    "copies": copies,
    "a constant": lambda lite: fresh(lite).get_tensor(1),
    "an inner tensor": inner,
    "a preserved tensor": lambda lite: inner(lite, experimental_preserve_all_tensors=True),
    "sizes that are computed": computed_sizes,
    "refuses to invoke early": lambda lite: fresh(lite).invoke(),
    "refuses to set early": lambda lite: fresh(lite).set_tensor(X, ROW),
    "refuses to get early": lambda lite: fresh(lite).get_tensor(Y),
    "refuses a dtype": lambda lite: call(ready(lite), ROW.astype("float64")),
    "refuses a list of doubles": lambda lite: call(ready(lite), ROW.tolist()),
    "refuses a rank": lambda lite: call(ready(lite), ROW[0]),
    "refuses an extent": lambda lite: call(ready(lite, OPEN), ROWS),
    "refuses an index": lambda lite: ready(lite).set_tensor(99, ROW),
    "refuses a negative index": lambda lite: ready(lite).get_tensor(-1),
    "a static batch": batches,
    "details after a resize": lambda lite: details(resized(lite, [5, 3])),
    "details before allocating": lambda lite: details(resized(lite, [5, 3], allocate=False)),
    "another rank": lambda lite: call(resized(lite, [1, 5, 3]), ROWS[None]),
    "a strict resize": lambda lite: call(resized(lite, np.array([5, 3]), OPEN, strict=True), ROWS),
    "a resize to the same shape": lambda lite: call(resized(lite, [1, 3], allocate=False), ROW),
    "refuses a strict resize": lambda lite: resized(lite, [5, 3], strict=True),
    "refuses a nested shape": lambda lite: resized(lite, [[5, 3]]),
    "refuses a shape that cannot be": lambda lite: resized(lite, [1, 4], SUM),
    "refuses to invoke after a resize": lambda lite: resized(lite, [5, 3], allocate=False).invoke(),
    "views": through_views,
    "refuses to invoke under a view": with_a_view_held,
    "variable tensors": with_state,
    "a runner": runner,
    "resource variables": shared_variables,
    "refuses an unknown signature": lambda lite: fresh(lite).get_signature_runner("other"),
    "refuses to guess a signature": lambda lite: fresh(lite, put_and_get()).get_signature_runner(),
    "refuses a runner's unknown input": lambda lite: fresh(lite).get_signature_runner()(z=ROW),
    "refuses a runner's dtype": lambda lite: fresh(lite).get_signature_runner()(x=ROW.astype("float64")),
    "refuses a missing delegate": lambda lite: lite.load_delegate("./none.so"),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # LiteRT's, for a delegate that fails.
@pytest.mark.parametrize("name", CALLS)
def test_a_call_does_the_same_on_both(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check(name, CALLS[name], ours, theirs)


@pytest.mark.parametrize("name", ["tiny_kws_int8", "mp_face_detect_sparse", "mww_vad_streaming", "ssd_mobilenet_v1_u8"])
def test_a_published_model_has_the_same_details(name):
    assert_same(*(details(lite.Interpreter(shared_model(name))) for lite in (ours, theirs)))


def test_one_plan_serves_every_other_batch():
    found = resized(ours, [2, 3])
    for count in range(2, 6):
        found.resize_tensor_input(X, [count, 3])
        found.allocate_tensors()
        call(found, ROWS[:count])
    assert len(list(found.rabbet_model.plans)) == 2


def test_an_inner_tensor_of_inputs_that_are_gone_is_refused():
    call(found := ready(ours), ROW)
    found.set_tensor(X, -ROW)
    with pytest.raises(ValueError, match="experimental_preserve_all_tensors"):
        found.get_tensor(HIDDEN)
