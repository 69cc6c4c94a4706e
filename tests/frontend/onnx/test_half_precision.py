"""A norm of half-precision tensors computes in float32, and rounds once."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import rabbet as rb
from rabbet import nn
from tests.support import CPU_BACKENDS
from tests.support.onnx_models import MICROSOFT, compiled, one_node

# The sum of two of these passes 65,504. So does the first one's norm times `SCALE`, until `SHIFT` is added.
X = np.float32([[[60000, -20000, -23000, -17000], [50000, 900, -45000, 33000]]])
SCALE, SHIFT, ONES = np.float32([50000, 3, 5, 7]), np.float32([-30000, 4, 6, 8]), np.ones(4, np.float32)
CHANNELS = X[:, :1].repeat(4, axis=1)
IDS = np.int32([[0, 1]])
GROUPS = {"groups": 1, "activation": 1}

OPERATORS = [
    ("", "LayerNormalization", [X, SCALE, SHIFT], {}),
    ("", "RMSNormalization", [X, SHIFT / 3], {"opset": 23}),
    ("", "SimplifiedLayerNormalization", [X, SHIFT / 3], {}),
    ("", "InstanceNormalization", [CHANNELS, SCALE, SHIFT], {}),
    ("", "GroupNormalization", [X[:, :1].mT, SCALE, SHIFT], {"num_groups": 1, "opset": 21}),
    ("", "BatchNormalization", [CHANNELS, ONES, -ONES * 30000, -ONES * 30000, ONES], {}),
    ("", "MeanVarianceNormalization", [X], {"axes": [2]}),
    ("", "LpNormalization", [X], {}),
    ("", "LRN", [CHANNELS[..., None]], {"size": 3}),
    (MICROSOFT, "SkipLayerNormalization", [X, X, SCALE, SHIFT, X[0, 0]], {}),
    (MICROSOFT, "SkipSimplifiedLayerNormalization", [X, X, ONES, X[0, 0]], {}),
    (MICROSOFT, "EmbedLayerNormalization", [IDS, IDS, X[0], X[0], X[0], SCALE, SHIFT], {}),
    (MICROSOFT, "GroupNorm", [X[None, :, :1], SCALE, SHIFT], GROUPS),
    (MICROSOFT, "SkipGroupNorm", [X[None], ONES, ONES, X[0, :1], X[0, 0]], GROUPS),
]

LAYERS = {
    "layer_norm": nn.layer_norm,
    "rms_norm": lambda x, scale, shift: nn.rms_norm(x, shift / 4),
    "group_norm": lambda x, scale, shift: nn.group_norm(x[0], 1, scale, shift),
    "instance_norm": lambda x, scale, shift: nn.instance_norm(x.mT, scale[:2], shift[:2]),
}


def assert_rounds_once(run, operands, dtype):
    narrow = [x.astype(dtype) if x.dtype == np.float32 else x for x in operands]
    want = run([x.astype(np.float32) if x.dtype == dtype else x for x in narrow]).astype(dtype)
    assert np.isfinite(want).all()
    np.testing.assert_array_equal(run(narrow), want, strict=True)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize(("domain", "op", "operands", "attributes"), OPERATORS, ids=[case[1] for case in OPERATORS])
def test_an_operator(domain, op, operands, attributes, dtype, backend):
    def run(operands):
        model, feeds = one_node(op, *operands, domain=domain, **attributes)
        return compiled(model, dict.fromkeys([backend, "reference"]))(**feeds)

    assert_rounds_once(run, operands, dtype)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name, dtype):
    model = rb.compile(rb.trace(LAYERS[name]), ["reference"])
    assert_rounds_once(lambda operands: model(*operands), [X, SCALE, SHIFT], dtype)


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("skip", [X[0, :1], -X[None] / 2], ids=["by channel", "by pixel"])
def test_a_skip_group_norm_is_the_group_norm_of_its_sum(skip, channels_last):
    def laid_out(x):
        return x if channels_last or x.ndim < 4 else np.moveaxis(x, -1, 1)

    options = {"domain": MICROSOFT, "channels_last": channels_last, "groups": 2, "activation": 1}
    total = laid_out(X[None] + skip + SHIFT)
    fused, feeds = one_node(
        "SkipGroupNorm", laid_out(X[None]), SCALE, ONES, laid_out(skip), SHIFT, outputs=2, **options
    )
    want = compiled(one_node("GroupNorm", total, SCALE, ONES, **options)[0])(total)
    np.testing.assert_equal(compiled(fused)(**feeds), (want, total))
