"""The exceptions, one for each status of the C++ library that a caller may want to tell apart."""


class Error(Exception):
    """A call failed. `str(error)` is the status message, and `code` the status code's name."""

    code: str = "UNKNOWN"


class InvalidArgumentError(Error, ValueError):
    """Bad input, which changed nothing. The message names the argument."""

    code = "INVALID_ARGUMENT"


class OutOfRangeError(Error, IndexError):
    """A kernel met an index past the end, and skipped it."""

    code = "OUT_OF_RANGE"


class ResourceExhaustedError(Error):
    """There are too few pages, or too little memory or disk."""

    code = "RESOURCE_EXHAUSTED"


class FailedPreconditionError(Error):
    """The object is closed, is another process's, or is in no state for the call."""

    code = "FAILED_PRECONDITION"


class DeadlineExceededError(Error, TimeoutError):
    """The timeout passed first."""

    code = "DEADLINE_EXCEEDED"


class UnavailableError(Error):
    """A server or a device cannot be reached."""

    code = "UNAVAILABLE"
