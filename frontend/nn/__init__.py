"""Neural-network layers that the Array API lacks. Tensors are channels-last, and NumPy arrays are constants."""

from rabbet.frontend.nn.activations import (
    elu,
    erf,
    gelu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    log_softmax,
    prelu,
    relu,
    relu6,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from rabbet.frontend.nn.attention import attention, rotary
from rabbet.frontend.nn.compressed import blockwise_embedding, blockwise_linear, weight
from rabbet.frontend.nn.control import cond, scan, while_loop
from rabbet.frontend.nn.convolution import conv, conv1d, conv2d, conv3d, depthwise_conv2d, linear
from rabbet.frontend.nn.detection import detection_post_process, non_max_suppression
from rabbet.frontend.nn.integer import integer_conv, integer_matmul
from rabbet.frontend.nn.normalization import (
    batch_norm,
    group_norm,
    instance_norm,
    l2_normalize,
    layer_norm,
    local_response_norm,
    rms_norm,
)
from rabbet.frontend.nn.pooling import avg_pool, l2_pool, max_pool
from rabbet.frontend.nn.quantized import Encoding, Quantized
from rabbet.frontend.nn.quantized.affine import dequantize, fake_quantize, quantize
from rabbet.frontend.nn.quantized.recurrent import QuantizedGate, quantized_lstm, quantized_lstm_cell
from rabbet.frontend.nn.rearranging import (
    batch_to_space,
    channel_shuffle,
    depth_to_space,
    pad,
    space_to_batch,
    space_to_depth,
)
from rabbet.frontend.nn.recurrent import gru, lstm, rnn
from rabbet.frontend.nn.resizing import resize, resize_image
from rabbet.frontend.nn.selecting import gather_nd, one_hot, scatter_nd, top_k, update_slice
from rabbet.frontend.nn.transposed import conv_transpose

__all__ = [
    "Encoding",
    "Quantized",
    "QuantizedGate",
    "attention",
    "avg_pool",
    "batch_norm",
    "batch_to_space",
    "blockwise_embedding",
    "blockwise_linear",
    "channel_shuffle",
    "cond",
    "conv",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose",
    "depth_to_space",
    "depthwise_conv2d",
    "dequantize",
    "detection_post_process",
    "elu",
    "erf",
    "fake_quantize",
    "gather_nd",
    "gelu",
    "group_norm",
    "gru",
    "hard_sigmoid",
    "hard_swish",
    "instance_norm",
    "integer_conv",
    "integer_matmul",
    "l2_normalize",
    "l2_pool",
    "layer_norm",
    "leaky_relu",
    "linear",
    "local_response_norm",
    "log_softmax",
    "lstm",
    "max_pool",
    "non_max_suppression",
    "one_hot",
    "pad",
    "prelu",
    "quantize",
    "quantized_lstm",
    "quantized_lstm_cell",
    "relu",
    "relu6",
    "resize",
    "resize_image",
    "rms_norm",
    "rnn",
    "rotary",
    "scan",
    "scatter_nd",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "space_to_batch",
    "space_to_depth",
    "top_k",
    "update_slice",
    "weight",
    "while_loop",
]
