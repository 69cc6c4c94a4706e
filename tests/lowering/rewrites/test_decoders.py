"""What rewrites find in a decoder, and which weights they keep small."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.testing.case import sample
from rabbet.frontend import composites as c
from rabbet.frontend.nn.attention import AttentionOperands
from rabbet.frontend.specializing import Request, specialize
from rabbet.graph import TensorType
from rabbet.graph import primitives as p
from rabbet.lowering.rewrites import optimize
from tests.support import ROOT, relative_error
from tests.support.onnx_models import MICROSOFT, compiled, judge, one_node, parse
from tests.support.rewriting import rewritten, stored


def test_an_exported_llama_is_made_of_layers():
    network = rb.load(ROOT / "tests/runtime/decoding/exports/optimum_llama/model.onnx")
    shapes = {x.name: (1, 2, 3, 16) if "past" in x.name else (1, 5 if "mask" in x.name else 2) for x in network.inputs}
    types = {x.name: TensorType(shapes[x.name], x.dtype) for x in network.inputs}
    nodes = optimize(specialize(network, Request(types, keeps_open=True)).graph).nodes
    attentions = [AttentionOperands.of(node) for node in nodes if node.op is c.attention]
    assert [(x.query.shape[2], x.key.shape[2]) for x in attentions] == [(4, 2)] * 2
    assert attentions[0].band is attentions[1].band is not None
    assert sum(node.op is c.rms_norm for node in nodes) == 5
    # Four projections a layer, the logits', and the rotary angles'.
    assert sum(node.op is p.matmul for node in nodes) == 10
    assert not any(node.op is p.concat and node.output.ndim == 4 and node.attrs.axis == 3 for node in nodes)


def test_a_mean_square_along_another_axis_is_no_rms_norm():
    def normalize(axis):
        return lambda x: x / xp.sqrt(xp.mean(x * x, axis=axis, keepdims=True) + 1e-3)

    assert "rms_norm" in rewritten(normalize(1), sample(3, 8)).ops
    assert "rms_norm" not in rewritten(normalize(0), sample(3, 8)).ops


def test_a_band_leaves_a_query_that_sees_nothing_as_it_was():
    network = rb.Network()
    past, new = (network.input(name, (1, name, 1, 8)) for name in ("past", "new"))
    cache, mask = xp.concat([past, new], axis=1), network.input("mask", (1, 1, "new", "total"))
    network.output("y", nn.attention(new, cache, cache, mask))
    hidden = np.finfo(np.float32).min
    rows = np.float32([[hidden] * 5, [hidden, 0, hidden, -1, hidden], [-np.inf, -np.inf, hidden, hidden, -np.inf]])
    inputs = {"past": sample(1, 2, 1, 8), "new": sample(1, 3, 1, 8, seed=1), "mask": rows[None, None]}
    want = rb.compile(network, ["reference"], optimize=False).run(inputs)["y"]
    np.testing.assert_allclose(rb.compile(network, ["tvm-cpu"]).run(inputs)["y"], want, atol=1e-6)


DEPTH, COLUMNS = 256, 160


@pytest.mark.parametrize(
    ("dtype", "attributes", "blocks", "bits"),
    [
        (ml_dtypes.int4, "axis = 0, block_size = 32", (DEPTH // 32, COLUMNS), 4),
        (ml_dtypes.uint4, "axis = 0, block_size = 128", (2, COLUMNS), 4),
        (np.int8, "axis = 1", (COLUMNS,), 8),
        (np.uint8, "axis = 1, block_size = 32", (DEPTH, COLUMNS // 32), None),
    ],
)
def test_dequantised_weights_stay_integers_where_their_blocks_lie_along_the_depth(dtype, attributes, blocks, bits):
    graph = f"""g (float[rows, {DEPTH}] x) => (float y) {{
        w = DequantizeLinear <{attributes}> (steps, scales, zeros)
        y = MatMul(x, w)
    }}"""
    steps, zeros = (sample(*shape, dtype="int8").astype(dtype) for shape in ((DEPTH, COLUMNS), blocks))
    model = parse(graph, 21, steps=steps, scales=sample(*blocks, seed=2), zeros=zeros)
    ours = compiled(model, ["tvm-cpu"])
    for rows in (1, 13):
        (want,) = judge(model)(feeds := {"x": sample(rows, DEPTH)})
        assert relative_error(ours.run(feeds)["y"], want) < 1e-5
    assert ours.memory["host"].weights < DEPTH * COLUMNS * (bits / 8 + 0.2 if bits else 4.1)


@pytest.mark.parametrize(("bits", "level", "tolerance"), [(4, 0, 1e-5), (4, 4, 1e-2), (8, 4, 1e-2), (2, 0, 1e-5)])
def test_only_a_file_that_allows_it_has_its_inputs_rounded(bits, level, tolerance):
    operands = sample(5, DEPTH), sample(COLUMNS, 4, 8 * bits, dtype="uint8"), sample(COLUMNS * 4, seed=1)
    options = {"K": DEPTH, "N": COLUMNS, "bits": bits, "block_size": 64, "domain": MICROSOFT}
    model, feeds = one_node("MatMulNBits", *operands, **options, accuracy_level=level)
    (exact,) = judge(one_node("MatMulNBits", *operands, **options, accuracy_level=1)[0])(feeds)
    assert (
        tolerance / 100 * bool(level)
        <= relative_error(compiled(model, ["tvm-cpu"]).run(feeds)["out0"], exact)
        < tolerance
    )


def test_an_output_layer_of_300_million_weights_loads(tmp_path):
    out, depth = 262_144, 1152
    model, _ = one_node("MatMulNBits", sample(1, depth), 0, 0, K=depth, N=out, block_size=32, domain=MICROSOFT)
    parts = [(onnx.TensorProto.UINT8, (out, depth // 32, 16)), (onnx.TensorProto.FLOAT, (out, depth // 32))]
    for tensor, (kind, shape) in zip(model.graph.initializer, parts, strict=True):
        tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=kind, dims=shape, data_location=tensor.EXTERNAL))
        tensor.external_data.add(key="location", value="zeros")
    with (tmp_path / "zeros").open("wb") as file:
        file.truncate(out * depth // 2)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    ours = rb.compile(rb.load(tmp_path / "model.onnx"), ["tvm-cpu"])
    assert ours(sample(1, depth)).shape == (1, out)
    assert ours.memory["host"].weights <= out * depth * 0.6


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 2), ("float16", 2), ("float32", 4)])
def test_float32_weights_are_stored_as_halves_only_if_nothing_is_lost(dtype, size):
    weights, x = sample(DEPTH, COLUMNS, dtype=dtype).astype(np.float32), sample(1, DEPTH)
    network = rb.trace(lambda x: x @ stored(weights))
    model = rb.compile(network, ["tvm-cpu"])
    np.testing.assert_array_equal(model(x), rb.compile(network, ["tvm-cpu"], optimize=False)(x))
    assert model.memory["host"].weights == weights.size * size
