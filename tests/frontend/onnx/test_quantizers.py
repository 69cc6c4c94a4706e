"""What `onnxruntime.quantization` makes of small models gives ONNX Runtime's answers."""

from functools import partial
from itertools import product

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import rabbet as rb
from tests.support import random, relative_error
from tests.support.onnx_models import MICROSOFT, judge, parse


def weights(**shapes):
    return {name: random(*shape, seed=seed) / 4 for seed, (name, shape) in enumerate(shapes.items())}


IDS, MASK = np.int32([[1, 5, 2, 8], [0, 6, 6, 3]]), np.int32([[1, 1, 1, 1], [1, 1, 0, 0]])
MODELS = {
    "recurrent": (
        """g (int32[2, 4] ids) => (float[2, 2, 4, 6] y) {
            x = Gather (table, ids)  h = LSTM <hidden_size = 32, direction = "bidirectional"> (x, w, r, b)
            y = MatMul (h, head)
        }""",
        weights(table=(9, 32), w=(2, 128, 32), r=(2, 128, 32), b=(2, 256), head=(32, 6)),
        {"ids": IDS},
    ),
    "fused transformer": (
        f"""g (int32[2, 4] ids, int32[2, 4] mask) => (float[2, 4, 6] y) {{
            x, lengths = {MICROSOFT}.EmbedLayerNormalization (ids, mask, words, places, kinds, scale, shift, mask)
            a = {MICROSOFT}.Attention <num_heads = 2> (x, w, b, lengths)  y = MatMul (a, head)
        }}""",
        weights(words=(9, 32), places=(4, 32), kinds=(2, 32), scale=(32,), shift=(32,))
        | weights(w=(32, 96), b=(96,), head=(32, 6)),
        {"ids": IDS, "mask": MASK},
    ),
    "convolutional": (
        """g (float[2, 3, 6, 6] x) => (float[2, 6] y) {
            c = Conv (x, w, b)  r = Relu (c)  p = MaxPool <kernel_shape = [5, 2], strides = [2, 2]> (r)
            f = Flatten (p)  y = MatMul (f, head)
        }""",
        weights(w=(16, 3, 3, 3), b=(16,), head=(32, 6)),
        {"x": random(2, 3, 6, 6)},
    ),
}  # fmt: skip

# Without VNNI, ONNX Runtime's own sums saturate unless the weights have 7 bits.
OPTIONS = {"reduce_range": True, "extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT}}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, *feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def dynamic(path, feeds, per_channel):
    quantization.quantize_dynamic(path, path, per_channel=per_channel, **OPTIONS)


def static(path, feeds, format):
    quantization.quantize_static(path, path, Samples(feeds), format, ["Conv", "MatMul", "Relu", "MaxPool"], **OPTIONS)


def weight_only(path, feeds, quantizer):
    quantizer = quantizer(onnx.load(path))
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


QUANTIZERS = {
    "dynamic": partial(dynamic, per_channel=False),
    "dynamic by channel": partial(dynamic, per_channel=True),
    "QDQ": partial(static, format=QuantFormat.QDQ),
    "QOperator": partial(static, format=QuantFormat.QOperator),
    "4-bit": partial(weight_only, quantizer=partial(MatMulNBitsQuantizer, block_size=16)),
    "4-bit QDQ": partial(
        weight_only, quantizer=partial(MatMulNBitsQuantizer, block_size=16, quant_format=QuantFormat.QDQ)
    ),
    "FP4": partial(weight_only, quantizer=partial(MatMulBnb4Quantizer, quant_type=0, block_size=64)),
    "NF4": partial(weight_only, quantizer=partial(MatMulBnb4Quantizer, quant_type=1, block_size=64)),
}


# The quantiser itself fails on the one that is left out.
@pytest.mark.parametrize(
    ("name", "quantizer"), [pair for pair in product(MODELS, QUANTIZERS) if pair != ("fused transformer", "QOperator")]
)
def test_a_quantised_model_agrees_with_onnx_runtime(name, quantizer, tmp_path):
    (graph, stored, feeds), path = MODELS[name], tmp_path / "model.onnx"
    original = parse(graph, opset=21, **stored)
    del original.opset_import[1]
    for node in original.graph.node:
        node.name = node.output[0]
    onnx.save(original, path)
    QUANTIZERS[quantizer](path, feeds)
    (want,), (exact,) = judge(path)(feeds), judge(original)(feeds)
    for backends in (["reference"], None):
        # Far closer to the quantised model's answer than that is to the float model's.
        got = rb.compile(rb.load(path), backends).run(feeds)["y"]
        assert relative_error(got, want) < relative_error(want, exact) / 10
