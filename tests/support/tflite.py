"""Writing small TFLite files, and asking LiteRT's reference kernels what they give."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import rabbet as rb


@dataclass(eq=False)
class Tensor:
    """An input, a constant, a variable or a result. Only inputs and constants have data."""

    dtype: str = "float32"
    data: np.ndarray | None = None
    scale: float | np.ndarray | None = None
    zero_point: int | np.ndarray = 0
    axis: int = 0
    shape: tuple = ()
    is_input: bool = False
    fields: dict = field(default_factory=dict)
    """Any other fields of the schema's table."""
    details: tuple[str, dict] | None = None
    """A table of quantisation details, less "Quantization", with its fields. Tensors there become their indices."""

    @property
    def parameters(self):
        """The tensors that hold its scales and zero points."""
        return [x for x in self.details[1].values() if isinstance(x, Tensor)] if self.details else []


def fed(data, **encoding):
    data = np.asarray(data)
    return Tensor(data.dtype.name, data, shape=data.shape, is_input=True, **encoding)


def stored(data, dtype=None, **encoding):
    """A constant. Python's numbers become int32 or float32."""
    if not isinstance(data, np.ndarray | np.generic):
        dtype = dtype or {"i": "int32", "f": "float32", "b": "bool"}[np.asarray(data).dtype.kind]
    data = np.asarray(data, dtype)
    return Tensor(data.dtype.name, data, shape=data.shape, **encoding)


def packed(data, dtype, **encoding):
    """A constant of any integer type, of which "int4", "uint4" and "int2" have several elements in a byte."""
    if (bits := {"int4": 4, "uint4": 4, "int2": 2}.get(dtype)) is None:
        return stored(data, dtype, **encoding)
    fields = np.unpackbits(data.astype("uint8").reshape(-1, 1), axis=1, count=bits, bitorder="little")
    return Tensor(dtype, np.packbits(fields, bitorder="little"), shape=data.shape, **encoding)


def variable(*shape, dtype="float32", **encoding):
    return Tensor(dtype, shape=shape, fields={"isVariable": True}, **encoding)


@dataclass
class Layer:
    """`options` is the name of the schema's table, less "Options", with its fields; or a custom operator's bytes."""

    op: str
    inputs: list
    outputs: list
    options: tuple[str, dict] | bytes | None = None
    intermediates: list = ()
    code: dict = field(default_factory=dict)
    """Any other fields of the schema's OperatorCode."""

    def __post_init__(self):
        self.inputs = [x if x is None or isinstance(x, Tensor) else stored(x) for x in self.inputs]


@dataclass
class Subgraph:
    """By default its inputs are the tensors that are fed, and its outputs those of the last layer."""

    layers: list
    inputs: list | None = None
    outputs: list | None = None

    def __post_init__(self):
        used = [x for layer in self.layers for x in (*layer.inputs, *layer.outputs, *layer.intermediates) if x]
        self.inputs = list(dict.fromkeys(x for x in used if x.is_input)) if self.inputs is None else self.inputs
        self.outputs = self.layers[-1].outputs if self.outputs is None else self.outputs
        parameters = [parameter for x in used for parameter in x.parameters]
        self.tensors = list(dict.fromkeys([*self.inputs, *used, *self.outputs, *parameters]))

    def indices(self, tensors):
        return [-1 if x is None else self.tensors.index(x) for x in tensors]


def table(name, /, **fields):
    made = getattr(schema, f"{name}T")()
    for key, value in fields.items():
        assert hasattr(made, key), f"{name} has no {key}"
        setattr(made, key, value)
    return made


def serialize(*subgraphs, **fields):
    return pack(model_table(*subgraphs, **fields))


def model_table(*subgraphs, signatures=(), **fields):
    model = table("Model", version=3, buffers=[table("Buffer")], operatorCodes=[], signatureDefs=list(signatures))
    model.subgraphs = [
        table(
            "SubGraph",
            tensors=[_tensor(model, graph, x, f"t{index}") for index, x in enumerate(graph.tensors)],
            operators=[_operator(model, graph, layer) for layer in graph.layers],
            inputs=graph.indices(graph.inputs),
            outputs=graph.indices(graph.outputs),
        )
        for graph in subgraphs
    ]
    vars(model).update(fields)
    return model


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _tensor(model, graph, x, name):
    fields = {"name": name, "shape": list(x.shape), "type": getattr(schema.TensorType, x.dtype.upper())}
    if x.data is not None and not x.is_input:
        fields["buffer"] = len(model.buffers)
        model.buffers.append(table("Buffer", data=np.frombuffer(x.data.tobytes(), np.uint8)))
    if x.scale is not None:
        scales, zero_points = np.broadcast_arrays(np.ravel(x.scale), x.zero_point)
        fields["quantization"] = table(
            "QuantizationParameters", scale=scales.tolist(), zeroPoint=zero_points.tolist(), quantizedDimension=x.axis
        )
    if x.details:
        kind = f"{x.details[0]}Quantization"
        named = {key: graph.tensors.index(v) if isinstance(v, Tensor) else v for key, v in x.details[1].items()}
        details = {"detailsType": getattr(schema.QuantizationDetails, kind), "details": table(kind, **named)}
        fields["quantization"] = table("QuantizationParameters", quantizedDimension=x.axis, **details)
    return table("Tensor", **fields | x.fields)


def _operator(model, graph, layer):
    is_custom = not hasattr(schema.BuiltinOperator, layer.op)
    number = getattr(schema.BuiltinOperator, "CUSTOM" if is_custom else layer.op)
    usual = {
        "builtinCode": number,
        "deprecatedBuiltinCode": min(number, 127),
        "version": 1 + (layer.op == "BROADCAST_TO"),
    }
    code = table("OperatorCode", **usual | layer.code)
    operator = table("Operator", opcodeIndex=len(model.operatorCodes))
    model.operatorCodes.append(code)
    for role in ("inputs", "outputs", "intermediates"):
        setattr(operator, role, graph.indices(getattr(layer, role)))
    if is_custom:
        code.customCode, operator.customOptions = layer.op, list(layer.options or b"")
    elif layer.options:
        name, fields = f"{layer.options[0]}Options", layer.options[1]
        union = "" if hasattr(schema.BuiltinOptions, name) else "2"
        setattr(operator, f"builtinOptions{union}Type", getattr(getattr(schema, f"BuiltinOptions{union}"), name))
        setattr(operator, f"builtinOptions{union}", table(name, **fields))
    return operator


def signature(key, index, graph, inputs=(), outputs=()):
    """The definition of a signature, with names for the inputs and the outputs of the subgraph at `index`."""

    def named(names, tensors):
        return [table("TensorMap", name=n, tensorIndex=i) for n, i in zip(names, graph.indices(tensors), strict=True)]

    ends = {"inputs": named(inputs, graph.inputs), "outputs": named(outputs, graph.outputs)}
    return table("SignatureDef", signatureKey=key, subgraphIndex=index, **ends)


def put_and_get(initial=(1.0, 2.0, 3.0), *, also=()):
    """A file whose signatures share the float32 variable "held", which CALL_ONCE sets to `initial`, or else is zeros.

    "get", the main subgraph, takes nothing and gives it as "y". "put" assigns "x" to it and gives its former value as
    "old". `also` has further signatures, each as a name and a subgraph from "x" to "y".
    """
    shape = (3,) if initial is None else np.shape(initial)

    def opening(*others):
        handle = Layer("VAR_HANDLE", [], [Tensor("resource")], ("VarHandle", {"sharedName": "held"}))
        return handle.outputs[0], [*others, handle]

    def reading():
        once = [] if initial is None else [Layer("CALL_ONCE", [], [], ("CallOnce", {"initSubgraphIndex": 2}))]
        handle, layers = opening(*once)
        return handle, [*layers, Layer("READ_VARIABLE", [handle], [Tensor(shape=shape)])]

    get = Subgraph(reading()[1])
    handle, layers = reading()
    x = fed(np.zeros(shape, "float32"))
    put = Subgraph([*layers, Layer("ASSIGN_VARIABLE", [handle, x], [])], outputs=layers[-1].outputs)
    handle, layers = opening()
    start = Subgraph([*layers, Layer("ASSIGN_VARIABLE", [handle, np.float32(0 if initial is None else initial)], [])])
    signatures = [signature("get", 0, get, [], ["y"]), signature("put", 1, put, ["x"], ["old"])]
    signatures += [signature(key, index, graph, ["x"], ["y"]) for index, (key, graph) in enumerate(also, 3)]
    return serialize(get, put, start, *(graph for _, graph in also), signatures=signatures)


def load(folder, contents, **options):
    (path := folder / "model.tflite").write_bytes(contents)
    return rb.load(path, **options)


class LiteRT:
    """A file in LiteRT, called with its inputs in order. State lasts from call to call."""

    def __init__(self, contents, kernels=OpResolverType.BUILTIN_REF):
        self.interpreter = Interpreter(model_content=contents, experimental_op_resolver_type=kernels)
        self.interpreter.allocate_tensors()

    def __call__(self, *inputs):
        for details, x in zip(self.interpreter.get_input_details(), inputs, strict=True):
            self.interpreter.set_tensor(details["index"], x)
        self.interpreter.invoke()
        return [self.interpreter.get_tensor(details["index"]) for details in self.interpreter.get_output_details()]


def run(model, *inputs):
    """A compiled model's outputs, as a list."""
    return list(model.run({spec.name: x for spec, x in zip(model.inputs, inputs, strict=True)}).values())
