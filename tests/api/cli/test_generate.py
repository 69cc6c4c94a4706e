import json
import shutil

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import ROOT

EXPORTS = ROOT / "tests/runtime/decoding/exports"
PROMPT = "w5,w17,w3,w60,w41,w8,w29"


@pytest.fixture
def folder(tmp_path):
    """An export with a tokenizer whose words are w0 to w63, between commas."""

    def make(name, **settings):
        shutil.copytree(EXPORTS / name, tmp_path / name)
        tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(64)}, "w0"))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(",", "removed")
        tokenizer.save(str(tmp_path / name / "tokenizer.json"))
        (tmp_path / name / "config.json").write_text(json.dumps({"max_position_embeddings": 128, **settings}))
        return tmp_path / name, json.loads((EXPORTS / name / "tokens.json").read_text())

    return make


def test_it_prints_the_text_and_the_speed(rabbet, folder):
    path, tokens = folder("optimum_llama", eos_token_id=[55, 9])
    outcome = rabbet(f"generate {path} {PROMPT} -b reference")
    assert outcome.out == " ".join(f"w{n}" for n in tokens[: tokens.index(55)]) + "\n"
    assert "7 tokens in, 4 out" in outcome.err and "tokens a second" in outcome.err


def test_it_uses_the_folders_chat_template(rabbet, folder):
    path, tokens = folder("optimum_llama")
    (path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }},{% endfor %}w29")
    line = f"generate {path / 'model.onnx'} w3,w60,w41,w8 --max-tokens 5 -b reference --json"
    assert rabbet(f"{line} --system w5,w17").data["tokens"] == tokens[:5]
    assert rabbet(f"{line} --raw").data["prompt_tokens"] == 4


def test_a_prompt_is_the_source_of_a_model_with_an_encoder(rabbet, folder):
    import rabbet as rb

    path, _ = folder("optimum_t5", decoder_start_token_id=3)
    network, encoder = (rb.load(path / name) for name in ("decoder_model_merged.onnx", "encoder_model.onnx"))
    want = list(rb.Decoder(network, encoder=encoder, backends=["reference"]).generate([3], 4, source=[9, 4]))
    assert rabbet(f"generate {path} w9,w4 --max-tokens 4 -b reference --json").data["tokens"] == want


def test_what_a_folder_lacks_is_named(rabbet, tmp_path):
    assert "there is no folder or file" in rabbet(f"generate {tmp_path / 'missing'} hello").err
    assert "has none of model.onnx" in rabbet(f"generate {tmp_path} hello").err
    assert "has no tokenizer.json" in rabbet(f"generate {EXPORTS / 'optimum_gpt2'} hello").err
