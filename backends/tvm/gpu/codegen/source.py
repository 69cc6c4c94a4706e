"""From a written kernel to source, through TVM's CUDA and OpenCL generators, with no pass in between."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

import numpy as np

from rabbet.backends.tvm.expr import bits, literal
from rabbet.backends.tvm.gpu.codegen.threads import ThreadBuilder
from rabbet.backends.tvm.gpu.codegen.writer import Writer
from rabbet.backends.tvm.gpu.target import WIDEST_ACCESS, Function
from rabbet.backends.tvm.stack import ir, tirx, tvm, tvm_ffi
from rabbet.graph import fingerprint
from rabbet.graph.conditions import provably

_DEVICE_KERNEL = 2
_SLIGHT = 4
_NAME = "generated"
_NO_RUNTIME = "TVM_COMPILE_FORCE_FALLBACK"
_environment_lock = Lock()


def generate(writer: Writer) -> Function:
    """The kernel's source. It is named after its anchor and its own text, and needs its language's prelude."""
    builder, language = writer.builder, writer.target.language
    target = tvm.target.Target({"kind": language, **({"arch": "sm_75"} if language == "cuda" else {})})
    body = tvm_ffi.structural_map(builder.body(), _CORRECTIONS[language])
    attributes = {"global_symbol": _NAME, "calling_conv": _DEVICE_KERNEL, "target": target}
    module = tvm.IRModule(
        {_NAME: tirx.PrimFunc([*writer.parameters, *builder.sizes.values()], body).with_attr(attributes)}
    )
    with _source_only(language):
        text = str(tvm.get_global_func(f"target.build.{language}")(module, target).inspect_source(_FORMATS[language]))
    # TVM's own preamble includes headers that take the compiler longer than the kernels do.
    parameters, statements = text[text.rindex(f"{_NAME}(") + len(_NAME) + 1 :].rstrip().split(") {\n", 1)
    statements = re.sub(r"\bfma\(", "multiply_add(", statements) if language == "opencl" else statements
    if language == "cuda" and "await_inputs()" not in statements:
        statements = "  admit_next();\n" * _is_slight(writer) + "  await_inputs();\n" + statements
    digest = fingerprint(parameters, statements, builder.threads, builder.cluster)
    name = f"{writer.sketch.name.partition('+')[0]}_{digest[:12]}"
    text = _HEADS[language](name, parameters, builder) + _aligned(statements) + "\n"
    return Function(name, text, builder.blocks, builder.threads, builder.dynamic_bytes, tuple(builder.sizes))


def _is_slight(writer: Writer) -> bool:
    """Whether it leaves the card nearly empty, so that the kernel after it may start to fetch its weights at once."""
    return provably(writer.builder.blocks * _SLIGHT <= writer.target.units)


@contextmanager
def _source_only(language: str) -> Iterator[None]:
    """Keep TVM from also compiling the source, as it does where its runtime for the device has loaded.

    No argument, target attribute or pass option says so. The only switches are this variable and TVM's table of
    global functions, which are both the whole process's. So the variable is set only on such a machine, for one call.
    """
    if tvm.get_global_func(f"ffi.Module.create.{language}", allow_missing=True) is None:
        yield
        return
    with _environment_lock:
        before, os.environ[_NO_RUNTIME] = os.environ.get(_NO_RUNTIME), "1"
        try:
            yield
        finally:
            if before is None:
                del os.environ[_NO_RUNTIME]
            else:
                os.environ[_NO_RUNTIME] = before


def _cuda_head(name: str, parameters: str, builder: ThreadBuilder) -> str:
    cluster = f" __cluster_dims__({builder.cluster})" * (builder.cluster > 1)
    # No pointer is `restrict`, which would let loads move above the wait for the kernel before.
    return f'extern "C" __global__ void{cluster} __launch_bounds__({builder.threads}) {name}({parameters}) {{\n'


def _opencl_head(name: str, parameters: str, builder: ThreadBuilder) -> str:
    """The signature, with a buffer and an offset for each tensor: sub-buffers cannot start at every 16th byte."""
    tensors = [parameter.rsplit(" ", 1) for parameter in parameters.split(", ") if "*" in parameter]
    sizes = "".join(f", {parameter}" for parameter in parameters.split(", ") if "*" not in parameter)
    buffers = ", ".join(f"__global uint4* restrict {x}_buffer" for _, x in tensors)
    offsets = ", ".join(f"uint {x}_offset" for _, x in tensors)
    pointers = "".join(f"  {type} {x} = ({type})({x}_buffer + {x}_offset);\n" for type, x in tensors)
    size = f"__attribute__((reqd_work_group_size({builder.threads}, 1, 1)))"
    return f"__kernel {size} void {name}({buffers}, {offsets}{sizes}) {{\n{pointers}"


def _aligned(statements: str) -> str:
    """The statements with OpenCL's local arrays aligned, which TVM leaves out."""
    return re.sub(r"(__local \w+ \w+\[\d+\]);", rf"\1 __attribute__((aligned({WIDEST_ACCESS})));", statements)


def _exact_number(number: Any) -> Any:
    """A float literal by its bits, since TVM prints too few digits of some."""
    dtype = str(number.ty.dtype)
    if float(number.value).is_integer() and 0 < abs(number.value) < 1e6:
        return number
    raw = f"int{bits(dtype)}"
    with np.errstate(over="ignore"):
        pattern = int(np.array(number.value, dtype).view(raw))
    return _viewed(literal(pattern, raw).tir, dtype)


def _reinterpretation(call: Any) -> Any:
    """A bitcast by helpers. TVM's takes the operand's address, which a literal lacks, and breaks C's aliasing rules."""
    return _viewed(call.args[0], str(call.ty.dtype)) if call.op.name == "tirx.reinterpret" else call


def _viewed(value: Any, dtype: str) -> Any:
    source = str(value.ty.dtype)
    if dtype.startswith("float"):
        return tirx.call_pure_extern(dtype, f"{dtype}_from_bits", value)
    if source.startswith("float"):
        value = tirx.call_pure_extern(f"int{bits(source)}", f"bits_of_{source}", value)
    return tirx.Cast(dtype, value)


def _conditional(choice: Any) -> Any:
    """A select as C's `?:`. OpenCL's `select`, which TVM prints, is ambiguous for operands that C has promoted."""
    return tirx.call_pure_extern(str(choice.ty.dtype), "pick", choice.condition, choice.true_value, choice.false_value)


_FORMATS = {"cuda": "cuda", "opencl": ""}
_HEADS = {"cuda": _cuda_head, "opencl": _opencl_head}
_FOR_BOTH = [(tirx.FloatImm, _exact_number), (ir.Call, _reinterpretation)]
_CORRECTIONS = {"cuda": _FOR_BOTH, "opencl": [*_FOR_BOTH, (tirx.Select, _conditional)]}
