"""What a backend is handed, and what the runtime asks of it beyond what lowering does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from threading import Lock
from typing import ClassVar, Protocol, TypeAlias
from weakref import WeakValueDictionary

from rabbet.backends import forks
from rabbet.backends.host import HOST
from rabbet.backends.space import Space, Stream
from rabbet.graph import NDArray, Value
from rabbet.graph.interrupts import import_whole
from rabbet.lowering.backend import Backend, Choice, Handle
from rabbet.lowering.options import Options
from rabbet.lowering.plan import Bind, Plan, Step, Tensor
from rabbet.lowering.registers import Registers

CONTRACT = 1
"""The version of what rabbet asks of a backend. It goes up whenever a plugin would have to change."""


@dataclass(frozen=True, eq=False)
class Weight:
    """A constant in the layout and the memory space in which kernels read it."""

    key: str
    space: Space
    handle: Handle


_everywhere: WeakValueDictionary[tuple[Space, str], Weight] = WeakValueDictionary()
"""Models that have a weight in common, such as a decoder's steps, hold it once."""


class WeightStore:
    """A model's weights, each made once and shared by all its plans for as long as any of them holds it."""

    def __init__(self) -> None:
        self._weights: WeakValueDictionary[tuple[str, str], Weight] = WeakValueDictionary()
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self._lock = Lock()

    def get(self, space: Space, key: str, make: Callable[[], NDArray]) -> Weight:
        """`key` tells all about the data: it is a constant's key, with the layout if `make` rearranges it."""
        return self.share(space, key, lambda: space.store(make()))

    def share(self, space: Space, key: str, make: Callable[[], Handle]) -> Weight:
        """As `get`, where `make` gives a handle that is already in the space."""
        with self._lock:
            if (weight := self._weights.get((space.name, key))) is None:
                weight = _everywhere.get((space, key)) or _everywhere.setdefault(
                    (space, key), Weight(key, space, make())
                )
                self._weights[space.name, key] = weight
            return weight

    def __iter__(self) -> Iterator[Weight]:
        with self._lock:
            return iter(list(self._weights.values()))


class CodeCache(Protocol):
    """Compiled code that outlasts the process. A key covers all that changes the code: source, versions and device."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, data: bytes) -> None: ...


@dataclass(frozen=True)
class Resources:
    options: Options
    cache: CodeCache
    weights: WeightStore = field(default_factory=WeightStore)
    tuned: Mapping[str, Choice] = field(default_factory=dict)
    """The best known way to build a kernel, by its tuning key."""


class Addresses(Protocol):
    """A plan's sizes and addresses in one context, as registers that native code can read."""

    plan: Plan
    registers: Registers
    halted: int
    """Where a run that halts puts the place of that step in `Plan.binds`, counted from 1."""

    def address(self, tensor: Tensor, offset: int = 0) -> tuple[int, int]:
        """Two registers for some bytes into a tensor: its space's `base`, and an offset. On the host they add up."""

    def halt(self, bind: Bind) -> int:
        """A register that is not 0 if the run cannot go on past a step: a guard has failed, or an arena is full."""


Native: TypeAlias = Callable[[], object]


@dataclass(frozen=True)
class Status:
    """Whether a backend can be used on this machine."""

    usable: bool
    detail: str
    """The stack's version and the device; or what is missing, and how to install it."""
    default: bool = True
    """False for one that is used only when it is asked for."""
    features: tuple[str, ...] = ()
    """The processor's instruction sets that its kernels use, by LLVM's names."""


class Stack(Backend):
    """The base of every backend.

    A kernel's code may hold its backend and `Weight`s. When a plan is cached, those are stored by reference, and the
    rest of the code is pickled.
    """

    contract: ClassVar[int | None] = None
    """In a plugin, the value of `CONTRACT` that it was written for."""
    survives_fork: ClassVar[bool] = False
    """Whether it still works in a process that was forked after it had been used."""
    compiles_in_parallel: ClassVar[bool] = False
    """Whether `compile` may be called for several regions at once, and gains by it."""
    fixed_plans: ClassVar[int] = 0
    """For one that takes open sizes and is faster on fixed ones: how many shapes get plans of their own at first."""
    imports: ClassVar[tuple[str, ...]] = ()
    """The modules that `start` imports, out of the reach of Ctrl-C."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources

    @classmethod
    def status(cls) -> Status:
        """Found without importing the stack, where that is possible."""
        return Status(True, "")

    @property
    def space(self) -> Space:
        """The space called `space_name`. Backends that share one give the same object."""
        return HOST

    @property
    def fingerprint(self) -> str:
        """All that changes its code besides the graph and the options: the stack's version, and the device."""
        return self.status().detail

    def start(self) -> None:
        """The runtime calls this before it has the backend compile, load or bind kernels."""
        forks.start(self, survives=self.survives_fork)
        for name in self.imports:
            import_whole(name)

    def runs_natively(self, step: Step, plan: Plan) -> bool:
        """Whether `assemble` takes a step, with all that it holds."""
        return False

    def assemble(self, steps: Sequence[Step], addresses: Addresses, stream: Stream) -> Callable[[], Native]:
        """Native code for a run of steps, which needs no binding when sizes or addresses change.

        This may add registers. What it gives is called once all are there.
        """
        raise NotImplementedError

    def weight(self, key: str, make: Callable[[], NDArray]) -> Weight:
        return self.resources.weights.get(self.space, key, make)

    def plain_weight(self, value: Value) -> Weight:
        """A constant as it is."""
        return self.weight(value.key, lambda: value.data)
