"""The stream on which the linker's copies are queued, and what it waits for."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


class CopyStream:
    """`record` gives SGLang's TransferReady: events on the current stream and the forward pass's.

    On the CPU both have always ended.
    """

    def __init__(self, device: str, record: Callable[[], Any]) -> None:
        self._stream = None if device == "cpu" else torch.cuda.Stream(device)
        self._record = record
        self._before_launch: Any = None
        self._is_beside_launch = False

    def ready(self) -> Any:
        """Behind the current stream and the forward passes."""
        if self._stream is not None:
            ready = self._record()
            if self._is_beside_launch:
                ready = ready._replace(forward_done=self._before_launch.forward_done)
            ready.wait(self._stream)
        return self._stream

    def note_launch_is_next(self) -> None:
        if self._stream is not None:
            self._before_launch = self._record()

    @contextlib.contextmanager
    def beside_launch(self) -> Iterator[None]:
        """For reads of pages that were in the tree before the last launch, which writes none."""
        self._is_beside_launch = True
        try:
            yield
        finally:
            self._is_beside_launch = False
