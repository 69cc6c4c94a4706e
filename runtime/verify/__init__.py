"""Checking a compiled model against the reference, to name the first rewrite or kernel that is wrong."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any

from rabbet.frontend.network import Network
from rabbet.graph import Graph, InputError, NDArray, dtypes
from rabbet.graph.ir import evaluating_at
from rabbet.graph.primitives.control import compute
from rabbet.lowering.groups import form_groups
from rabbet.lowering.options import Precision
from rabbet.lowering.plan import Launch, Step
from rabbet.lowering.rewrites import Log, optimize
from rabbet.runtime.compiling.settings import Settings
from rabbet.runtime.inspecting.stepper import Stepper
from rabbet.runtime.model import Model, compile
from rabbet.runtime.running.context import Arrays
from rabbet.runtime.verify.excerpts import Excerpt
from rabbet.runtime.verify.oracle import Limits, Oracle, beyond_float16, overflows_inside
from rabbet.runtime.verify.verdict import Cause, Fault, Verdict

__all__ = ["Cause", "Fault", "Verdict", "verify"]

_LIMITS = {
    "float32": Limits(tolerance=1e-4, roundoff=1e-6),
    "tf32": Limits(tolerance=1e-2, roundoff=5e-4),
    "float16": Limits(tolerance=1e-2, roundoff=5e-4),
    "bfloat16": Limits(tolerance=3e-2, roundoff=4e-3),
}


def verify(
    model: Model | Network, inputs: Arrays | None = None, *, tolerance: float | None = None, **options: Any
) -> Verdict:
    """Run a model's real plan, from its initial state, and compare each rewrite and each kernel with the reference.

    Args:
        model: A compiled model; or a network, which is compiled with `options`.
        inputs: By default seeded ones, for a model of fixed shapes.
        tolerance: The relative error to accept in floats: by default 1e-4, or 1e-2 under tf32 and float16, or 3e-2
            under bfloat16. A greater error is a fault unless rounding explains it.
    """
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise InputError(f"tolerance must be a number from 0 up, not {tolerance!r}")
    if not isinstance(model, Model):
        with compile(model, **options) as compiled:
            return verify(compiled, inputs, tolerance=tolerance)
    if options:
        raise InputError(f"the model is compiled already, so {next(iter(options))}= cannot apply; pass the network")

    def limits(precision: str) -> Limits:
        return _LIMITS[precision] if tolerance is None else replace(_LIMITS[precision], tolerance=tolerance)

    inputs = model.example_inputs() if inputs is None else inputs
    with model.context() as context:
        stepper = Stepper(context, inputs)
        with evaluating_at(dict(stepper.sizes)):
            return _verdict(stepper, lambda: context.run(inputs), model.settings, limits)


def _verdict(
    stepper: Stepper, run: Callable[[], Arrays], settings: Settings, limits: Callable[[str], Limits]
) -> Verdict:
    whole = Excerpt(stepper.compiled.source.graph, stepper.arguments)
    oracle, log = Oracle(*whole, limits("float32")), Log()
    rewritten = optimize(whole.graph, log) if settings.optimize else whole.graph
    fault = _wrong_rewrite(oracle, rewritten, log) or _wrong_kernel(stepper, settings, limits(settings.precision))
    try:
        outputs = {name: stepper.read(x) for name, x in run().items()}
    except InputError:
        # The reference found every index in range, so it is the fault that put one outside.
        if fault is None:
            raise
        outputs = {}

    got = list(outputs.values())
    if settings.precision != "float32":
        oracle = Oracle(*whole, limits(settings.precision))
    drifts = bool(oracle.beyond_tolerance(got))
    if fault is None and drifts:
        overflows = settings.precision == "float16" and overflows_inside(stepper.compiled.program.graph, whole.inputs)
        fault = _overflow(oracle, rewritten, got) if overflows else _wrong_plan(oracle, got)
    errors = dict(zip(outputs, oracle.errors(got), strict=True))
    kernels = len(stepper.compiled.kernels)
    return Verdict(errors, oracle.limits.tolerance, len(log.steps), kernels, fault, rounding=drifts and fault is None)


def _wrong_rewrite(oracle: Oracle, rewritten: Graph, log: Log) -> Fault | None:
    """Bisect for the first rewrite after which the graph computes something else."""

    def error(judge: Oracle, count: int | None) -> float | None:
        return judge.fault(compute(optimize(judge.graph, Log(limit=count)), judge.inputs))

    if not log.steps or oracle.fault(compute(rewritten, oracle.inputs)) is None:
        return None
    position = bisect_left(range(1, len(log.steps)), True, key=lambda count: error(oracle, count) is not None)
    step, whole = log.steps[position], Excerpt(oracle.graph, oracle.inputs)
    part = whole.cut([node for node in whole.graph.nodes if set(node.layers) & set(step.layers)])
    # A rule may need more around it than the layers that it changes.
    reproducer = whole if error(Oracle(*part, oracle.limits), None) is None else part
    layers = tuple(layer.name for layer in step.layers)
    return Fault(Cause.REWRITE, step.rule, layers, error(oracle, position + 1) or math.inf, reproducer.network())


def _wrong_kernel(stepper: Stepper, settings: Settings, limits: Limits) -> Fault | None:
    runs: Counter[Step] = Counter()
    for stop in stepper:
        runs[stop.step] += 1
        # In a loop, ever fewer of the passes are checked: the first, the second, the fourth, and so on.
        if stop.kernel is None or not isinstance(stop.step, Launch) or runs[stop.step].bit_count() > 1:
            continue
        graph = stop.kernel.graph
        kernel = Excerpt(
            graph.with_sizes({x: stepper.sizes[x] for x in graph.symbols}), [stepper.read(x) for x in stop.inputs]
        )
        if (error := _error(kernel, [stepper.read(x) for x in stop.outputs], limits)) is not None:
            backend = stop.step.backend
            part, error = _narrowed(kernel, backend, settings, limits) or (kernel, error)
            return Fault(Cause.KERNEL, stop.kernel.name, part.layers, error, part.network(), backend)
    return None


def _error(excerpt: Excerpt, got: list[NDArray], limits: Limits) -> float | None:
    error = Oracle(*excerpt, limits).fault(got)
    halves = any(x.dtype == dtypes.float16 for x in excerpt.graph.operands)
    return None if error is None or (halves and overflows_inside(*excerpt)) else error


def _narrowed(kernel: Excerpt, backend: str, settings: Settings, limits: Limits) -> tuple[Excerpt, float] | None:
    """In a kernel that is a whole region, a smaller part that its backend also gets wrong, found by halving."""

    def error(part: Excerpt) -> float | None:
        with Model(part.network(), alone) as model:
            return _error(part, list(model.run({}).values()), limits)

    # The kernel's graph has its reduced types already.
    precision: Precision = "tf32" if settings.precision == "tf32" else "float32"
    alone = replace(settings, backends=(backend,), precision=precision, float32_layers=(), keep=(), optimize=False)
    found = None
    while len(groups := form_groups(kernel.graph)) > 1:
        middle = len(groups) // 2
        halves = (kernel.cut([node for group in half for node in group]) for half in (groups[:middle], groups[middle:]))
        if not (wrong := next(((half, size) for half in halves if (size := error(half)) is not None), None)):
            break
        kernel, _ = found = wrong
    return found


def _overflow(oracle: Oracle, rewritten: Graph, got: list[NDArray]) -> Fault:
    layers = tuple(layer.name for layer in beyond_float16(rewritten, oracle.inputs))
    return Fault(Cause.OVERFLOW, "", layers, max(oracle.errors(got)), Excerpt(oracle.graph, oracle.inputs).network())


def _wrong_plan(oracle: Oracle, got: list[NDArray]) -> Fault | None:
    if (error := oracle.fault(got)) is None:
        return None
    return Fault(Cause.PLAN, "", (), error, Excerpt(oracle.graph, oracle.inputs).network())
