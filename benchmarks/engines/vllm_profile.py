"""The Python time of vLLM's engine. With one rank, its scheduler and its worker share a thread."""

import cProfile
import pstats
import time
from pathlib import Path
from typing import Any

from harness import Figures

# Every call to either tier goes from the connector through one of these.
_CONNECTOR = "offloading_connector.py"
_SIDES = {"scheduler": "offloading/scheduler.py", "worker": "offloading/worker.py"}


class EngineProfile:
    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._profile = cProfile.Profile()
        self._profile.enable()

    def stop(self, stem: str) -> Figures:
        """Writes STEM.prof for pstats, and STEM.txt to be read."""
        self._profile.disable()
        seconds = time.perf_counter() - self._start
        self._profile.dump_stats(f"{stem}.prof")
        with Path(f"{stem}.txt").open("w") as text:
            stats: Any = pstats.Stats(self._profile, stream=text)
            stats.sort_stats("cumulative").print_stats("kvtier|offload", 60)
            stats.sort_stats("tottime").print_stats(40)

        figures = {"seconds": round(seconds, 3)}
        for side, module in _SIDES.items():
            spent = sum(
                cumulative
                for (file, _, _), (*_, callers) in stats.stats.items()
                if file.endswith(module)
                for (caller, _, _), (*_, cumulative) in callers.items()
                if caller.endswith(_CONNECTOR)
            )
            figures |= {f"{side}_s": round(spent, 4), f"{side}_share": round(spent / seconds, 4)}
        return figures
