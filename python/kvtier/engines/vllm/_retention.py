"""vLLM's retain and release hints, as leases."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from kvtier.engines._fingerprint import digest_of
from kvtier.engines.vllm._interface import read_hints
from kvtier.engines.vllm._private_cache import Cache
from kvtier.engines.vllm._request import Group, RequestKeys


class Retention:
    """Engines of one namespace share their leases' names, so any of them can release one."""

    def __init__(self, cache: Cache, groups: Mapping[int, Group], namespace: bytes) -> None:
        self._cache = cache
        self._groups = groups
        self._namespace = namespace
        # By request: the hints' message, and the seconds for each lease that it is to get.
        self._wishes: dict[str, tuple[str, dict[str, float]]] = {}
        # The leases that this engine has made, until its own wishes for them run out.
        self._ends: dict[str, float] = {}
        self._has_warned = False

    def on_new_request(self, context: Any) -> None:
        if (hints := context.kv_hints) is None:
            return
        releases, retains, invalidates = read_hints(context)
        if invalidates and not self._has_warned:
            self._has_warned = True
            logging.getLogger("kvtier").warning(
                "kvtier drops no pages for the hint cpu.invalidate; it only ends the lease"
            )
        for name in releases:
            self._release(name)
            # The requests of one message each carry its releases.
            for message, wishes in self._wishes.values():
                if message != hints.message_id:
                    wishes.pop(name, None)
        if retains:
            self._wishes[context.req_id] = hints.message_id, retains

    def is_wished_for(self, request: str) -> bool:
        return request in self._wishes

    def on_request_stored(self, request: str, keys: RequestKeys) -> None:
        """It has finished, and so have its stores."""
        if request not in self._wishes:
            return
        now = time.monotonic()
        self._ends = {name: end for name, end in self._ends.items() if end > now}
        for name, seconds in self._wishes.pop(request)[1].items():
            self._ends[name] = max(self._ends.get(name, now), now + seconds)
            for number, group in self._groups.items():
                used = keys.used(number, group.window)
                # A lease ends at its first miss, so the most useful key comes first.
                wanted = used[::-1] if group.window else used
                self._cache.lease(self._lease_of(name, number), wanted, seconds)

    def forget(self, request: str) -> None:
        self._wishes.pop(request, None)

    def move_to(self, namespace: bytes) -> None:
        """Ends the leases that this engine has made."""
        for name in list(self._ends):
            self._release(name)
        self._namespace = namespace

    def _release(self, name: str) -> None:
        self._ends.pop(name, None)
        for number in self._groups:
            self._cache.lease(self._lease_of(name, number), [], 0)

    def _lease_of(self, name: str, group: int) -> bytes:
        return digest_of([self._namespace.hex(), name, group])
