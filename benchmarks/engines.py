"""rabbet and its peers on the CPU, each called as its users call it, with outputs that are the caller's to keep."""

import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Engine, Ready
from benchmarks.models import Model

# OpenVINO reports its use over the network if it finds this package.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

_STACKS = {"tvm-cpu": "tvm", "xla": "jax"}
_OPENVINO_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_READERS = {".onnx": "onnx", ".tflite": "ai_edge_litert.schema_py_generated"}


def _rabbet(model: Model, threads: int, budget: float, **options: Any) -> Ready:
    import rabbet as rb

    compiled = rb.compile(rb.load(model.path), threads=threads, **options)
    inputs = {spec.name: x for spec, x in zip(compiled.inputs, model.inputs, strict=True)}
    if budget:
        rb.tune(compiled, inputs, budget=budget)

    def details() -> dict[str, Any]:
        return {"kernels": dict(Counter(kernel["backend"] for kernel in compiled.explain(inputs).to_dict()["kernels"]))}

    return Ready(partial(compiled.run, inputs), lambda outputs: list(outputs.values()), details)


def rabbet(
    model: Model, threads: int, backends: list[str], fusion: bool, cache: Path, budget: float = 0, **options: Any
) -> Engine:
    """With a `budget`, the model is first tuned for that many seconds. The `options` are for `compile`."""
    environment = {"PJRT_NPROC": str(threads), "RABBET_CACHE_DIR": str(cache)}
    imports = ["rabbet", _READERS[model.path.suffix], *(_STACKS[name] for name in backends if name in _STACKS)]
    return Engine(
        partial(_rabbet, model, threads, budget, backends=backends, fusion=fusion, **options), imports, environment
    )


def onnxruntime_session(path: Path, threads: int, *, as_written: bool = False) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _onnxruntime(model: Model, threads: int, as_written: bool = False) -> Ready:
    session = onnxruntime_session(model.path, threads, as_written=as_written)
    inputs = {spec.name: x for spec, x in zip(session.get_inputs(), model.inputs, strict=True)}
    return Ready(partial(session.run, None, inputs))


def openvino_request(path: Path, threads: int, shapes: Sequence[Sequence[int]] = (), precision: str = "float32") -> Any:
    """Without the inputs' `shapes`, their open dimensions stay open."""
    import openvino

    core = openvino.Core()
    network = core.read_model(path)
    if shapes:
        network.reshape(dict(enumerate(map(list, shapes))))
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": _OPENVINO_TYPES[precision],  # It would choose bfloat16 where the processor has it.
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # It would leave one of two sibling CPUs idle.
    }
    return core.compile_model(network, "CPU", settings).create_infer_request()


def _openvino(model: Model, threads: int, precision: str) -> Ready:
    request = openvino_request(model.path, threads, [x.shape for x in model.inputs], precision)
    return Ready(partial(request.infer, list(model.inputs), share_inputs=True), lambda outputs: outputs.to_tuple())


def _litert(model: Model, threads: int, kernels: str = "AUTO") -> Ready:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        str(model.path), num_threads=threads, experimental_op_resolver_type=OpResolverType[kernels]
    )
    interpreter.allocate_tensors()
    inputs = [(spec["index"], x) for spec, x in zip(interpreter.get_input_details(), model.inputs, strict=True)]
    outputs = [spec["index"] for spec in interpreter.get_output_details()]

    def run() -> list[Any]:
        for index, x in inputs:
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return Ready(run)


def peers(model: Model, threads: int, precision: str = "float32") -> dict[str, Engine]:
    if model.path.suffix == ".tflite":
        return {"LiteRT": Engine(partial(_litert, model, threads), ["ai_edge_litert.interpreter"])}
    return {
        "ONNX Runtime": Engine(partial(_onnxruntime, model, threads), ["onnxruntime"]),
        "OpenVINO": Engine(partial(_openvino, model, threads, precision), ["openvino"]),
    }


def judge(model: Model) -> Engine:
    """Whose outputs count as right. The peers' fast integer kernels round otherwise, and without VNNI they saturate."""
    is_tflite = model.path.suffix == ".tflite"
    return Engine(partial(_litert, model, 1, "BUILTIN_REF") if is_tflite else partial(_onnxruntime, model, 1, True))
