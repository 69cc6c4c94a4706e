"""From a session's model and options to the network that it runs."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx.external_data_helper import load_external_data_for_model

import rabbet as rb
from rabbet.compat.onnxruntime import errors
from rabbet.compat.onnxruntime.options import SessionOptions

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_REFUSED = {
    ("ep.context_enable", "1"): "it writes no EPContext models; its compiled plans are cached by themselves",
    ("session.load_model_format", "ORT"): "it reads ONNX files, and not the ORT format",
    ("session.save_model_format", "ORT"): "it does not write the ORT format",
}


def _read(source: str | bytes) -> onnx.ModelProto:
    """The model without its external data."""
    name = "the buffer" if isinstance(source, bytes) else source
    if isinstance(source, str) and not os.path.isfile(source):
        raise errors.NoSuchFile.of(f"there is no file {source}")
    try:
        return onnx.load_model_from_string(source if isinstance(source, bytes) else Path(source).read_bytes())
    except DecodeError:
        raise errors.InvalidProtobuf.of(f"{name} is cut short or damaged, or is no ONNX file") from None


def load(source: str | bytes, options: SessionOptions) -> rb.Network:
    for (key, value), reason in _REFUSED.items():
        if options.entries.get(key) == value:
            raise errors.NotImplemented.of(f"rabbet cannot honour {key}={value}: {reason}")
    if options.initializers or (isinstance(source, bytes) and _DATA_FOLDER in options.entries):
        given: object = _completed(source, options).SerializeToString()
    else:
        given = source if isinstance(source, bytes) else Path(source)
    try:
        network = rb.load(given)
    except rb.ModelError as error:
        raise (errors.InvalidGraph if _read(source).HasField("graph") else errors.InvalidArgument).of(error) from error
    if not network.declarations:
        raise errors.InvalidProtobuf.of("the model is no ONNX file; rb.load reads it")
    if options.optimized_model_filepath:
        _save(source, options, has_external_data=len(network.files) > 1)
    return network


def _completed(source: str | bytes, options: SessionOptions) -> onnx.ModelProto:
    """The model with the options' initializers in place of its own, and with its external data."""
    model = _read(source)
    for stored in model.graph.initializer:
        if stored.name in options.initializers:
            given = onnx.numpy_helper.from_array(options.initializers[stored.name].numpy(), stored.name)
            if (given.data_type, given.dims) != (stored.data_type, stored.dims):
                raise errors.Fail.of(f"the value for initializer {stored.name!r} has another type or shape than that")
            stored.CopyFrom(given)
    folder = os.path.dirname(os.path.abspath(source)) if isinstance(source, str) else options.entries.get(_DATA_FOLDER)
    if folder is not None:
        load_external_data_for_model(model, folder)
    return model


def _save(source: str | bytes, options: SessionOptions, *, has_external_data: bool) -> None:
    """Programs load this file next time. Our rewrites have no ONNX form, so it holds the model as it is."""
    target = Path(options.optimized_model_filepath)
    if target.suffix == ".ort":
        raise errors.NotImplemented.of(f"rabbet does not write the ORT format, which {target} asks for")
    if isinstance(source, str) and target.exists() and target.samefile(source):
        return
    model, data = _completed(source, options), target.with_name(f"{target.name}.data")
    if has_external_data:
        data.unlink(missing_ok=True)  # onnx would append to it.
    onnx.save(model, target, "protobuf", save_as_external_data=has_external_data, location=data.name)


def fixed_sizes(network: rb.Network, options: SessionOptions) -> dict[str, int]:
    """The sizes that the options give to open dimensions, by those dimensions' names."""
    inputs = [network.declarations[spec.name] for spec in network.inputs]
    axes = [pair for x in inputs for pair in zip(x.shape or (), x.denotations, strict=True) if isinstance(pair[0], str)]
    sizes = {str(n): options.sizes_by_name.get(str(n), options.sizes_by_denotation.get(x.lower())) for n, x in axes}
    return {name: size for name, size in sizes.items() if size is not None}


def as_fed(network: rb.Network, sizes: dict[str, int]) -> rb.Network:
    """With the fixed sizes. An input that is declared a scalar takes any shape, as in ONNX Runtime."""
    shapes: dict[str, list[int | str | None] | None] = {}
    for spec in (*network.inputs, *network.overridable):
        written = network.declarations[spec.name].shape or ()
        if spec.shape == ():
            shapes[spec.name] = None
        elif spec.shape and sizes.keys() & written:
            shapes[spec.name] = [sizes.get(str(name), n) for name, n in zip(written, spec.shape, strict=True)]
    return network.with_input_shapes(shapes) if shapes else network
