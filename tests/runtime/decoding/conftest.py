import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import rabbet as rb

EXPORTS = Path(__file__).parent / "exports"
PROMPT = [5, 17, 3, 60, 41, 8, 29]


class Export:
    """A small random model as an exporter wrote it, with the tokens that transformers generates from it."""

    prompt = PROMPT

    def __init__(self, name):
        self.folder, self.tokens = EXPORTS / name, json.loads((EXPORTS / name / "tokens.json").read_text())
        self.path = next(x for x in self.folder.glob("*.onnx") if not x.name.startswith("encoder"))
        features = np.sin(np.arange(24000, dtype=np.float32)).reshape(8, 3000)
        self.source = {"t5": [9, 4, 33, 2, 50], "whisper": features}.get(name.partition("_")[2])

    def decoder(self, max_length=64, backends=("tvm-cpu",), **options):
        encoder = next(map(rb.load, self.folder.glob("encoder*.onnx")), None)
        return rb.Decoder(rb.load(self.path), max_length, encoder=encoder, backends=backends, **options)


@pytest.fixture(scope="session")
def export():
    return cache(Export)
