"""The GPU benchmark's models: PyTorch modules with seeded random weights, their inputs, and their ONNX files."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks import models
from benchmarks.agreement import Arrays

TOKENS = 128
QDQ = "_qdq"


def _resnet50() -> Any:
    import torchvision

    return torchvision.models.resnet50()


def _mobilenet_v2() -> Any:
    import torch
    import torchvision

    module = torchvision.models.mobilenet_v2()
    # With the initial weights that it comes with, its activations fade to nothing.
    for layer in module.features.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="relu" if layer.groups > 1 else "linear")
        elif isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.normal_(layer.bias, std=0.1)
    return module


def _bert() -> Any:
    import transformers

    return transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)


def _vit() -> Any:
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    # Under its own name, transformers gives the compiler a mask that hides nothing, and that rules out flash attention.
    transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(num_labels=1000, attn_implementation="unmasked")
    )


MODULES: dict[str, Callable[[], Any]] = {
    "resnet50": _resnet50,
    "mobilenet_v2": _mobilenet_v2,
    "bert": _bert,
    "vit": _vit,
}


def module(name: str) -> Any:
    """In float32. No bias is left at zero, since an exporter or an engine would drop it."""
    import torch

    torch.manual_seed(0)
    made = MODULES[name.removesuffix(QDQ)]().eval().requires_grad_(False)
    for parameter in made.parameters():
        if parameter.ndim == 1:
            parameter += 0.02 * torch.randn_like(parameter)
    return made


def first_output(result: Any) -> Any:
    return result[0] if isinstance(result, dict) else result


def inputs(name: str, batch: int, *sizes: int) -> Arrays:
    """Channels-first images of a height and a width; or token ids of a length, and a mask that hides up to half."""
    rng = np.random.default_rng(batch)
    if name != "bert":
        return [rng.standard_normal((batch, 3, *(sizes or (224, 224))), np.float32)]
    (tokens,) = sizes or (TOKENS,)
    lengths = rng.integers(tokens // 2, tokens, (batch, 1))
    return [rng.integers(1000, 30000, (batch, tokens)), (np.arange(tokens) < lengths).astype(np.int64)]


def _export(name: str, axes: Mapping[int, str], path: Path) -> None:
    import torch

    examples = tuple(map(torch.from_numpy, inputs(name, 2)))
    named = {axis: torch.export.Dim(label, max=512 if label == "length" else None) for axis, label in axes.items()}
    shapes = (named,) * len(examples)
    torch.onnx.export(module(name), examples, path, dynamic_shapes=shapes, external_data=False, verbose=False)


def _quantize(name: str, path: Path) -> None:
    from onnxruntime.quantization import QuantFormat, quantize_static

    samples = iter([{"x": inputs(name, 8)[0]}])
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    quantize_static(onnx_file(name), path, reader, QuantFormat.QDQ, per_channel=True)


def onnx_file(name: str) -> Path:
    """In float32, or as ONNX Runtime quantises that to int8; with an open batch."""
    if name.endswith(QDQ):
        return models.cached(f"random_{name}", partial(_quantize, name.removesuffix(QDQ)))
    return models.cached(f"random_{name}", partial(_export, name, {0: "batch"}))


def open_onnx_file(name: str) -> Path:
    """In float32, with an open batch, and an open length or an open height and width."""
    axes = {0: "batch", 1: "length"} if name == "bert" else {0: "batch", 2: "height", 3: "width"}
    return models.cached(f"random_{name}_open", partial(_export, name, axes))
