"""Write operators.md from the importers' tables: `python docs/write_operators.py`."""

import textwrap
from collections.abc import Iterable
from pathlib import Path

import onnx

from rabbet.frontend import tflite
from rabbet.frontend.onnx import functions
from rabbet.frontend.onnx.registry import MICROSOFT, NEWEST_OPSET, OPERATORS

PAGE = Path(__file__).with_name("operators.md")


def _section(title: str, note: str, names: Iterable[str]) -> str:
    ordered = sorted(set(names), key=str.lower)
    listing = textwrap.fill(", ".join(f"`{name}`" for name in ordered), 120)
    return "\n\n".join(filter(None, [f"### {title} ({len(ordered)})", note, listing]))


def _onnx_sections() -> list[str]:
    own = {name for domain, name in OPERATORS if not domain} | {"Constant"}
    others = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain} - own
    defined = {name for name in others if functions.is_standard("", name, NEWEST_OPSET)}
    return [
        _section("Built in", "", own),
        _section("From ONNX's own definitions", "The standard defines these as functions of other operators.", defined),
        _section(f"ONNX Runtime's, in `{MICROSOFT}`", "", (name for domain, name in OPERATORS if domain == MICROSOFT)),
        _section("Not supported", "Nor are the domains `ai.onnx.ml` and `ai.onnx.preview.training`.", others - defined),
    ]


def _tflite_sections() -> list[str]:
    integer = {name for name, entry in tflite.OPERATORS.items() if entry.quantized is not None}
    moving = {name for name, entry in tflite.OPERATORS.items() if entry.moves} - integer
    return [
        _section("With quantised arithmetic of their own", "", integer),
        _section("For any element type", "These move or pick elements, or run subgraphs.", moving),
        _section(
            "The others",
            "A quantised operand is converted to float32, and the result back.",
            tflite.OPERATORS.keys() - integer - moving,
        ),
    ]


def page() -> str:
    parts = [
        "# Operators",
        "`python docs/write_operators.py` writes this page from the code. "
        "[Models](models.md) tells how to add an operator\nof your own, and lists the limits.",
        "## ONNX",
        f"Opsets 7 to {NEWEST_OPSET}. Each operator has the meaning of the file's opset.",
        *_onnx_sections(),
        "## TFLite",
        *_tflite_sections(),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
