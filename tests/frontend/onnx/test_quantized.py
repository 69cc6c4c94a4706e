"""ONNX's quantised operators against ONNX Runtime, and whole quantised models."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from onnx.reference import ReferenceEvaluator

import rabbet as rb
from benchmarks import models
from rabbet.frontend.onnx import from_proto
from rabbet.frontend.onnx.packed import FORMATS
from tests.support import BACKENDS, need_backend, random
from tests.support.onnx_models import MICROSOFT, assert_agrees, compiled, judge, one_node, parse
from tests.support.rewriting import rewritten

f32, u8, i8 = np.float32, np.uint8, np.int8
IMAGE = (random(2, 4, 7, 6, dtype=u8), f32(0.021), u8(117))
OTHER = (random(4, 1, 6, dtype=u8), f32(0.033), u8(140))
ROWS = (random(2, 5, 32, dtype=u8), f32(0.021), u8(117))
COLUMNS = (random(32, 6, dtype=i8) // 2, np.linspace(0.01, 0.02, 6, dtype=f32), np.zeros(6, i8))
FILTERS = (random(6, 2, 3, 3, dtype=i8) // 2, *COLUMNS[1:])
RESULT = (f32(0.04703), u8(125))
BIAS = random(6, dtype="int32") * 9
WINDOW = {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}
NIBBLES = (random(3, 32), random(6, 2, 8, dtype=u8))
PACKED = {"K": 32, "N": 6, "block_size": 16}
LONG_WINDOW = {"kernel_shape": [8, 4], "strides": [2, 3], "count_include_pad": 1}
PROJECTION = (ROWS[0], random(32, 24, dtype=i8) // 2, random(24), ROWS[1])
TOKENS, SEGMENTS = np.int32([[1, 5, 2], [0, 6, 6]]), np.int32([[1, 1, 1], [1, 0, 0]])
TABLES = [random(*shape, dtype=u8, seed=n) for n, shape in enumerate([(7, 8), (4, 8), (2, 8), (8,), (8,)])]
ENCODINGS = [*f32([0.01, 0.02, 0.03, 0.004, 0.005]), *u8([128, 100, 3, 0, 200])]


def lstm_operands(directions, columns, *states):
    """Those of a DynamicQuantizeLSTM of 3 cells, whose scales have `columns` for each direction."""
    weights = [random(directions, rows, 12, dtype=i8) // 2 for rows in (5, 3)]
    scales = np.linspace(0.005, 0.01, directions * np.prod(columns, dtype=int), dtype=f32).reshape(directions, *columns)
    zeros = np.zeros(scales.shape, i8)
    return [
        random(4, 2, 5),
        *weights,
        random(directions, 24),
        *(*states, *[None] * 4)[:4],
        scales,
        zeros,
        scales,
        zeros,
    ]


CASES = [
    ("", "QLinearConv", [*IMAGE, *FILTERS, *RESULT, BIAS], WINDOW),
    ("", "QLinearMatMul", [*ROWS, *COLUMNS, *RESULT], {}),
    ("", "ConvInteger", [IMAGE[0], random(6, 2, 3, 3, dtype=u8), u8(9), u8(200)], WINDOW),
    ("", "MatMulInteger", [ROWS[0], random(32, 6, dtype=u8), u8(3), random(6, dtype=u8)], {}),
    ("", "MatMulInteger", [ROWS[0][0, 0], COLUMNS[0]], {}),
    (MICROSOFT, "QLinearAdd", [*IMAGE, *OTHER, *RESULT], {}),
    (MICROSOFT, "QLinearMul", [*IMAGE, *OTHER, *RESULT], {}),
    (MICROSOFT, "QLinearSigmoid", [*IMAGE, f32(1 / 256), u8(0)], {}),
    (MICROSOFT, "QLinearLeakyRelu", [*IMAGE, *RESULT], {"alpha": 0.3}),
    (MICROSOFT, "QLinearConcat", [*RESULT, *IMAGE, IMAGE[0], *RESULT], {"axis": 1}),
    (MICROSOFT, "QLinearWhere", [random(7, 6, dtype=bool), *IMAGE, *OTHER, *RESULT], {}),
    (MICROSOFT, "QLinearGlobalAveragePool", [*IMAGE, f32(0.003), u8(99)], {}),
    (MICROSOFT, "QLinearGlobalAveragePool", [*IMAGE, f32(0.003), u8(99)], {"channels_last": 1}),
    (MICROSOFT, "QLinearAveragePool", [*IMAGE, *RESULT], {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
    (MICROSOFT, "QGemm", [ROWS[0][0], *ROWS[1:], COLUMNS[0].T, *COLUMNS[1:], BIAS, *RESULT], {"transB": 1}),
    (MICROSOFT, "QGemm", [ROWS[0][0], *ROWS[1:], *COLUMNS], {"alpha": 0.5}),
    (MICROSOFT, "DynamicQuantizeMatMul", [random(2, 5, 32), *COLUMNS, random(6)], {}),
    (MICROSOFT, "MatMulIntegerToFloat", [ROWS[0], COLUMNS[0], ROWS[1], COLUMNS[1], ROWS[2], COLUMNS[2]], {}),
    (MICROSOFT, "MatMulNBits", [*NIBBLES, random(12)], PACKED),
    (MICROSOFT, "MatMulNBits", [*NIBBLES, random(6, 2), random(6, 1, dtype=u8)], PACKED),
    (MICROSOFT, "MatMulNBits", [*NIBBLES, random(6, 2), random(6, 2), None, random(6)], PACKED),
    (MICROSOFT, "GatherBlockQuantized", [random(5, 16, dtype=u8), [[4, 0]], random(5, 2)], {"block_size": 16}),
    (MICROSOFT, "QLinearAveragePool", [*IMAGE, *RESULT], LONG_WINDOW),
    (MICROSOFT, "QLinearAveragePool", [*IMAGE, *RESULT], {**LONG_WINDOW, "ceil_mode": 1}),
    (MICROSOFT, "NhwcMaxPool", IMAGE[:1], {"kernel_shape": [5, 3], "strides": [2, 2], "pads": [0, 1, 0, 1]}),
    *(
        (MICROSOFT, "MatMulBnb4", [random(2, 3, k), random((k * 5 + 1) // 2, dtype=u8), random(-(-k * 5 // 16))],
         {"K": k, "N": 5, "block_size": 16, "quant_type": kind})
        for k in (32, 7) for kind in (0, 1)
    ),
    (MICROSOFT, "QAttention", [*PROJECTION, f32(0.002), np.int32([5, 2]), ROWS[2], i8(0)], {"num_heads": 2}),
    (MICROSOFT, "QAttention", [*PROJECTION, np.linspace(0.001, 0.002, 24, dtype=f32), np.tri(2, 5, 2, np.int32)],
     {"num_heads": 2, "scale": 0.1}),
    (MICROSOFT, "QAttention", [*PROJECTION, f32(0.002), None, ROWS[2], i8(3), random(2, 2, 2, 3, 4)],
     {"num_heads": 2, "unidirectional": 1, "outputs": 2}),
    (MICROSOFT, "QEmbedLayerNormalization", [TOKENS, SEGMENTS, *TABLES, SEGMENTS, *ENCODINGS], {"outputs": 2}),
    (MICROSOFT, "QEmbedLayerNormalization",
     [TOKENS, None, *TABLES[:2], None, *TABLES[3:], None,
      *(None if n % 5 == 2 else x for n, x in enumerate(ENCODINGS))], {"outputs": 2, "epsilon": 0.1}),
    (MICROSOFT, "DynamicQuantizeLSTM", lstm_operands(1, ()), {"hidden_size": 3, "outputs": 3}),
    (MICROSOFT, "DynamicQuantizeLSTM", lstm_operands(1, (), np.int32([2, 2])),
     {"hidden_size": 3, "direction": "reverse", "input_forget": 1, "clip": 0.5}),
    (MICROSOFT, "DynamicQuantizeLSTM", lstm_operands(2, (12,), None, *random(2, 2, 2, 3), random(2, 9)),
     {"hidden_size": 3, "direction": "bidirectional", "outputs": 3}),
]  # fmt: skip


@pytest.mark.parametrize(("domain", "op", "inputs", "attributes"), CASES, ids=[case[1] for case in CASES])
def test_an_operator_agrees_with_onnx_runtime(domain, op, inputs, attributes):
    assert_agrees(*one_node(op, *inputs, domain=domain, **attributes))


def test_a_product_of_float8():
    """The quantiser puts it in ONNX Runtime's domain, where that has no kernel for it."""
    a, b, zero = (np.array(x, float8_e4m3fn) for x in ([[1, 2]], [[3], [-0.5]], 0))
    model, _ = one_node("QLinearMatMul", a, f32(2), zero, b, f32(3), zero, f32(4), zero, domain=MICROSOFT)
    assert compiled(model)(a).astype(f32).tolist() == [[3]]


def test_bnb4_weights_may_be_untransposed():
    """ONNX Runtime's CPU kernel ignores `transB`."""
    stored, options = (random(80, dtype=u8), random(10)), {"K": 32, "N": 5, "block_size": 16, "quant_type": 1}
    model, feeds = one_node("MatMulBnb4", np.eye(32, dtype=f32), *stored, domain=MICROSOFT, **options)
    (columns,) = judge(model)(feeds)
    model, feeds = one_node("MatMulBnb4", np.eye(5, dtype=f32), *stored, domain=MICROSOFT, transB=0, **options)
    np.testing.assert_allclose(compiled(model)(**feeds), columns.T, rtol=1e-6)


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_has_the_meaning_of_its_opset(opset):
    graph = (
        f"g (uint8[2, 4, 7, 6] x) => (y) {{ y = {MICROSOFT}.QLinearSoftmax<axis = 2, opset = {opset}>(x, s, z, t, u) }}"
    )
    assert_agrees(parse(graph, s=IMAGE[1], z=IMAGE[2], t=f32(1 / 256), u=u8(0)), {"x": IMAGE[0]})


@pytest.mark.parametrize("op", ["ConvInteger", "MatMulInteger"])
def test_a_zero_point_that_is_known_late(op):
    x, w = (IMAGE[0], random(3, 4, 3, 3, dtype=u8)) if op == "ConvInteger" else (ROWS[0], COLUMNS[0])
    attributes = "<pads = [1, 1, 0, 2]>" if op == "ConvInteger" else ""
    graph = f"g (float{list(x.shape)} x) => (y) {{ q, s, z = DynamicQuantizeLinear(x) y = {op}{attributes}(q, w, z) }}"
    assert_agrees(parse(graph, w=w), {"x": random(*x.shape)})


@pytest.mark.parametrize("name", FORMATS)
def test_a_packed_format_agrees_with_onnxs_reference(name):
    elements, size, _ = FORMATS[name]
    # With this bit clear in every other byte, all scales are finite.
    blocks = random(3, size, dtype=u8) & u8([255, 191] * size)[:size]
    model, feeds = one_node("DequantizePacked", blocks.ravel(), opset=29, format=name, shape=[3, elements])
    np.testing.assert_array_equal(compiled(model)(blocks.ravel()), ReferenceEvaluator(model).run(None, feeds)[0])


def test_a_qdq_model_gives_the_same_bits_after_saving(tmp_path):
    graph = """g (uint8[2, 5, 32] x) => (y) {
        a = DequantizeLinear(x, s, z)
        b = DequantizeLinear(w, t, u)
        c = MatMul(a, b)
        y = QuantizeLinear(c, s, z)
    }"""
    network = from_proto(parse(graph, s=ROWS[1], z=ROWS[2], **dict(zip("wtu", COLUMNS, strict=True))))
    network.save(tmp_path / "model.rabbet")
    saved = rb.load(tmp_path / "model.rabbet")
    assert "integer_matmul" in rewritten(lambda x: saved.build({"x": x}, {}).outputs["y"], ROWS[0]).ops
    np.testing.assert_array_equal(*(rb.compile(each, backends=["reference"])(ROWS[0]) for each in (saved, network)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_cases_that_other_engines_got_wrong(backend):
    need_backend(backend)
    graph = """g (float[6] x, int8[2, 2] q) => (ties, moved) {
        ties = QuantizeLinear(x, half, one)
        real = DequantizeLinear<axis = -1>(q, scales, zeros)
        moved = Transpose(real)
    }"""
    model = compiled(
        parse(graph, half=f32(0.5), one=i8(1), scales=f32([0.5, 2]), zeros=i8([0, 1])), [backend, "reference"]
    )
    ties, moved = model(f32([0.25, 0.75, 1.25, 1.75, -0.25, -0.75]), i8([[1, 1], [4, 4]]))
    assert ties.tolist() == [1, 3, 3, 5, 1, -1]
    assert moved.tolist() == [[0.5, 2], [0, 6]]


def outputs_close_to_onnx_runtimes(path, inputs, backends):
    """Ours and theirs. Floats feed quantisers in these models, so they are judged by their direction."""
    model = rb.compile(rb.load(path), backends=backends)
    feeds = {spec.name: x for spec, x in zip(model.inputs, inputs, strict=True)}
    (got,), (want,) = model.run(feeds).values(), judge(path)(feeds)
    assert np.vdot(got, want) / np.linalg.norm(got) / np.linalg.norm(want) > 0.99
    return got, want


@pytest.mark.parametrize("backends", [["reference"], None], ids=["reference", "default"])
def test_minilm_with_dynamic_quantization(backends):
    outputs_close_to_onnx_runtimes(models.load("minilm_quantized").path, models.tokens(16), backends)


@pytest.mark.torch
def test_resnet50_in_qdq_form():
    exported = models.load("resnet50_qdq")
    got, want = outputs_close_to_onnx_runtimes(exported.path, exported.inputs, None)
    assert got.argmax() == want.argmax()
    np.testing.assert_array_equal(got, rb.compile(rb.load(exported.path), backends=["reference"])(*exported.inputs))
