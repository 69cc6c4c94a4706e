"""The examples' models: small and random against transformers, and as published."""

import runpy

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn
from tests.support import ROOT

CHAT, TRANSCRIBE = (runpy.run_path(str(ROOT / "examples" / name)) for name in ("chat.py", "transcribe.py"))


def weights_of(model, prefix=""):
    return {name.removeprefix(prefix): nn.weight(x.numpy()) for name, x in model.state_dict().items()}


def greedy(logits_of, ids, count):
    import torch

    for _ in range(count):
        ids = [*ids, int(logits_of(torch.tensor([ids])).logits[0, -1].argmax())]
    return ids[-count:]


@pytest.mark.torch
def test_the_llama_is_transformers():
    import transformers

    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=50, initializer_range=0.5)
    model = transformers.LlamaForCausalLM(config).eval()
    decoder = rb.Decoder(CHAT["llama"](config.to_dict() | config.rope_parameters, weights_of(model)), 32)
    assert list(decoder.generate([3, 1, 4, 1, 5], 12)) == greedy(model, [3, 1, 4, 1, 5], 12)


@pytest.mark.torch
def test_the_whisper_is_transformers_from_the_samples_on():
    import transformers

    transformers.set_seed(0)
    parts = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in parts.items()}
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(**sizes, d_model=16, init_std=0.3)
    ).eval()
    samples = np.sin(np.arange(480_000, dtype=np.float32) ** 1.5 / 300) * np.random.default_rng(0).random(480_000, "f")
    features = transformers.WhisperFeatureExtractor()(samples, sampling_rate=16000, return_tensors="pt").input_features
    mel = rb.compile(rb.trace(lambda x: TRANSCRIBE["mel_spectrogram"](x, 80)))(samples[None])
    np.testing.assert_allclose(mel[0].T, features[0], atol=1e-3)
    encoder, network = TRANSCRIBE["whisper"](model.config.to_dict(), weights_of(model, "model."))
    tokens = rb.Decoder(network, 16, encoder=encoder).generate([7, 9], 6, source=samples)
    assert list(tokens) == greedy(lambda ids: model(features, decoder_input_ids=ids), [7, 9], 6)


@pytest.mark.large
def test_the_chat_remembers_its_first_turn(capsys):
    CHAT["main"](["What is the capital of France?", "Which river runs through it?", "--max-tokens", "30"])
    answers = capsys.readouterr().out
    assert "Paris" in answers and "Seine" in answers
