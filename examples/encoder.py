"""A sentence encoder written with xp and nn, from the published weights of all-MiniLM-L6-v2.

python examples/encoder.py "A cat sits on the mat." "A kitten is on a rug." "Shares fell on Monday."
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import rabbet as rb
from rabbet import nn, xp

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"


def load_encoder() -> rb.Network:
    """BERT, from token ids to a vector for each token and a unit vector for each sentence."""
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    # Converted once, here: a NumPy array inside the function would be copied again for each new length.
    weights = {name: xp.asarray(array.T if name.startswith("encoder") else array) for name, array in stored.items()}

    def dense(x, name):
        return nn.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def normalize(x, name):
        return nn.layer_norm(x, weights[f"{name}.weight"], weights[f"{name}.bias"], epsilon=config["layer_norm_eps"])

    def block(x, visible, name):
        by_head = (*x.shape[:2], config["num_attention_heads"], -1)
        q, k, v = (xp.reshape(dense(x, f"{name}.attention.self.{part}"), by_head) for part in ("query", "key", "value"))
        attended = xp.reshape(nn.attention(q, k, v, visible), x.shape)
        x = normalize(x + dense(attended, f"{name}.attention.output.dense"), f"{name}.attention.output.LayerNorm")
        expanded = nn.gelu(dense(x, f"{name}.intermediate.dense"))
        return normalize(x + dense(expanded, f"{name}.output.dense"), f"{name}.output.LayerNorm")

    @rb.trace
    def encoder(input_ids, attention_mask):
        x = (
            weights["embeddings.word_embeddings.weight"][input_ids]
            + weights["embeddings.token_type_embeddings.weight"][0]
            + weights["embeddings.position_embeddings.weight"][: input_ids.shape[1]]
        )
        x, is_token = normalize(x, "embeddings.LayerNorm"), attention_mask != 0
        for layer in range(config["num_hidden_layers"]):
            x = block(x, is_token[:, None, None, :], f"encoder.layer.{layer}")
        pooled = xp.sum(xp.where(is_token[..., None], x, 0), axis=1)
        return {"tokens": x, "sentences": pooled / xp.linalg.vector_norm(pooled, axis=-1, keepdims=True)}

    return encoder


def tokenize(sentences: list[str]) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings]),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings]),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Print how similar each sentence is to the first.")
    parser.add_argument("sentences", nargs="+")
    sentences = parser.parse_args(arguments).sentences
    vectors = rb.compile(load_encoder()).run(tokenize(sentences))["sentences"]
    for similarity, sentence in zip(vectors @ vectors[0], sentences, strict=True):
        print(f"{similarity:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
