"""Writes the small random models in this folder, each by the exporter that users run.

    python write.py optimum     # with optimum-onnx 0.1 and transformers 4.57
    python write.py genai       # with onnxruntime-genai 0.18 and transformers 5

`tokens.json` has what transformers generates from each model, greedily.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import onnx
import torch
import transformers as hf

HERE = Path(__file__).parent
PROMPT, COUNT = [5, 17, 3, 60, 41, 8, 29], 24
SHARED = {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0, "tie_word_embeddings": False}
LLAMA = {
    **SHARED, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "max_position_embeddings": 128, "initializer_range": 0.4,
}  # fmt: skip


def make(name, exporter):
    torch.manual_seed(0)
    # The builder takes any layer with as many outputs as there are words for the last.
    llama = LLAMA | ({"vocab_size": 72} if exporter == "genai" else {})
    if name == "llama":
        return hf.LlamaForCausalLM(
            hf.LlamaConfig(**llama | {"num_attention_heads": 4, "num_key_value_heads": 2}, head_dim=16)
        )
    if name == "mistral":
        return hf.MistralForCausalLM(hf.MistralConfig(**llama, sliding_window=12))
    if name == "gpt2":
        sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_inner": 32, "n_positions": 128}
        return hf.GPT2LMHeadModel(hf.GPT2Config(**SHARED, **sizes, initializer_range=0.4))
    if name == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2, "initializer_factor": 1.5}
        return hf.T5ForConditionalGeneration(hf.T5Config(**SHARED, **sizes, decoder_start_token_id=0))
    sizes = {"d_model": 16, "num_mel_bins": 8, "max_target_positions": 128, "init_std": 0.3}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(**SHARED, **sizes, decoder_start_token_id=1))


def greedy(name, model):
    encoded = {
        "t5": {"input_ids": torch.tensor([[9, 4, 33, 2, 50]])},
        "whisper": {"input_features": torch.sin(torch.arange(24000.0)).reshape(1, 8, 3000)},
    }.get(name, {})
    ids = list(PROMPT)
    for _ in range(COUNT):
        given = {"decoder_input_ids" if encoded else "input_ids": torch.tensor([ids])}
        ids.append(int(model(**given, **encoded).logits[0, -1].argmax()))
    return ids[len(PROMPT) :]


def by_optimum(name, model, folder):
    from optimum.exporters.onnx import onnx_export_from_model

    task = {"t5": "text2text-generation", "whisper": "automatic-speech-recognition"}.get(name, "text-generation")
    onnx_export_from_model(model, folder, task=f"{task}-with-past", do_validation=False)
    for unmerged in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
        (folder / unmerged).unlink(missing_ok=True)


def by_genai(name, model, folder):
    from onnxruntime_genai.models import builder

    model.config.eos_token_id = 2
    if name == "mistral":
        # The builder gives a window only to the layers that are marked so.
        model.config.layer_types = ["sliding_attention"] * 2
    model.save_pretrained(source := folder / "source")
    hf.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(source)
    options = builder.parse_extra_options("", str(source), str(folder), "fp32", "cpu", str(source), ["hf_token=false"])
    builder.create_model("", str(source), str(folder), "fp32", "cpu", str(source), **options)


def main(exporter):
    names = {"optimum": ["llama", "mistral", "gpt2", "t5", "whisper"], "genai": ["llama", "mistral", "whisper"]}
    for name in names[exporter]:
        model, target = make(name, exporter).eval(), HERE / f"{exporter}_{name}"
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        (target / "tokens.json").write_text(json.dumps(greedy(name, model)) + "\n")
        with tempfile.TemporaryDirectory() as folder:
            (by_optimum if exporter == "optimum" else by_genai)(name, model, Path(folder))
            for path in Path(folder).glob("*.onnx"):
                onnx.save(without_notes(onnx.load(path)), target / path.name)


def without_notes(model):
    """Exporters note the shapes of inner tensors, which take more room than the weights."""
    graphs = [model.graph]
    for graph in graphs:
        del graph.value_info[:]
        for node in graph.node:
            node.doc_string = node.name = ""
            graphs += [x.g for x in node.attribute if x.HasField("g")]
    return model


if __name__ == "__main__":
    main(sys.argv[1])
