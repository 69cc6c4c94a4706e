"""MetaSchedule's space of schedules for a nest: searching it, and making a schedule again from its decisions."""

import math
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import count
from typing import Any, TypeAlias

from rabbet.backends.tvm.search import Nest
from rabbet.backends.tvm.stack import tirx, tvm, tvm_ffi

from tvm import s_tir, te  # isort: skip
from tvm.s_tir import meta_schedule as ms  # isort: skip

Decisions: TypeAlias = list[Any]
"""Which outline of the space a schedule follows, and then what it drew: each axis's tiles, and other choices."""

_BATCH = 16
_MOST_KEPT_SUMS = 1024
_ELEMENT_BYTES = 4


def search(nest: Nest, trials: int, latest_seconds: Callable[[], float], seed: int = -1) -> Iterator[Decisions]:
    """Candidates by evolutionary search. Whoever takes one times it before asking for the next."""
    context = _context(nest, seed)
    outlines, database, model = context.generate_design_space(), ms.database.MemoryDatabase(), _cost_model(nest.device)
    workload = database.commit_workload(context.mod)
    # Most candidates that are unfit teach the cost model too, without being tried.
    context.pre_tuning(8 * trials, _BATCH, outlines, database, model)
    tried = count(1)
    while candidates := context.generate_measure_candidates():
        results = []
        for candidate in candidates:
            decisions, seconds = _decisions(candidate.sch.trace, outlines), math.inf
            if _is_fit(nest, decisions):
                yield decisions
                if next(tried) == trials:
                    return
                if (seconds := latest_seconds()) < math.inf:
                    database.commit_tuning_record(ms.database.TuningRecord(candidate.sch.trace, workload, [seconds]))
            results.append(ms.runner.RunnerResult([seconds] if seconds < math.inf else None, None))
        model.update(context, candidates, results)
        context.notify_runner_results(candidates, results)


def scheduled(nest: Nest, decisions: Decisions) -> Any | None:
    """The nest's statement as plain loops. None if the decisions are not from its space, as an old record's may be."""
    context, outlines = _outlines(nest)
    try:
        number, *drawn = decisions
        schedule, trace = s_tir.Schedule(context.mod), outlines[number].trace
        for instruction, decision in zip(_draws(trace), drawn, strict=True):
            trace = trace.with_decision(instruction, decision, remove_postproc=True)
        trace.apply_to_schedule(schedule, remove_postproc=True)
        schedule.enter_postproc()
        is_valid = all(step.apply(schedule) for step in context.space_generator.postprocs)
        if not (is_valid and _decisions(schedule.trace, outlines) == decisions and _is_fit(nest, decisions)):
            return None
    except (ValueError, TypeError, LookupError, RuntimeError):
        return None
    return _lowering()(schedule.mod)["main"].body


def _is_fit(nest: Nest, decisions: Decisions) -> bool:
    """Whether the sums that a thread works on at once use its registers, and fit them."""
    tiles = decisions[1:5]
    innermost = math.prod(factors[-1] for factors in tiles)
    if nest.device == "gpu":
        return math.prod(factors[1] * factors[3] for factors in tiles) * innermost <= nest.registers
    kept = math.prod(math.prod(factors[1:]) for factors in tiles)
    return min(4, nest.rows * nest.columns) <= innermost <= nest.registers and kept <= _MOST_KEPT_SUMS


def _draws(trace: Any) -> list[Any]:
    return [x for x in trace.simplified(remove_postproc=True).insts if x.kind.name.startswith("Sample")]


def _decisions(trace: Any, outlines: list[Any]) -> Decisions:
    def steps(trace: Any) -> str:
        return repr(trace.simplified(remove_postproc=True).as_json()[0])

    drawn = [decision for _, decision in trace.simplified(remove_postproc=True).as_json()[1]]
    return [[steps(x.trace) for x in outlines].index(steps(trace)), *drawn]


def _module(nest: Nest) -> Any:
    left, right = (te.placeholder(nest.shapes[name], name=name) for name in ("left", "right"))
    tap, step = te.reduce_axis((0, nest.taps), "tap"), te.reduce_axis((0, nest.steps), "step")

    def total(batch: Any, row: Any, panel: Any, column: Any) -> Any:
        return te.sum(left[batch, row, tap, step] * right[batch, panel, tap, step, column], [tap, step])

    return tvm.IRModule({"main": te.create_prim_func([left, right, te.compute(nest.shapes["sums"], total, "sums")])})


def _context(nest: Nest, seed: int) -> Any:
    rule, reuse, check = ms.schedule_rule, ms.schedule_rule.ReuseType, ms.postproc
    steps = [check.RewriteParallelVectorizeUnroll(), check.RewriteReductionBlock()]
    if nest.device == "cpu":
        target: dict[str, Any] = {"kind": "llvm", "num-cores": nest.threads}
        tiling = rule.MultiLevelTiling("SSRSRS", max_innermost_factor=64, reuse_write=reuse("must", [1, 2], "local"))
        rules = [tiling, rule.ParallelizeVectorizeUnroll(16, -1, [16, 64])]
    else:
        # The target only states limits, which are the same in OpenCL's terms.
        target = {"kind": "cuda", "arch": "sm_75", "max_threads_per_block": nest.threads}
        target["max_shared_memory_per_block"] = nest.shared_elements * _ELEMENT_BYTES
        binds = ["blockIdx.x", "vthread.x", "threadIdx.x"]
        tiling = rule.MultiLevelTiling(
            "SSSRRSRS", binds, 8, [1], reuse("must", [4], "shared"), reuse("must", [3], "local")
        )
        rules = [tiling, rule.ParallelizeVectorizeUnroll(-1, -1, [16, 64, 256])]
        steps = [check.RewriteCooperativeFetch(), *steps, check.VerifyGPUCode()]
    mutators = {ms.mutator.MutateTileSize(): 0.9, ms.mutator.MutateUnroll(): 0.1}
    generator = ms.space_generator.PostOrderApply(sch_rules=rules, postprocs=steps, mutator_probs=mutators)
    strategy = ms.search_strategy.EvolutionarySearch(population_size=48, init_min_unmeasured=16, genetic_num_iters=2)
    # TuneContext's Python constructor would import every tensor intrinsic, which takes many seconds.
    make, initialise = (tvm_ffi.get_global_func(f"s_tir.meta_schedule.TuneContext{x}") for x in ("", "Initialize"))
    context = make(
        _module(nest), tvm.target.Target(target), generator, strategy, "product", 1, seed, lambda *line: None
    )
    initialise(context)
    return context


@lru_cache(maxsize=64)
def _outlines(nest: Nest) -> tuple[Any, list[Any]]:
    context = _context(nest, 1)
    return context, context.generate_design_space()


@cache
def _cost_model(device: str) -> Any:
    """One for all kernels, so that each starts from what the others taught."""
    return ms.cost_model.XGBModel(num_tuning_cores=1, num_warmup_samples=2 * _BATCH)


def _lowering() -> Any:
    blocks, loops = s_tir.transform, tirx.transform
    return tvm.ir.transform.Sequential(
        [
            blocks.LowerInitBlock(),
            blocks.PlanAndUpdateBufferAllocationLocation(),
            blocks.ConvertBlocksToOpaque(),
            blocks.LiftThreadBinding(),
            blocks.CompactBufferAllocation(),
            blocks.UnifyThreadBinding(),
            blocks.StmtSimplify(),
            blocks.LowerOpaqueBlock(),
            loops.FlattenBuffer(),
            blocks.InjectVirtualThread(),
            loops.StmtSimplify(),
            blocks.ThreadSync("shared"),
        ]
    )
