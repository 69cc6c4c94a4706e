"""The operators of the layers that are recorded as one node, for lowering and backends to recognise."""

from rabbet.frontend.layers import operator_of
from rabbet.frontend.nn import activations, compressed, detection, integer, normalization, selecting
from rabbet.frontend.nn.attention import _attention
from rabbet.frontend.nn.quantized import affine, blockwise, fixed_point
from rabbet.frontend.xp import searching
from rabbet.graph import Composite, attributes

relu: Composite[attributes.Plain] = operator_of(activations.relu)
relu6: Composite[attributes.Plain] = operator_of(activations.relu6)
prelu: Composite[attributes.Plain] = operator_of(activations.prelu)
sigmoid: Composite[attributes.Plain] = operator_of(activations.sigmoid)
silu: Composite[attributes.Plain] = operator_of(activations.silu)
gelu: Composite[attributes.Gelu] = operator_of(activations.gelu)

softmax: Composite[attributes.Axis] = operator_of(activations._softmax)
layer_norm: Composite[attributes.LayerNorm] = operator_of(normalization._layer_norm)
rms_norm: Composite[attributes.LayerNorm] = operator_of(normalization._rms_norm)
group_norm: Composite[attributes.GroupNorm] = operator_of(normalization._group_norm)
blockwise_matmul: Composite[attributes.BlockwiseMatmul] = operator_of(compressed._blockwise_matmul)
streamed_matmul: Composite[attributes.Plain] = operator_of(compressed.streamed_matmul)
attention: Composite[attributes.Attention] = operator_of(_attention)
update_slice: Composite[attributes.Axis] = operator_of(selecting._update_slice)
top_places: Composite[attributes.TopK] = operator_of(searching.top_places)
true_places: Composite[attributes.Count] = operator_of(searching.true_places)
suppress: Composite[attributes.Suppression] = operator_of(detection.suppress)

integer_conv: Composite[attributes.Conv] = operator_of(integer.integer_conv)
integer_matmul: Composite[attributes.Plain] = operator_of(integer.integer_matmul)
quantize: Composite[attributes.ToDType] = affine.QUANTIZE
dequantize: Composite[attributes.Plain] = affine.DEQUANTIZE
dequantize_blocks: Composite[attributes.Blocks] = blockwise.DEQUANTIZE_BLOCKS
requantize: Composite[attributes.ToDType] = operator_of(affine.requantize)
fixed_point_multiply: Composite[attributes.FixedPoint] = operator_of(fixed_point.fixed_point_multiply)
