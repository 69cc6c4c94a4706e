"""`rb.quantize` on small networks of every kind. The speed check has tests of its own, so these ask for size."""

import json
import pickle
import tracemalloc

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.runtime.quantizing import speed
from tests.support import BACKENDS, ROOT, need_backend, relative_error, shared_model, shared_samples

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def little_timing(monkeypatch):
    monkeypatch.setattr(speed, "_SECONDS", 0)


def weights(*shape):
    return (RANDOM.standard_normal(shape) / np.sqrt(np.prod(shape[:-1]))).astype("float32")


def drawn(*shape, count=16, seed=0, scale=1):
    random = np.random.default_rng(seed)
    return [{"x": (random.standard_normal(shape) * scale).astype("float32")} for _ in range(count)]


def quantize(network, samples, **options):
    network = network if isinstance(network, rb.Network) else rb.trace(network)
    return rb.quantize(network, samples, **{"goal": "size", "backends": ["reference"]} | options)


def run(network, inputs, backends=("reference",)):
    return rb.compile(rb.trace(network), backends).run(inputs)


def error(small, network, inputs):
    return max(map(relative_error, run(small, inputs).values(), run(network, inputs).values()))


def schemes(network):
    return [layer.scheme for layer in network.report.layers]


STEM, DEPTHWISE, POINTWISE, GROUPED = (
    weights(*x) for x in ((3, 3, 3, 16), (3, 3, 1, 16), (1, 1, 16, 16), (3, 3, 8, 16))
)
FIRST, SECOND, HEAD, TABLE, BIAS = weights(32, 64), weights(64, 32), weights(16, 24), weights(200, 32) * 14, weights(16)


def cnn(x):
    x = nn.max_pool(nn.relu(nn.conv2d(x, STEM, BIAS, padding=1)), 2)
    y = nn.relu6(nn.batch_norm(nn.conv2d(x, DEPTHWISE, padding=1, groups=16), BIAS + 2, BIAS, BIAS, BIAS**2 + 1))
    x = nn.conv2d(x + nn.conv2d(y, POINTWISE, BIAS), GROUPED, padding=1, groups=2)
    return xp.mean(nn.relu(x), axis=(1, 2)) @ HEAD


def mlp(x):
    return x + nn.gelu(nn.layer_norm(x) @ FIRST + 0.1) @ SECOND


def open_mlp():
    network = rb.Network()
    network.output("y", mlp(network.input("x", ("batch", "length", 32))))
    return network


CASES = {"cnn": (cnn, (1, 8, 8, 3)), "mlp": (mlp, (2, 9, 32))}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("scheme", "most"), [("auto", 0.03), ("static", 0.03), ("dynamic", 0.03), ("weights8", 0.02), ("weights4", 0.2)]
)
def test_each_scheme_is_close_on_new_inputs(case, scheme, most):
    function, shape = CASES[case]
    small = quantize(function, drawn(*shape), scheme=scheme, budget=None)
    assert ("static" if scheme == "auto" else scheme) in schemes(small)
    assert 1e-4 < error(small, function, drawn(*shape, seed=1)[0]) < most
    assert small.report.bytes_after < small.report.bytes_before / 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_static_and_dynamic_layers_run_on_every_backend(backend):
    need_backend(backend)

    def function(x):
        x = nn.relu(nn.conv2d(x, STEM, BIAS, padding=1))
        return (
            xp.reshape(x + nn.conv2d(x, POINTWISE), (64, 16))
            * np.geomspace(0.01, 1, 64, dtype="float32")[:, None] ** 4
            @ HEAD
        )

    small, inputs = quantize(function, drawn(1, 8, 8, 3), budget=None), drawn(1, 8, 8, 3, seed=1)[0]
    assert schemes(small) == ["static", "static", "dynamic"]
    assert relative_error(run(small, inputs, [backend, "reference"])["output"], run(small, inputs)["output"]) < 5e-3


def test_between_static_convolutions_only_bytes_are_stored():
    small, inputs = quantize(cnn, drawn(1, 8, 8, 3), scheme="static"), drawn(1, 8, 8, 3)[0]
    launches = rb.compile(small, ["tvm-cpu"]).explain(inputs).to_dict()["kernels"]
    names = [x["name"].partition("+")[0] for x in launches]
    assert names == ["integer_conv", "window_reduce", *["integer_conv"] * 3, "reduce", "integer_matmul"]


def test_open_dimensions_stay_open_through_a_file_and_a_pickle(tmp_path):
    network = open_mlp()
    small = quantize(network, [drawn(1 + n % 2, 3 + n, 32, seed=n)[0] for n in range(12)])
    small.save(tmp_path / "small.rabbet")
    network.save(tmp_path / "float.rabbet")
    loaded, inputs = rb.load(tmp_path / "small.rabbet"), drawn(5, 40, 32)[0]
    assert (small.inputs, small.outputs) == (loaded.inputs, loaded.outputs) == (network.inputs, network.outputs)
    assert 1e-4 < error(small, network, inputs) < 0.03
    assert error(loaded, small, inputs) == 0
    model = pickle.loads(pickle.dumps(rb.compile(small, ["reference"], shapes={"batch": 5})))
    np.testing.assert_array_equal(model.run(inputs)["y"], run(small, inputs)["y"])
    with pytest.raises(rb.InputError, match="has shape"):
        model.run(drawn(4, 40, 32)[0])


def test_the_result_is_quantised_when_it_is_called_on_arrays_or_inside_a_trace():
    small, x = quantize(open_mlp(), drawn(2, 9, 32)), drawn(2, 9, 32)[0]["x"]
    want = run(small, {"x": x})["y"]
    np.testing.assert_array_equal(np.asarray(small(x)), want)
    np.testing.assert_array_equal(
        run(lambda x: small(xp.permute_dims(x, (1, 0, 2))), {"x": x.swapaxes(0, 1)})["output"], want
    )


def test_the_result_can_be_inspected():
    small, inputs = quantize(open_mlp(), drawn(2, 9, 32)), drawn(2, 9, 32)[0]
    model = rb.compile(small, ["reference"], keep=["layer_norm_1"])
    assert relative_error(model.run(inputs)["layer_norm_1"], nn.layer_norm(inputs["x"])) < 1e-6
    assert rb.verify(model, inputs)


def test_a_traced_function_keeps_the_structure_of_its_arguments_and_results():
    def function(pair):
        return {"sum": mlp(pair[0] + pair[1])}

    x = drawn(4, 32)
    small = quantize(function, [{"pair[0]": a["x"], "pair[1]": b["x"]} for a, b in zip(x, x[::-1], strict=True)])
    pair = x[0]["x"], x[1]["x"]
    assert 1e-4 < relative_error(rb.compile(small, ["reference"])(pair)["sum"], rb.trace(function)(pair)["sum"]) < 0.03


def test_sizes_may_depend_on_quantised_layers():
    def function(x):
        y = mlp(x)
        return xp.sum(y[xp.abs(y[:, 0]) < 100] @ FIRST, axis=0)

    small = quantize(function, drawn(9, 32), scheme="static", budget=None)
    assert 1e-4 < error(small, function, drawn(9, 32, seed=1)[0]) < 0.05


def test_state_is_kept():
    network = rb.Network()
    hidden = xp.tanh(network.input("x", (1, 32)) @ FIRST + network.state("hidden", np.zeros((1, 64), "float32")))
    network.update("hidden", hidden)
    network.output("y", hidden @ SECOND)
    models = [rb.compile(x, ["reference"]) for x in (quantize(network, drawn(1, 32, count=40)), network)]
    for inputs in drawn(1, 32, count=3, seed=1):
        assert 1e-4 < relative_error(*(model.run(inputs)["y"] for model in models)) < 0.05


def test_half_precision_networks_keep_their_types():
    def function(x):
        return nn.relu(x @ FIRST.astype("float16")) @ SECOND.astype("float16")

    samples = [{"x": x["x"].astype("float16")} for x in drawn(9, 32)]
    small = quantize(function, samples)
    assert run(small, samples[0])["output"].dtype == np.float16
    assert error(small, function, samples[0]) < 0.03


@pytest.mark.parametrize("name", ["tiny_resnet8_f32", "mnist_cntk"])
def test_published_models(name):
    network, pictures = rb.load(shared_model(name)), [inputs[0] for inputs, _ in shared_samples(name)]
    key = network.inputs[0].name
    views = [
        {key: np.roll(x, (n % 3, n // 3), (-2, -3 if x.shape[-1] == 3 else -1))} for n in range(16) for x in pictures
    ]
    small = quantize(network, views[1:])
    assert "float" not in schemes(small)
    assert error(small, network, views[0]) < 0.05


@pytest.mark.parametrize("export", ["genai_llama", "optimum_gpt2"])
def test_a_decoder_in_blocks_generates_what_its_network_does(export, tmp_path):
    small = rb.quantize(rb.load(ROOT / "tests/runtime/decoding/exports" / export / "model.onnx"), scheme="weights8")
    small.save(tmp_path / "small.rabbet")
    assert "weights8" in schemes(small)
    networks = small, rb.load(tmp_path / "small.rabbet"), small._source
    decoders = [rb.Decoder(x, max_length=16, backends=["reference"]) for x in networks]
    first, *others = (list(decoder.generate([3, 1, 4], max_tokens=3)) for decoder in decoders)
    assert others == [first, first]


def test_weights_alone_need_no_samples_and_tied_ones_are_stored_once(tmp_path):
    table = weights(4000, 64)
    network = rb.Network()
    network.output("y", xp.tanh(xp.take(table, network.input("x", ("length",), "int64"), axis=0) * 50) @ table.T)
    small = rb.quantize(network, scheme="weights4")
    small.save(tmp_path / "small.rabbet")
    assert schemes(small) == ["weights4", "weights4"] and small.report.score is None
    assert small.report.bytes_after < (tmp_path / "small.rabbet").stat().st_size < table.size * 5.5 / 8
    assert 0.01 < error(small, network, {"x": np.arange(9)}) < 0.2


def test_the_dynamic_scheme_needs_no_samples():
    small = rb.quantize(open_mlp(), scheme="dynamic")
    assert 1e-4 < error(small, open_mlp(), drawn(2, 9, 32, scale=1000)[0]) * 1000 < 30


def test_samples_make_four_bits_more_accurate():
    mixing = weights(8, 32)
    samples = [{"x": x["x"] @ mixing + 0.05 * y["x"]} for x, y in zip(drawn(64, 8), drawn(64, 32), strict=True)]
    network = rb.trace(lambda x: x @ FIRST)
    blind = rb.quantize(network, scheme="weights4", shapes={"x": (64, 32)})
    fitted = quantize(network, samples[1:], scheme="weights4", budget=None)
    assert error(fitted, network, samples[0]) < 0.6 * error(blind, network, samples[0])


@pytest.mark.parametrize("scheme", ["static", "dynamic"])
def test_outlying_channels_are_smoothed(scheme):
    sizes = np.where(np.arange(32) % 16, 1, 200).astype("float32")
    network = rb.trace(lambda x: x @ (FIRST / sizes[:, None]))
    small = quantize(network, drawn(64, 32, scale=sizes), scheme=scheme, budget=None)
    assert error(small, network, drawn(64, 32, scale=sizes, seed=1)[0]) < 0.03


def test_uneven_channels_between_layers_are_equalised():
    sizes = np.geomspace(0.1, 10, 16).astype("float32")

    def function(x):
        return nn.conv2d(nn.relu(nn.conv2d(x, STEM * sizes)), DEPTHWISE / sizes, groups=16, padding=1)

    assert error(quantize(function, drawn(1, 12, 12, 3), budget=None), function, drawn(1, 12, 12, 3, seed=1)[0]) < 0.03


def test_the_bias_makes_up_for_the_mean_error_of_the_weights():
    network, samples = rb.trace(lambda x: x @ FIRST), [{"x": x["x"] + 10} for x in drawn(500, 32)]
    small = quantize(network, samples[1:], scheme="static", budget=None)
    gaps = run(small, samples[0])["output"] - run(network, samples[0])["output"]
    assert np.abs(gaps.mean(axis=0)).mean() < 0.15 * gaps.std()


def test_rows_of_very_different_sizes_make_a_product_dynamic():
    sizes = np.geomspace(0.01, 100, 64)[:, None]
    assert schemes(quantize(lambda x: x @ FIRST, drawn(64, 32, scale=sizes))) == ["dynamic"]


def test_dead_channels_and_constant_inputs_are_no_trouble():
    w = FIRST * (np.arange(64) % 2)
    network, samples = rb.trace(lambda x: nn.relu(x @ w + 0.3) @ SECOND), [{"x": np.zeros((3, 32), "float32")}] * 8
    assert error(quantize(network, samples, scheme="static"), network, samples[0]) < 0.01


def fragile(x):
    """Its second output is the small difference of two large numbers, so one of the products cannot be rounded."""
    large = x @ np.concatenate([FIRST, FIRST + 0.01 * FIRST[::-1]], axis=1)
    return nn.relu(x[::-1] @ FIRST) @ SECOND, large[:, :64] - large[:, 64:]


def test_the_most_harmful_layer_goes_back_to_float():
    small = quantize(fragile, drawn(20, 32), scheme="static")
    assert schemes(small) == ["static", "static", "float"]
    assert "over the budget" in small.report.layers[2].reason and small.report.score >= 0.995
    assert error(small, fragile, drawn(20, 32, seed=1)[0]) < 0.1


def test_four_bits_become_eight_before_they_become_floats():
    assert set(schemes(quantize(mlp, drawn(20, 32), scheme="weights4", budget=0.9999))) == {"weights8"}


def test_the_small_part_of_an_output_is_not_lost():
    def detector(x):
        boxes, scores = fragile(x)
        return xp.concat([boxes[:, :4] * 300, scores], axis=1)

    small, inputs = quantize(detector, drawn(20, 32), scheme="static"), drawn(20, 32, seed=1)[0]
    assert list(small.report.cosines) == ["output[:, 0:4]", "output[:, 4:68]"]
    assert relative_error(run(small, inputs)["output"][:, 4:], run(detector, inputs)["output"][:, 4:]) < 0.1


def test_a_metric_of_the_users_decides_instead():
    def metric(got, want):
        return -relative_error(got["output_0"], want["output_0"])

    small = quantize(fragile, drawn(20, 32), scheme="static", metric=metric, budget=-0.05)
    assert schemes(small) == ["static"] * 3 and -0.05 < small.report.score < 0
    assert "metric" in str(small.report)
    assert schemes(quantize(fragile, drawn(20, 32), scheme="static", metric=metric, budget=-1e-4))[:2] == ["float"] * 2


def looped(x):
    return mlp(nn.while_loop(lambda n, y: n < 2, lambda n, y: (n + 1, y @ FIRST[:, :32]), (xp.asarray(0), x))[1])


def test_a_layer_inside_a_loop_is_dynamic_and_is_held_to_the_budget():
    small = quantize(looped, drawn(9, 32), float_layers=["matmul_1", "matmul_2"])
    assert schemes(small) == ["dynamic", "float", "float"]
    assert 1e-4 < error(small, looped, drawn(9, 32, seed=1)[0]) < 0.03
    assert schemes(quantize(looped, drawn(9, 32), scheme="weights4", budget=0.998))[0] == "weights8"


def test_the_report_gives_a_reason_for_each_layer_in_float():
    shares = []
    small = quantize(
        looped, drawn(9, 32), scheme="static", float_layers=["matmul_1"], progress=lambda x, _: shares.append(x)
    )
    data = json.loads(json.dumps(small.report.to_dict()))
    reasons = [x["reason"] for x in data["layers"] if x["scheme"] == "float"]
    assert len(reasons) == 2 and "inside a loop" in reasons[0] and "asked to stay" in reasons[1]
    assert all(reason in str(small.report) for reason in reasons)
    assert (data["samples"], data["set_aside"]) == (16, 4) and data["seconds_after"] > 0
    assert shares == sorted(shares) and shares[-1] == 1


def test_memory_does_not_grow_with_the_samples():
    def peak(count):
        tracemalloc.start()
        quantize(lambda x: x @ FIRST, (drawn(100, 32, count=1, seed=n)[0] for n in range(count)))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(130) > 0.8 * peak(500)


GOOD = drawn(9, 32)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (GOOD[:7], {}, "at least 8 samples.*got 7"),
        ([], {}, "got 0"),
        (None, {}, "'auto' needs samples"),
        (None, {"scheme": "weights4"}, "input 'x' has no shape"),
        (GOOD[0], {}, "a list or an iterator of dicts"),
        ([x["x"] for x in GOOD], {}, "sample 0 is a ndarray"),
        ([*GOOD[:3], {"x": GOOD[0]["x"] * np.nan}], {}, "sample 3: input 'x' holds NaN"),
        ([*GOOD[:3], {"y": GOOD[0]["x"]}, *GOOD], {}, "sample 3: the model has no input 'y'"),
        ([*GOOD[:2], {"x": GOOD[0]["x"] * np.inf}], {}, "sample 2: the float model's output 'output' holds NaN"),
        (GOOD, {"budget": 1 - 1e-12}, "cannot be met with any layer"),
        (GOOD, {"budget": 2, "metric": lambda got, want: 1}, "the float model scores 1"),
        (GOOD, {"metric": lambda got, want: got}, "one finite number"),
        (GOOD, {"budget": 99.5}, "budget must be a cosine"),
        (GOOD, {"scheme": "int3"}, "scheme must be one of"),
        (GOOD, {"block_size": 20}, "block_size must be one of"),
        (GOOD, {"float_layers": ["absent"]}, "no such layer"),
    ],
)
def test_what_cannot_be_done_is_said(samples, options, message):
    with pytest.raises(rb.InputError, match=message):
        quantize(mlp, samples, **options)


def test_a_network_without_weights_is_refused():
    with pytest.raises(rb.InputError, match="no convolution, product or embedding"):
        quantize(lambda x: x + 1, GOOD)
