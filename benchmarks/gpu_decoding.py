"""Decoding on a GPU, against torch.compile with a static cache and a CUDA graph. The weights are random.

python -m benchmarks.gpu_decoding 135M 1B 1B:4bit 1B:16      # a shape, with 4-bit weights or a batch size
"""

import argparse
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from math import prod
from statistics import median

import ml_dtypes
import numpy as np

from benchmarks.harness import Disagreement, Engine, Ready, alone, process

# The width, the MLP's width, and the numbers of layers, heads, shared heads and words.
SHAPES = {
    "135M": (576, 1536, 30, 9, 3, 49152),
    "1B": (2048, 8192, 16, 32, 8, 128256),
    "8B": (4096, 14336, 32, 32, 8, 128256),
}
MAX_LENGTH, PROMPT, TOKENS = 512, 128, 128


def config_of(shape: str) -> dict:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    return dict(
        zip(names.split(), SHAPES[shape], strict=True), rms_norm_eps=1e-5, rope_theta=1e5, tie_word_embeddings=True
    )


def random_weights(shape: str) -> dict[str, np.ndarray]:
    """Overlapping views of one array of random numbers, which takes far less time to make."""
    width, inner, layers, heads, shared, words = SHAPES[shape]
    own = {
        "self_attn.q_proj": (width, width), "self_attn.o_proj": (width, width),
        "self_attn.k_proj": (width // heads * shared, width), "self_attn.v_proj": (width // heads * shared, width),
        "mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner),
        "input_layernorm": (width,), "post_attention_layernorm": (width,),
    }  # fmt: skip
    shapes = {f"layers.{n}.{name}": x for n in range(layers) for name, x in own.items()}
    shapes |= {"embed_tokens": (words, width), "norm": (width,)}
    drawn = (np.random.default_rng(0).standard_normal(2**24 + 1, np.float32) / width**0.5).astype(ml_dtypes.bfloat16)
    pool = np.resize(drawn, words * width + 1001 * len(shapes))
    views = {
        f"model.{name}.weight": pool[1001 * n :][: prod(x)].reshape(x) for n, (name, x) in enumerate(shapes.items())
    }
    return {name: x if x.ndim == 2 else x + np.ones_like(x) for name, x in views.items()}


def _prompts(batch: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 40000, (batch, PROMPT))


def rabbet_decoder(shape: str, bits: int):
    import rabbet as rb
    from examples.chat import llama
    from rabbet import nn
    from rabbet.frontend.nn.compressed import Packed

    stored = random_weights(shape)

    def in_blocks(x, name):
        weights = stored[f"{name}.weight"]
        steps = nn.weight(weights.view(np.uint8)[:, : weights.shape[1] // 2])
        scales = nn.weight(abs(weights[:, : weights.shape[1] // 32]) / ml_dtypes.bfloat16(4))
        return Packed(steps, scales, None, 4, 32, weights.shape[1]).linear(x, rounds=False)

    weights = {name: nn.weight(x) for name, x in stored.items()}
    return rb.Decoder(llama(config_of(shape), weights, "bfloat16", in_blocks if bits == 4 else None), MAX_LENGTH)


def rabbet_engine(shape: str, batch: int, bits: int) -> Ready:
    decoder = rabbet_decoder(shape, bits)

    def run(seed: int = 0) -> tuple[float, list[int]]:
        tokens = decoder.generate(_prompts(batch, seed), 1 + TOKENS)
        first, start = next(tokens), time.perf_counter()
        list(tokens)
        return (time.perf_counter() - start) / TOKENS, first

    return Ready(run)


def torch_engine(shape: str, batch: int) -> Ready:
    """With fused projections, and the products of one row as tuned reductions. Each token is read by the host."""
    import torch
    from torch.nn import functional

    torch._inductor.config.coordinate_descent_tuning = True
    width, _, layers, heads, shared, _ = SHAPES[shape]
    depth = width // heads
    stored = {
        name.removeprefix("model.").removesuffix(".weight"): torch.from_numpy(x.view(np.int16))
        .cuda()
        .view(torch.bfloat16)
        for name, x in random_weights(shape).items()
    }
    for n in range(layers):
        stored[f"layers.{n}.qkv"] = torch.cat([stored.pop(f"layers.{n}.self_attn.{x}_proj") for x in "qkv"])
    caches = [
        torch.zeros(batch, shared, MAX_LENGTH, depth, dtype=torch.bfloat16, device="cuda") for _ in range(2 * layers)
    ]
    every = torch.arange(MAX_LENGTH, device="cuda")
    angles = every[:, None] * 1e5 ** (-torch.arange(0, depth, 2, device="cuda") / depth)
    cosines, sines = angles.cos().bfloat16(), angles.sin().bfloat16()

    def forward(ids, places):
        def turned(x):
            a, b = x.chunk(2, -1)
            return torch.cat([a * cosines[places] - b * sines[places], b * cosines[places] + a * sines[places]], -1)

        def normalize(x, name):
            return functional.rms_norm(x, (width,), stored[name], 1e-5)

        x, mask = stored["embed_tokens"][ids], every <= places[:, None]
        for n, name in enumerate(f"layers.{n}" for n in range(layers)):
            mixed = functional.linear(normalize(x, f"{name}.input_layernorm"), stored[f"{name}.qkv"])
            q, k, v = mixed.unflatten(-1, (-1, depth)).transpose(1, 2).split([heads, shared, shared], 1)
            caches[2 * n][:, :, places], caches[2 * n + 1][:, :, places] = turned(k), v
            y = functional.scaled_dot_product_attention(turned(q), *caches[2 * n : 2 * n + 2], mask, enable_gqa=True)
            x = x + functional.linear(y.transpose(1, 2).flatten(2), stored[f"{name}.self_attn.o_proj"])
            y = normalize(x, f"{name}.post_attention_layernorm")
            gate, up = (functional.linear(y, stored[f"{name}.mlp.{part}_proj"]) for part in ("gate", "up"))
            x = x + functional.linear(functional.silu(gate) * up, stored[f"{name}.mlp.down_proj"])
        return functional.linear(normalize(x[:, -1], "norm"), stored["embed_tokens"])

    @torch.compile(fullgraph=True)
    def step(ids, place):
        # For one query, attention that the compiler writes itself is quicker than the libraries'.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            ids.copy_(forward(ids, place).argmax(-1, keepdim=True))
        place += 1

    ids, place, graph = every[:1].repeat(batch, 1), every[:1].clone(), torch.cuda.CUDAGraph()
    torch.set_grad_enabled(False)
    for _ in range(2):
        step(ids, place)
    with torch.cuda.graph(graph):
        step(ids, place)

    def run(seed: int = 0) -> tuple[float, list[list[int]]]:
        likeliest = forward(torch.from_numpy(_prompts(batch, seed)).cuda(), every[:PROMPT]).topk(20).indices
        ids.copy_(likeliest[:, :1])
        place.fill_(PROMPT)
        first, start = likeliest.tolist(), time.perf_counter()
        for _ in range(TOKENS):
            graph.replay()
            ids.tolist()
        return (time.perf_counter() - start) / TOKENS, first

    return Ready(run)


def bandwidth() -> float:
    """The bytes a second that the card moves in a large copy."""
    import cupy
    from cupyx.profiler import benchmark

    source, target = cupy.ones(2**31, "uint8"), cupy.empty(2**31, "uint8")
    copy = partial(target.data.copy_from_device_async, source.data, source.nbytes)
    return 2 * source.nbytes / float(benchmark(copy, n_repeat=10, name="copy").gpu_times.min())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["135M", "1B", "1B:4bit", "1B:16", "8B", "8B:4bit"])
    parser.add_argument("--rounds", type=int, default=5)
    args, cases = parser.parse_args(arguments), {}
    for name in args.cases:
        shape, *options = name.split(":")
        cases[name] = shape, int(next(filter(str.isdecimal, options), 1)), 4 if "4bit" in options else 16
    prepare = {case: partial(rabbet_engine, *case) for case in cases.values()}
    prepare |= {case[:2]: partial(torch_engine, *case[:2]) for case in cases.values()}
    print(f"ms a token, after a prompt of {PROMPT}. A copy moves {(rate := bandwidth()) / 1e9:,.0f} GB/s.", flush=True)
    with ExitStack() as stack, ThreadPoolExecutor(len(prepare)) as pool:
        calls = {case: stack.enter_context(process(Engine(x), None)) for case, x in prepare.items()}
        starts = {case: pool.submit(call, "start") for case, call in calls.items()}
        for name, (shape, batch, bits) in cases.items():
            pair = (shape, batch, bits), (shape, batch)
            for engine in pair:
                starts[engine].result()
            with alone():
                rounds = [[calls[engine]("answer", seed) for engine in pair] for seed in range(1, 1 + args.rounds)]
            if bits == 16 and not all(
                x in y for (_, ours), (_, theirs) in rounds for x, y in zip(ours, theirs, strict=True)
            ):
                raise Disagreement(f"{name}: a first token is not among the peer's likeliest")
            ours, theirs = (median(float(both[side][0]) for both in rounds) for side in (0, 1))
            width, inner, layers, heads, shared, words = SHAPES[shape]
            count = width * (words + layers * (3 * inner + 2 * width + 2 * width // heads * shared))
            share = count * (2 if bits == 16 else 18 / 32) / ours / rate
            times = f"{1e3 * ours:.3f}, torch.compile {1e3 * theirs:.3f}: {ours / theirs:.2f}"
            print(f"{name}: {times}; {share:.0%} of the bandwidth", flush=True)


if __name__ == "__main__":
    main()
