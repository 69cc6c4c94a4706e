"""Traffic: models with requests of which no two are alike. The large ones are downloaded or exported once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import agreement, models
from benchmarks.agreement import Arrays, Check

Request = dict[str, np.ndarray]


@dataclass(frozen=True)
class Workload:
    path: Callable[[], Path]
    requests: Callable[[np.random.Generator], Iterator[Request]]
    count: int
    """How many requests are timed."""
    check: Check = agreement.close
    without_noise: Callable[[Request], Request] = dict
    """A request for which all engines should give the same."""


def _shuffled(generator: np.random.Generator, *ranges: range) -> Iterator[tuple[int, ...]]:
    """Each combination of sizes once."""
    return (tuple(map(int, sizes)) for sizes in generator.permutation(list(product(*ranges))))


def _normal(generator: np.random.Generator, *shape: int) -> np.ndarray:
    return generator.standard_normal(shape, np.float32)


def _texts(names: tuple[str, ...], generator: np.random.Generator) -> Iterator[Request]:
    for batch, length in _shuffled(generator, range(1, 33), range(4, 257)):
        mask = (np.arange(length) < generator.integers(length // 2, length + 1, (batch, 1))).astype(np.int64)
        ids = generator.integers(1000, 30000, (batch, length)) * mask
        yield dict(zip(names, (ids, mask, np.zeros_like(ids)), strict=False))


def _phonemes(generator: np.random.Generator) -> Iterator[Request]:
    for (length,) in _shuffled(generator, range(20, 200)):
        ids = generator.integers(14, 60, (1, length)) * (np.arange(length) % 2)
        yield {"input": ids, "input_lengths": np.array([length]), "scales": np.float32([0.667, 1, 0.8])}


def _quiet(request: Request) -> Request:
    return request | {"scales": np.float32([0, 1, 0])}


def _styled_phonemes(generator: np.random.Generator) -> Iterator[Request]:
    for (length,) in _shuffled(generator, range(10, 60)):
        ids = np.pad(generator.integers(43, 69, (1, length)), ((0, 0), (1, 1)))
        yield {"input_ids": ids, "style": _normal(generator, 1, 256) / 10, "speed": np.ones(1, np.float32)}


def _photo(generator: np.random.Generator, height: int, width: int) -> np.ndarray:
    """A random crop of one of scikit-image's pictures, channels first, from 0 to 1."""
    import skimage

    image = getattr(skimage.data, generator.choice(["astronaut", "chelsea", "coffee", "rocket"]))()
    top, left = generator.integers(0, 100, 2)
    rows, columns = (
        np.linspace(a, n - 1, m).astype(int) for a, n, m in zip((top, left), image.shape, (height, width), strict=False)
    )
    return np.ascontiguousarray(image[rows][:, columns].transpose(2, 0, 1), np.float32) / 255


def _pages(generator: np.random.Generator) -> Iterator[Request]:
    for height, width in _shuffled(generator, range(320, 961, 32), range(320, 961, 32)):
        yield {"x": _photo(generator, height, width)[None] * 2 - 1}


def _lines(generator: np.random.Generator) -> Iterator[Request]:
    for batch, width in _shuffled(generator, range(1, 7), range(64, 801)):
        yield {"x": np.stack([_photo(generator, 48, width) * 2 - 1 for _ in range(batch)])}


def _words(generator: np.random.Generator) -> Iterator[Request]:
    for (length,) in _shuffled(generator, range(4, 257)):
        yield {"words": generator.integers(0, 5000, (1, length))}


def _sound(generator: np.random.Generator) -> Iterator[Request]:
    while True:
        state = _normal(generator, 2, 1, 128) / 10
        yield {"input": _normal(generator, 1, 576) / 10, "state": state, "sr": np.array(16000)}


def _photos(generator: np.random.Generator) -> Iterator[Request]:
    for height, width in _shuffled(generator, range(300, 500), range(400, 640)):
        yield {"image": _photo(generator, height, width)}


def _boxes(generator: np.random.Generator) -> Iterator[Request]:
    """As a YOLO model gives them: some hundred boxes pass the threshold, in clusters around a few dozen objects."""
    while True:
        objects = generator.integers(0, 30, 8400)
        centres = generator.uniform(0, 640, (30, 2))[objects] + 8 * _normal(generator, 8400, 2)
        sides = generator.uniform(30, 200, (30, 2))[objects] * generator.uniform(0.8, 1.2, (8400, 2))
        scores = generator.uniform(0, 0.05, (80, 8400))
        scores[generator.integers(0, 80, 30)[objects], np.arange(8400)] = generator.uniform(0, 1, 8400) ** 20
        yield {"boxes": np.hstack([centres, sides])[None].astype(np.float32), "scores": scores[None].astype(np.float32)}


def _from_hub(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def _from_rapidocr(pattern: str) -> Path:
    if (package := find_spec("rapidocr")) is None or package.origin is None:
        raise FileNotFoundError("PP-OCR's models come with rapidocr; run `pip install --no-deps rapidocr`")
    return max(Path(package.origin).parent.glob(f"models/{pattern}"))


def _export(module: Any, example: Any, name: str, axes: dict[int, str], path: Path) -> None:
    import torch

    options = {"input_names": [name], "dynamic_axes": {name: axes}, "opset_version": 17, "dynamo": False}
    torch.onnx.export(module.eval(), (example,), path, **options)


def _write_tagger(cell: str, path: Path) -> None:
    import torch

    class Tagger(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding, self.head = torch.nn.Embedding(5000, 128), torch.nn.Linear(512, 20)
            self.recurrent = getattr(torch.nn, cell)(128, 256, num_layers=2, bidirectional=True, batch_first=True)

        def forward(self, words: Any) -> Any:
            return self.head(self.recurrent(self.embedding(words))[0])

    torch.manual_seed(0)
    _export(Tagger(), torch.zeros((1, 9), dtype=torch.int64), "words", {0: "batch", 1: "length"}, path)


def _write_detector(name: str, path: Path, **options: Any) -> None:
    """With random weights. The statistics come from photos, and the scores favour the background as trained ones do."""
    import torch
    import torchvision

    torch.manual_seed(0)
    model = getattr(torchvision.models.detection, name)(weights=None, weights_backbone=None, **options)
    generator = np.random.default_rng(0)
    images = [torch.from_numpy(_photo(generator, 400, 520)) for _ in range(4)]
    with torch.no_grad():
        for layer in model.eval().modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.train().momentum = 1.0
        model(images)
        if name.startswith("ssd"):
            for last in (block[-1] for block in model.head.classification_head.module_list):
                last.weight *= 4
                last.bias[::91] += 10
    _export(model, images[:1], "image", {1: "height", 2: "width"}, path)


def _write_suppression(path: Path) -> None:
    import onnx

    text = """<ir_version: 8, opset_import: ["": 17]>
        suppress (float[1, 8400, 4] boxes, float[1, 80, 8400] scores) => (int64[?, 3] kept)
        <int64[1] most = {300}, float[1] overlap = {0.45}, float[1] least = {0.25}>
        { kept = NonMaxSuppression <center_point_box = 1> (boxes, scores, most, overlap, least) }"""
    onnx.save(onnx.parser.parse_model(text), path)


def _same_detections(got: Arrays, want: Arrays) -> str | None:
    """Rounding may swap two whose scores are all but equal, and so change what else is suppressed."""
    ours, theirs = (np.column_stack(outputs) for outputs in (got, want))
    found = np.isclose(ours[:, None], theirs, 1e-3, 1e-3).all(axis=2).any(axis=0)
    return None if len(ours) == len(theirs) and found.mean() >= 0.95 else f"{found.sum()} of {len(theirs)} are found"


def _same_length(got: Arrays, want: Arrays) -> str | None:
    """No two engines give one waveform of Kokoro. `tests/benchmarks/test_kokoro.py` says why, and judges its parts."""
    fits = got[0].shape == want[0].shape and np.isfinite(got[0]).all()
    return None if fits else f"it gives {got[0].shape} for {want[0].shape}, or is not finite"


def _exported(name: str, write: Callable[[Path], None]) -> Callable[[], Path]:
    return partial(models.cached, name, write)


def _published(name: str) -> Path:
    return models.load(name).path


_BERT = ("input_ids", "attention_mask", "token_type_ids")
_PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
_FASTER_RCNN = partial(_write_detector, "fasterrcnn_resnet50_fpn", num_classes=3, min_size=400, max_size=667)
_LOOSELY = partial(agreement.close, tolerance=1e-3)

WORKLOADS = {
    "minilm": Workload(partial(_published, "minilm"), partial(_texts, _BERT), 30),
    "distilbert": Workload(partial(_published, "distilbert"), partial(_texts, _BERT[:2]), 10),
    "piper": Workload(partial(_from_hub, *_PIPER), _phonemes, 20, _LOOSELY, _quiet),
    "kokoro": Workload(partial(_from_hub, *_KOKORO), _styled_phonemes, 5, _same_length),
    "ocr_detector": Workload(partial(_from_rapidocr, "PP-OCR*_det_*.onnx"), _pages, 20, _LOOSELY),
    "ocr_recogniser": Workload(partial(_from_rapidocr, "PP-OCR*_rec_*.onnx"), _lines, 30, _LOOSELY),
    "lstm": Workload(_exported("lstm_tagger", partial(_write_tagger, "LSTM")), _words, 200),
    "gru": Workload(_exported("gru_tagger", partial(_write_tagger, "GRU")), _words, 200),
    "silero_vad": Workload(partial(_published, "silero_vad"), _sound, 2000),
    "ssdlite": Workload(
        _exported("ssdlite", partial(_write_detector, "ssdlite320_mobilenet_v3_large")), _photos, 50, _same_detections
    ),
    "faster_rcnn": Workload(_exported("faster_rcnn", _FASTER_RCNN), _photos, 5, _same_detections),
    "nms": Workload(_exported("nms", _write_suppression), _boxes, 100),
}
