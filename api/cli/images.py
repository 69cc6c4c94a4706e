"""Pictures as inputs: resized, laid out and scaled for the model, with each choice stated."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rabbet.cli.terminal import note, optional
from rabbet.graph import InputError, NDArray, Spec, dtypes


class Scale(NamedTuple):
    """A pixel from 0 to 255 becomes `(pixel - mean) / deviation`."""

    description: str
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


_SCALES = {
    "unit": Scale("from 0 to 1", (0,), (255,)),
    "signed": Scale("from -1 to 1", (127.5,), (127.5,)),
    "byte": Scale("from 0 to 255", (0,), (1,)),
    "imagenet": Scale("by ImageNet's mean and deviation", (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
}
_MODES = {1: "L", 3: "RGB"}


def add_arguments(add: Callable[..., object]) -> None:
    add("--layout", type=str.lower, choices=["nhwc", "nchw"], help="of an image input; default: told from its shape")
    add("--scale", choices=_SCALES, help="of an image's pixels; default: unit, or an 8-bit input's whole range")
    add("--bgr", action="store_true", help="give an image's channels as blue, green, red")


def read(path: Path, spec: Spec, args: Namespace) -> NDArray:
    picture = _open(path)
    layout, extents = _layout(spec, args.layout)
    height, width, channels = extents["h"] or picture.height, extents["w"] or picture.width, extents["c"] or 3
    if picture.mode == "F":
        pixels = np.dstack([np.clip(picture.resize((width, height)), 0, 255)] * channels)
    else:
        pixels = np.atleast_3d(picture.convert(_MODES[channels]).resize((width, height)))
    values, scaling = _scaled(pixels, spec, args.scale)
    order = ("BGR" if args.bgr else "RGB") if channels == 3 else "grey"
    note(f"input {spec.name!r}: {path.name} at {width}x{height}, {order}, {layout.upper()}, {scaling}")
    values = values[..., ::-1] if args.bgr else values
    image = values.transpose(["hwc".index(axis) for axis in layout.removeprefix("n")])
    return np.stack([image] * (extents["n"] or 1)) if "n" in layout else np.ascontiguousarray(image)


def _layout(spec: Spec, chosen: str | None) -> tuple[str, dict[str, int | None]]:
    """The order of the input's axes, and their extents where those are fixed."""
    shape = [n if isinstance(n, int) else None for n in spec.shape or [None] * 4]
    layouts = [x[-len(shape) :] for x in ([chosen] if chosen else ["nhwc", "nchw"]) if len(shape) in (3, 4)]
    fitting = [x for x in layouts if shape[x.index("c")] in _MODES] or [x for x in layouts if not shape[x.index("c")]]
    if not fitting:
        raise InputError(f"input {spec.name!r} is {spec}, which is not an image of 1 or 3 channels; give a .npy file")
    if len(fitting) > 1:
        raise InputError(f"input {spec.name!r} is {spec}, so its channels could be first or last; give --layout")
    return fitting[0], dict(zip(fitting[0], shape, strict=True))


def _open(path: Path) -> Any:
    """The picture as a viewer shows it: upright, and with white behind what is transparent."""
    pillow, operations = (optional(f"PIL.{name}", f"reading {path} as an image") for name in ("Image", "ImageOps"))
    try:
        with pillow.open(path) as file:
            image: Any = operations.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise InputError(f"{path} is neither a .npy or .npz file nor a readable image: {error}") from None
    if image.mode.startswith(("I", "F")):
        # Converting deep grey to bytes would clip it, not scale it.
        values = np.asarray(image)
        white = (
            _white(path, values) if image.mode in ("I", "F") and (file.format, image.mode) != ("PPM", "I") else 65535
        )
        return pillow.fromarray(np.float32(values * (255 / white)))
    return pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _white(path: Path, values: NDArray) -> int:
    """The value of white in a picture of 32-bit numbers, which its file does not say: the least usual one that fits."""
    low, high = values.min(), values.max()
    whites = (1, 255, 65535) if values.dtype.kind == "f" else (255, 65535, 2**31 - 1)
    if (white := next((x for x in whites if low >= 0 and high <= x), None)) is None:
        raise InputError(f"{path} has pixels from {low} to {high}, which is no range of a picture; give a .npy file")
    note(f"{path.name} holds {values.dtype} pixels of up to {high}, so {white} is taken to be white")
    return white


def _scaled(pixels: NDArray, spec: Spec, name: str | None) -> tuple[NDArray, str]:
    dtype = dtypes.float32 if spec.dtype is None else spec.dtype
    if dtypes.is_integer(dtype) and (spec.quantization is None or (name is None and dtype.itemsize == 1)):
        if name not in (None, "byte"):
            raise InputError(f"input {spec.name!r} is {dtype} and not quantised, so it cannot take --scale {name}")
        low = -128 if dtype == dtypes.int8 else 0
        return (np.rint(pixels).astype(np.int16) + low).astype(dtype), f"from {low} to {low + 255}"
    scale = _SCALES[name or "unit"]
    if len(scale.mean) > pixels.shape[-1]:
        raise InputError(f"input {spec.name!r} has one channel, and --scale {name} is for three")
    values = (pixels - np.array(scale.mean)) / scale.deviation
    hint = "" if name else " (--scale changes that)"
    return values.astype(dtypes.float32 if spec.quantization else dtype), f"scaled {scale.description}{hint}"
