"""The engines of the decoding benchmark, and the files that they run.

Each answers a request of a prompt and a count with the time at which each token came, and the tokens.
"""

import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.constants import HF_HUB_CACHE

from benchmarks.harness import Ready

MAX_LENGTH = 2304
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def built(repository: str, folder: Path) -> Path:
    """A model with 4-bit weights, as onnxruntime-genai's builder writes it."""
    if not (folder / "genai_config.json").exists():
        options = ["-m", repository, "-o", folder, "-c", HF_HUB_CACHE, "-p", "int4", "-e", "cpu"]
        options += ["--extra_options", "hf_token=false"]
        subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *options], check=True)
    return folder


def gguf_file(repository: str, path: Path) -> Path:
    """The same Llama for llama.cpp, with every matrix in Q4_0."""
    if path.exists():
        return path
    import gguf
    import ml_dtypes  # noqa: F401 - so that NumPy knows bfloat16
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
    writer, layers = gguf.GGUFWriter(path, "llama"), config["num_hidden_layers"]
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(layers)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    names, depth = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers),
        config["hidden_size"] // config["num_attention_heads"],
    )
    for name, stored in load_file(hf_hub_download(repository, "model.safetensors")).items():
        weights, kind = stored.astype(np.float32), gguf.GGMLQuantizationType.Q4_0 if stored.ndim == 2 else None
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # It turns neighbouring elements, where transformers pairs a head's two halves.
            weights = weights.reshape(-1, 2, depth // 2, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        data = gguf.quantize(weights, kind) if kind else weights
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=kind)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return path


def timed(generate: Callable[..., Iterable[int]], warm_up: object) -> Ready:
    def run(request: tuple[object, int] = (warm_up, 4)) -> tuple[list[float], list[int]]:
        start, (prompt, count) = time.perf_counter(), request
        stamped = [(time.perf_counter() - start, token) for token in islice(generate(prompt, count), count)]
        return [seconds for seconds, _ in stamped], [token for _, token in stamped]

    return Ready(run)


_GREETING = [504, 1463, 282, 260, 4041, 11022, 4810]


def rabbet_decoder(folder: Path, threads: int) -> Ready:
    import rabbet as rb

    return timed(
        rb.Decoder(rb.load(folder / "model.onnx"), MAX_LENGTH, threads=threads, backends=["tvm-cpu"]).generate,
        _GREETING,
    )


def plain_calls(
    folder: Path, run: Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]
) -> Callable[..., Iterator[int]]:
    """The loop that ONNX Runtime's users write, in which each present becomes the next past."""
    config = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    empty = np.zeros((1, config["num_key_value_heads"], 0, config["head_size"]), np.float32)
    parts = [f"{layer}.{part}" for layer in range(config["num_hidden_layers"]) for part in ("key", "value")]

    def generate(ids: list[int], count: int) -> Iterator[int]:
        past, length = {f"past_key_values.{part}": empty for part in parts}, 0
        while True:
            length += len(ids)
            outputs = run({"input_ids": np.array([ids]), "attention_mask": np.ones((1, length), np.int64), **past})
            past = {f"past_key_values.{part}": outputs[f"present.{part}"] for part in parts}
            yield (ids := [int(outputs["logits"][0, -1].argmax())])[0]

    return generate


def rabbet_run(path: Path, threads: int) -> Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]:
    import rabbet as rb

    return rb.compile(rb.load(path), ["tvm-cpu"], threads=threads).run


def onnxruntime_run(path: Path, threads: int) -> Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options)
    names = [x.name for x in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def rabbet_plain(folder: Path, threads: int) -> Ready:
    return timed(plain_calls(folder, rabbet_run(folder / "model.onnx", threads)), _GREETING)


def onnxruntime_plain(folder: Path, threads: int) -> Ready:
    return timed(plain_calls(folder, onnxruntime_run(folder / "model.onnx", threads)), _GREETING)


def onnxruntime_genai(folder: Path, threads: int) -> Ready:
    """ONNX Runtime with its own loop, in which past and present are one buffer."""
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=MAX_LENGTH, min_length=MAX_LENGTH)
    generator = genai.Generator(model, parameters)

    def generate(ids: list[int], count: int) -> Iterator[int]:
        generator.rewind_to(0)
        generator.append_tokens(ids)
        while True:
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return timed(generate, _GREETING)


def llama_cpp(path: Path, threads: int) -> Ready:
    import llama_cpp as llama

    llama.llama_backend_init()
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    model, options = (
        llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params()),
        llama.llama_context_default_params(),
    )
    options.n_ctx = options.n_batch = MAX_LENGTH
    options.n_threads = options.n_threads_batch = threads
    context, words = (
        llama.llama_init_from_model(model, options),
        llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model)),
    )

    def generate(ids: list[int], count: int) -> Iterator[int]:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        while True:
            tokens = (llama.llama_token * len(ids))(*ids)
            if llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(ids))):
                raise RuntimeError("llama.cpp failed to decode")
            yield (ids := [int(np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (words,)).argmax())])[0]

    return timed(generate, _GREETING)


# Whisper's first tokens: the start, English, transcribing, and no timestamps. Then the one that ends a text.
WHISPER_PROMPT, WHISPER_END = [50258, 50259, 50359, 50363], 50257
_SILENT = np.zeros((80, 3000), np.float32)


def rabbet_whisper(folder: Path, threads: int) -> Ready:
    import rabbet as rb

    network, encoder = (rb.load(folder / f"{name}.onnx") for name in ("decoder_model_merged", "encoder_model"))
    decoder = rb.Decoder(network, 448, encoder=encoder, threads=threads, backends=["tvm-cpu"])
    return timed(lambda mel, count: decoder.generate(WHISPER_PROMPT, count, source=mel, stop=WHISPER_END), _SILENT)


def onnxruntime_whisper(folder: Path, threads: int) -> Ready:
    encode, decode = (
        onnxruntime_run(folder / f"{name}.onnx", threads) for name in ("encoder_model", "decoder_model_merged")
    )
    config = json.loads((folder / "config.json").read_text())
    empty = np.zeros((1, config["decoder_attention_heads"], 0, 64), np.float32)
    parts = [
        f"{n}.{side}.{x}"
        for n in range(config["decoder_layers"])
        for side in ("decoder", "encoder")
        for x in ("key", "value")
    ]

    def generate(mel: np.ndarray, count: int) -> Iterator[int]:
        (hidden,), ids = encode({"input_features": mel[None]}).values(), WHISPER_PROMPT
        inputs = {"encoder_hidden_states": hidden, **{f"past_key_values.{part}": empty for part in parts}}
        while True:
            is_cached = ids is not WHISPER_PROMPT
            outputs = decode({"input_ids": np.array([ids]), "use_cache_branch": np.array([is_cached]), **inputs})
            inputs |= {
                f"past_key_values.{x}": outputs[f"present.{x}"] for x in parts if "decoder" in x or not is_cached
            }
            if (ids := [int(outputs["logits"][0, -1].argmax())]) == [WHISPER_END]:
                return
            yield ids[0]

    return timed(generate, _SILENT)


def ctranslate2_whisper(folder: Path, threads: int) -> Ready:
    import ctranslate2

    model = ctranslate2.models.Whisper(str(folder), compute_type="float32", intra_threads=threads)

    def generate(mel: np.ndarray, count: int) -> Iterator[int]:
        options = {"beam_size": 1, "max_length": 2 * count, "suppress_blank": False, "suppress_tokens": []}
        (result,) = model.generate(ctranslate2.StorageView.from_array(mel[None]), [WHISPER_PROMPT], **options)
        yield from result.sequences_ids[0]

    return timed(generate, _SILENT)
