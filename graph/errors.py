"""The errors that rabbet raises. Each names the layer, tensor or file at fault, and what to do."""


class Error(Exception):
    """The base of every error that rabbet raises."""


class ModelError(Error, ValueError):
    """A model file or a graph is malformed."""


class ShapeError(ModelError):
    """The sizes of a layer's operands do not fit together."""


class UnsupportedError(Error, NotImplementedError):
    """The model is valid, but rabbet or the chosen backends cannot run it."""


class InputError(Error, ValueError):
    """What a call was given does not fit the model."""


class TracedShapeError(InputError, ShapeError):
    """Sizes do not fit together in a traced function. It declares none, so either it or its caller may be at fault."""


class BackendUnavailableError(Error):
    """A backend that was asked for is unknown, or cannot be used on this machine."""


class MemoryImportError(Error):
    """`memory="import"` was asked for, and a buffer cannot be used without a copy."""


class QueueFullError(Error):
    """`submit` was called while as many calls are waiting as may."""
