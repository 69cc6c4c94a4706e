"""ONNX Runtime's exception classes, and which of them each of our errors becomes."""

from typing import ClassVar

from rabbet.graph import BackendUnavailableError, Error, InputError, ModelError, UnsupportedError


class StatusError(Error):
    """The base of the classes below. Some packages read the status in the message, so that starts as theirs does."""

    status: ClassVar[str]

    @classmethod
    def of(cls, cause: object) -> "StatusError":
        return cls(f"[ONNXRuntimeError] : {cls.status} : {cause}")


class Fail(StatusError):
    status = "1 : FAIL"


class InvalidArgument(StatusError):
    status = "2 : INVALID_ARGUMENT"


class NoSuchFile(StatusError):
    status = "3 : NO_SUCHFILE"


class NoModel(StatusError):
    status = "4 : NO_MODEL"


class EngineError(StatusError):
    status = "5 : ENGINE_ERROR"


class RuntimeException(StatusError):
    status = "6 : RUNTIME_EXCEPTION"


class InvalidProtobuf(StatusError):
    status = "7 : INVALID_PROTOBUF"


class ModelLoaded(StatusError):
    status = "8 : MODEL_LOADED"


class NotImplemented(StatusError):
    status = "9 : NOT_IMPLEMENTED"


class InvalidGraph(StatusError):
    status = "10 : INVALID_GRAPH"


class EPFail(StatusError):
    status = "11 : EP_FAIL"


class ModelLoadCanceled(StatusError):
    status = "12 : MODEL_LOAD_CANCELED"


class ModelRequiresCompilation(StatusError):
    status = "13 : MODEL_REQUIRES_COMPILATION"


class NotFound(StatusError):
    status = "14 : NOT_FOUND"


class DeviceReset(StatusError):
    status = "15 : DEVICE_RESET"


def translated(error: Error) -> Error:
    """What ONNX Runtime raises for the same fault, in making a session of a model that parses or in running it."""
    kind: type[StatusError]
    match error:
        case StatusError():
            return error
        case UnsupportedError():
            kind = NotImplemented
        case BackendUnavailableError():
            kind = EPFail
        # Inputs that fit their declarations and not some layer fail that layer.
        case InputError() if not isinstance(error.__context__, ModelError):
            kind = InvalidArgument
        case _:
            kind = Fail
    return kind.of(error)
