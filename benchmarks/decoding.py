"""Decoding on the CPU, against llama.cpp, ONNX Runtime and CTranslate2.

python -m benchmarks.decoding language [--models 135M 360M] [--threads 1 2]
python -m benchmarks.decoding perplexity
python -m benchmarks.decoding speech FOLDER SOUND.wav     # optimum's export of Whisper, and 30 s at 16 kHz
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import platformdirs

from benchmarks import decoding_engines as engines
from benchmarks.harness import Disagreement, Engine, process

FILES = platformdirs.user_cache_path("rabbet-benchmarks")
_TOKENS, _PROMPT, _LONG = 24, 128, 2000
_PEERS = ("llama.cpp", "onnxruntime-genai", "onnxruntime")


def _smol(size: str) -> tuple[str, Path]:
    repository = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    return repository, engines.built(repository, FILES / f"smollm2-{size}-int4")


def bandwidth(threads: int) -> float:
    """The bytes a second at which threads read memory that no cache holds."""
    parts, times = [np.ones(2**25, np.uint64) for _ in range(threads)], []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(time.perf_counter() - start)
    return sum(x.nbytes for x in parts) / min(times)


def _started(stack: ExitStack, prepare: Mapping[str, Callable[[], Any]], threads: int) -> dict[str, Callable[..., Any]]:
    """Ours are run once before, so that they start from a warm cache."""
    for name in (name for name in prepare if name.startswith("rabbet")):
        with process(Engine(prepare[name]), None) as call:
            call("start")
    calls = {name: stack.enter_context(process(Engine(x), threads)) for name, x in prepare.items()}
    for call in calls.values():
        call("start")
    return calls


def language(size: str, threads: int, rounds: int, long: bool) -> None:
    repository, folder = _smol(size)
    prepare = {
        "rabbet": partial(engines.rabbet_decoder, folder, threads),
        "llama.cpp": partial(engines.llama_cpp, engines.gguf_file(repository, FILES / f"smollm2-{size}.gguf"), threads),
        "onnxruntime-genai": partial(engines.onnxruntime_genai, folder, threads),
        "rabbet run": partial(engines.rabbet_plain, folder, threads),
        "onnxruntime": partial(engines.onnxruntime_plain, folder, threads),
    }
    generator, found = np.random.default_rng(threads), defaultdict[tuple[str, str], list[float]](list)
    with ExitStack() as stack:
        calls = _started(stack, prepare, threads)
        for _ in range(rounds):
            prompt = generator.integers(1000, 40000, _PROMPT).tolist()
            for name, call in calls.items():
                times, _ = call("answer", (prompt, _TOKENS))
                found["token", name].append(1e3 * median(np.diff(times)))
                found["prompt", name].append(1e3 * times[0])
        for name, call in calls.items():
            found["MB", name].append(call("finish", [1.0]).peak_bytes / 1e6)
        prompt = generator.integers(1000, 40000, _LONG).tolist()
        for name in ("rabbet", *_PEERS[:2]) if long else ():
            times, _ = calls[name]("answer", (prompt, _TOKENS))
            found["token at 2,000", name].append(1e3 * median(np.diff(times)))
            found["prompt of 2,000", name].append(1e3 * times[0])
    print(f"SmolLM2-{size}, {threads} threads; ms. Memory is read at {bandwidth(threads) / 1e9:.1f} GB/s.")
    for measure in dict.fromkeys(measure for measure, _ in found):
        row = {name: median(values) for (which, name), values in found.items() if which == measure}
        ratios = f"{row['rabbet'] / min(row[x] for x in _PEERS if x in row):.2f} of the best peer"
        ratios += (
            f", and run {row['rabbet run'] / row['onnxruntime']:.2f} of onnxruntime" if "onnxruntime" in row else ""
        )
        print(f"  {measure}: {', '.join(f'{name} {x:.2f}' for name, x in row.items())}; {ratios}", flush=True)


def perplexity(size: str) -> None:
    """On the first 1,024 tokens of the licence, which is in every checkout."""
    from tokenizers import Tokenizer

    folder, text = _smol(size)[1], (Path(__file__).parents[1] / "LICENSE").read_text()
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(" ".join(text.split())).ids[:1024]
    for name, load in (("rabbet", engines.rabbet_run), ("onnxruntime", engines.onnxruntime_run)):
        run, seen = load(folder / "model.onnx", 2), []
        next(engines.plain_calls(folder, lambda inputs: seen.append(run(inputs)) or seen[0])(ids, 1))  # noqa: B023
        logits = seen[0]["logits"][0, :-1]
        logits -= logits.max(axis=1, keepdims=True)
        losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(ids) - 1), ids[1:]]
        print(f"SmolLM2-{size}, {name}: perplexity {np.exp(losses.mean(dtype=np.float64)):.4f}")


def speech(folder: Path, sound: Path, repository: str, threads: int, rounds: int) -> None:
    """From a mel spectrogram, which is the same work for all, to the last token."""
    import ctranslate2
    import soundfile
    from transformers import WhisperFeatureExtractor

    converted = FILES / f"{repository.replace('/', '-')}-ct2"
    if not converted.exists():
        ctranslate2.converters.TransformersConverter(repository).convert(str(converted))
    samples, rate = soundfile.read(sound, dtype="float32")
    prepare = {
        "rabbet": partial(engines.rabbet_whisper, folder, threads),
        "onnxruntime": partial(engines.onnxruntime_whisper, folder, threads),
        "ctranslate2": partial(engines.ctranslate2_whisper, converted, threads),
    }
    found = defaultdict[str, list[float]](list)
    with ExitStack() as stack:
        calls = _started(stack, prepare, threads)
        for shift in range(rounds):
            (mel,) = WhisperFeatureExtractor()(samples[shift * 100 :], sampling_rate=rate).input_features
            answers = {name: call("answer", (mel, 220)) for name, call in calls.items()}
            for name, (times, tokens) in answers.items():
                if not np.array_equal(tokens, answers["rabbet"][1]):
                    raise Disagreement(f"{name} gives other tokens")
                found[name].append(1e3 * times[-1])
    ours, *peers = row = [median(times) for times in found.values()]
    listing = ", ".join(f"{name} {x:.0f} ms" for name, x in zip(found, row, strict=True))
    print(f"{repository}, {threads} threads, {len(tokens)} tokens: {listing}; {ours / min(peers):.2f} of the best peer")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["language", "perplexity", "speech"])
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--models", nargs="+", default=["135M", "360M"])
    parser.add_argument("--whisper", default="openai/whisper-tiny", help="the repository that FOLDER is an export of")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--short", action="store_true", help="leave out the context of 2,000 tokens")
    args = parser.parse_args(arguments)
    for size in args.models if args.what == "perplexity" else ():
        perplexity(size)
    for threads in args.threads:
        for size in args.models if args.what == "language" else ():
            language(size, threads, args.rounds, not args.short)
        if args.what == "speech":
            speech(*args.paths, args.whisper, threads, args.rounds)


if __name__ == "__main__":
    main()
