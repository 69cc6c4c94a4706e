"""Classify a photo with a pretrained ResNet-50, built from its safetensors with rabbet's graph API."""

import argparse
import json
import statistics
import timeit
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import rabbet as rb
from rabbet import nn, xp

REPOSITORY = "microsoft/resnet-50"


def resnet(weights: Mapping[str, np.ndarray], depths: list[int]) -> rb.Network:
    """The network from an RGB image of bytes to the probability of each class."""

    def conv_norm(x, name, stride=1):
        filters = weights[f"{name}.convolution.weight"].transpose(2, 3, 1, 0)
        x = nn.conv2d(x, filters, stride=stride, padding=len(filters) // 2)
        parts = ("weight", "bias", "running_mean", "running_var")
        return nn.batch_norm(x, *(weights[f"{name}.normalization.{part}"] for part in parts))

    def bottleneck(x, name, stride):
        y = nn.relu(conv_norm(x, f"{name}.layer.0"))
        y = nn.relu(conv_norm(y, f"{name}.layer.1", stride))
        y = conv_norm(y, f"{name}.layer.2")
        return nn.relu(y + (x if x.shape == y.shape else conv_norm(x, f"{name}.shortcut", stride)))

    network = rb.Network()
    x = xp.astype(network.input("image", (1, 224, 224, 3), "uint8"), xp.float32)
    x = (x / 255 - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
    x = nn.relu(conv_norm(x, "resnet.embedder.embedder", stride=2))
    x = nn.max_pool(x, 3, stride=2, padding=1)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            x = bottleneck(x, f"resnet.encoder.stages.{stage}.layers.{block}", 2 if stage and not block else 1)
    logits = nn.linear(xp.mean(x, axis=(1, 2)), weights["classifier.1.weight"].T, weights["classifier.1.bias"])
    network.output("probabilities", nn.softmax(logits))
    return network


def read_photo(path: Path | None) -> np.ndarray:
    """The middle of a photo, upright, as the network takes it."""
    photo = ImageOps.exif_transpose(Image.open(path)) if path else Image.fromarray(skimage.data.chelsea())
    square = ImageOps.fit(photo.convert("RGB"), (256, 256), Image.Resampling.BICUBIC)
    return np.asarray(ImageOps.crop(square, 16))[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, help="by default, scikit-image's photo of a cat")
    parser.add_argument("--backends", nargs="+", help="by default, the best that this machine has")
    options = parser.parse_args()
    try:
        inputs = {"image": read_photo(options.photo)}
        config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
        weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
        model = rb.compile(resnet(weights, config["depths"]), backends=options.backends)
    except (OSError, rb.Error) as error:
        parser.exit(1, f"error: {error}\n")

    (probabilities,) = model.run(inputs)["probabilities"]
    for label in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[label]:6.1%}  {config['id2label'][str(label)]}")

    layers = Counter(layer["backend"] for layer in model.explain(inputs).to_dict()["layers"])
    print("backends:", ", ".join(f"{backend} ({count} layers)" for backend, count in layers.most_common()))
    latency = statistics.median(timeit.repeat(lambda: model.run(inputs), number=1, repeat=10))
    print(f"latency: {latency * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
