"""Times the copies of kvtier and of vLLM's own tier with the same CUDA events.

A job begins when it has been handed to the tier, the model's earlier work has ended, and so has the
job before it in its direction. It ends when a stream that waits for it can go on.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

import kvtier
from harness import Figures

# Each direction's method of kvtier's TransferEngine, which also names its statistics.
_DIRECTIONS = {"load": "load", "store": "backup"}
_SIZE_LIMITS_MIB = (16, 128, 1024, float("inf"))


@dataclass
class _Job:
    bytes: int
    submit_seconds: float
    ready: Any
    end: Any
    paths: Figures = field(default_factory=dict)
    own_seconds: float = 0.0
    seconds: float = 0.0


class CopyClock:
    """Wraps the methods of one of vLLM's OffloadingWorkers until `stop`."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._jobs: dict[str, dict[int, _Job]] = {direction: {} for direction in _DIRECTIONS}
        # vLLM's tier takes its streams from PyTorch's pool of priority 0.
        self._streams = {direction: torch.cuda.Stream(priority=-1) for direction in _DIRECTIONS}
        self._started: list[tuple[kvtier.Transfer, Figures]] = []
        self._origin = _record(torch.cuda.current_stream())
        self._patches = contextlib.ExitStack()
        self._wrap(worker, "get_finished", self._note_own_times)
        for direction, method in _DIRECTIONS.items():
            self._wrap(worker, f"submit_{direction}", self._timer(direction))
            self._wrap(kvtier.TransferEngine, method, self._watcher(method))

    def stop(self) -> Figures:
        """The figures of each direction, which are empty if it had no job."""
        self._patches.close()
        torch.cuda.synchronize()
        figures = {}
        for direction, jobs in self._jobs.items():
            last_end = 0.0
            for job in jobs.values():
                ready, end = (self._origin.elapsed_time(e) / 1e3 for e in (job.ready, job.end))
                job.seconds, last_end = end - max(ready, last_end), end
            figures[direction] = _summarise(list(jobs.values())) if jobs else {}
        return figures

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self._patches.enter_context(mock.patch.object(owner, name, wrapped))

    def _timer(self, direction: str) -> Callable[..., Any]:
        def timed(submit: Any, job: int, source: Any, target: Any, **kwargs: Any) -> Any:
            ready, start = _record(torch.cuda.current_stream()), time.perf_counter()
            accepted = submit(job, source, target, **kwargs)
            seconds = time.perf_counter() - start

            stream = self._streams[direction]
            paths: Figures = {}
            if self._started:
                transfer, paths = self._started.pop()
                transfer.wait(stream)
            elif hasattr(self._worker, "make_compute_wait"):
                with torch.cuda.stream(stream):
                    self._worker.make_compute_wait({job})
            else:  # vLLM 0.35
                handler = getattr(self._worker, f"_{direction}_handler")
                stream.wait_event(handler._transfer_events[job])
            end = _record(stream)
            size = int((target if direction == "load" else source).sizes.sum())
            self._jobs[direction][job] = _Job(size, seconds, ready, end, paths)
            return accepted

        return timed

    def _watcher(self, method: str) -> Callable[..., Any]:
        def watched(start: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
            before = getattr(engine.stats(), method)
            transfer = start(engine, *args, **kwargs)
            after = getattr(engine.stats(), method)
            paths = {
                path: getattr(after, f"{path}_bytes") - getattr(before, f"{path}_bytes")
                for path in ("direct", "staged", "mapped")
            }
            self._started.append((transfer, paths))
            return transfer

        return watched

    def _note_own_times(self, get_finished: Any) -> Any:
        results = get_finished()
        for result in results:
            for jobs in self._jobs.values():
                if result.job_id in jobs:
                    jobs[result.job_id].own_seconds = result.transfer_time or 0.0
        return results


def _record(stream: Any) -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event


def _summarise(jobs: Sequence[_Job]) -> Figures:
    by_size: dict[str, list[_Job]] = {}
    by_path: dict[str, list[_Job]] = {}
    for job in sorted(jobs, key=lambda job: job.bytes):
        limit = next(limit for limit in _SIZE_LIMITS_MIB if job.bytes < limit * 2**20)
        by_size.setdefault(f"<{limit} MiB", []).append(job)
        if job.paths:
            by_path.setdefault(max(job.paths, key=job.paths.__getitem__), []).append(job)
    own_seconds = sum(job.own_seconds for job in jobs)
    return _rate(jobs) | {
        "own_gb_per_s": round(sum(job.bytes for job in jobs) / own_seconds / 1e9, 3),
        "mean_submit_ms": round(sum(job.submit_seconds for job in jobs) / len(jobs) * 1e3, 3),
        "by_size": {name: _rate(group) for name, group in by_size.items()},
        "by_path": {name: _rate(group) for name, group in by_path.items()},
    }


def _rate(jobs: Sequence[_Job]) -> Figures:
    gigabytes = sum(job.bytes for job in jobs) / 1e9
    rate = gigabytes / sum(job.seconds for job in jobs)
    return {"jobs": len(jobs), "gb": round(gigabytes, 3), "gb_per_s": round(rate, 3)}
