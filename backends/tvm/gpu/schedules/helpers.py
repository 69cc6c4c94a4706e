"""The CUDA helpers of the schedules on tensor cores: the .cuh files, and the instructions of warp groups.

Such an instruction names each of its sums, so it is spelt out for each width.
"""

from collections.abc import Iterator
from functools import cache
from importlib import resources
from itertools import product

import numpy as np

from rabbet.backends.tvm.gpu.schedules.mma.tilings import GROUP_COLUMNS

# Each file, and what a kernel that needs it calls. All build on the first.
_FILES = {
    "tensor_cores.cuh": ("sum_tile<",),
    "attention/flash.cuh": ("_queries<",),
    "mma/products.cuh": ("add_halves<", "add_floats"),
}
# By the type of the left operand: the rest of a warp group's instruction, and its last operands, which scale nothing.
_INSTRUCTIONS = {
    "UINT8": ("k32.s32.u8.s8", "1"),
    "INT8": ("k32.s32.s8.s8", "1"),
    "FLOAT16": ("k16.f32.f16.f16", "1, 1, 1, 0, 0"),
    "BFLOAT16": ("k16.f32.bf16.bf16", "1, 1, 1, 0, 0"),
}
_MULTIPLY = "wgmma.mma_async.sync.aligned.m64n"


def helpers_for(text: str) -> list[str]:
    """What has to come before some kernels' text."""
    needed = [name for name, calls in _FILES.items() if any(call in text for call in calls)]
    files = dict.fromkeys([next(iter(_FILES)), *needed])
    return [_instructions(), *map(_read, files)] if needed else []


@cache
def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


@cache
def _instructions() -> str:
    return "\n".join([f"enum Type {{ {', '.join(_INSTRUCTIONS)} }};", *_from_shared_memory(), *_from_registers()])


def _numbered(first: int, count: int) -> str:
    return f"{{{', '.join(f'%{first + i}' for i in range(count))}}}"


def _from_shared_memory() -> Iterator[str]:
    yield "template <Type TYPE, int SPANS> HELPER void group_instruction(int* sums, uint64_t x, uint64_t w) {"
    for (type, (suffix, scales)), spans in product(_INSTRUCTIONS.items(), (1, 2)):
        count = 32 * spans
        # It takes two of the upper row's and two of the lower row's by turns.
        sums = ", ".join(f'"+r"(sums[{i}])' for i in np.arange(count).reshape(2, -1, 2).swapaxes(0, 1).flat)
        instruction = f"{_MULTIPLY}{64 * spans}{suffix} {_numbered(0, count)}, %{count}, %{count + 1}, {scales};"
        yield f"  if constexpr (TYPE == {type} && SPANS == {spans})"
        yield f'    asm volatile("{instruction}" : {sums} : "l"(x), "l"(w));'
    yield "}"


def _from_registers() -> Iterator[str]:
    """The right operand has a row for each column, or if it is TRANSPOSED for each step. The `first` sets the sums."""
    yield "template <Type TYPE, int COLUMNS, int TRANSPOSED>"
    yield "HELPER void multiply_as_group(int* sums, const uint* x, uint64_t w, bool first) {"
    inputs = ", ".join([*(f'"r"(x[{i}])' for i in range(4)), '"l"(w)', '"n"(TRANSPOSED)'])
    for type, columns in product(("FLOAT16", "BFLOAT16"), (16, *GROUP_COLUMNS)):
        count, name = columns // 2, f"{_MULTIPLY}{columns}{_INSTRUCTIONS[type][0]}"
        yield f"  if constexpr (TYPE == {type} && COLUMNS == {columns}) {{"
        for branch, use, keeps in (("if (first)", "=r", 0), ("else", "+r", 1)):
            outputs = ", ".join(f'"{use}"(sums[{i}])' for i in range(count))
            operands = f"{_numbered(0, count)}, {_numbered(count, 4)}, %{count + 4}, {keeps}, 1, 1, %{count + 5}"
            yield f'    {branch} asm volatile("{name} {operands};" : {outputs} : {inputs});'
        yield "  }"
    yield "}"
