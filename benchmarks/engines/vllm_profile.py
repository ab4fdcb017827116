"""The Python time of vLLM's engine. With one rank, its scheduler and its worker share a thread."""

import contextlib
import cProfile
import inspect
import pstats
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector.v1.offloading import scheduler, worker

from harness import Figures

# Every call to either tier goes through one of these.
_SIDES = {
    "scheduler": scheduler.OffloadingConnectorScheduler,
    "worker": worker.OffloadingConnectorWorker,
}


class ConnectorClock:
    """Adds up the time in the public methods of each side. cProfile would inflate it."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._seconds = dict.fromkeys(_SIDES, 0.0)
        self._depth = 0
        self._patches = contextlib.ExitStack()
        for side, owner in _SIDES.items():
            for name, method in list(vars(owner).items()):
                if inspect.isfunction(method) and not name.startswith("_"):
                    timed = self._timed(side, method)
                    self._patches.enter_context(mock.patch.object(owner, name, timed))

    def stop(self) -> Figures:
        self._patches.close()
        total = time.perf_counter() - self._start
        figures = {"seconds": round(total, 3)}
        for side, seconds in self._seconds.items():
            figures |= {f"{side}_s": round(seconds, 4), f"{side}_share": round(seconds / total, 4)}
        return figures

    def _timed(self, side: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            start = time.perf_counter()
            try:
                return method(*args, **kwargs)
            finally:
                self._depth -= 1
                if not self._depth:
                    self._seconds[side] += time.perf_counter() - start

        return timed


class FunctionProfile:
    def __init__(self) -> None:
        self._profile = cProfile.Profile()
        self._profile.enable()

    def stop(self, stem: str) -> None:
        """Writes STEM.prof for pstats, and STEM.txt to be read."""
        self._profile.disable()
        self._profile.dump_stats(f"{stem}.prof")
        with Path(f"{stem}.txt").open("w") as text:
            stats = pstats.Stats(self._profile, stream=text)
            stats.sort_stats("cumulative").print_stats("kvtier|offload", 60)
            stats.sort_stats("tottime").print_stats(40)
