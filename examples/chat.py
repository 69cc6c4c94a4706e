"""A chat with SmolLM2, written with xp and nn from its published weights. Nothing is exported.

python examples/chat.py "What is a rabbet joint?" "Say that in five words."
"""

import argparse
import json
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import rabbet as rb
from rabbet import nn, xp

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


def llama(config: Mapping, weights: Mapping, dtype="float32", linear=None) -> rb.Network:
    """A decoder, by the names that `rb.Decoder` looks for: tokens and each past in, logits and each present out."""
    heads, shared = config["num_attention_heads"], config["num_key_value_heads"]
    depth, network = config["hidden_size"] // heads, rb.Network()
    linear = linear or (lambda x, name: x @ xp.astype(weights[f"{name}.weight"], dtype).T)

    def normalize(x, name):
        return nn.rms_norm(x, xp.astype(weights[f"{name}.weight"], dtype), epsilon=config["rms_norm_eps"])

    def attend(x, name):
        q, k, v = (xp.reshape(linear(x, f"{name}.{part}_proj"), (*x.shape[:2], -1, depth)) for part in "qkv")
        cached = []
        for part, new in (("key", nn.rotary(k, cos, sin)), ("value", v)):
            past = network.input(f"past.{name}.{part}", ("batch", shared, "past_length", depth), dtype)
            present = xp.concat([past, xp.moveaxis(new, 1, 2)], axis=2)
            network.output(f"present.{name}.{part}", present)
            cached.append(xp.moveaxis(present, 2, 1))
        y = nn.attention(nn.rotary(q, cos, sin), *cached, causal=True, offset=past.shape[2])
        return linear(xp.reshape(y, x.shape), f"{name}.o_proj")

    ids, places = (network.input(name, ("batch", "length"), "int64") for name in ("input_ids", "position_ids"))
    speeds = config["rope_theta"] ** (-np.arange(0, depth, 2, dtype=np.float32) / depth)
    angles = xp.astype(places, "float32")[..., None] * speeds
    cos, sin = xp.astype(xp.cos(angles), dtype), xp.astype(xp.sin(angles), dtype)
    x = xp.astype(weights["model.embed_tokens.weight"][ids], dtype)
    for name in (f"model.layers.{layer}" for layer in range(config["num_hidden_layers"])):
        x = x + attend(normalize(x, f"{name}.input_layernorm"), f"{name}.self_attn")
        y = normalize(x, f"{name}.post_attention_layernorm")
        x = x + linear(
            nn.silu(linear(y, f"{name}.mlp.gate_proj")) * linear(y, f"{name}.mlp.up_proj"), f"{name}.mlp.down_proj"
        )
    last = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    network.output("logits", linear(normalize(x, "model.norm"), last))
    return network


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Answer each message in turn: those given, or else each line typed.")
    parser.add_argument("messages", nargs="*")
    parser.add_argument("--max-tokens", type=int, default=200)
    args = parser.parse_args(arguments)
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    decoder = rb.Decoder(llama(config, {name: nn.weight(x) for name, x in stored.items()}), max_length=4096)

    ids = tokenizer.encode(f"<|im_start|>system\n{SYSTEM}").ids
    for message in args.messages or map(str.strip, sys.stdin):
        ids += tokenizer.encode(f"<|im_end|>\n<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n").ids
        stream = DecodeStream(skip_special_tokens=True)
        # The earlier turns are still in the cache, so only this message is run.
        for token in decoder.generate(ids, args.max_tokens, stop=config["eos_token_id"]):
            ids.append(token)
            print(stream.step(tokenizer, token) or "", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
