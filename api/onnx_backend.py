"""rabbet behind the standard `onnx.backend` interface. Keyword arguments go to `rabbet.compile`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from rabbet.backends.registry import available_backends
from rabbet.frontend.onnx import from_proto
from rabbet.frontend.onnx.parsing import fed_inputs
from rabbet.graph import BackendUnavailableError, InputError
from rabbet.runtime.model import Model, compile

_CPU_BACKENDS = ("tvm-cpu", "xla", "reference")


class PreparedModel(BackendRep):
    """A model that is ready to run. A sequence is passed as a list, and an empty optional as None."""

    def __init__(self, proto: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        inputs = fed_inputs(proto.graph)
        self._names = [x.name for x in inputs]
        self._defaulted = {x.name for x in proto.graph.input} - set(self._names)
        self._containers = {x.name for x in inputs if x.type.WhichOneof("value") in ("sequence_type", "optional_type")}
        self._outputs = {x.name: x.type.HasField("optional_type") for x in proto.graph.output}
        self._order = [x.name for x in proto.graph.output]
        self._proto, self._options = proto, options
        self._models: dict[tuple[str, ...], Model] = {}
        if not self._containers:
            self._models[tuple(self._names)] = compile(from_proto(proto), **options)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position and by name, for inputs in a list or a dict."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, Sequence) else [inputs]
            inputs = dict(zip(self._names, given, strict=True)) if len(given) == len(self._names) else {}
        overrides = {name: x for name, x in inputs.items() if name in self._defaulted}
        if inputs.keys() - overrides.keys() != set(self._names):
            raise InputError(f"the model takes {len(self._names)} inputs: {', '.join(self._names)}")
        parts = {name: self._parts(name, inputs[name]) for name in self._names}
        tensors = {key: x for part in parts.values() for key, x in part.items()}
        if (model := self._models.get(tuple(tensors))) is None:
            model = self._models[tuple(tensors)] = compile(from_proto(self._flattened(inputs, parts)), **self._options)
        results = model(*tensors.values(), **overrides)
        values = [
            None if self._outputs[name] and isinstance(x, list) and not x else x
            for name, x in zip(self._order, results if len(self._order) > 1 else [results], strict=True)
        ]
        named: Any = namedtupledict("Outputs", self._order)
        outputs: tuple[Any, ...] = named(*values)
        return outputs

    def _parts(self, name: str, x: Any) -> dict[str, Any]:
        if name in self._containers and (x is None or isinstance(x, list)):
            return {f"{name}[{place}]": item for place, item in enumerate(x or ())}
        return {name: onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x}

    def _flattened(self, inputs: Mapping[str, Any], parts: Mapping[str, Mapping[str, Any]]) -> onnx.ModelProto:
        """The model with an input for each tensor in a sequence, and a node that puts them together again."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self._proto)
        declared = {x.name: x for x in self._proto.graph.input if x.name not in self._containers}
        del proto.graph.input[:]
        proto.graph.input.extend(x for name, x in declared.items() if name in self._defaulted)
        for name, part in parts.items():
            proto.graph.input.extend(declared.get(key, onnx.ValueInfoProto(name=key)) for key in part)
            if name not in part:
                kind = "Optional" if inputs[name] is None else "SequenceConstruct"
                proto.graph.node.insert(0, onnx.helper.make_node(kind, list(part), [name]))
        return proto


class RabbetBackend(Backend):
    """On "CPU", the host's backends are used; on "CUDA", the best that the machine has."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU" or (device.partition(":")[0] == "CUDA" and "tvm-cuda" in available_backends())

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise BackendUnavailableError(f"this machine has no device {device!r}; use 'CPU'")
        if device == "CPU" and options.get("backends") is None:
            options["backends"] = [name for name in available_backends() if name in _CPU_BACKENDS]
        if index := device.partition(":")[2]:
            options["device"] = int(index)
        return PreparedModel(model, options)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        sources, results = ([onnx.ValueInfoProto(name=x) for x in names if x] for names in (node.input, node.output))
        opset = options.pop("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        graph = onnx.helper.make_graph([node], node.op_type, sources, results)
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(node.domain, opset)])
        given = inputs if isinstance(inputs, Mapping) else dict(zip([x.name for x in sources], inputs, strict=True))
        return cls.prepare(model, device, **options).run({name: np.asarray(x) for name, x in given.items()})


is_compatible = RabbetBackend.is_compatible
prepare = RabbetBackend.prepare
run_model = RabbetBackend.run_model
run_node = RabbetBackend.run_node
supports_device = RabbetBackend.supports_device
