"""PyTorch modules for the architectures that no library builds in one call, and what all architectures share."""

# mypy: allow-subclassing-any

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class FirstOutput(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *inputs: Tensor) -> Tensor:
        result = self.inner(*inputs)
        return next(iter(result.values())) if isinstance(result, Mapping) else result


def mimic_training(module: nn.Module, inputs: Sequence[Tensor]) -> None:
    """Move biases off zero, where an engine would drop them, and have batch norms keep activations from fading."""
    for parameter in module.parameters():
        if parameter.squeeze().ndim == 1 or not parameter.any():
            parameter += 0.02 * torch.randn_like(parameter)

    def fit(norm: Any, arguments: Sequence[Tensor]) -> None:
        norm.running_var.fill_(arguments[0].square().mean())

    norms = [layer for layer in module.modules() if getattr(layer, "running_var", None) is not None]
    hooks = [norm.register_forward_pre_hook(fit) for norm in norms]
    module(*inputs)
    for hook in hooks:
        hook.remove()


class DetectorHeads(nn.Module):
    """One of torchvision's single-stage detectors, as far as each anchor's box and scores."""

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = detector.backbone, detector.head

    def forward(self, images: Tensor) -> Tensor:
        heads = self.head(list(self.backbone(images).values()))
        return torch.cat([heads["bbox_regression"], heads["cls_logits"].softmax(-1)], -1)


def _two_convolutions(inputs: int, outputs: int) -> nn.Module:
    layers = [(nn.Conv2d(n, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()) for n in (inputs, outputs)]
    return nn.Sequential(*layers[0], *layers[1])


class UNet(nn.Module):
    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(_two_convolutions(*pair) for pair in pairwise((3, *widths)))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in pairwise(widths[::-1]))
        self.up = nn.ModuleList(_two_convolutions(*pair) for pair in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


class _Attention(nn.Module):
    def __init__(self, width: int, context: int, heads: int = 8) -> None:
        super().__init__()
        self.split, self.norm, self.out = (heads, width // heads), nn.LayerNorm(width), nn.Linear(width, width)
        self.query, self.key, self.value = (nn.Linear(n, width, bias=False) for n in (width, context, context))

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        normed = self.norm(x)
        context = normed if context is None else context
        parts = self.query(normed), self.key(context), self.value(context)
        heads = [part.reshape(part.shape[0], -1, *self.split).transpose(1, 2) for part in parts]
        return x + self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class DiffusionBlock(nn.Module):
    """A residual block that is told the time step, then a transformer block that attends to a prompt."""

    def __init__(self, width: int = 320, time: int = 1280, prompt: int = 768) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)) for _ in range(2)
        )
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(time, width))
        self.enter = nn.Sequential(nn.GroupNorm(32, width), nn.Conv2d(width, width, 1))
        self.attention, self.cross_attention = _Attention(width, width), _Attention(width, prompt)
        self.widen = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 8 * width))
        self.narrow, self.leave = nn.Linear(4 * width, width), nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor, time: Tensor, prompt: Tensor) -> Tensor:
        x = x + self.second(self.first(x) + self.time(time)[:, :, None, None])
        tokens = self.cross_attention(self.attention(self.enter(x).flatten(2).transpose(1, 2)), prompt)
        value, gate = self.widen(tokens).chunk(2, -1)
        tokens = tokens + self.narrow(value * functional.gelu(gate))
        return x + self.leave(tokens.transpose(1, 2).reshape(x.shape))
