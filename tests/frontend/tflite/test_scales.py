"""Scales that are too far apart for LiteRT's integer arithmetic. Results saturate or vanish, as real numbers do."""

from copy import deepcopy

import numpy as np
import pytest

import rabbet as rb
from rabbet.frontend.tflite import OPERATORS
from tests.frontend.tflite import cases, recurrent_cases
from tests.support import CPU_BACKENDS
from tests.support.tflite import Layer, LiteRT, Subgraph, Tensor, fed, load, run, serialize

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# These keep their input's encoding, whatever the file says of their output's.
KEEPING = ("AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_BILINEAR")


def quantized_layers(families):
    """For each operator with integer arithmetic, and each choice of types, its last case."""
    found = {}
    for layer in (layer for family in families for layer in family(cases.Draw(0))):
        types = [x.dtype for x in (*layer.inputs[:2], layer.outputs[0]) if x]
        is_scaled = any(x and x.scale is not None for x in layer.inputs) or layer.op == "QUANTIZE"
        gives_integers = layer.outputs[0].scale is not None or layer.outputs[0].dtype == "bool"
        if OPERATORS[layer.op].quantized and is_scaled and gives_integers and layer.op not in KEEPING:
            found["-".join([layer.op, *types])] = layer
    return found


FAMILIES = [
    cases.unary, cases.binary, cases.conversions, cases.convolutions, cases.matrix_products, cases.reductions,
    cases.shapes, cases.wide_products,
]  # fmt: skip
LAYERS, RECURRENT = quantized_layers(FAMILIES), quantized_layers(recurrent_cases.FAMILIES)
# LiteRT runs these with the usual output scale in place of the file's, and so do we.
del LAYERS["SOFTMAX-uint8-uint8"], LAYERS["SOFTMAX-int8-int16"]


def results(folder, *layers, backend="reference"):
    graph = Subgraph(list(layers), outputs=[layer.outputs[0] for layer in layers])
    model = rb.compile(load(folder, serialize(graph)), backends=list(dict.fromkeys([backend, "reference"])))
    return run(model, *(x.data for x in graph.inputs))


def rescaled(layer, *, output=1.0, input=1.0):
    """A copy of a layer with the scales of its first output and its first quantised input multiplied."""
    layer = deepcopy(layer)
    first = next((x for x in layer.inputs if x and x.scale is not None), layer.inputs[0])
    for x, factor in [(layer.outputs[0], output), (first, input)]:
        if x.scale is not None:
            x.scale = np.float32(np.maximum(np.float64(x.scale) * factor, 1e-45))
    if input != 1 and layer.op.endswith(("CONV_2D", "CONV", "CONNECTED")) and layer.inputs[-1] not in (None, first):
        layer.inputs[-1].data = 0 * layer.inputs[-1].data
    return layer


def along(x, numbers):
    numbers = np.asarray(numbers, float)
    return numbers.reshape(-1, *[1] * (len(x.shape) - 1 - x.axis)) if numbers.size > 1 else numbers


def by_definition(folder, layer):
    """The layer on real numbers in float64, with its result quantised."""
    result, layer = layer.outputs[0], deepcopy(layer)
    for x in {x for x in (*layer.inputs, *layer.outputs) if x and (x.scale is not None or x.dtype == "float32")}:
        if x.data is not None:
            x.data = (x.data - along(x, x.zero_point)) * along(x, np.float32(1 if x.scale is None else x.scale))
        x.dtype, x.scale = "float64", None
    layer.op = "CAST" if layer.op == "QUANTIZE" else layer.op
    (real,) = results(folder, layer)
    if result.scale is None:
        return real
    limits = np.iinfo(result.dtype)
    return np.clip(
        np.round(real / along(result, result.scale)) + along(result, result.zero_point), limits.min, limits.max
    )


EXTREMES = [{"output": factor} for factor in (1e-40, 1e-32, 1e-12, 1e12, 1e32)]
EXTREMES += [{"input": factor} for factor in (1e-40, 1e-12, 1e12, 1e30)]


def is_approximate(layer, *, output=1.0, input=1.0):
    """Whether LiteRT's arithmetic holds at these scales, and is too coarse there to come near the definition."""
    if layer.inputs[0].dtype == "int16" and layer.op in ("LOG", "RSQRT", "SOFTMAX"):
        return input > 1 or (output > 1 and layer.op != "SOFTMAX")
    return input < 1 and (layer.op == "L2_NORMALIZATION" or layer.outputs[0].dtype == "bool")


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_follows_its_definition(name, tmp_path):
    for factors in (factors for factors in EXTREMES if not is_approximate(LAYERS[name], **factors)):
        layer = rescaled(LAYERS[name], **factors)
        (got,) = results(tmp_path, layer)
        want = by_definition(tmp_path, layer)
        np.testing.assert_allclose(got.astype(float), want, rtol=0, atol=got.dtype != bool, err_msg=str(factors))


@pytest.mark.parametrize(
    ("name", "factors"),
    [
        ("LOG-int16-int16", {"output": 1e12}),
        ("RSQRT-int16-int16", {"output": 1e12}),
        ("SOFTMAX-int16-int16", {"input": 1e4}),
        ("L2_NORMALIZATION-int8-int8", {"input": 1e-12}),
        ("LESS_EQUAL-int8-int8-bool", {"input": 1e-12}),
    ],
)
def test_an_approximation_stays_literts(name, factors, tmp_path):
    graph = Subgraph([rescaled(LAYERS[name], **factors)])
    want = LiteRT(serialize(graph))(*(x.data for x in graph.inputs))
    np.testing.assert_array_equal(results(tmp_path, *graph.layers), want, strict=True)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_vanishing_output_scale_keeps_zero_and_saturates_the_rest(backend, tmp_path):
    inputs = [fed(np.uint8([9, 9, 10, 8]), scale=0.0235, zero_point=9), fed(np.uint8([7, 200, 1, 1]), scale=1 / 256)]
    product = Layer("MUL", inputs, [Tensor("uint8", scale=3e-35, zero_point=5)])
    floats = Layer("QUANTIZE", [fed(np.float32([0, 0, 1e-9, -1]))], [Tensor("uint8", scale=1e-44, zero_point=5)])
    assert [y.tolist() for y in results(tmp_path, product, floats, backend=backend)] == [[5, 5, 255, 0]] * 2


@pytest.mark.parametrize("backend", CPU_BACKENDS[1:])
def test_backends_agree_to_the_bit(backend, tmp_path):
    names = ["CONV_2D-int8-int8-int8", "CONV_2D-int16-int8-int16", "ADD-int8-int8-int8", "MEAN-int8-int32-int8"]
    layers = [rescaled(LAYERS[name], output=factor) for name in names for factor in (1e-32, 1e-4, 1e12)]
    for got, want in zip(results(tmp_path, *layers, backend=backend), results(tmp_path, *layers), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_long_product_that_overflows_keeps_its_sign(tmp_path):
    x = fed(np.int16([[30000, 30000, 30000], [30000, -30000, 30000], [30000, 0, 30000]]), scale=0.01)
    layer = Layer("REDUCE_PROD", [x, 1], [Tensor("int16", scale=1e-5)], ("Reducer", {}))
    assert results(tmp_path, layer)[0].tolist() == [32767, -32768, 0]


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_saturates_alike_however_large_its_input_scale(name, tmp_path):
    first, second = (results(tmp_path, rescaled(RECURRENT[name], input=factor))[0] for factor in (1e12, 1e30))
    np.testing.assert_array_equal(first, second, strict=True)
