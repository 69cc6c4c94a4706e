"""The native code that runs command lists. It is small, so LLVM compiles it in milliseconds, once in a process."""

import ctypes
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import Any

from rabbet.lowering.registers import SATURATION, Opcode

ARGUMENTS = 16
"""Every function is given this many words. C's calling conventions let it ignore those that it does not declare."""


class Op(IntEnum):
    """Those of `registers.Opcode` come before these. An instruction is four words, and names registers by address."""

    LOAD = 8
    """A target, and a register that holds the address of an int64."""
    JUMP_UNLESS = 9
    """A distance in words, and a condition."""
    CALL = 10
    """A target for the status, and a function; then the arguments, in words of their own. It stops unless given 0."""
    STOP = 11


def _saturated(result: str) -> str:
    return f"""%.wide = call i64 {result}
  %.capped = call i64 @llvm.smin.i64(i64 %.wide, i64 {SATURATION})
  %.result = call i64 @llvm.smax.i64(i64 %.capped, i64 -{SATURATION})"""


_MEANINGS = {
    Opcode.ADD: _saturated("@llvm.sadd.sat.i64(i64 %.x, i64 %.y)"),
    Opcode.MULTIPLY: _saturated("@llvm.smul.fix.sat.i64(i64 %.x, i64 %.y, i32 0)"),
    Opcode.DIVIDE: """%.divisor = call i64 @llvm.smax.i64(i64 %.y, i64 1)
  %.quotient = sdiv i64 %.x, %.divisor
  %.rest = srem i64 %.x, %.divisor
  %.borrow = ashr i64 %.rest, 63
  %.floor = add i64 %.quotient, %.borrow
  %.divides = icmp sgt i64 %.y, 0
  %.result = select i1 %.divides, i64 %.floor, i64 0""",
    Opcode.MINIMUM: "%.result = call i64 @llvm.smin.i64(i64 %.x, i64 %.y)",
    Opcode.MAXIMUM: "%.result = call i64 @llvm.smax.i64(i64 %.x, i64 %.y)",
    Opcode.EQUAL: "%.holds = icmp eq i64 %.x, %.y\n  %.result = zext i1 %.holds to i64",
    Opcode.LESS: "%.holds = icmp slt i64 %.x, %.y\n  %.result = zext i1 %.holds to i64",
}


def _source() -> str:
    """`run(words, at)` in LLVM's language. It gives the word after the instruction that it stopped at."""

    def word(number: int) -> str:
        return (
            f"  %at{number} = getelementptr i64, ptr %here, i32 {number}\n  %word{number} = load i64, ptr %at{number}\n"
        )

    def pointer(number: int) -> str:
        return f"{word(number)}  %to{number} = inttoptr i64 %word{number} to ptr\n"

    def arithmetic(opcode: Opcode) -> str:
        block = f"""{opcode.name}:
  %.x = load i64, ptr %to2
  %.y = load i64, ptr %to3
  {_MEANINGS[opcode]}
  store i64 %.result, ptr %to1
  br label %next
"""
        return block.replace("%.", f"%{opcode.name}.")

    places = range(4, 4 + ARGUMENTS)
    cases = " ".join(f"i64 {op.value}, label %{op.name}" for op in (*Opcode, Op.LOAD, Op.JUMP_UNLESS, Op.CALL))
    return f"""
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
declare i64 @llvm.sadd.sat.i64(i64, i64)
declare i64 @llvm.smul.fix.sat.i64(i64, i64, i32)

define i64 @run(ptr %words, i64 %first) {{
start:
  br label %fetch
fetch:
  %at = phi i64 [%first, %start], [%after, %next], [%landing, %JUMP_UNLESS], [%returned, %CALL]
  %here = getelementptr i64, ptr %words, i64 %at
  %after = add i64 %at, 4
{word(0)}{"".join(map(pointer, (1, 2, 3)))}
  switch i64 %word0, label %STOP [{cases}]
{"".join(map(arithmetic, Opcode))}
LOAD:
  %source = load ptr, ptr %to2
  %loaded = load i64, ptr %source
  store i64 %loaded, ptr %to1
  br label %next
next:
  br label %fetch
JUMP_UNLESS:
  %condition = load i64, ptr %to2
  %jumps = icmp eq i64 %condition, 0
  %far = add i64 %at, %word1
  %landing = select i1 %jumps, i64 %far, i64 %after
  br label %fetch
CALL:
{"".join(f"{pointer(n)}  %argument{n} = load i64, ptr %to{n}{chr(10)}" for n in places)}
  %status = call i32 %to2({", ".join(f"i64 %argument{n}" for n in places)})
  %wide = sext i32 %status to i64
  store i64 %wide, ptr %to1
  %returned = add i64 %after, {ARGUMENTS}
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %failure, label %fetch
failure:
  ret i64 %returned
STOP:
  ret i64 %after
}}
"""


@cache
def interpreter() -> Callable[[int, int], int]:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(opt=0)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(_source()), machine)
    engine.finalize_object()
    run: Any = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(engine.get_function_address("run"))
    run.engine = engine  # It owns the code.
    return run  # type: ignore[no-any-return]
