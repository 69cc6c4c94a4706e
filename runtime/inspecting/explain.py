"""Finding the plan of one call, and what becomes of the caller's arrays in it."""

from collections.abc import Sequence

from rabbet.frontend.specializing import Request
from rabbet.graph import Role, dims
from rabbet.lowering.plan import Plan
from rabbet.runtime.inspecting.report import Report
from rabbet.runtime.inspecting.stepper import rehearse
from rabbet.runtime.running.call import Call
from rabbet.runtime.running.context import Arrays, Context
from rabbet.runtime.running.io_policy import Mode, Operands, policies
from rabbet.runtime.running.output_buffers import adopt_buffers, check_buffers


def explain(context: Context, inputs: Arrays, out: Arrays, mode: Mode) -> Report:
    """Nothing is run, unless the plan computes sizes."""
    workspace = context.workspace

    def attempt(request: Request, tried: Sequence[Plan]) -> tuple[Plan, dict[dims.Symbol, int]]:
        plan = context.plans.find(request, tried)
        if len(plan.binds) == 1:
            return plan, plan.domain.sizes({name: x.shape for name, x in request.types.items()}) or {}
        bare = Operands(operands.inputs, context.snapshot(), {})
        return plan, rehearse(Call(plan, workspace, bare, Mode.AUTO), bare)

    with context.lock:
        operands = Operands(context.adopt(inputs), context.handles, adopt_buffers(workspace.spaces, out, mode.value))
        plan, sizes = context.search(context.request(operands), attempt)
    check_buffers(plan, operands.buffers)
    callers = [x for x in policies(plan, workspace.spaces, operands, mode) if x.port.role in (Role.INPUT, Role.OUTPUT)]
    entering, leaving = (
        [x.edge(operands.of(x), operands.inputs) for x in callers if x.is_input is side] for side in (True, False)
    )
    edges = (x._replace(bytes=dims.substitute(x.bytes, sizes)) for x in (*entering, *plan.edges, *leaving))
    return Report(plan, tuple(edges), sizes)
