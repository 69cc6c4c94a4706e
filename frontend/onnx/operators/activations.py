"""Activation functions."""

from collections.abc import Callable
from math import prod

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.onnx.registry import Operator, choose, number, operator
from rabbet.frontend.xp.operands import axis_of
from rabbet.graph import UnsupportedError, dtypes

operator("Relu")(nn.relu)
operator("Sigmoid")(nn.sigmoid)
operator("Softplus")(nn.softplus)
operator("HardSwish")(nn.hard_swish)
operator("Elu")(nn.elu)
operator("PRelu", since=7)(nn.prelu)


@operator("PRelu")
def prelu_by_channel(x: Array, slope: Array) -> Array:
    return nn.prelu(x, xp.reshape(slope, (-1, *[1] * (x.ndim - 2))) if slope.ndim == 1 else slope)


@operator("LeakyRelu")
def leaky_relu(x: Array, alpha: float = 0.01) -> Array:
    return nn.leaky_relu(x, alpha)


@operator("ThresholdedRelu")
def thresholded_relu(x: Array, alpha: float = 1.0) -> Array:
    return xp.where(x > alpha, x, 0)


@operator("HardSigmoid")
def hard_sigmoid(x: Array, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return nn.hard_sigmoid(x, alpha, beta)


@operator("Selu")
def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return gamma * nn.elu(x, alpha)


@operator("Celu")
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return xp.where(x < 0, alpha * xp.expm1(x / alpha), x)


@operator("Softsign")
def softsign(x: Array) -> Array:
    return x / (1 + abs(x))


@operator("Mish")
def mish(x: Array) -> Array:
    return x * xp.tanh(nn.softplus(x))


@operator("Swish")
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return nn.silu(x) if alpha == 1 else x * nn.sigmoid(alpha * x)


@operator("Gelu")
def gelu(x: Array, *, approximate: str = "none") -> Array:
    return nn.gelu(x, approximate=choose(approximate, {"none": False, "tanh": True}))


@operator("Shrink")
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return xp.astype(xp.where(x < -lambd, x + bias, xp.where(x > lambd, x - bias, 0)), x.dtype)


def _hardmax(x: Array, axis: int) -> Array:
    return xp.astype(nn.one_hot(xp.argmax(x, axis=axis), x.shape[axis], True, False, axis=axis), x.dtype)


def _along_axis(function: Callable[[Array, int], Array]) -> Operator:
    return lambda x, *, axis=-1: function(x, axis)


def _over_trailing_axes(function: Callable[[Array, int], Array]) -> Operator:
    """Before opset 13, these work on `axis` and all the axes after it, as one."""

    def apply(x: Array, *, axis: int = 1) -> Array:
        axis = axis_of(x, axis) if axis != x.ndim else axis
        return xp.reshape(function(xp.reshape(x, (*x.shape[:axis], prod(x.shape[axis:]))), -1), x.shape)

    return apply


for _name, _function in {"Softmax": nn.softmax, "LogSoftmax": nn.log_softmax, "Hardmax": _hardmax}.items():
    operator(_name)(_over_trailing_axes(_function))
    operator(_name, since=13)(_along_axis(_function))


@operator("Dropout")
def dropout(
    x: Array, ratio: Array | float | None = None, training: Array | None = None, *, seed: int = 0, is_test: int = 1
) -> tuple[Array, Array]:
    if training is not None and number(training) and (ratio is None or number(ratio)):
        raise UnsupportedError("it is in training mode; export the model for inference")
    return x, xp.ones_like(x, dtype=dtypes.bool_)
