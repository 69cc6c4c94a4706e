"""rabbet and torch.compile on a CUDA device. Each takes the same float32 or int64 arrays there, and gives float32."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from timeit import repeat
from typing import Any, NamedTuple

import numpy as np

from benchmarks import architectures
from benchmarks.harness import Engine, Ready

SAMPLE = slice(None, None, 21)
"""The items of a batch whose outputs are checked: of 64, the first, the last and two others."""


def _rabbet(path: Path, name: str, batch: int, precision: str, budget: float = 0) -> Ready:
    import cupy

    import rabbet as rb

    model = rb.compile(rb.load(path), backends=["cupy", "tvm-cuda"], precision=precision)
    inputs = {
        spec.name: cupy.asarray(x) for spec, x in zip(model.inputs, architectures.inputs(name, batch), strict=True)
    }
    if budget:
        rb.tune(model, inputs, budget=budget, level="rapid")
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

    return Ready(run, lambda outputs: [x[SAMPLE].get() for x in outputs.values()], details)


def _torch_compile(name: str, batch: int, precision: str) -> Ready:
    """With frozen weights, channels-last, cuDNN's own timing of its plans, and replayed as a CUDA graph."""
    import torch

    torch.set_grad_enabled(False)
    torch._inductor.config.freezing = torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    dtype = getattr(torch, precision.replace("tf32", "float32"))
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}

    def converted(x: Any) -> Any:
        return x.to(dtype, memory_format=formats.get(x.ndim, torch.preserve_format)) if x.is_floating_point() else x

    module = architectures.module(name).to("cuda", dtype)
    for parameter in module.parameters():
        parameter.data = converted(parameter.data)
    inputs = [torch.from_numpy(x).cuda() for x in architectures.inputs(name, batch)]

    @torch.compile(dynamic=False)
    def forward(*arrays: Any) -> Any:
        return module(*map(converted, arrays)).float()

    def capture() -> tuple[Any, Any]:
        with torch.no_grad():
            with torch.cuda.stream(torch.cuda.Stream()):
                for _ in range(2):
                    forward(*inputs)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                return graph, forward(*inputs)

    # PyTorch keeps cuDNN's plans for each thread, so a new thread times them afresh, and must outlive its graph.
    graphs, thread, wait = [capture()], ThreadPoolExecutor(1), torch.cuda.current_stream().synchronize

    def replay(graph: Any, output: Any) -> Any:
        graph.replay()
        wait()
        return output

    def retune() -> None:
        """cuDNN times each plan once, so another process on the card can make it choose one many times too slow."""
        graphs.append(thread.submit(capture).result())
        graphs.sort(key=lambda captured: min(repeat(partial(replay, *captured), number=1, repeat=10)))

    return Ready(lambda: replay(*graphs[0]), lambda output: [output[SAMPLE].cpu().numpy()], retune=retune)


class Judged(NamedTuple):
    path: Path
    answers: dict[int, tuple[np.ndarray, int]]
    """For each batch size: PyTorch's output in true float32, and the arithmetic operations that it took."""


def judge(name: str, batches: Sequence[int]) -> Judged:
    """Export an architecture, and run it for the right answers. This is for a process of its own."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    judged, module = Judged(architectures.onnx_file(name), {}), architectures.module(name).cuda()
    for batch in batches:
        with FlopCounterMode(display=False) as counter:
            output = module(*(torch.from_numpy(x).cuda() for x in architectures.inputs(name, batch)))
        judged.answers[batch] = output[SAMPLE].cpu().numpy(), counter.get_total_flops()
    torch.cuda.empty_cache()
    return judged


def ours(path: Path, name: str, batch: int, precision: str, cache: Path, budget: float = 0) -> Engine:
    """With a cache of its own, and after tuning for `budget` seconds."""
    prepare = partial(_rabbet, path, name, batch, precision, budget)
    return Engine(prepare, ["rabbet", "cupy", "onnx"], {"RABBET_CACHE_DIR": str(cache / "rabbet")})


def peer(name: str, batch: int, precision: str, cache: Path) -> Engine:
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"), "TRITON_CACHE_DIR": str(cache / "triton")}
    return Engine(partial(_torch_compile, name, batch, precision), ["torch", "torch._inductor.config"], environment)


@dataclass(frozen=True)
class Limits:
    """What the card does in a second: operations in the library's large matrix product, and bytes in a large copy."""

    card: str
    operations: dict[str, float]
    bytes: float

    def __str__(self) -> str:
        rates = (f"{rate / 1e12:.0f} TFLOP/s in {precision}" for precision, rate in self.operations.items())
        return f"{self.card}: {', '.join(rates)}, {self.bytes / 1e9:.0f} GB/s"


def limits(precisions: Sequence[str]) -> Limits:
    import torch

    def seconds(work: Any) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        times = []
        for _ in range(10):
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1000)
        return float(min(times))

    operations = {}
    for precision in precisions:
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        x = torch.randn(8192, 8192, device="cuda", dtype=getattr(torch, precision.replace("tf32", "float32")))
        operations[precision] = 2 * 8192**3 / seconds(partial(torch.matmul, x, x))
    source, target = torch.randn(2, 1 << 27, device="cuda")
    return Limits(torch.cuda.get_device_name(), operations, 2 * source.nbytes / seconds(lambda: target.copy_(source)))
