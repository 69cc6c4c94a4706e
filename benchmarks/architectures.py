"""The architectures that the CPU and GPU benchmarks time: PyTorch modules with seeded random weights.

Each takes a batch of arrays and gives one tensor. A name that ends in `_qdq` or `_dynamic` is that architecture as
ONNX Runtime quantises it to int8, with the activations' ranges fixed beforehand or found in each call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks import models
from benchmarks.agreement import Arrays

QDQ, DYNAMIC = "_qdq", "_dynamic"

Sampler = Callable[[np.random.Generator, int], Arrays]
"""Gives the inputs for a batch of some size."""


@dataclass(frozen=True)
class Architecture:
    feature: str
    """What it has that an engine may be slow at."""
    build: Callable[[], Any]
    sample: Sampler
    dynamo: bool = False
    """Whether PyTorch's newer exporter writes its file. The two spell layers differently, and both are in use."""


def _normal(*shapes: tuple[int, ...]) -> Sampler:
    return lambda rng, batch: [rng.standard_normal((batch, *shape), np.float32) for shape in shapes]


def _images(side: int = 224) -> Sampler:
    return _normal((3, side, side))


def _tokens(length: int) -> Sampler:
    """Token ids, and a mask that hides up to half of them."""

    def sample(rng: np.random.Generator, batch: int) -> Arrays:
        lengths = rng.integers(length // 2, length, (batch, 1))
        return [rng.integers(1000, 30000, (batch, length)), (np.arange(length) < lengths).astype(np.int64)]

    return sample


def _torchvision(name: str, **options: Any) -> Any:
    import torchvision

    return torchvision.models.get_model(name, **options)


def _timm(name: str) -> Any:
    import timm

    return timm.create_model(name, exportable=True)


def _transformers(name: str, **settings: Any) -> Any:
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    # Under its own name, transformers gives a compiler a mask that hides nothing, and that rules out flash attention.
    transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings))


def _modules(name: str, *arguments: Any) -> Any:
    from benchmarks import modules

    return getattr(modules, name)(*arguments)


def _detector(name: str) -> Any:
    return _modules("DetectorHeads", _torchvision(name, weights_backbone=None, num_classes=21))


def _vision(feature: str, source: Callable[..., Any], name: str, side: int = 224, **options: Any) -> Architecture:
    return Architecture(feature, partial(source, name, **options), _images(side))


def _transformer(feature: str, name: str, sample: Sampler, **settings: Any) -> Architecture:
    return Architecture(feature, partial(_transformers, name, **settings), sample, dynamo=True)


_SMALL = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6, "num_hidden_layers": 4}

ARCHITECTURES = {
    "resnet50": _vision("bottleneck blocks", _torchvision, "resnet50"),
    "resnext26": _vision("narrow groups", _timm, "resnext26ts"),
    "regnet_y": _vision("groups, squeeze-excite", _torchvision, "regnet_y_800mf"),
    "mobilenet_v2": _vision("inverted residuals", _torchvision, "mobilenet_v2"),
    "mobilenet_v3": _vision("inverted residuals, hard swish", _torchvision, "mobilenet_v3_large"),
    "efficientnet_b0": _vision("inverted residuals, squeeze-excite", _torchvision, "efficientnet_b0"),
    "convnext": _vision("7x7 depthwise, layer norms", _torchvision, "convnext_tiny"),
    "shufflenet_v2": _vision("channel shuffles and splits", _torchvision, "shufflenet_v2_x1_0"),
    "ghostnet": _vision("narrow concatenations", _timm, "ghostnet_100"),
    "densenet121": _vision("dense concatenations", _torchvision, "densenet121"),
    "googlenet": _vision("branches, pools", _torchvision, "googlenet", aux_logits=False, init_weights=False),
    "swin": _vision("windowed attention", _timm, "swin_tiny_patch4_window7_224"),
    "mobilevit": _vision("convolutions and attention", _timm, "mobilevit_xs", 256),
    "levit": _vision("attention with biases", _timm, "levit_128s"),
    "poolformer": _vision("pools, group norms", _timm, "poolformer_s12"),
    "lraspp": _vision("dilation, resizing", _torchvision, "lraspp_mobilenet_v3_large", 320, weights_backbone=None),
    "ssdlite": _vision("a detector's many small heads", _detector, "ssdlite320_mobilenet_v3_large", 320),
    "unet": Architecture("transposed convolutions, skips", partial(_modules, "UNet"), _images(128)),
    "diffusion": Architecture(
        "group norms, cross-attention", partial(_modules, "DiffusionBlock"), _normal((320, 32, 32), (1280,), (77, 768))
    ),
    "r2plus1d": Architecture("3-D video", partial(_torchvision, "r2plus1d_18"), _normal((3, 4, 64, 64))),
    "vit": _transformer(
        "patch attention", "ViTForImageClassification", _images(), num_labels=1000, attn_implementation="unmasked"
    ),
    "bert": _transformer("masked attention", "BertModel", _tokens(128)),
    "long_bert": _transformer("1,024 tokens", "BertModel", _tokens(1024), max_position_embeddings=1024, **_SMALL),
    "llama": _transformer(
        "rotary, causal attention", "LlamaModel", _tokens(256), num_key_value_heads=2, use_cache=False, **_SMALL
    ),
    "wav2vec2": _transformer("1-D audio", "Wav2Vec2Model", _normal((16000,)), attn_implementation="unmasked", **_SMALL),
}  # fmt: skip

QUANTIZED = (
    *(name + QDQ for name in ("resnet50", "regnet_y", "mobilenet_v2", "googlenet", "unet", "bert", "vit")),
    *(name + DYNAMIC for name in ("bert", "vit")),
)
NAMES = (*ARCHITECTURES, *QUANTIZED)


def unquantized(name: str) -> str:
    return name.removesuffix(QDQ).removesuffix(DYNAMIC)


def inputs(name: str, batch: int) -> Arrays:
    return ARCHITECTURES[unquantized(name)].sample(np.random.default_rng(batch), batch)


def module(name: str) -> Any:
    """In float32, with activations of ordinary sizes throughout."""
    import torch

    from benchmarks import modules

    torch.manual_seed(0)
    made = modules.FirstOutput(ARCHITECTURES[unquantized(name)].build()).eval().requires_grad_(False)
    modules.mimic_training(made, [torch.from_numpy(x) for x in inputs(name, 1)])
    return made


def _export(name: str, path: Path) -> None:
    import torch

    examples = tuple(map(torch.from_numpy, inputs(name, 2)))  # An axis whose example extent is 1 would be fixed.
    names = [f"x{position}" for position in range(len(examples))]
    options: dict[str, Any]
    if ARCHITECTURES[name].dynamo:
        shapes = (({0: torch.export.Dim("batch")},) * len(examples),)
        options = {"dynamo": True, "dynamic_shapes": shapes, "external_data": False}
    else:
        options = {"dynamo": False, "dynamic_axes": {x: {0: "batch"} for x in names}, "opset_version": 17}
    torch.onnx.export(module(name), examples, path, input_names=names, verbose=False, **options)


def _quantize(name: str, path: Path) -> None:
    from onnxruntime import quantization

    source = onnx_file(unquantized(name))
    if name.endswith(DYNAMIC):
        quantization.quantize_dynamic(source, path, op_types_to_quantize=["MatMul"])
    else:
        samples = iter([{f"x{position}": x for position, x in enumerate(inputs(name, 2))}])
        reader = SimpleNamespace(get_next=lambda: next(samples, None))
        # Eight bits do not hold a transformer's masks, or what its norms read.
        kinds = ["MatMul"] if ARCHITECTURES[unquantized(name)].dynamo else None
        quantization.quantize_static(source, path, reader, quantization.QuantFormat.QDQ, kinds, per_channel=True)


def onnx_file(name: str) -> Path:
    """With an open batch, and inputs named x0, x1 and so on. It is written once, and then cached."""
    return models.cached(f"architecture_{name}", partial(_export if name in ARCHITECTURES else _quantize, name))
