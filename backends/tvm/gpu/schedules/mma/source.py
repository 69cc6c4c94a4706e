"""The CUDA helpers that this schedule's kernels call. They build on those of tensor_cores.py."""

from functools import cache
from importlib import resources

from rabbet.backends.tvm.gpu.schedules.mma.tilings import GROUP_COLUMNS

CALLS = ("add_halves<", "add_floats")
"""A kernel that needs the helpers has one of these in its text."""


@cache
def source() -> str:
    """A warp group's instruction names each of its sums, so it is spelt out. The first of a chunk sets them."""
    lines = ["template <int COLUMNS> HELPER void multiply_as_group(int* sums, const uint* x, uint64_t w, bool first) {"]
    for columns in GROUP_COLUMNS:
        count, name = columns // 2, f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.bf16.bf16"
        sums, left = (", ".join(f"%{i}" for i in some) for some in (range(count), range(count, count + 4)))
        inputs = ", ".join([*(f'"r"(x[{i}])' for i in range(4)), '"l"(w)'])
        lines.append(f"  if constexpr (COLUMNS == {columns}) {{")
        for branch, use, keeps in (("if (first)", "=r", 0), ("else", "+r", 1)):
            outputs = ", ".join(f'"{use}"(sums[{i}])' for i in range(count))
            instruction = f"{name} {{{sums}}}, {{{left}}}, %{count + 4}, {keeps}, 1, 1, 0;"
            lines.append(f'    {branch} asm volatile("{instruction}" : {outputs} : {inputs});')
        lines.append("  }")
    return "\n".join([*lines, "}", resources.files(__package__).joinpath("products.cuh").read_text()])
