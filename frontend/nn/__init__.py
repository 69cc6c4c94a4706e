"""Neural-network layers that the Array API lacks. Tensors are channels-last, and NumPy arrays are constants."""

from rabbet.frontend.nn.activations import erf, gelu, leaky_relu, prelu, relu, relu6, sigmoid, silu, softmax
from rabbet.frontend.nn.attention import attention
from rabbet.frontend.nn.control import cond, scan, while_loop
from rabbet.frontend.nn.convolution import conv, conv1d, conv2d, conv3d, depthwise_conv2d, linear
from rabbet.frontend.nn.integer import integer_conv, integer_matmul
from rabbet.frontend.nn.normalization import batch_norm, layer_norm
from rabbet.frontend.nn.pooling import avg_pool, max_pool

__all__ = [
    "attention",
    "avg_pool",
    "batch_norm",
    "cond",
    "conv",
    "conv1d",
    "conv2d",
    "conv3d",
    "depthwise_conv2d",
    "erf",
    "gelu",
    "integer_conv",
    "integer_matmul",
    "layer_norm",
    "leaky_relu",
    "linear",
    "max_pool",
    "prelu",
    "relu",
    "relu6",
    "scan",
    "sigmoid",
    "silu",
    "softmax",
    "while_loop",
]
