"""Which of the two attention schedules takes a node: that of tokens.py, or that of flash.py."""

from rabbet.backends.tvm.gpu.codegen.writer import Writer
from rabbet.backends.tvm.gpu.schedules.attention import flash, tokens
from rabbet.graph import Node
from rabbet.lowering.sketches import Reads


def reads(node: Node, position: int) -> Reads:
    return Reads.ANYTHING if tokens.has_few_queries(node) and position == 0 else Reads.VIEW


def refusal(node: Node) -> str | None:
    return None if tokens.suits(node) else flash.refusal(node)


def write_attention(writer: Writer) -> None:
    node = writer.anchor
    if tokens.suits(node) and (tokens.has_few_queries(node) or flash.refusal(node) or not writer.target.tensor_cores):
        tokens.write(writer)
    else:
        flash.write(writer)
