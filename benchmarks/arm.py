"""How near its peak an Arm core runs the inner loops of products, as llvm-mca simulates it. No board is needed.

python -m benchmarks.arm --mca llvm-mca-22
"""

import re
import subprocess
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import rabbet as rb
from rabbet import nn
from rabbet.backends.testing.case import Case, sample
from rabbet.backends.tvm.cpu.codegen import llvm
from rabbet.backends.tvm.cpu.schedules.table import write_kernel
from rabbet.frontend.specializing import Request, specialize
from rabbet.graph import TensorType
from rabbet.lowering.sketches import Sketch
from rabbet.runtime.exporting.plans import CrossCpu
from rabbet.runtime.exporting.targets import Target

CORES = ("cortex-a55", "neoverse-n1")
_PRODUCT = re.compile(r"\s(fmla|sdot|smlal|u?smmla)\s")
_PASSES = 200


def _conv(dtype: str, size: int, window: int, inputs: int, outputs: int, zero: int = 0, stride: int = 1) -> Case:
    weights = sample(window, window, inputs, outputs, dtype="int8" if dtype != "float32" and not zero else dtype)
    attrs: Any = {"strides": (stride,) * 2, "padding": ((window // 2,) * 2,) * 2, "dilation": (1, 1), "groups": 1}

    def function(x: rb.Array) -> rb.Array:
        if dtype == "float32":
            return nn.relu(nn.conv2d(x, weights, stride=stride, padding=window // 2))
        return nn.integer_conv(x, weights, np.array(3, dtype), np.array(zero, weights.dtype), **attrs)

    return Case("", function, [sample(1, size, size, inputs, dtype=dtype)])


CASES: dict[str, Callable[[], Case]] = {
    "float32 product, 128 x 384 x 1536": lambda: Case("", lambda x: x @ sample(384, 1536), [sample(128, 384)]),
    "float32 1x1 convolution, 96 to 576": lambda: _conv("float32", 14, 1, 96, 576),
    "float32 3x3 convolution, 128 to 128": lambda: _conv("float32", 28, 3, 128, 128),
    "float32 3x3 convolution, stride 2": lambda: _conv("float32", 56, 3, 64, 128, stride=2),
    "int8 1x1 convolution, 96 to 576": lambda: _conv("int8", 14, 1, 96, 576),
    "int8 3x3 convolution, 128 to 128": lambda: _conv("int8", 28, 3, 128, 128),
    "uint8 by int8 1x1 convolution, 384 to 96": lambda: _conv("uint8", 14, 1, 384, 96),
    "uint8 by uint8 1x1 convolution, 256 to 256": lambda: _conv("uint8", 28, 1, 256, 256, zero=131),
}


def assembly(case: Case, core: str, **options: Any) -> str:
    """Of the case's kernels, as an export has them."""
    network, machine = case.network(), Target.named(core).machine
    types = {spec.name: TensorType(x.shape, x.dtype) for spec, x in zip(network.inputs, case.inputs, strict=True)}
    compiler = rb.compile(network, ["tvm-cpu"], **options).plans.compiler
    compiler.backends = {"tvm-cpu": CrossCpu(compiler.resources, machine)}
    kernels = compiler.compile(specialize(network, Request(types))).kernels
    phases = [phase for x in kernels for phase in write_kernel(Sketch(x.graph), machine, 4, {}).phases]
    return "\n".join(llvm.build_module({"kernel": x.function}, machine).inspect_source("asm") for x in phases)


def inner_loop(text: str) -> list[str]:
    """Of the blocks that jump back to their own start, the one with the most multiply-adds."""

    def loops() -> Iterator[list[str]]:
        for label, block in re.findall(r"^(\.LBB\w+):.*\n((?:(?!\.LBB).*\n)*)", text, re.MULTILINE):
            lines = [line for line in block.splitlines() if re.match(r"\t[a-z]", line)]
            yield from (lines[: n + 1] for n, line in enumerate(lines) if line.split()[-1] == label)

    return max(loops(), key=lambda lines: sum(bool(_PRODUCT.search(line)) for line in lines))


def spills(loop: list[str]) -> int:
    return sum(bool(re.search(r"\[sp[,\]]|^\tst", line)) for line in loop)


def cycles(lines: list[str], core: str, mca: str) -> float:
    command = [mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={_PASSES}"]
    report = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True).stdout
    return int(report.partition("Total Cycles:")[2].split()[0]) / _PASSES


def efficiency(loop: list[str], core: str, mca: str) -> float:
    """The peak is the simulator's own rate for the loop's instruction, with nothing to wait for."""
    products = [line for line in loop if _PRODUCT.search(line)]
    name, _, *factors = re.sub(r"v\d+", "v31", products[0]).split()
    alone = [f"{name} v{n}.4s, {' '.join(factors)}" for n in range(24)]
    return cycles(alone, core, mca) / len(alone) * len(products) / cycles(loop, core, mca)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca", help="from LLVM 17 or later, which has a model of Neoverse N1")
    args = parser.parse_args()
    print(f"| Inner loop | {' | '.join(CORES)} | Spills |\n|---|{'--:|' * (len(CORES) + 1)}")
    for name, make in CASES.items():
        loops = {core: inner_loop(assembly(make(), core)) for core in CORES}
        shares = " | ".join(f"{efficiency(loop, core, args.mca):.0%}" for core, loop in loops.items())
        print(f"| {name} | {shares} | {sum(map(spills, loops.values()))} |", flush=True)


if __name__ == "__main__":
    main()
