"""An image pipeline around a loaded classifier: crop, resize, normalise, model, softmax and ranking are one plan.

python examples/pipeline.py resnet50.onnx photo.jpg

The model takes one normalised float32 image `[1, 3, height, width]`, as those trained on ImageNet do, and gives logits.
"""

import argparse

import numpy as np
from PIL import Image, ImageOps

import rabbet as rb
from rabbet import nn, xp

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def pipeline(classifier: rb.Network, size: int = 224, top: int = 5) -> rb.Network:
    """From the bytes of a photo, `[height, width, 3]`, to its likeliest classes."""

    @rb.trace
    def classify(photo):
        height, width, _ = photo.shape
        side = min(height, width)
        square = photo[(height - side) // 2 :, (width - side) // 2 :][:side, :side]
        image = nn.resize(xp.astype(square[None], xp.float32), (size, size), antialias=True, exclude_outside=True)
        normalized = (image / 255 - MEAN) / DEVIATION
        probabilities = nn.softmax(classifier(xp.permute_dims(normalized, (0, 3, 1, 2))))[0]
        classes = xp.argsort(probabilities, descending=True)[:top]
        return {"classes": classes, "probabilities": probabilities[classes]}

    return classify


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Print the likeliest classes of a photo.")
    parser.add_argument("model")
    parser.add_argument("photo")
    parser.add_argument("--size", type=int, default=224, help="the height and width that the model takes")
    options = parser.parse_args(arguments)
    model = rb.compile(pipeline(rb.load(options.model), options.size))
    best = model(np.asarray(ImageOps.exif_transpose(Image.open(options.photo)).convert("RGB")))
    for index, probability in zip(best["classes"], best["probabilities"], strict=True):
        print(f"{probability:6.1%}  class {index}")


if __name__ == "__main__":
    main()
