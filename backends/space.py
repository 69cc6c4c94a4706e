"""What the runtime asks of a memory space: handles in it, and streams that order the work on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from rabbet.graph import NDArray, TensorType
from rabbet.lowering.backend import Handle


class Stream(ABC):
    """A queue of work, owned by one context. Kernels are launched, and its methods called, inside `with stream:`."""

    def __enter__(self) -> None:  # noqa: B027
        """Make the stream's device and the stream current, where the space has such a thing."""

    def __exit__(self, *exception: object) -> None:  # noqa: B027
        """Put back what was current before."""

    @abstractmethod
    def upload(self, target: Handle, source: NDArray) -> None:
        """Copy a host array of any strides in. The source may be overwritten as soon as this returns."""

    @abstractmethod
    def download(self, target: NDArray, source: Handle) -> None:
        """Copy out to a host array of any strides, and wait until it is there."""

    @abstractmethod
    def copy(self, target: Handle, source: Handle) -> None:
        """Copy within the space. Either side may be an adopted array of any strides."""

    def follow_caller(self) -> None:  # noqa: B027
        """Order what is queued next after the work that produced the arrays which the caller passed."""

    def lead_caller(self) -> None:
        """Order the caller's later work after what is queued so far."""
        self.synchronize()

    def join_caller(self) -> bool:
        """Queue recordings and copies on the caller's own stream until `leave_caller`; False if that cannot be done.

        It takes the place of `with stream:`, `follow_caller` and `lead_caller`.
        """
        return False

    def leave_caller(self) -> None:  # noqa: B027
        """Go back to this stream, whose later work is ordered after what was queued on the caller's."""

    def flag(self, number: int) -> tuple[Handle, memoryview] | None:
        """A byte of host memory that kernels can write, as a handle and as the host sees it; None if there is none."""
        return None

    def synchronize(self) -> None:  # noqa: B027
        """Wait for what is queued."""

    def record(self, launches: Callable[[], object]) -> Callable[[], object]:
        """A function that repeats, more cheaply if the space can, the bound kernels that `launches` launches.

        Recording must not run them: their inputs are not there yet. `launches` may also call `copy` on dense handles.
        """
        return launches

    def borrow(self, array: NDArray) -> Handle:
        """A dense host array's own bytes as a handle, in a space that `shares_host`."""
        raise NotImplementedError

    def settle(self, handle: Handle) -> None:
        """Wait until kernels are done with a borrowed handle, and the host sees what they wrote."""
        raise NotImplementedError

    def stall(self) -> None:  # noqa: B027
        """Keep a device busy for a moment, so that `time` does not count how long the host takes to queue a kernel."""

    @abstractmethod
    def time(self, launch: Callable[[], object]) -> float:
        """The seconds that the device spends on what `launch` queues."""

    def close(self) -> None:  # noqa: B027
        """Free what the stream holds."""


class Space(ABC):
    """Memory that some backends share: the host's, or one device's."""

    name: ClassVar[str]
    alignment: int = 64
    """What `allocate` aligns to, and what offsets given to `view` are multiples of where `free_views` is false."""
    largest_block: int = 2**62
    """The most bytes that one allocation can have. A larger arena is made of several."""
    free_views: ClassVar[bool] = True
    """Whether a view may start at any element of another handle."""
    records: ClassVar[bool] = False
    """Whether what its streams record is much cheaper to launch. Such a space has `unowned`."""
    shares_host: bool = False
    """Whether kernels can use host arrays in place, through `Stream.borrow`."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Handle:
        """Uninitialised bytes, freed when the last view of them goes."""

    @abstractmethod
    def view(self, handle: Handle, offset: int, type: TensorType) -> Handle:
        """Some of a dense handle's bytes, as a tensor."""

    def empty(self, type: TensorType) -> Handle:
        return self.view(self.allocate(type.nbytes), 0, type)

    @abstractmethod
    def store(self, data: NDArray) -> Handle:
        """An aligned, dense copy of host data, complete when this returns."""

    @abstractmethod
    def adopt(self, array: Any) -> Handle | None:
        """The caller's array as this space's array type, without a copy; None if it lives elsewhere.

        The result has `shape` and `dtype`, and may have any strides.
        """

    def neighbour(self, array: Any) -> "Space | None":
        """For an array of its kind that it cannot adopt, a space that can. That one has a handle class of its own."""
        return None

    @abstractmethod
    def obstacle(self, array: Handle, alignment: int, *, writable: bool) -> str | None:
        """Why kernels cannot use an adopted array in place; None if they can."""

    @abstractmethod
    def address(self, handle: Handle) -> int:
        """Where the first element is, for telling whether tensors share memory."""

    def base(self, blocks: Sequence[Handle]) -> tuple[int, object]:
        """The word by which native code finds a handle, or the blocks of an arena; and what must live while it does."""
        return self.address(blocks[0]), None

    def check_size(self, nbytes: int) -> None:  # noqa: B027
        """Raise if a tensor of so many bytes is beyond `largest_block`."""

    def unowned(self, handle: Handle) -> Handle:
        """The same elements, in a handle that does not keep their memory alive."""
        raise NotImplementedError

    @abstractmethod
    def stream(self) -> Stream: ...
