"""rabbet and its peers on a CUDA device. Each is given the same float32 or int64 arrays there, and gives float32."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import gpu_models
from benchmarks.harness import Engine, Ready


def _rabbet(path: Path, name: str, batch: int, precision: str) -> Ready:
    import cupy

    import rabbet as rb

    model = rb.compile(rb.load(path), backends=["cupy", "tvm-cuda"], precision=precision)
    inputs = {spec.name: cupy.asarray(x) for spec, x in zip(model.inputs, gpu_models.inputs(name, batch), strict=True)}
    wait = cupy.cuda.get_current_stream().synchronize

    def run() -> Any:
        outputs = model.run(inputs)
        wait()
        return outputs

    def details() -> dict[str, Any]:
        launches = model.explain(inputs).plan.launches
        traffic = sum(x.type.nbytes for launch in launches for x in (*launch.inputs, *launch.outputs))
        traffic += sum(weight.handle.nbytes for weight in model.plans.compiler.resources.weights)
        return {"kernels": dict(Counter(launch.backend for launch in launches)), "bytes": traffic}

    return Ready(run, lambda outputs: [x.get() for x in outputs.values()], details)


def _torch_compile(name: str, batch: int, precision: str) -> Ready:
    """With frozen weights, channels-last, cuDNN's own timing of its plans, and replayed as a CUDA graph."""
    import torch

    torch.set_grad_enabled(False)
    torch._inductor.config.freezing = torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    dtype = getattr(torch, precision.replace("tf32", "float32"))
    module = gpu_models.module(name).to("cuda", dtype).to(memory_format=torch.channels_last)
    inputs = [torch.from_numpy(x).cuda() for x in gpu_models.inputs(name, batch)]

    @torch.compile(dynamic=False, fullgraph=True)
    def forward(*arrays: Any) -> Any:
        arrays = tuple(x.to(dtype, memory_format=torch.channels_last) if x.ndim == 4 else x for x in arrays)
        return gpu_models.first_output(module(*arrays)).float()

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            forward(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = forward(*inputs)
    wait = torch.cuda.current_stream().synchronize

    def run(_alive: object = (inputs, forward)) -> Any:
        graph.replay()
        wait()
        return output

    return Ready(run, lambda output: [output.cpu().numpy()])


def _jax(path: Path, name: str, batch: int, precision: str) -> Ready:
    """JAX reads no ONNX, so it gets the graph as rabbet has rewritten it: channels-last, with batch norms folded."""
    import jax

    import rabbet as rb
    from rabbet.backends.xla.emit import EMITTERS
    from rabbet.frontend import composites as c
    from rabbet.frontend.specializing import Request, specialize
    from rabbet.graph import TensorType
    from rabbet.graph import primitives as p
    from rabbet.lowering.options import Options
    from rabbet.lowering.precision import apply_precision
    from rabbet.lowering.rewrites import optimize
    from rabbet.lowering.transform import expand_layers

    def conv(x: Any, w: Any, *, strides: Any, padding: Any, dilation: Any, groups: int) -> Any:
        return jax.lax.conv_general_dilated(x, w, strides, padding, None, dilation, ("NHWC", "HWIO", "NHWC"), groups)

    def max_pool(x: Any, *, reducer: str, window: Any, strides: Any, padding: Any, dilation: Any) -> Any:
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, strides, padding, None, dilation)

    def attention(query: Any, key: Any, value: Any, *mask: Any, scale: float, nan_to_zero: bool) -> Any:
        scores = jax.numpy.einsum("bqhd,bkhd->bhqk", query, key).astype("float32") * scale
        return jax.numpy.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(sum(mask, scores)).astype(value.dtype), value)

    table = EMITTERS | {p.conv: conv, p.matmul: jax.numpy.matmul, p.window_reduce: max_pool, c.attention: attention}
    table[p.cast] = lambda x, dtype: x.astype(dtype)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest" if precision == "float32" else "default")
    network, arrays = rb.load(path), gpu_models.inputs(name, batch)
    types = {spec.name: TensorType(x.shape, x.dtype) for spec, x in zip(network.inputs, arrays, strict=True)}
    graph = apply_precision(optimize(specialize(network, Request(types)).graph), Options(precision))
    graph = expand_layers(graph, keep=lambda node: node.op is c.attention)
    positions = {x: position for position, x in enumerate(x for x in graph.constants if x.size > 1)}

    @jax.jit
    def forward(weights: list[Any], inputs: list[Any]) -> Any:
        return graph.interpret(
            inputs,
            lambda node, operands: [table[node.op](*operands, **node.attrs).astype(node.output.dtype)],
            lambda x: weights[positions[x]] if x in positions else jax.numpy.asarray(x.data),
        )

    operands = jax.device_put(([x.data for x in positions], list(arrays)))
    return Ready(lambda: jax.block_until_ready(forward(*operands)))


def _judge(name: str, batch: int) -> Ready:
    """Its outputs are PyTorch's in true float32, and then the arithmetic operations that those took."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    torch.backends.cudnn.allow_tf32 = False
    module, inputs = gpu_models.module(name).cuda(), gpu_models.inputs(name, batch)
    with FlopCounterMode(display=False) as counter:
        output = gpu_models.first_output(module(*(torch.from_numpy(x).cuda() for x in inputs)))
    return Ready(lambda: [output.cpu().numpy(), counter.get_total_flops()])


def judge(name: str, batch: int) -> Engine:
    return Engine(partial(_judge, name, batch))


def ours(path: Path, name: str, batch: int, precision: str, cache: Path | None) -> Engine:
    """With `cache`, that folder is used instead of the user's own."""
    environment = {} if cache is None else {"RABBET_CACHE_DIR": str(cache / "rabbet")}
    return Engine(partial(_rabbet, path, name, batch, precision), ["rabbet", "cupy", "onnx"], environment)


def peers(path: Path, name: str, batch: int, precision: str, cache: Path) -> dict[str, Engine]:
    folders = {"TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"), "TRITON_CACHE_DIR": str(cache / "triton")}
    imports = ["torch", "torch._inductor.config", "transformers.modeling_utils", "torchvision"]
    return {
        "torch.compile": Engine(partial(_torch_compile, name, batch, precision), imports, folders),
        "JAX": Engine(partial(_jax, path, name, batch, precision), ["jax"], {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}),
    }


def limits(precision: str) -> tuple[str, float, float]:
    """The card's name, its operations a second on a large matrix product, and the bytes a second of a large copy."""
    import torch

    def seconds(work: Any) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        work()
        start.record()
        for _ in range(10):
            work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 10_000

    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    x = torch.randn(8192, 8192, device="cuda", dtype=getattr(torch, precision.replace("tf32", "float32")))
    source, target = torch.randn(2, 1 << 27, device="cuda")
    rates = 2 * 8192**3 / seconds(lambda: x @ x), 2 * source.nbytes / seconds(lambda: target.copy_(source))
    return torch.cuda.get_device_name(), *rates
