"""Each exporter's convention, through `rb.Decoder` and through plain calls."""

import numpy as np
import onnxruntime
import pytest

import rabbet as rb

DECODERS = ["optimum_llama", "optimum_mistral", "optimum_gpt2", "genai_llama", "genai_mistral"]
WITH_ENCODERS = ["optimum_t5", "optimum_whisper", "genai_whisper"]


@pytest.mark.parametrize("backends", [["tvm-cpu"], pytest.param(None, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
@pytest.mark.parametrize("name", DECODERS + WITH_ENCODERS)
def test_greedy_tokens_are_the_judges(export, name, backends):
    model = export(name)
    decoder = model.decoder(backends=backends)
    assert list(decoder.generate(model.prompt, 24, source=model.source)) == model.tokens
    report = decoder.explain()
    assert not [edge for edge in report.edges if "cache" in edge.tensor and edge.strategy == "copy"]


@pytest.mark.parametrize("name", DECODERS + WITH_ENCODERS)
def test_rows_of_unequal_lengths_are_as_if_alone(export, name):
    model = export(name)
    decoder, skipped = model.decoder(backends=["reference"]), [0, 9, 2]
    prompts = [*(model.prompt + model.tokens[:n] for n in skipped), [4]]
    other = None if model.source is None else model.source[::-1] if "whisper" in name else [7, 7, 20]
    sources = None if model.source is None else [*[model.source] * 3, other]
    *rows, last = zip(*decoder.generate(prompts, 6, source=sources), strict=True)
    assert rows == [tuple(model.tokens[n : n + 6]) for n in skipped]
    assert list(last) == list(decoder.generate([4], 6, source=other))


@pytest.mark.parametrize("name", DECODERS + WITH_ENCODERS)
def test_every_position_of_the_model_can_be_used(export, name):
    model = export(name)
    decoder = model.decoder(128, backends=["reference"])
    assert list(decoder.generate(model.prompt, 3, source=model.source)) == model.tokens[:3]


@pytest.mark.parametrize("name", DECODERS)
def test_plain_calls_with_past_and_present_are_onnx_runtimes(export, name):
    path, sliding = export(name).path, name == "genai_mistral"
    session, model = onnxruntime.InferenceSession(path), rb.compile(rb.load(path), ["tvm-cpu"])
    names, length = [x.name for x in session.get_outputs()], 0
    pasts = [x for x in model.inputs if "past" in x.name]
    cache = {x.name: np.zeros((1, x.shape[1], 14 * sliding, 16), np.float32) for x in pasts}
    for count in [7, 1, 1, 5, 1, 1, 1, 1]:
        places = np.arange(length, length := length + count)[None]
        given = {"input_ids": places * 7 % 64, "attention_mask": np.ones((1, length), np.int64), "position_ids": places}
        feeds = {x.name: (given | cache)[x.name] for x in model.inputs}
        want, got = dict(zip(names, session.run(None, feeds), strict=True)), model.run(feeds)
        used = length if length <= 14 or not sliding else 12
        np.testing.assert_allclose(got["logits"], want["logits"], atol=2e-4)
        for output in names[1:]:
            np.testing.assert_allclose(got[output][:, :, :used], want[output][:, :, :used], atol=2e-4)
        cache = {name: got[name.replace("past_key_values", "present")] for name in cache}
    assert len(list(model.plans)) == 1 + sliding
