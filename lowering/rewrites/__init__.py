"""Rewrites: small rules that make a graph cheaper, and change its results by rounding at most."""

from rabbet.graph import Graph
from rabbet.lowering.rewrites import (
    activations,
    arithmetic,
    attention,
    compressed,
    control,
    epilogues,
    folding,
    layout,
    movement,
    normalization,
    qdq,
    reshapes,
    shifted_windows,
    slices,
    sums,
    tables,
    windows,
    zero_points,
)
from rabbet.lowering.rewrites.driver import Log, Phase, Step, run

__all__ = ["Log", "Step", "fold", "optimize", "simplify"]

_TIDY = (*movement.RULES, *arithmetic.RULES, *control.RULES)
_RECOGNIZE = (*normalization.RULES, *activations.RULES, *attention.RULES, *shifted_windows.RULES)
_QUANTIZED = qdq.RULES

_SIMPLIFY = [Phase(*_TIDY, *sums.RULES)]
_RECOGNITION = [
    Phase(*_TIDY),
    # Layers are recognised as they were exported, and again once transposes no longer cut through them.
    Phase(*_TIDY, *_RECOGNIZE, windows.space_to_batch_as_dilation),
    # A patch's best order depends on those of the patches after it, which the first sweep has not yet chosen.
    Phase(*_TIDY, *reshapes.RULES, sweeps=[layout.choose_layouts] * 2),
    Phase(*_TIDY, *_RECOGNIZE, *_QUANTIZED),
]
_FOLDING = Phase(
    *_TIDY, *reshapes.RULES, *epilogues.RULES, *folding.RULES, *windows.RULES, *tables.RULES, *slices.RULES
)
_OPTIMIZE = [
    *_RECOGNITION,
    # What integer products have not taken stays compressed, before anything is folded into it.
    Phase(*_TIDY, *compressed.RULES, *attention.DECODER_RULES),
    _FOLDING,
    Phase(
        *_TIDY,
        layout.transpose_before_enlarging,
        folding.merge_sibling_matmuls,
        folding.split_gated_matmul,
        compressed.merge_siblings,
        zero_points.centre_weights,
    ),
    Phase(*_TIDY, *sums.RULES),
]


def simplify(graph: Graph, log: Log | None = None) -> Graph:
    """Remove what is empty, idle or repeated, and split very long sums. Backends rely on this."""
    return run(graph, _SIMPLIFY, log)


def fold(graph: Graph) -> Graph:
    """The part of `optimize` that gives each product its final weights. It merges none, as that depends on sizes."""
    return run(graph, [*_RECOGNITION, Phase(*_TIDY, *compressed.RULES), _FOLDING])


def optimize(graph: Graph, log: Log | None = None) -> Graph:
    """Simplify, recognise layers that were spelt out, cancel transposes, and fold constants into weights."""
    return run(graph, _OPTIMIZE, log)
