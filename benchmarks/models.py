"""The models that are benchmarked, with their inputs. Large ones are downloaded or exported once, and then cached."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock

from benchmarks import agreement
from benchmarks.agreement import Arrays, Check

PUBLISHED = Path(__file__).parents[2] / "shared" / "models"
"""Where the small published models are by default: a folder for each, with `model.*` and `input_0.npz`."""
CACHE = platformdirs.user_cache_path("rabbet-benchmarks")


@dataclass(frozen=True)
class Model:
    path: Path
    inputs: Arrays
    """In the model's order."""
    check: Check = agreement.close


def photos(*names: str) -> np.ndarray:
    """Some of scikit-image's photos, as a channels-first batch for an ImageNet model."""
    import skimage

    images = [skimage.transform.resize(getattr(skimage.data, name)(), (224, 224)) for name in names]
    batch = (np.stack(images) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(batch.transpose(0, 3, 1, 2), np.float32)


def tokens(length: int = 128) -> Arrays:
    """Seeded token ids for BERT, a mask that hides none of them, and their types."""
    ids = np.random.default_rng(0).integers(1000, 30000, (1, length))
    return [ids, np.ones_like(ids), np.zeros_like(ids)]


def cached(name: str, write: Callable[[Path], None], suffix: str = ".onnx") -> Path:
    path, unfinished = CACHE / f"{name}{suffix}", CACHE / f"{name}.unfinished{suffix}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not path.exists():
            write(unfinished)
            unfinished.replace(path)
    return path


def _export(repository: str, head: str, examples: Sequence[np.ndarray], open_axes: int, path: Path) -> None:
    import torch
    import transformers

    module = getattr(transformers, head).from_pretrained(repository).eval()
    axes = dict(enumerate([torch.export.Dim("batch"), torch.export.Dim("sequence", max=512)][:open_axes]))
    arguments = tuple(map(torch.from_numpy, examples))
    shapes = (axes,) * len(arguments)
    torch.onnx.export(module, arguments, path, dynamo=True, dynamic_shapes=shapes, external_data=False, verbose=False)


def _image_classifier(name: str, repository: str) -> Model:
    # The exporter fixes an axis whose example extent is 1.
    write = partial(_export, repository, "AutoModelForImageClassification", [photos("chelsea", "coffee")], 1)
    return Model(cached(name, write), [photos("chelsea")])


def _distilbert() -> Model:
    # The exporter drops a mask that hides nothing.
    examples = [np.tile(tokens(16)[0], (2, 1)), np.tri(2, 16, 12, dtype=np.int64)]
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    write = partial(_export, repository, "AutoModelForSequenceClassification", examples, 2)
    return Model(cached("distilbert", write), tokens()[:2])


def _resnet50_qdq() -> Model:
    def write(path: Path) -> None:
        from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_static

        samples = ({"pixel_values": photos(name)} for name in ("astronaut", "chelsea", "coffee", "rocket"))

        class Photos(CalibrationDataReader):
            def get_next(self) -> Any:
                return next(samples, None)

        quantize_static(load("resnet50").path, path, Photos(), QuantFormat.QDQ, per_channel=True)

    return Model(cached("resnet50_qdq", write), [photos("chelsea")], agreement.same_class)


def _minilm(file: str, check: Check) -> Model:
    from huggingface_hub import hf_hub_download

    return Model(Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")), tokens(), check)


_FROM_THE_HUB: dict[str, Callable[[], Model]] = {
    "resnet50": partial(_image_classifier, "resnet50", "microsoft/resnet-50"),
    "resnet50_qdq": _resnet50_qdq,
    "vit": partial(_image_classifier, "vit", "google/vit-base-patch16-224"),
    "distilbert": _distilbert,
    "minilm": partial(_minilm, "model.onnx", agreement.close),
    "minilm_quantized": partial(_minilm, "model_quantized.onnx", agreement.aligned),
}
_CHECKS = {"ssd_mobilenet_v1_u8": agreement.same_detections}

SETS = {
    "float32": ("resnet50", "minilm", "ultraface", "magika", "deeplabv3_f32", "mp_face_landmark", "tiny_resnet8_f32"),
    "integer": (
        "coral_mobilenet_v2_int8", "ssd_mobilenet_v1_u8", "tiny_vww_int8", "tiny_kws_int8", "resnet50_qdq",
        "minilm_quantized",
    ),
}  # fmt: skip


def load(name: str, published: Path = PUBLISHED) -> Model:
    """A model from the hub, or else the one in the folder `published / name`."""
    if name in _FROM_THE_HUB:
        return _FROM_THE_HUB[name]()
    if (path := next((published / name).glob("model.*"), None)) is None:
        raise FileNotFoundError(f"{name} is not in {published}, nor one of {', '.join(_FROM_THE_HUB)}")
    with np.load(path.with_name("input_0.npz")) as archive:
        inputs = [archive[f"in{position}"] for position in range(len(archive))]
    return Model(path, inputs, _CHECKS.get(name, agreement.close))
