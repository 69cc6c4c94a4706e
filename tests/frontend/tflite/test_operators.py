"""Every operator against LiteRT's reference kernels: integers bit for bit, and floats closely."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType
from flatbuffers import flexbuffers

import rabbet as rb
from rabbet import nn, xp
from rabbet.frontend.tflite import OPERATORS
from tests.frontend.tflite import cases, recurrent_cases
from tests.frontend.tflite.cases import Draw
from tests.support import BACKENDS, need_backend, random
from tests.support.tflite import Layer, LiteRT, Subgraph, Tensor, fed, load, run, serialize, stored

FAMILIES = [*cases.FAMILIES, *recurrent_cases.FAMILIES]


def assert_agrees(folder, layers, backends=("reference",), calls=1, **judge):
    """We get one file of all the layers, and LiteRT one of each. Later calls start from the state of earlier ones."""
    graph = Subgraph(layers, outputs=[x for layer in layers for x in layer.outputs])
    ours = rb.compile(load(folder, serialize(graph)), backends=backends)
    theirs = [(alone, LiteRT(serialize(alone), **judge)) for alone in (Subgraph([layer]) for layer in layers)]
    for _ in range(calls):
        expected = [(alone.layers[0], y) for alone, litert in theirs for y in litert(*(x.data for x in alone.inputs))]
        for got, (layer, want) in zip(run(ours, *(x.data for x in graph.inputs)), expected, strict=True):
            note = f"{layer.op} of {[x and x.dtype for x in layer.inputs]} with {layer.options}"
            if want.dtype.kind in "fc":
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5, strict=True, err_msg=note)
            else:
                np.testing.assert_array_equal(got, want, strict=True, err_msg=note)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_on_reference(family, tmp_path):
    for layer in family(Draw(0)):
        assert_agrees(tmp_path, [layer], calls=2 if family in recurrent_cases.FAMILIES else 1)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_sample_on_each_backend(backend, tmp_path):
    need_backend(backend)
    draw = Draw(1)
    layers = [draw.pick(*family(draw)) for family in FAMILIES]
    assert_agrees(tmp_path, layers, [backend, "reference"], calls=2)


def test_every_operator_has_a_case():
    elsewhere = {
        "LOCAL_RESPONSE_NORMALIZATION", "AveragePool3D", "MaxPool3D", "AVERAGE_POOL_3D", "MAX_POOL_3D",
        "Convolution2DTransposeBias", "DENSIFY", "IF", "WHILE", "STABLEHLO_COMPOSITE", "CALL_ONCE", "VAR_HANDLE",
        "READ_VARIABLE", "ASSIGN_VARIABLE", "STABLEHLO_CASE", "STABLEHLO_SCATTER", "STABLEHLO_REDUCE_WINDOW",
        "STABLEHLO_AND", "STABLEHLO_SHIFT_LEFT", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL",
        "aeq.hadamard_rotation",
    }  # fmt: skip
    assert {layer.op for family in FAMILIES for layer in family(Draw(0))} == OPERATORS.keys() - elsewhere


def test_local_response_normalization(tmp_path):
    # The reference kernel's window lacks its last channel. The others follow TensorFlow, and so do we.
    options = ("LocalResponseNormalization", {"radius": 2, "bias": 2.0, "alpha": 0.3, "beta": 0.75})
    layer = Layer("LOCAL_RESPONSE_NORMALIZATION", [fed(random(2, 3, 3, 9))], [Tensor()], options)
    assert_agrees(tmp_path, [layer], kernels=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)


def evaluate(folder, layer):
    graph = Subgraph([layer])
    return rb.compile(load(folder, serialize(graph)), backends=["reference"])(*(x.data for x in graph.inputs))


@pytest.mark.parametrize("op", ["MaxPool3D", "MAX_POOL_3D", "AveragePool3D", "AVERAGE_POOL_3D"])
def test_pooling_in_three_dimensions(op, tmp_path):
    x = random(1, 4, 6, 2, 3)
    options = bytes(flexbuffers.Dumps({"ksize": [1, 2, 3, 1, 1], "strides": [1, 2, 3, 1, 1], "padding": "VALID"}))
    want = (np.max if op[0] == "M" else np.mean)(x.reshape(1, 2, 2, 2, 3, 2, 3), axis=(2, 4))
    np.testing.assert_allclose(evaluate(tmp_path, Layer(op, [fed(x)], [Tensor()], options)), want, atol=1e-6)


@pytest.mark.parametrize(("rule", "size"), [(1, [1, 8, 15, 2]), (2, [1, 9, 15, 2])], ids=["same", "valid"])
def test_mediapipes_transposed_convolution(rule, size, tmp_path):
    x, w, bias = fed(random(1, 4, 5, 3)), stored(random(2, 3, 3, 3)), stored(random(2))
    options = ("TransposeConv", {"padding": rule - 1, "strideW": 3, "strideH": 2})
    (want,) = LiteRT(serialize(Subgraph([Layer("TRANSPOSE_CONV", [size, w, x, bias], [Tensor()], options)])))(x.data)
    layer = Layer("Convolution2DTransposeBias", [x, w, bias], [Tensor()], np.int32([rule, 3, 2]).tobytes())
    np.testing.assert_allclose(evaluate(tmp_path, layer), want, atol=1e-5)


def test_weights_of_four_bits(tmp_path):
    draw, weights = Draw(0), random(4, 6, dtype="int8") >> 4
    packed = (weights.ravel()[::2] & 15) | (weights.ravel()[1::2] << 4)
    w = Tensor("int4", packed, scale=[0.1, 0.2, 0.05, 0.1], shape=weights.shape)
    inputs = [draw.input("int8", 3, 6), w, None]
    assert_agrees(tmp_path, [Layer("FULLY_CONNECTED", inputs, [draw.result("int8", 20)], ("FullyConnected", {}))])


def test_operators_that_only_the_optimised_kernels_have(tmp_path):
    draw = Draw(0)
    inputs = [draw.input("float32", 3, 64), draw.in_blocks("int4", (8, 64), 32), stored(random(8))]
    layers = [Layer("FULLY_CONNECTED", inputs, [Tensor()], ("FullyConnected", {}))]
    for size in (1, 8, 256):
        options = bytes(flexbuffers.Dumps({"hadamard_size": size, "random_binary_vector": [1] * size}))
        layers.append(Layer("aeq.hadamard_rotation", [fed(random(2, 3, 512))], [Tensor(shape=(2, 3, 512))], options))
    for dtype in ("bool", "int8", "int32"):
        layers.append(Layer("STABLEHLO_AND", [fed(draw.data(dtype, 20)) for _ in range(2)], [Tensor(dtype)]))
    for dtype in ("int8", "int32"):
        inputs = [fed(draw.data(dtype, 8)), fed(np.arange(8, dtype=dtype))]
        layers.append(Layer("STABLEHLO_SHIFT_LEFT", inputs, [Tensor(dtype)]))
    for backends in (["reference"], None):
        assert_agrees(tmp_path, layers, backends, kernels=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)


def test_a_shift_by_too_many_bits_gives_zero(tmp_path):
    inputs = [fed(np.int32([1, 1, 1])), fed(np.int32([31, 32, -1]))]
    assert evaluate(tmp_path, Layer("STABLEHLO_SHIFT_LEFT", inputs, [Tensor("int32")])).tolist() == [-(2**31), 0, 0]


@pytest.mark.parametrize("dtype", ["int2", "int8"])
def test_blocks_of_one_size_in_types_that_litert_lacks(dtype, tmp_path):
    """ai-edge-quantizer writes them. They are the blocks of that shape, with the input always asymmetric."""
    w, x = Draw(0).in_blocks(dtype, (8, 64), 32), fed(random(3, 64))
    got = evaluate(tmp_path, Layer("FULLY_CONNECTED", [x, w, None], [Tensor()], ("FullyConnected", {})))
    w.details[1].update(blockSize=0, blockShape=[1, 32])
    layer = Layer("FULLY_CONNECTED", [x, w, None], [Tensor()], ("FullyConnected", {"asymmetricQuantizeInputs": True}))
    np.testing.assert_allclose(got, LiteRT(serialize(Subgraph([layer])))(x.data)[0], atol=1e-5)


def test_products_without_an_integer_form_are_computed_in_floats(tmp_path):
    x, w, options = np.int8([[10, -20]]), np.int16([[300, 100], [-500, 200]]), ("FullyConnected", {})
    wide = Layer("FULLY_CONNECTED", [fed(np.float32(x)), stored(w, scale=0.5), None], [Tensor()], options)
    assert evaluate(tmp_path, wide).tolist() == [[500, -4500]]
    inputs = [fed(x, scale=1.0), stored(np.int8(w // 100), scale=1.0), stored(np.int8([4, 6]), scale=2.5)]
    narrow_bias = Layer("FULLY_CONNECTED", inputs, [Tensor("int8", scale=1.0)], options)
    assert evaluate(tmp_path, narrow_bias).tolist() == [[20, -75]]
    rows = Layer("EMBEDDING_LOOKUP", [fed(np.int32([1])), stored(w, scale=0.5)], [Tensor()])
    assert evaluate(tmp_path, rows).tolist() == [[-250, 100]]


def test_dequantizing_to_integers_is_refused(tmp_path):
    with pytest.raises(rb.ModelError, match="declared int8; quantise a model of float32 weights"):
        evaluate(tmp_path, Layer("DEQUANTIZE", [fed(np.float16([0.25]))], [Tensor("int8", scale=0.01)]))


def test_an_operator_without_an_integer_kernel_is_computed_in_floats(tmp_path):
    x = np.arange(-128, 128, dtype="int8")
    got = evaluate(tmp_path, Layer("SIN", [fed(x, scale=0.03, zero_point=5)], [Tensor("int8", scale=0.01)]))
    np.testing.assert_array_equal(got, nn.quantize(xp.sin(nn.dequantize(x, 0.03, 5)), 0.01))


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range_is_refused(index, tmp_path):
    with pytest.raises(rb.InputError, match="out of range"):
        evaluate(tmp_path, Layer("GATHER", [fed(random(3, 2)), fed(np.int32([index]))], [Tensor()], ("Gather", {})))


@pytest.mark.parametrize("backend", BACKENDS)
def test_cases_that_other_engines_got_wrong(backend, tmp_path):
    need_backend(backend)
    # The sum is 7984, the multiplier 1583594044 (to 24 bits) and the shift -9. One rounding would give 11.
    x, w = (
        fed(np.full((1, 1, 1, 1), 16, "int8"), scale=0.5),
        stored(np.full((1, 1, 1, 1), 100, "int8"), scale=1583594044 * 2.0**-39),
    )
    conv = Layer("CONV_2D", [x, w, [6384]], [Tensor("int8", scale=1.0)], ("Conv2D", {"strideH": 1, "strideW": 1}))
    rows = fed(np.arange(12, dtype="float32").reshape(3, 4))
    sliced = Layer("SLICE", [rows, [1, 1], [-1, 2]], [Tensor()])
    contents = serialize(Subgraph([conv, sliced], outputs=conv.outputs + sliced.outputs))
    rounded, part = rb.compile(load(tmp_path, contents), backends=[backend, "reference"])(x.data, rows.data)
    assert rounded.item() == 12
    assert part.tolist() == [[5, 6], [9, 10]]
