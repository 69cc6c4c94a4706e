"""If, Loop, Scan, sequences, functions and random operators."""

import pickle

import numpy as np
import pytest

import rabbet as rb
from rabbet.frontend.onnx import from_proto
from tests.support import program_of, random
from tests.support.onnx_models import assert_agrees, compiled, one_node, parse

ON_EACH = pytest.mark.parametrize("backends", [["reference"], ["xla"], None], ids=["reference", "xla", "default"])
X = random(2, 3)


def operators(model, **feeds):
    """The operators of the model's graph."""
    program = program_of(from_proto(model), **feeds)
    return [node.op.name for node in program.graph.nodes]


def branches(then, otherwise):
    return parse(f"""g (bool flag, float[2, 3] x) => (y) {{
        y = If (flag) <then_branch = a () => (z) {{ {then} }}, else_branch = b () => (z) {{ {otherwise} }}>
    }}""")


@ON_EACH
@pytest.mark.parametrize("otherwise", ["z = Neg (x)", "z = Transpose (x)", "n = NonZero (x) z = Cast <to = 1> (n)"])
def test_if_follows_its_flag_whether_or_not_the_shapes_agree(backends, otherwise):
    feeds = [{"flag": np.array(flag), "x": X} for flag in (True, False, True)]
    assert_agrees(branches("z = Relu (x)", otherwise), *feeds, backends=backends)


def test_branches_that_agree_are_one_node():
    assert operators(branches("z = Relu (x)", "z = Neg (x)"), flag=np.array(True), x=X) == ["cond"]


def test_a_branch_that_cannot_be_built_fails_only_when_taken():
    model = compiled(branches("z = Relu (x)", "z = MatMul (x, x)"))
    np.testing.assert_array_equal(model(np.array(True), X), np.maximum(X, 0))
    with pytest.raises(rb.ModelError, match="MatMul"):
        model(np.array(False), X)


COUNTED = parse("""g (int64 n, float[2, 3] x) => (float[2, 3] y) {
    y = Loop (n, "", x) <body = b (int64 i, bool go, float[2, 3] s) => (bool on, float[2, 3] t) {
        on = Identity (go)  step = Cast <to = 1> (i)  scaled = Mul (x, step)  t = Add (s, scaled)
    }>
}""")

HALVING = parse("""g (int64 n, float[2, 3] x) => (float[2, 3] y, float[?, 2, 3] all) {
    yes = Constant <value = bool {1}> ()  one = Constant <value = float {1}> ()  two = Constant <value = float {2}> ()
    y, all = Loop (n, yes, x) <body = b (int64 i, bool go, float[2, 3] s) => (bool on, float[2, 3] t, float[2, 3] u) {
        t = Div (s, two)  peak = ReduceMax <keepdims = 0> (t)  on = Greater (peak, one)  u = Neg (t)
    }>
}""")

GROWING = parse("""g (int64 n, float[2, 3] x) => (float[?, 3] y) {
    y = Loop (n, "", x) <body = b (int64 i, bool go, float[?, 3] s) => (bool on, float[?, 3] t) {
        on = Identity (go)  t = Concat <axis = 0> (s, x)
    }>
}""")

COLLECTING = parse("""g (int64 n, float[2, 3] x) => (float[?, 2, 3] y) {
    first = SequenceConstruct (x)
    all = Loop (n, "", first) <body = b (int64 i, bool go, seq(float[2, 3]) s) => (bool on, seq(float[2, 3]) t) {
        on = Identity (go)  last = SequenceAt (s, i)  next = Tanh (last)  t = SequenceInsert (s, next)
    }>
    y = ConcatFromSequence <axis = 0, new_axis = 1> (all)
}""")


@ON_EACH
@pytest.mark.parametrize(
    "model", [COUNTED, HALVING, GROWING, COLLECTING], ids=["counted", "while", "grows", "sequence"]
)
def test_a_loop_runs_as_often_as_its_inputs_say(backends, model):
    feeds = [{"n": np.array(n), "x": X * scale} for n, scale in [(3, 100), (0, 1), (9, 20), (3, 1)]]
    assert_agrees(model, *feeds, backends=backends)


def test_a_loop_is_not_unrolled():
    assert operators(COUNTED, n=np.array(1000), x=X).count("loop") == 1


def test_a_loop_that_cannot_end_is_refused():
    model = parse("""g (float x) => (float y) {
        y = Loop ("", "", x) <body = b (int64 i, bool go, float s) => (bool on, float t) {
            on = Identity (go)  t = Neg (s)
        }>
    }""")
    with pytest.raises(rb.UnsupportedError, match="the limit is 10,000,000"):
        compiled(model)(np.float32(1))


@ON_EACH
def test_scan_walks_any_axis_in_either_direction(backends):
    model = parse("""g (float[2] start, float[2, 3] x) => (float[2] y, float[2, 3] all) {
        y, all = Scan (start, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
            body = b (float[2] s, float[2] item) => (float[2] t, float[2] u) { t = Add (s, item)  u = Mul (t, item) }>
    }""")
    assert_agrees(model, {"start": random(2), "x": X}, backends=backends)
    assert operators(model, start=random(2), x=X).count("loop") == 1


def test_a_sequence_output_is_a_list():
    model = compiled(parse("g (float[2, 3] x) => (seq(float[3]) rows) { rows = SplitToSequence <keepdims = 0> (x) }"))
    np.testing.assert_array_equal(model(X), list(X))
    assert list(model.run({"x": X})) == ["rows[0]", "rows[1]"]


FUNCTIONS = parse("""g (float[2, 3] x) => (float[2, 3] y) {
    [first] a = local.Twice <slope = 0.5> (x)
    [second] y = local.Twice (a)
}
<domain: "local", opset_import: ["": 19, "local": 1]>
Twice <slope: float = 0.25> (x) => (y) { [one] t = local.Leak <by: float = @slope> (x)  [two] y = Add (t, t) }
<domain: "local", opset_import: ["": 19]>
Leak <by> (x) => (y) { [leak] y = LeakyRelu <alpha: float = @by> (x) }""")


def test_functions_pass_attributes_on_and_name_their_layers():
    model = compiled(FUNCTIONS)
    np.testing.assert_allclose(model(X), np.where(X < 0, X / 2, 4 * X))
    assert {"first/one/leak", "second/two"} <= {layer["name"] for layer in model.explain().to_dict()["layers"]}


def test_a_loaded_model_can_be_pickled():
    standard, feeds = one_node("GeGLU", X, X, opset=29)
    for model, inputs in [(compiled(FUNCTIONS), {"x": X}), (compiled(standard), feeds)]:
        np.testing.assert_equal(pickle.loads(pickle.dumps(model)).run(inputs), model.run(inputs))


def test_random_numbers_are_new_on_each_call_and_start_over_on_reset():
    model = compiled(one_node("RandomNormal", shape=[200, 200], mean=3.0, scale=2.0, seed=7.0)[0])
    first, second = model(), model()
    assert first.mean() == pytest.approx(3, abs=0.05)
    assert first.std() == pytest.approx(2, abs=0.05)
    for other in (second, np.roll(first, 1), np.roll(second, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.02
    model.reset()
    np.testing.assert_array_equal(model(), first)


@ON_EACH
def test_a_seed_gives_the_same_bits_on_every_backend(backends):
    def draw(seed, backends):
        return compiled(one_node("RandomUniform", shape=[1000], seed=seed)[0], backends)()

    np.testing.assert_array_equal(draw(1.0, backends), draw(1.0, ["reference"]))
    assert (draw(1.0, backends) != draw(2.0, backends)).mean() > 0.99


def test_draws_follow_the_chances_given():
    chances = np.float32([0.1, 0.0, 0.6, 0.3])
    coins, feeds = one_node("Bernoulli", np.tile(chances, (20_000, 1)))
    np.testing.assert_allclose(compiled(coins)(**feeds).mean(axis=0), chances, atol=0.015)
    dice, feeds = one_node("Multinomial", np.log(chances[None] + 1e-30), sample_size=20_000)
    np.testing.assert_allclose(np.bincount(compiled(dice)(**feeds)[0]) / 20_000, chances, atol=0.015)


def test_each_pass_of_a_loop_draws_its_own_numbers():
    model = parse("""g (int64 n) => (float[?, 4] all) {
        all = Loop (n, "") <body = b (int64 i, bool go) => (bool on, float[4] u) {
            on = Identity (go)  u = RandomUniform <shape = [4]> ()
        }>
    }""")
    assert len(np.unique(compiled(model)(np.array(5)))) == 20
