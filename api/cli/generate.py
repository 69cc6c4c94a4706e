"""Generate text with a language model, and report tokens a second.

FOLDER holds an export by optimum or onnxruntime-genai, with its tokenizer. The text is printed as it comes.

  rabbet generate smollm2-onnx "What is a rabbet joint?"
  rabbet generate hf://HuggingFaceTB/SmolLM2-135M-Instruct/onnx/model_q4.onnx "Name three rivers." --top-k 40
  rabbet generate t5-small-onnx "translate English to German: The house is wonderful."
"""

import json
import os
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import rabbet as rb
from rabbet.cli import job
from rabbet.cli.terminal import Result, note, optional, working
from rabbet.frontend import hub
from rabbet.runtime.inspecting.report.text import printable

_DECODERS = ("model.onnx", "decoder_model_merged.onnx", "decoder.onnx", "model.rabbet")
_SETTINGS = ("*.json", "*.jinja", "*.txt", "*.model")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="FOLDER", help="a folder, the decoder's file in it, or either as hf://OWNER/REPO[/FILE]")
    add("prompt", metavar="PROMPT")
    add("--system", help="a system message, for a chat model")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--max-tokens", type=job.count, default=256, metavar="N", help="default: 256")
    add("--temperature", type=job.amount, help="draw tokens at random; default: take the likeliest")
    add("--top-k", type=job.count, metavar="K", help="draw among the K likeliest")
    add("--top-p", type=job.amount, metavar="P", help="draw among the likeliest whose chances add up to P")
    add("--seed", type=int)
    job.add_device_arguments(parser.add_argument_group("compiling").add_argument)


def execute(args: Namespace) -> Result:
    with working(f"loading {args.model}"):
        path, folder = _locate(args.model)
        settings = _settings(folder)
        tokenizer = _tokenizer(folder)
        network = rb.load(path)
        name = PurePosixPath(path).name
        has_encoder = name.startswith("decoder") and any(
            "encoder" in x.name or "cross" in x.name for x in network.inputs
        )
        encoder = rb.load(path.removesuffix(name) + "en" + name[2:].replace("_merged", "")) if has_encoder else None
    ids = _encode(tokenizer, args)
    prompt, source = ([settings.get("decoder_start_token_id", 0)], ids) if encoder else (ids, None)
    # Plans are for one length of cache, so a few lengths serve all prompts.
    longest = settings.get("max_position_embeddings") or settings.get("n_positions") or settings.get("context_length")
    length = min(max(1 << (len(prompt) + args.max_tokens - 1).bit_length(), 2048), longest or 2**20)
    ends = settings.get("eos_token_id", tokenizer.eos_token_id)
    options = {"backends": args.backends, "precision": args.precision, "threads": args.threads, "device": args.device}
    sampling = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p, "seed": args.seed}
    with working("compiling"):
        decoder = rb.Decoder(network, length, encoder=encoder, **options)
        count = max(min(args.max_tokens, length - len(prompt)), 1)
        tokens = decoder.generate(prompt, count, source=source, stop=() if ends is None else ends, **sampling)
        # A first run compiles what is left, so that the times are those of the model alone.
        list(
            decoder.generate(
                [(x + 1) % decoder.vocabulary for x in prompt[:2]], 1, source=source and source[::-1], **sampling
            )
        )
    times, made = [time.perf_counter()], list[int]()
    for piece in _pieces(tokenizer, tokens, made, times):
        if not args.json:
            print("".join(x if x in "\n\t" else printable(x) for x in piece), end="", flush=True)
    rate = (len(made) - 1) / (times[-1] - times[1]) if len(made) > 1 else None
    if not args.json and made:
        speed = f", then {rate:,.1f} tokens a second" if rate else ""
        print(flush=True)
        note(f"{len(ids):,} tokens in, {len(made):,} out: the first after {1e3 * (times[1] - times[0]):,.0f} ms{speed}")
    text = tokenizer.decode(made, skip_special_tokens=True)
    first = times[1] - times[0] if made else None
    return Result(
        "",
        {
            "text": text,
            "tokens": made,
            "prompt_tokens": len(ids),
            "first_token_seconds": first,
            "tokens_a_second": rate,
        },
    )


def _locate(given: str) -> tuple[str, Path]:
    """What `rb.load` takes for the decoder, and the folder of its tokenizer."""
    if not given.startswith(hub.SCHEME):
        path = Path(given)
        if not path.exists():
            raise rb.InputError(f"there is no folder or file {given}")
        file = path if path.is_file() else _decoder_among(given, lambda name: (path / name).is_file(), path.joinpath)
        folders = (
            x
            for x in (Path(file).parent, Path(file).absolute().parent.parent)
            if (x / "tokenizer_config.json").exists()
        )
        return str(file), next(folders, Path(file).parent)
    owner, _, rest = given.removeprefix(hub.SCHEME).partition("/")
    named, _, inner = rest.partition("/")
    name, _, revision = named.partition("@")
    hub_library, repository = optional("huggingface_hub", "an hf:// model"), f"{owner}/{name}"
    try:
        files = hub_library.list_repo_files(repository, revision=revision or None)
        root = Path(hub_library.snapshot_download(repository, revision=revision or None, allow_patterns=_SETTINGS))
    except Exception as error:
        raise rb.ModelError(f"cannot download {given}: {str(error).strip().partition(chr(10))[0]}") from error
    if inner not in files:
        if (inside := PurePosixPath(inner)).suffix in (".onnx", ".rabbet"):
            raise rb.InputError(f"{repository} has no file {inner}")
        inner = str(_decoder_among(given, lambda name: str(inside / name) in files, inside.joinpath))
    own = (root / inner).parent
    return f"{hub.SCHEME}{owner}/{named}/{inner}", own if (own / "tokenizer_config.json").exists() else root


def _decoder_among(given: str, exists: Callable[[str], bool], join: Callable[[str], Any]) -> Any:
    for name in (f"{folder}{file}" for folder in ("", "onnx/") for file in _DECODERS):
        if exists(name):
            return join(name)
    raise rb.InputError(
        f"{given} has none of {', '.join(_DECODERS)}; name the decoder's file, or export the model first"
    )


def _settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for path in (folder / f"{kind}config.json" for kind in ("genai_", "", "generation_")):
        try:
            found = json.loads(path.read_bytes()) if path.exists() else {}
            settings |= {name: x for name, x in found.get("model", found).items() if x is not None}
        except (ValueError, AttributeError) as error:
            raise rb.InputError(f"{path} is damaged: {error}") from None
    return settings


def _tokenizer(folder: Path) -> Any:
    if not (folder / "tokenizer.json").exists():
        raise rb.InputError(f"{folder} has no tokenizer.json; copy the model's tokenizer there")
    # It would otherwise advise installing PyTorch.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    library = optional("transformers", "generating text")
    try:
        return library.PreTrainedTokenizerFast.from_pretrained(folder)
    except Exception as error:
        raise rb.InputError(f"the tokenizer in {folder} cannot be loaded: {error}") from error


def _encode(tokenizer: Any, args: Namespace) -> list[int]:
    if not args.prompt:
        raise rb.InputError("the prompt is empty")
    if args.raw or not tokenizer.chat_template:
        return list(tokenizer.encode(args.prompt if args.system is None else f"{args.system}\n{args.prompt}"))
    roles = {"system": args.system, "user": args.prompt}
    messages = [{"role": role, "content": text} for role, text in roles.items() if text is not None]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))


def _pieces(tokenizer: Any, tokens: Iterable[int], made: list[int], times: list[float]) -> Iterator[str]:
    """The text as it comes. A character may take several tokens."""
    stream = optional("tokenizers.decoders", "generating text").DecodeStream(skip_special_tokens=True)
    for token in tokens:
        times.append(time.perf_counter())
        made.append(token)
        yield stream.step(tokenizer.backend_tokenizer, token) or ""
