"""The errors that callers see. Each message is one line that names the cause."""

# Other runtimes' options, which every door answers alike.
PARALLELISM_ELSEWHERE = frozenset(("tensor_parallel_size", "pipeline_parallel_size"))
USE_STAGES = "--stages N spreads a decoder's layers over N GPUs, and --decoders N makes copies"


class GreenroomError(Exception):
    """`retryable` tells whether the same call may succeed later."""

    retryable = False


class InputError(GreenroomError, ValueError):
    """A request or an option is wrong."""


class ModelError(GreenroomError):
    """The model is unknown, unsupported or broken."""


class UnavailableError(GreenroomError):
    """An actor died, or a service could not be reached."""

    retryable = True


class OverloadedError(UnavailableError):
    """The queue is full."""


class FaultError(GreenroomError):
    """A back end raised, which may be the request's doing or the device's."""


class ReplicaLostError(UnavailableError):
    """A replica died or is stuck. Callers never see this: the driver goes on with another."""


class TensorsLostError(UnavailableError):
    """A component's outputs went with their node. The driver has them computed again."""


def one_line(error: BaseException) -> str:
    """A library's error, fit to quote in one of ours."""
    if hasattr(error, "errors"):  # pydantic's; the back ends must import without it
        first = error.errors()[0]
        problem = "unknown option" if first["type"] == "extra_forbidden" else first["msg"]
        problem = problem.removeprefix("Value error, ")
        return f"{'.'.join(map(str, first['loc']))}: {problem}".removeprefix(": ")
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return " ".join(str(error).split())[:400] or type(error).__name__
