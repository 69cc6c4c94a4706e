"""The `cupy` backend: cuDNN and cuBLASLt for convolution, matmul and attention, and CuPy's functions for the rest."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from importlib.util import find_spec
from itertools import chain

from rabbet.backends import cuda
from rabbet.backends.base import Resources, Status
from rabbet.backends.cupy import arrays, rivals
from rabbet.backends.cupy.algorithms import cudnn_api
from rabbet.backends.cupy.algorithms.picker import AlgorithmPicker, choice_of, chosen_by
from rabbet.backends.cupy.code import TacticCode
from rabbet.backends.cupy.specs import ALIGNMENT, Algorithm, Tactic
from rabbet.backends.cupy.tactics import matching
from rabbet.backends.cupy.tactics.capabilities import Capabilities
from rabbet.backends.cupy.tactics.matching import ACTIVATIONS, FLOATS, HALVES, FusedProduct, Match
from rabbet.backends.threads import parallel_map
from rabbet.backends.tvm.gpu.cuda import cuda_target
from rabbet.frontend import composites as c
from rabbet.graph import Graph, Node, Value, fingerprint
from rabbet.graph import primitives as p
from rabbet.lowering.backend import Choice, Claim, Fit, Kernel, Trials, View
from rabbet.lowering.contraction import Contraction
from rabbet.lowering.groups import subgraph
from rabbet.lowering.transform import expand_layers

_RANKS_TO_TRY = {"rapid": 4, "normal": 8, "exhaustive": 32}
_RIVAL = "a generated kernel on tensor cores is faster at this size and type"


class Cupy(cuda.CudaStack):
    """The backend. Each match becomes a kernel: by the best of its tactics, or by CuPy's functions if none works."""

    name = "cupy"
    alignment = ALIGNMENT
    compiles_in_parallel = True

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self._picker = AlgorithmPicker(self)

    @classmethod
    def status(cls) -> Status:
        if not (device := cuda.status()).usable:
            return device
        fix = f"pip install 'rabbet[{cuda.extra()}]'"
        if find_spec("nvmath") is None:
            return Status(False, f"nvmath-python is missing: {fix}")
        from rabbet.backends.cupy.algorithms import cublaslt

        if not cublaslt.version():
            return Status(False, f"cuBLAS is missing: {fix}")
        # The detail goes into tuning keys, so any change to its wording orphans users' records.
        detail = f"{device.detail}, cuBLASLt {_dotted(cublaslt.version())}"
        if not _has_cudnn():
            missing = f"cuDNN 9.12 or later is missing, so convolution and attention are slower: {fix}"
            return Status(True, f"{detail}; {missing}")
        return Status(True, f"{detail}, cuDNN {_dotted(cudnn_api.version())}")

    @cached_property
    def capabilities(self) -> Capabilities:
        return Capabilities(self.resources.options.precision, self.device.capability, cudnn=_has_cudnn())

    def takes_whole(self, node: Node) -> bool:
        if node.op is c.attention:
            return self.capabilities.has_flash_attention_for(node)
        return node.op in ACTIVATIONS and node.output.dtype in FLOATS

    def refusal(self, node: Node) -> str | None:
        return None if self.takes_whole(node) else arrays.refusal(node)

    def claim(self, group: Sequence[Node]) -> Claim:
        node = group[0]
        if (reason := self.deep_refusal(node)) is not None:
            return Claim(Fit.NO, reason)
        if node.op is p.reshape:
            return Claim(Fit.WELL, nodes=1)
        target = cuda_target(self.device.multiprocessors, self.device.capability)
        if node.op is c.attention and self.takes_whole(node):
            return Claim(Fit.CAN, _RIVAL, 1) if rivals.attention_is_faster(node, target) else Claim(Fit.WELL, nodes=1)
        if (product := Contraction.of(node)) is None or node.output.dtype not in FLOATS:
            return Claim(Fit.CAN, "its libraries do not have this layer, and CuPy does not fuse it", 1)
        taken = len(FusedProduct.of(group).nodes) if self.resources.options.fusion else 1
        if node.has_open_sizes and not self.capabilities.has_call_for(node):
            return Claim(Fit.CAN, "its libraries would need a plan for each size", 1)
        if rivals.product_is_faster(group, self.capabilities.precision, target):
            return Claim(Fit.CAN, _RIVAL, taken)
        if product.conv is None:
            return Claim(Fit.WELL, nodes=taken)
        if product.is_depthwise and product.conv.groups > 1:
            return Claim(Fit.CAN, "cuDNN does not fuse a depthwise convolution with its epilogue", taken)
        if node.output.dtype not in HALVES and self.capabilities.precision != "tf32":
            return Claim(Fit.CAN, "the libraries' convolutions are slow without tensor cores", taken)
        if not self.capabilities.has_call_for(node):
            return Claim(Fit.CAN, "cuDNN is missing, or has no convolution of this rank", taken)
        return Claim(Fit.WELL, nodes=taken)

    def prologues(self, node: Node) -> Iterable[Sequence[Node]]:
        return matching.prologues(node) if self.resources.options.fusion and self.capabilities.cudnn else ()

    def compile(self, region: Graph) -> list[Kernel | View]:
        fusing = self.resources.options.fusion
        matches = matching.matches(region) if fusing else [Match((node,)) for node in region.nodes]
        graphs = [subgraph([*match.prologue, *match.group], region) for match in matches]
        # cuDNN compiles a kernel for most fused calls, which takes about a second.
        return parallel_map(lambda pair: self._kernel(*pair), zip(matches, graphs, strict=True))

    def variants(self, kernel: Kernel, trials: Trials) -> Iterator[tuple[Choice, Kernel]]:
        (match,) = matching.matches(kernel.graph)
        tactics = list(self.capabilities.tactics(match, kernel.graph))
        for rank in range(_RANKS_TO_TRY[trials.level]):
            for tactic in tactics:
                if algorithms := self._picker.algorithms(tactic, rank):
                    yield choice_of(tactic, rank), self._kernel_of(match, kernel.graph, tactic, algorithms)

    def _kernel(self, match: Match, graph: Graph) -> Kernel | View:
        if match.group[0].op is p.reshape and graph.inputs:
            return View(graph)
        tactics, key = list(self.capabilities.tactics(match, graph)), self._tuning_key(graph)
        choice = self.resources.tuned.get(key)
        # True float32 is not timed, so that it rounds alike whenever it is compiled.
        if choice is None and match.group[0].outputs[0].dtype in HALVES:
            choice = self._picker.fastest(key, tactics)
        for tactic, rank in chain(chosen_by(choice, tactics), self._picker.in_order(tactics)):
            if algorithms := self._picker.algorithms(tactic, rank):
                return self._kernel_of(match, graph, tactic, algorithms)
        return Kernel(f"{_title(match)} (CuPy)", graph, self._interpreter(graph))

    def _kernel_of(self, match: Match, graph: Graph, tactic: Tactic, algorithms: Sequence[Algorithm]) -> Kernel:
        code = TacticCode.of(tactic, algorithms, graph, self.plain_weight)
        key = self._tuning_key(graph) if tactic.library_call and not graph.symbols else None
        return Kernel(f"{_title(match)} ({tactic.name})", graph, code, code.scratch, key)

    def _tuning_key(self, graph: Graph) -> str:
        """A kernel's key in tuning records, which is equal for layers that differ only in their weights."""
        nodes = [(node.signature, [(x.type, x.is_constant) for x in node.inputs]) for node in graph.nodes]
        return fingerprint(self.name, nodes, self.capabilities, self.fingerprint)

    def _interpreter(self, graph: Graph) -> arrays.Interpreter:
        # The code gets a copy of the nodes, so that it keeps no other part of the network alive.
        graph = expand_layers(graph)
        copies = {x: Value(x.type) for x in (*graph.inputs, *graph.constants)}
        outputs = graph.interpret([copies[x] for x in graph.inputs], Node.rebuild, copies.__getitem__)
        weights = [self.plain_weight(x) for x in graph.constants]
        return arrays.Interpreter(Graph(tuple(copies.values()), tuple(outputs)), weights)


def _has_cudnn() -> bool:
    return cudnn_api.version() >= cudnn_api.OLDEST


def _title(match: Match) -> str:
    return "+".join(node.op.name for node in match.group)


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}"
