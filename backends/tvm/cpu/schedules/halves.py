"""Which products a processor multiplies faster in a half type than in float32."""

from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.schedules.amx import fills_tiles
from rabbet.backends.tvm.cpu.schedules.convolutions import merged_taps, spare_channels
from rabbet.backends.tvm.cpu.schedules.winograd import lines, squares
from rabbet.graph import DType, Node, dtypes
from rabbet.graph.dims import is_open
from rabbet.lowering.contraction import Contraction

# In a shallower product, converting the operands and the results takes the time that multiplying saves.
_LEAST_DEPTH = {"tiles": 32, "vectors": 64}


def is_faster_in(half: DType, node: Node, machine: Machine) -> bool:
    product = Contraction.of(node)
    if product is None or not product.w.is_constant or is_open(product.depth):
        return False
    if product.is_depthwise and product.batches > 1:
        return False
    # Vectors of halves double the rate at most. Winograd's algorithm, in float32, does as much.
    by_winograd = squares.has_its_window(node) or lines.halves_the_work(node)
    suits_vectors = product.depth >= _LEAST_DEPTH["vectors"] and not by_winograd
    if half == dtypes.float16:
        return "fullfp16" in machine.features and suits_vectors
    depth = merged_taps(node) * (product.w.shape[-2] + spare_channels(node, machine))
    if depth % 2 == 0 and fills_tiles(product, depth // 2, machine):
        return product.depth >= _LEAST_DEPTH["tiles"]
    # The vector instruction doubles the rate on AMD's processors alone.
    is_doubled = "avx512bf16" in machine.features and machine.cpu.startswith("znver") and product.w.shape[-2] % 2 == 0
    return is_doubled and suits_vectors
