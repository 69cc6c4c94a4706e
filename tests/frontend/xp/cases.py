"""Uses of every function of the standard, each written for any namespace `xp` and two matrices of four columns."""

import inspect

import array_api_strict as strict


def _elementwise(name):
    count = len(inspect.signature(getattr(strict, name)).parameters)
    return lambda xp, x, y: getattr(xp, name)(*(x, y)[:count])


def _floor_divide(xp, x, y):
    if xp is strict and xp.isdtype(x.dtype, "real floating"):  # It follows Python where the standard allows a choice.
        return xp.where(xp.isinf(x) | xp.isinf(y), x / y, x // y)
    return xp.floor_divide(x, y)


ELEMENTWISE = {
    **{
        name: _elementwise(name)
        for name, function in vars(strict).items()
        if getattr(function, "__module__", "").endswith("_elementwise_functions")
    },
    "floor_divide": _floor_divide,
    "clip": lambda xp, x, y: xp.clip(x, 1, 3),
    "pow": lambda xp, x, y: xp.pow(x, y % 70 if xp.isdtype(y.dtype, "integral") else y),
    "bitwise_left_shift": lambda xp, x, y: xp.bitwise_left_shift(x, y % 40),
    "bitwise_right_shift": lambda xp, x, y: xp.bitwise_right_shift(x, y % 40),
    "where": lambda xp, x, y: xp.where(x == y, x, y[:, :1]),
    "astype": lambda xp, x, y: xp.astype(x, xp.bool),
}


def _assigned(xp, x, key, value):
    x = xp.asarray(x, copy=True)
    x[key] = value
    return x


def _columns(xp, x):
    """Run-time indices into the four columns, some negative."""
    return xp.astype(x == x[:, :1], xp.int64) * 5 - 3


def _flat(xp, x):
    return xp.reshape(x, (x.size,))


MOVING = {
    "asarray": lambda xp, x, y: xp.asarray(x),
    "broadcast_arrays": lambda xp, x, y: xp.broadcast_arrays(x[:, :1], y),
    "broadcast_to": lambda xp, x, y: xp.broadcast_to(x, (2, *x.shape)),
    "concat": lambda xp, x, y: xp.concat([x, y[:, 1:]], axis=-1),
    "expand_dims": lambda xp, x, y: xp.expand_dims(x, axis=1),
    "flip": lambda xp, x, y: xp.flip(x),
    "matrix_transpose": lambda xp, x, y: xp.matrix_transpose(x),
    "meshgrid": lambda xp, x, y: xp.meshgrid(x[:, 0], _flat(xp, y)),
    "moveaxis": lambda xp, x, y: xp.moveaxis(xp.stack([x, y]), 0, -1),
    "permute_dims": lambda xp, x, y: xp.permute_dims(x, (1, 0)),
    "repeat": lambda xp, x, y: (xp.repeat(x, 2, axis=0), xp.repeat(x, xp.asarray([2, 0, 1, 3]), axis=1)),
    "reshape": lambda xp, x, y: xp.reshape(x, (-1, 2)),
    "roll": lambda xp, x, y: (xp.roll(x, (1, -6), axis=(0, 1)), xp.roll(y, 3)),
    "squeeze": lambda xp, x, y: xp.squeeze(x[:, :1], axis=1),
    "stack": lambda xp, x, y: xp.stack([x, y], axis=1),
    "take": lambda xp, x, y: xp.take(x, _flat(xp, _columns(xp, y)), axis=1),
    "take_along_axis": lambda xp, x, y: xp.take_along_axis(x, _columns(xp, y), axis=1),
    "tile": lambda xp, x, y: xp.tile(x, (2, 1, 3)),
    "tril": lambda xp, x, y: xp.tril(x, k=1),
    "triu": lambda xp, x, y: xp.triu(x, k=-1),
    "unstack": lambda xp, x, y: xp.unstack(x, axis=1),
    "__getitem__": lambda xp, x, y: x[None, ::-2, 1:],
    "__setitem__": lambda xp, x, y: _assigned(xp, x, (slice(None, None, 2), slice(1, 3)), y[::2, :2]),
    "linalg.diagonal": lambda xp, x, y: xp.linalg.diagonal(x, offset=1),
    "fft.fftshift": lambda xp, x, y: xp.fft.fftshift(x),
    "fft.ifftshift": lambda xp, x, y: xp.fft.ifftshift(x),
}

REDUCING = {
    "all": lambda xp, x, y: xp.all(x, axis=0),
    "any": lambda xp, x, y: xp.any(x),
    "argmax": lambda xp, x, y: xp.argmax(x, axis=1),
    "argmin": lambda xp, x, y: xp.argmin(x, axis=-1, keepdims=True),
    "argsort": lambda xp, x, y: xp.argsort(x, descending=True),
    "count_nonzero": lambda xp, x, y: xp.count_nonzero(x, axis=0),
    "cumulative_prod": lambda xp, x, y: xp.cumulative_prod(x, axis=1),
    "cumulative_sum": lambda xp, x, y: xp.cumulative_sum(x, axis=0, include_initial=True),
    "diff": lambda xp, x, y: xp.diff(x, n=2, append=y),
    "isin": lambda xp, x, y: xp.isin(x, y),
    "matmul": lambda xp, x, y: x.mT @ y,
    "max": lambda xp, x, y: xp.max(x, axis=1),
    "mean": lambda xp, x, y: xp.mean(x, axis=0),
    "min": lambda xp, x, y: xp.min(x, axis=1, keepdims=True),
    "prod": lambda xp, x, y: xp.prod(x, axis=0),
    "searchsorted": lambda xp, x, y: xp.searchsorted(xp.sort(_flat(xp, x)), y, side="right"),
    "sort": lambda xp, x, y: xp.sort(x, axis=0),
    "std": lambda xp, x, y: xp.std(x, axis=1),
    "sum": lambda xp, x, y: xp.sum(x),
    "tensordot": lambda xp, x, y: xp.tensordot(x, y, axes=([1], [1])),
    "var": lambda xp, x, y: xp.var(x, axis=1, correction=1),
    "vecdot": lambda xp, x, y: xp.vecdot(x, y),
    "linalg.cross": lambda xp, x, y: xp.linalg.cross(x[:, :3], y[:, 1:]),
    "linalg.matrix_norm": lambda xp, x, y: xp.linalg.matrix_norm(x),
    "linalg.outer": lambda xp, x, y: xp.linalg.outer(x[:, 0], y[:, 1]),
    "linalg.trace": lambda xp, x, y: xp.linalg.trace(x),
    "linalg.vector_norm": lambda xp, x, y: [xp.linalg.vector_norm(x, axis=1, ord=n) for n in (0, 1, 2, 3, xp.inf)],
}

CREATING = {
    "arange": lambda xp, x, y: x + xp.arange(7, 0, -2, dtype=x.dtype),
    "empty": lambda xp, x, y: _assigned(xp, xp.empty(x.shape, dtype=x.dtype), ..., x),
    "empty_like": lambda xp, x, y: _assigned(xp, xp.empty_like(x), ..., y),
    "eye": lambda xp, x, y: x + xp.eye(*x.shape, k=1, dtype=x.dtype),
    "full": lambda xp, x, y: x + xp.full((4,), 3, dtype=x.dtype),
    "full_like": lambda xp, x, y: xp.full_like(x, 2),
    "linspace": lambda xp, x, y: x + xp.linspace(0, 1, 4, endpoint=False),
    "ones": lambda xp, x, y: x + xp.ones(4, dtype=x.dtype),
    "ones_like": lambda xp, x, y: xp.ones_like(x),
    "zeros": lambda xp, x, y: x * xp.zeros(4, dtype=x.dtype),
    "zeros_like": lambda xp, x, y: xp.zeros_like(x),
    "fft.fftfreq": lambda xp, x, y: x + xp.fft.fftfreq(4, d=0.5),
    "fft.rfftfreq": lambda xp, x, y: x + xp.fft.rfftfreq(7),
}

SIZED_BY_DATA = {
    "nonzero": lambda xp, x, y: xp.nonzero(x),
    "mask": lambda xp, x, y: x[x == y],
    "repeat by counts": lambda xp, x, y: xp.repeat(x, xp.count_nonzero(y, axis=0), axis=1),
    "unique_all": lambda xp, x, y: xp.unique_all(x),
    "unique_counts": lambda xp, x, y: xp.unique_counts(x),
    "unique_inverse": lambda xp, x, y: xp.unique_inverse(x),
    "unique_values": lambda xp, x, y: xp.sort(xp.unique_values(x)),
}


def _definite(xp, x):
    """A well-conditioned Hermitian matrix with distinct eigenvalues."""
    return xp.conj(x).mT @ x / 256 + xp.eye(4, dtype=x.dtype) * xp.asarray([2, 6, 10, 14], dtype=x.dtype)


def _transform(name, **options):
    return lambda xp, x, y: getattr(xp.fft, name)(x, **options)


# The signs of singular vectors and eigenvectors are the solver's choice, so only their magnitudes are compared.
DECOMPOSING = {
    "linalg.cholesky": lambda xp, x, y: xp.linalg.cholesky(_definite(xp, x), upper=True),
    "linalg.det": lambda xp, x, y: xp.linalg.det(_definite(xp, x)),
    "linalg.eig": lambda xp, x, y: xp.sort(xp.abs(xp.linalg.eig(_definite(xp, x)).eigenvectors)),
    "linalg.eigh": lambda xp, x, y: [xp.abs(part) for part in xp.linalg.eigh(_definite(xp, x))],
    "linalg.eigvals": lambda xp, x, y: xp.sort(xp.abs(xp.linalg.eigvals(_definite(xp, x)))),
    "linalg.eigvalsh": lambda xp, x, y: xp.linalg.eigvalsh(_definite(xp, x)),
    "linalg.inv": lambda xp, x, y: xp.linalg.inv(_definite(xp, x)),
    "linalg.matrix_power": lambda xp, x, y: [xp.linalg.matrix_power(_definite(xp, x), n) for n in (-2, 0, 5)],
    "linalg.matrix_rank": lambda xp, x, y: xp.linalg.matrix_rank(_definite(xp, x), rtol=0.3),
    "linalg.pinv": lambda xp, x, y: xp.linalg.pinv(_definite(xp, x)[:, :3]),
    "linalg.qr": lambda xp, x, y: [xp.abs(part) for part in xp.linalg.qr(_definite(xp, x)[:, :3])],
    "linalg.slogdet": lambda xp, x, y: xp.linalg.slogdet(-_definite(xp, x)[1:, 1:]),
    "linalg.solve": lambda xp, x, y: xp.linalg.solve(_definite(xp, x), y.mT),
    "linalg.svd": lambda xp, x, y: [xp.abs(part) for part in xp.linalg.svd(_definite(xp, x)[:3, :])],
    "linalg.svdvals": lambda xp, x, y: xp.linalg.svdvals(x),
    **{
        f"fft.{name}": _transform(name, n=7, norm="ortho") for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
    },
    **{f"fft.{name}": _transform(name, norm="forward") for name in ("fftn", "ifftn", "rfftn", "irfftn")},
}

WITHOUT_ELEMENTS = {
    "broadcast_shapes", "can_cast", "finfo", "from_dlpack", "iinfo", "isdtype", "result_type",
    "__array_namespace_info__",
}  # fmt: skip
"""The functions that never reach a graph."""
