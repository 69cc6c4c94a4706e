"""Layers on quantised tensors. Where LiteRT has the layer, they give the bits of its reference kernel."""

from rabbet.frontend.nn.quantized.blockwise import Blockwise
from rabbet.frontend.nn.quantized.encoding import Encoding, Quantized

__all__ = ["Blockwise", "Encoding", "Quantized"]
