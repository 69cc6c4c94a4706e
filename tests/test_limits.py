"""Past each stated limit, a quick refusal; and just below the limits on depth, no recursion."""

import os

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn
from rabbet.frontend.onnx.parsing import MOST_DEPTH, MOST_NESTED_LOOPS
from rabbet.graph import limits
from tests.runtime import processes
from tests.support.onnx_models import compiled, parse
from tests.support.tflite import Layer, Subgraph, Tensor, fed, serialize

ONE = np.float32(1)


def graph(nodes, **weights):
    return parse(f"g (float x) => (y) {{ {nodes} }}", **weights)


def nested_functions(depth):
    header = '<domain: "local", opset_import: ["": 19, "local": 1]>'
    bodies = [*(f"local.F{n + 1} (x)" for n in range(depth - 1)), "Neg (x)"]
    functions = " ".join(f"{header} F{n} (x) => (y) {{ y = {body} }}" for n, body in enumerate(bodies))
    return parse(f"g (float x) => (y) {{ y = local.F0 (x) }} {functions}")


def nested_branches(depth):
    node = "Neg (x)"
    for n in range(depth):
        node = f"If (c) <then_branch = a () => (t{n}) {{ t{n} = {node} }}, else_branch = b () => (e) {{ e = Abs (x) }}>"
    return graph(f"c = Greater (x, zero)  y = {node}", zero=0 * ONE)


def nested_loops(depth):
    node = "Neg (s0)"
    for n in range(depth):
        body = f"b (int64 i, bool go, float s{n}) => (on, t{n}) {{ on = Identity (go)  t{n} = {node} }}"
        node = f'Loop (one, "", s{n + 1}) <body = {body}>'
    return graph(f"s{depth} = Identity (x)  y = {node}", one=1)


def endless(start):
    body = "b (int64 i, bool go, float s) => (on, t) { t = Abs (s)  on = Greater (t, zero) }"
    return graph(f'z = Loop ("", "", {start}) <body = {body}>  y = Add (x, z)', zero=0 * ONE, one=ONE)


def many_sums(count):
    sums = " ".join(f"s{n + 1} = Add (s{n}, s{n})" for n in range(count))
    return graph(f"s0 = ConstantOfShape (size)  {sums}  y = Add (x, s{count})", size=[2**22])


def tflite_fill(*shape):
    fill = Layer("FILL", [list(shape), 1.0], [Tensor()])
    return serialize(
        Subgraph([fill, Layer("EXP", fill.outputs, [e := Tensor()]), Layer("ADD", [fed(ONE), e], [Tensor()])])
    )


PAST = {
    "a tensor": (graph("y = Expand (x, size)", size=[2**17, 2**16]), "at most 4,294,967,296 elements"),
    "an empty tensor": (graph("y = Expand (x, size)", size=[0, 2**40, 2**40]), "at most 4,294,967,296 elements"),
    "a constant": (
        graph("c = ConstantOfShape (size)  e = Exp (c)  y = Add (x, e)", size=[2**15, 2**16]),
        "at most 268,435,456 elements",
    ),
    "a stretched weight": (
        graph("c = Expand (w, size)  y = Add (x, c)", w=np.ones(2048, "float32"), size=[2**20, 2048]),
        "at most 268,435,456 elements",
    ),
    "a range": (graph("y = Range (a, b, c)", a=0, b=2**31, c=1), "at most 268,435,456 elements"),
    "a TFLite constant": (tflite_fill(2**15, 2**15), "at most 268,435,456 elements"),
    "a product of constants": (
        graph("c = ConstantOfShape (size)  p = MatMul (c, c)  y = Add (x, p)", size=[2**13, 2**13]),
        "takes over 2,147,483,648 steps",
    ),
    "many constants": (many_sums(2000), "takes over 2,147,483,648 steps"),
    "a loop of constants": (endless("one"), "takes over 2,147,483,648 steps"),
    "a loop at run time": (endless("x"), "has not ended after 10,000,000 passes"),
    "functions": (nested_functions(MOST_DEPTH + 1), "nest at most 32 deep"),
    "loops": (nested_loops(MOST_NESTED_LOOPS + 1), "and loops 5"),
}


@pytest.mark.parametrize(("model", "refusal"), PAST.values(), ids=PAST)
def test_past_a_limit_a_file_is_refused_in_little_time_and_memory(model, refusal, tmp_path):
    (path := tmp_path / "model").write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    # Other threads' stacks would count as memory, and their time as time.
    code = """
        import resource, sys
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        try:
            rb.compile(rb.load(sys.argv[1]), ["xla"], threads=1)(np.float32(1))
        except rb.Error as error:
            print(error)
    """
    assert refusal in processes.run(code, path, env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PJRT_NPROC": "1"})


@pytest.mark.parametrize("backend", ["reference", "xla"])
def test_a_loop_may_make_just_as_many_passes_as_the_limit(backend, monkeypatch):
    monkeypatch.setattr(limits, "MOST_PASSES", 50)
    model = rb.compile(rb.trace(lambda n: nn.while_loop(lambda i: i < n, lambda i: i + 1, 0 * n)), [backend])
    assert model(np.int32(50)) == 50
    with pytest.raises(rb.InputError, match="has not ended after 50 passes"):
        model(np.int32(51))


@pytest.mark.parametrize("backend", ["reference", "xla"])
@pytest.mark.parametrize(
    "model",
    [nested_functions(MOST_DEPTH), nested_branches(30), nested_loops(MOST_NESTED_LOOPS)],
    ids=["f", "if", "loop"],
)
def test_the_deepest_nesting_stays_within_pythons_recursion_limit(model, backend):
    assert compiled(model, [backend])(ONE) == -1


def test_a_traced_function_may_compute_what_it_likes(monkeypatch):
    monkeypatch.setattr(limits, "MOST_FOLDED_ELEMENTS", 10)
    assert rb.compile(rb.trace(lambda x: x + rb.xp.sum(rb.xp.ones(100) + 1)), ["reference"])(np.float64(1)) == 201
