"""The GPU traffic benchmark's models: PyTorch modules with seeded random weights, their inputs and ONNX files."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import models
from benchmarks.agreement import Arrays

TOKENS = 128


def _resnet50() -> Any:
    import torchvision

    return torchvision.models.resnet50()


def _bert() -> Any:
    import transformers

    return transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)


MODULES: dict[str, Callable[[], Any]] = {"resnet50": _resnet50, "bert": _bert}


def module(name: str) -> Any:
    """In float32. No bias is left at zero, since an exporter or an engine would drop it."""
    import torch

    torch.manual_seed(0)
    made = MODULES[name]().eval().requires_grad_(False)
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


def open_onnx_file(name: str) -> Path:
    """In float32, with an open batch, and an open length or an open height and width."""
    axes = {0: "batch", 1: "length"} if name == "bert" else {0: "batch", 2: "height", 3: "width"}
    return models.cached(f"random_{name}_open", partial(_export, name, axes))
