"""What the extension module asks of Python. PyTorch is used only if the caller has imported it."""

import logging
import math
import sys
from typing import Any

from kvtier import errors

_LOGGER = logging.getLogger("kvtier")
_LOG_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR)
_ERRORS = {kind.code: kind for kind in errors.Error.__subclasses__()}
# DLPack's type codes. PyTorch exports these types only from 2.9 on.
_FLOAT8_CODES = {"torch.float8_e4m3fn": 10, "torch.float8_e5m2": 12}


def log(level: int, message: bytes) -> None:
    _LOGGER.log(_LOG_LEVELS[level], "%s", message.decode(errors="replace"))


def error(code: str, message: bytes) -> errors.Error:
    exception = _ERRORS.get(code, errors.Error)(message.decode(errors="replace"))
    exception.code = code
    return exception


def export_tensor(name: str, tensor: Any) -> tuple[object, int | None]:
    """A DLPack capsule, and the type code to read it with if that is not its own."""
    if not hasattr(tensor, "__dlpack__"):
        kind = type(tensor).__name__
        raise errors.InvalidArgumentError(f"{name} is of type {kind}; it must be a tensor")
    torch = sys.modules.get("torch")
    try:
        if torch is None or not isinstance(tensor, torch.Tensor):
            return tensor.__dlpack__(), None
        # An alias keeps the memory even if the tensor is pointed elsewhere. Unlike __dlpack__,
        # to_dlpack touches no stream.
        code = _FLOAT8_CODES.get(str(tensor.dtype))
        alias = tensor.detach() if code is None else tensor.detach().view(torch.uint8)
        return torch.utils.dlpack.to_dlpack(alias), code
    except (BufferError, RuntimeError, TypeError, ValueError) as cause:
        raise errors.InvalidArgumentError(f"{name} cannot be shared: {cause}") from cause


def device_name(device: object) -> str:
    """As in PyTorch, "cuda" is the current GPU."""
    name = str(device)
    torch = sys.modules.get("torch")
    if name in ("cuda", "auto") and torch is not None and torch.cuda.is_initialized():
        return f"cuda:{torch.cuda.current_device()}"
    return name


def current_stream(ordinal: int) -> int:
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return 0
    try:
        # The public function builds an object, which costs more than a kernel launch.
        handle: int = torch._C._cuda_getCurrentRawStream(ordinal)
    except AttributeError:
        handle = torch.cuda.current_stream(ordinal).cuda_stream
    return handle


def stream_handle(stream: object, device: str) -> int:
    handle = getattr(stream, "cuda_stream", stream)
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise errors.InvalidArgumentError(
            f"stream is {stream!r}; it must be None, a torch.cuda.Stream, a Stream or a handle"
        )
    owner = str(getattr(stream, "device", device))
    if owner != device:
        raise errors.InvalidArgumentError(f"stream is of {owner}; it must be of {device}")
    return handle


def scale_beside(name: str, scale: float, rows: Any) -> object:
    """A scale as a tensor on the device of `rows`."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(rows, torch.Tensor):
        raise errors.InvalidArgumentError(f"{name} is {scale}; without PyTorch it must be a tensor")
    if not 0 < scale < math.inf:
        raise errors.InvalidArgumentError(f"{name} is {scale}; it must be positive and finite")
    return rows.new_full((1,), scale, dtype=torch.float32)


def view_plane(rows: Any, dtype: str, page_shape: list[int]) -> object:
    """Gives bytes [pages, rows, row_bytes] their dtype and shape, if those are known."""
    if not page_shape:
        return rows.squeeze(1)
    typed = rows.view(getattr(sys.modules["torch"], dtype))
    return typed.view(len(rows), *page_shape)
