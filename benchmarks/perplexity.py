"""What a language model loses in 4 bits: `rb.quantize` beside the int4 file of onnxruntime-genai's builder."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from scipy.special import log_softmax
from tokenizers import Tokenizer

import rabbet as rb
from benchmarks import engines, models, samples

_LENGTH, _TO_CALIBRATE, _TO_JUDGE = 256, 24, 8
_LICENCE = Path(__file__).parents[1] / "LICENSE"


def _windows(tokenizer: Tokenizer, text: str, count: int) -> np.ndarray:
    ids = np.array(tokenizer.encode(text).ids)
    return ids[: len(ids) // _LENGTH * _LENGTH].reshape(-1, 1, _LENGTH)[:count]


def _inputs(specs: Sequence[rb.Spec], depth: int, ids: np.ndarray) -> dict[str, np.ndarray]:
    """A prompt, with no past."""
    given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    return {x.name: given[x.name] if x.name in given else np.zeros((1, x.shape[1], 0, depth), x.dtype) for x in specs}


def _perplexity(logits_of: Callable[[np.ndarray], Any], windows: np.ndarray) -> float:
    chances = [log_softmax(logits_of(ids)[0, :-1], axis=-1)[np.arange(_LENGTH - 1), ids[0, 1:]] for ids in windows]
    return float(np.exp(-np.mean(chances)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("float32", type=Path, help="the folder that the builder wrote with -p fp32")
    parser.add_argument("int4", type=Path, help="the one that it wrote with -p int4")
    parser.add_argument("--depth", type=int, default=64, help="of an attention head; default: 64")
    parser.add_argument("--threads", type=int, default=1, help="default: 1")
    parser.add_argument("--again", action="store_true", help="quantise anew; the file is otherwise kept")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(options.float32 / "tokenizer.json"))
    network, paragraphs = rb.load(options.float32 / "model.onnx"), samples.prose()
    inputs = partial(_inputs, network.inputs, options.depth)
    path = models.CACHE / "quantized" / f"{options.float32.resolve().name}.weights4.rabbet"
    if options.again or not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        prompts = map(inputs, _windows(tokenizer, "\n".join(paragraphs[::2]), _TO_CALIBRATE))
        rb.quantize(network, prompts, scheme="weights4", budget=None, threads=options.threads).save(path)
    texts = [_windows(tokenizer, text, _TO_JUDGE) for text in ("\n".join(paragraphs[1::2]), _LICENCE.read_text())]
    table = Table("File", "MB", "Perplexity, other paragraphs", "Perplexity, a licence", box=box.MARKDOWN)

    def add(name: str, files: Sequence[Path], logits_of: Callable[[np.ndarray], Any]) -> None:
        megabytes = sum(file.stat().st_size for file in files) / 1e6
        table.add_row(name, f"{megabytes:.1f}", *(f"{_perplexity(logits_of, windows):.2f}" for windows in texts))

    for name, folder in (("float32", options.float32), ("The builder's int4", options.int4)):
        session = engines.onnxruntime_session(folder / "model.onnx", options.threads)
        add(name, list(folder.glob("model.onnx*")), lambda ids, run=session.run: run(["logits"], inputs(ids))[0])
    with rb.compile(rb.load(path), threads=options.threads) as model:
        add("`weights4`", [path], lambda ids: model.run(inputs(ids))["logits"])
    Console(width=160).print(table)
    with rb.Decoder(rb.load(path), max_length=64, threads=options.threads) as decoder:
        print(
            tokenizer.decode([*(ids := tokenizer.encode("The capital of France is").ids), *decoder.generate(ids, 12)])
        )


if __name__ == "__main__":
    main()
