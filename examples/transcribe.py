"""Whisper, written with xp and nn from its published weights: from a sound's samples to its words, in English.

python examples/transcribe.py speech.wav
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import soundfile
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from scipy.signal import resample_poly
from tokenizers import Tokenizer

import rabbet as rb
from rabbet import nn, xp

REPOSITORY = "openai/whisper-tiny"
RATE, SECONDS, WINDOW, HOP = 16000, 30, 400, 160
PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def mel_spectrogram(samples, bands):
    """`[batch, frames, bands]`. The Fourier transform of each window is a convolution with waves."""
    angles = 2 * np.pi * np.outer(np.arange(WINDOW), np.arange(WINDOW // 2 + 1)) / WINDOW
    waves = np.hanning(WINDOW + 1)[:-1, None] * np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
    padded = nn.pad(samples, [(0, 0), (WINDOW // 2, WINDOW // 2 - HOP)], "reflect")
    squares = nn.conv1d(padded[..., None], waves[:, None].astype(np.float32), stride=HOP) ** 2
    # Triangles of equal area, evenly spaced below 1 kHz and in equal ratios above it.
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2000) / np.log(6.4), bands + 2)
    edges, hertz = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27)), angles[1] / (2 * np.pi) * RATE
    filters = np.stack(
        [np.interp(hertz, edges[n : n + 3], [0, 2 / (edges[n + 2] - edges[n]), 0]) for n in range(bands)]
    )
    levels = xp.log10(xp.maximum(squares @ np.tile(filters, 2).T.astype(np.float32), 1e-10))
    return (xp.maximum(levels, xp.max(levels, axis=(1, 2), keepdims=True) - 8) + 4) / 4


def whisper(config: Mapping, weights: Mapping) -> tuple[rb.Network, rb.Network]:
    """The encoder and the decoder. The encoder gives the keys and values that each of the decoder's layers reads."""
    encoder, decoder, heads = rb.Network(), rb.Network(), config["decoder_attention_heads"]
    depth = config["d_model"] // heads

    def linear(x, name):
        return nn.linear(x, weights[f"{name}.weight"].T, weights.get(f"{name}.bias"))

    def normalize(x, name):
        return nn.layer_norm(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def by_head(x, name):
        return xp.moveaxis(xp.reshape(linear(x, name), (*x.shape[:2], heads, depth)), 1, 2)

    def attend(x, name, source, **options):
        y = normalize(x, f"{name}_layer_norm")
        operands = by_head(y, f"{name}.q_proj"), *(source(y, f"{name}.{part}_proj") for part in "kv")
        y = nn.attention(*(xp.moveaxis(operand, 1, 2) for operand in operands), **options)
        return x + linear(xp.reshape(y, x.shape), f"{name}.out_proj")

    def expand(x, name):
        return x + linear(nn.gelu(linear(normalize(x, f"{name}.final_layer_norm"), f"{name}.fc1")), f"{name}.fc2")

    x = mel_spectrogram(encoder.input("samples", ("batch", RATE * SECONDS)), config["num_mel_bins"])
    for stride in (1, 2):
        taps, bias = (weights[f"encoder.conv{stride}.{part}"] for part in ("weight", "bias"))
        x = nn.gelu(nn.conv1d(x, taps.T, bias, stride=stride, padding=1))
    x = x + weights["encoder.embed_positions.weight"]
    for name in (f"encoder.layers.{layer}" for layer in range(config["encoder_layers"])):
        x = expand(attend(x, f"{name}.self_attn", by_head), name)
    encoded = normalize(x, "encoder.layer_norm")

    def own(x, name):
        past = decoder.input(f"past.{name}", ("batch", heads, "past_length", depth))
        decoder.output(f"present.{name}", present := xp.concat([past, by_head(x, name)], axis=2))
        return present

    def heard(x, name):
        encoder.output(f"present.{name}", by_head(encoded, name))
        return decoder.input(f"past.{name}", ("batch", heads, encoded.shape[1], depth))

    ids, places = (decoder.input(name, ("batch", "length"), "int64") for name in ("input_ids", "position_ids"))
    x = weights["decoder.embed_tokens.weight"][ids] + weights["decoder.embed_positions.weight"][places]
    for name in (f"decoder.layers.{layer}" for layer in range(config["decoder_layers"])):
        x = attend(x, f"{name}.self_attn", own, causal=True, offset=places[:, 0])
        x = expand(attend(x, f"{name}.encoder_attn", heard), name)
    decoder.output("logits", normalize(x, "decoder.layer_norm") @ weights["decoder.embed_tokens.weight"].T)
    return encoder, decoder


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Print what is said in a sound file, a line for each 30 seconds.")
    parser.add_argument("sound", type=Path)
    recording, rate = soundfile.read(parser.parse_args(arguments).sound, dtype="float32", always_2d=True)
    samples = resample_poly(recording.mean(axis=1), RATE, rate)
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    encoder, network = whisper(config, {name.removeprefix("model."): nn.weight(x) for name, x in stored.items()})
    decoder = rb.Decoder(network, config["max_target_positions"], encoder=encoder)

    prompt = tokenizer.encode(PROMPT, add_special_tokens=False).ids
    for clip in np.pad(samples, (0, -len(samples) % (RATE * SECONDS))).reshape(-1, RATE * SECONDS):
        tokens = decoder.generate(prompt, decoder.max_length - len(prompt), source=clip, stop=config["eos_token_id"])
        print(tokenizer.decode(list(tokens)).strip(), flush=True)


if __name__ == "__main__":
    main()
