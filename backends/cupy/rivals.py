"""Where a generated kernel is likely to be faster than the libraries, and so is left the layer.

With halves, the libraries have the faster inner loops. Generated kernels start while the one before still runs, suit
narrow layers, and fuse what the libraries need another pass over memory for. The times were fitted on an H200.
"""

from collections.abc import Sequence

from rabbet.backends.cupy.tactics.matching import HALVES, FusedProduct, is_stem
from rabbet.backends.tvm.gpu.schedules.mma import tilings as mma
from rabbet.backends.tvm.gpu.target import Target
from rabbet.graph import Node
from rabbet.graph import primitives as p
from rabbet.graph.primitives import elementwise as e
from rabbet.lowering.cost import operations
from rabbet.lowering.options import Precision

# What one multiprocessor does in a nanosecond, and the nanoseconds that one more kernel takes to start.
_OPERATIONS, _BYTES, _PASS = 4500, 25, 1500
# The tiling with the least estimate tends to be one that is underestimated.
_MARGIN = 1.15
# How many times as long cuBLASLt takes, at least, if rows do not start on multiples of 16 bytes.
_UNALIGNED = 5
_WINDOW, _FEW_TURNS, _SHALLOW = 64, 4, 32


def product_is_faster(group: Sequence[Node], precision: Precision, target: Target) -> bool:
    """For a convolution or a matmul, with its epilogue."""
    node = group[0]
    if not (target.tensor_cores and mma.takes(node)):
        return False
    if node.output.dtype not in HALVES:
        return precision != "tf32"
    gemm = mma.Gemm.of(node)
    return _MARGIN * mma.tilings(gemm, target)[0].nanoseconds(gemm, target) < _library_nanoseconds(group, gemm, target)


def _library_nanoseconds(group: Sequence[Node], gemm: mma.Gemm, target: Target) -> float:
    node, (x, w) = group[0], group[0].inputs
    # Their tiles are at least 64 wide and deep, and they hardly split the depth.
    depth = gemm.taps * gemm.channels
    arithmetic = operations(node) * max(64 / gemm.columns, 1) * (2 if gemm.groups > 1 else 1) / _OPERATIONS
    # Only a convolution is padded for them.
    is_unaligned = node.op is p.matmul and (depth % gemm.vector or gemm.columns % gemm.vector)
    arithmetic *= _UNALIGNED if is_unaligned else 1
    memory = sum(v.type.nbytes for v in (x, w, node.output)) * (1.35 if depth < 64 else 1) / _BYTES
    latency = (2700 + 0.8 * depth) if gemm.taps == 1 else (4200 + 1.2 * depth)
    is_gated = gemm.taps == 1 and (gate := x.made_by(e.multiply)) and any(v.size < x.size for v in gate.inputs)
    before = is_gated or is_stem(node) or gemm.channels % gemm.vector
    fused = FusedProduct.of(group)
    after = fused.result is not group[-1].output or gemm.columns % gemm.vector
    if fused.gate:
        # cuDNN reads it in the same kernel, which is a slower one.
        latency, memory = latency + _PASS / 2, memory + fused.gate.type.nbytes / _BYTES
    passes = [v.type.nbytes for v, is_needed in ((x, before), (node.output, after)) if is_needed]
    return latency + _PASS * len(passes) + (max(arithmetic, memory) + 2 * sum(passes) / _BYTES) / target.units


def attention_is_faster(node: Node, target: Target) -> bool:
    """cuDNN's tiles are too large for few or shallow keys, and it is slower to start. A mask slows it more."""
    (batch, queries, heads, depth), keys = node.inputs[0].shape, node.inputs[1].shape[1]
    blocks = batch * heads * queries / _WINDOW / target.units
    is_brief = blocks <= 1
    if target.warp_groups and (blocks <= 1.5 or len(node.inputs) > 3 or depth <= _SHALLOW):
        return True
    return keys <= _WINDOW or (keys <= _WINDOW * _FEW_TURNS and (is_brief or depth <= _SHALLOW))
