"""The `cupy` backend: cuDNN and cuBLASLt for convolution, matmul and attention, and CuPy's functions for the rest."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

from rabbet.backends import cuda
from rabbet.backends.base import Resources, Status
from rabbet.backends.cupy import arrays, matching
from rabbet.backends.cupy.building import Builder
from rabbet.backends.cupy.calls import ALIGNMENT, Plan, Recipe
from rabbet.backends.cupy.cublaslt import CUBLASLT
from rabbet.backends.cupy.cudnn import CUDNN, OLDEST
from rabbet.backends.cupy.matching import FLOATS, HALVES, Product, Unit
from rabbet.backends.cupy.planner import Planner
from rabbet.backends.cupy.routines import Routine
from rabbet.backends.threads import parallel_map
from rabbet.frontend import composites as c
from rabbet.graph import Graph, Node, Value, fingerprint
from rabbet.graph import primitives as p
from rabbet.lowering.backend import Choice, Claim, Fit, Kernel, Trials, View
from rabbet.lowering.groups import subgraph
from rabbet.lowering.transform import expand_layers

_FUSED_LAYERS = (c.relu, c.relu6, c.gelu, c.sigmoid, c.silu)
_PLANS_TO_TRY = {"rapid": 4, "normal": 8, "exhaustive": 32}


class Cupy(cuda.CudaStack):
    name = "cupy"
    alignment = ALIGNMENT
    compiles_in_parallel = True

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self._builder = Builder(self)

    @classmethod
    def status(cls) -> Status:
        if not (device := cuda.status()).usable:
            return device
        fix = f"pip install 'rabbet[{cuda.extra()}]'"
        if not CUBLASLT.version:
            return Status(False, f"cuBLAS is missing: {fix}")
        if CUDNN.version < OLDEST:
            missing = f"cuDNN 9.12 or later is missing, so convolution and attention are slower: {fix}"
            return Status(True, f"{device.detail}, cuBLASLt {_dotted(CUBLASLT.version)}; {missing}")
        return Status(True, f"{device.detail}, cuBLASLt {_dotted(CUBLASLT.version)}, cuDNN {_dotted(CUDNN.version)}")

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.resources.options.precision, self.device.capability, cudnn=CUDNN.version >= OLDEST)

    def takes_whole(self, node: Node) -> bool:
        if node.op is c.attention:
            return self.planner.has_flash_attention_for(node)
        return node.op in _FUSED_LAYERS and node.output.dtype in FLOATS

    def refusal(self, node: Node) -> str | None:
        return None if self.takes_whole(node) else arrays.refusal(node)

    def claim(self, group: Sequence[Node]) -> Claim:
        node = group[0]
        if (reason := self.deep_refusal(node)) is not None:
            return Claim(Fit.NO, reason)
        if node.op is p.reshape or (node.op is c.attention and self.takes_whole(node)):
            return Claim(Fit.WELL, nodes=1)
        if node.op not in (p.conv, p.matmul) or node.output.dtype not in FLOATS:
            return Claim(Fit.CAN, "its libraries do not have this layer, and CuPy does not fuse it", 1)
        taken = len(Product.of(group).nodes) if self.resources.options.fusion else 1
        if node.op is p.conv and matching.is_depthwise(node):
            return Claim(Fit.CAN, "cuDNN does not fuse a depthwise convolution with its epilogue", taken)
        if node.op is p.conv and node.output.dtype not in HALVES and self.planner.precision != "tf32":
            return Claim(Fit.CAN, "the libraries' convolutions are slow without tensor cores", taken)
        if node.op is p.conv and not self.planner.has_call_for(node):
            return Claim(Fit.CAN, "cuDNN is missing, or has no convolution of this rank", taken)
        return Claim(Fit.WELL, nodes=taken)

    def prologues(self, node: Node) -> Iterable[Sequence[Node]]:
        return matching.prologues(node) if self.resources.options.fusion and self.planner.cudnn else ()

    def compile(self, region: Graph) -> list[Kernel | View]:
        fusing = self.resources.options.fusion
        units = matching.split(region) if fusing else [Unit((node,)) for node in region.nodes]
        graphs = [subgraph([*unit.prologue, *unit.group], region) for unit in units]
        # cuDNN compiles a kernel for most fused calls, which takes about a second.
        return parallel_map(lambda pair: self._kernel(*pair), zip(units, graphs, strict=True))

    def variants(self, kernel: Kernel, trials: Trials) -> Iterator[tuple[Choice, Kernel]]:
        (unit,) = matching.split(kernel.graph)
        recipes = list(self.planner.recipes(unit, kernel.graph))
        for rank in range(_PLANS_TO_TRY[trials.level]):
            for recipe in recipes:
                if plans := self._builder.plans(recipe, rank):
                    yield {"recipe": recipe.name, "plan": rank}, self._routine(unit, kernel.graph, recipe, plans)

    def _kernel(self, unit: Unit, graph: Graph) -> Kernel | View:
        if unit.group[0].op is p.reshape:
            return View(graph)
        recipes, key = list(self.planner.recipes(unit, graph)), self._tuning_key(graph)
        choice = self.resources.tuned.get(key)
        # True float32 is not raced, so that it rounds alike whenever it is compiled.
        if choice is None and unit.group[0].outputs[0].dtype in HALVES:
            choice = self._builder.winner(key, recipes)
        chosen = [(x, choice.get("plan", 0)) for x in recipes if choice and x.name == choice.get("recipe")]
        for recipe, rank in chain(chosen, self._builder.in_order(recipes)):
            if plans := self._builder.plans(recipe, rank):
                return self._routine(unit, graph, recipe, plans)
        return Kernel(f"{_title(unit)} (CuPy)", graph, self._interpreter(graph))

    def _routine(self, unit: Unit, graph: Graph, recipe: Recipe, plans: Sequence[Plan]) -> Kernel:
        code = Routine.of(recipe, plans, graph, self.plain_weight)
        key = None if recipe.name == "loop" else self._tuning_key(graph)
        return Kernel(f"{_title(unit)} ({recipe.name})", graph, code, code.scratch, key)

    def _tuning_key(self, graph: Graph) -> str:
        """Equal for layers that differ only in their weights."""
        nodes = [(node.signature, [(x.type, x.is_constant) for x in node.inputs]) for node in graph.nodes]
        return fingerprint(self.name, nodes, self.planner, self.fingerprint)

    def _interpreter(self, graph: Graph) -> arrays.Interpreter:
        # The code gets a copy of the nodes, so that it keeps no other part of the network alive.
        graph = expand_layers(graph)
        copies = {x: Value(x.type) for x in (*graph.inputs, *graph.constants)}
        outputs = graph.interpret([copies[x] for x in graph.inputs], Node.rebuild, copies.__getitem__)
        weights = [self.plain_weight(x) for x in graph.constants]
        return arrays.Interpreter(Graph(tuple(copies.values()), tuple(outputs)), weights)


def _title(unit: Unit) -> str:
    return "+".join(node.op.name for node in unit.group)


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}"
