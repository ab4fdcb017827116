"""vLLM's retain and release hints, as leases in a HostCache."""

import time
from collections.abc import Mapping
from typing import Any

import kvtier
from kvtier.engines._fingerprint import digest_of
from kvtier.engines.vllm._interface import parse_cpu_actions
from kvtier.engines.vllm._shared_request import Group


class Retention:
    """Replicas of one model share their leases' names, so any of them can release one."""

    def __init__(self, cache: kvtier.HostCache, groups: Mapping[int, Group], model: bytes) -> None:
        self._cache = cache
        self._groups = groups
        self._model = model
        # By request: the hints' message, and the seconds for each lease that it is to get.
        self._wishes: dict[str, tuple[str, dict[str, float]]] = {}
        self._ends: dict[str, float] = {}

    def on_new_request(self, request: str, hints: Any) -> None:
        if hints is None:
            return
        releases, retains = parse_cpu_actions(hints)
        for name in releases:
            self._ends.pop(name, None)
            self._lease(name, {group: [] for group in self._groups}, 0)
            # The requests of one message each carry its releases.
            for message, wishes in self._wishes.values():
                if message != hints.message_id:
                    wishes.pop(name, None)
        if retains:
            self._wishes[request] = hints.message_id, retains

    def on_request_stored(self, request: str, used: Mapping[int, list[bytes]]) -> None:
        """It has finished, and so have its stores. Renewing a lease never shortens it."""
        if request not in self._wishes:
            return
        now = time.monotonic()
        self._ends = {name: end for name, end in self._ends.items() if end > now}
        for name, seconds in self._wishes.pop(request)[1].items():
            self._ends[name] = max(self._ends.get(name, now), now + seconds)
            self._lease(name, used, self._ends[name] - now)

    def _lease(self, name: str, used: Mapping[int, list[bytes]], seconds: float) -> None:
        for group, keys in used.items():
            window = self._groups[group].window
            # A lease ends at its first miss, so the most useful key comes first.
            wanted = keys if window is None else keys[::-1][: window + 1]
            self._cache.lease(digest_of([self._model.hex(), name, group]), wanted, seconds)
