"""The verbs of a HostCache that the scheduler needs, for pools that are its workers' own."""

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Literal, TypeAlias

import kvtier


class PrivateCache:
    """A PageIndex, with single keys, leases and a feed of what it evicts."""

    attachment = ""
    connected = True

    def __init__(
        self, pages: int, *, page_size: int, eviction: Literal["learned", "lru"], events: bool
    ) -> None:
        index = self._index = kvtier.PageIndex(pages, page_size=page_size, eviction=eviction)
        self.hold, self.release = index.hold, index.release
        self.publish, self.abandon = index.publish, index.abandon
        self.touch, self.touch_groups = index.touch, index.touch_groups
        self._evicted: list[bytes] | None = [] if events else None
        self._cleared = 0
        # By name: when it ends, and what it holds. As in a server, a quarter of the pages at most.
        self._leases: dict[bytes, tuple[float, Sequence[bytes]]] = {}
        self._lease_quota = pages // 4
        self._next_lease_end = math.inf

    def lookup_each(self, keys: Sequence[bytes]) -> list[bool]:
        return [self._index.lookup([key]) == 1 for key in keys]

    def hold_each(self, keys: Sequence[bytes]) -> list[int | None]:
        return [next(iter(self._index.hold([key])), None) for key in keys]

    def reserve(self, keys: Sequence[bytes], *, parent: bytes | None = None) -> kvtier.Reservation:
        self._end_old_leases()
        fresh = self._index.reserve(keys, parent=parent)
        self._note_evicted(fresh.evicted)
        return fresh

    def reserve_each(self, keys: Sequence[bytes]) -> kvtier.Reservation:
        self._end_old_leases()
        present = [key for key in keys if self._index.hold([key])]
        # At once, since the policy rates its candidates anew after each reservation.
        evicted = self._index.evict(len(keys) - len(present) - self._index.stats().free_pages)
        placed: dict[int, int] = {}
        unplaced = 0
        for position, key in enumerate(keys):
            fresh = self._index.reserve([key])
            evicted += fresh.evicted
            if fresh.unplaced:
                unplaced = len(keys) - position
                break
            placed.update(zip([position], fresh.pages, strict=False))
        self._index.release(present)
        self._note_evicted(evicted)
        return kvtier.Reservation(
            keys=[keys[position] for position in placed],
            pages=list(placed.values()),
            positions=list(placed),
            unplaced=unplaced,
            evicted=evicted,
        )

    def lease(self, name: bytes, keys: Sequence[bytes], seconds: float) -> None:
        self._end_old_leases()
        old_end, old_keys = self._leases.pop(name, (0, []))
        self._index.release(old_keys)
        room = self._lease_quota - sum(len(held) for _, held in self._leases.values())
        if count := len(self._index.hold(keys[:room])):
            self._leases[name] = max(old_end, time.monotonic() + seconds), keys[:count]
            self._next_lease_end = min(self._next_lease_end, self._leases[name][0])

    def clear(self) -> None:
        """Frees every page that is not held. That counts as no eviction."""
        before = self._index.stats()
        self._index.evict(before.evictable_pages)
        self._cleared += self._index.stats().evictions - before.evictions

    def take_events(self) -> kvtier.CacheEvents:
        keys, self._evicted = self._evicted or [], []
        events = [kvtier.CacheEvent(kind="removed", tier="host", key=k, parent=None) for k in keys]
        return kvtier.CacheEvents(events=events, lost=0)

    def stats(self) -> kvtier.PageIndexStats:
        self._end_old_leases()
        stats = self._index.stats()
        return dataclasses.replace(stats, evictions=stats.evictions - self._cleared)

    def close(self) -> None:
        """It has no connection to end."""

    def _note_evicted(self, keys: Sequence[bytes]) -> None:
        if self._evicted is not None:
            self._evicted += keys

    def _end_old_leases(self) -> None:
        now = time.monotonic()
        if now < self._next_lease_end:
            return
        for name in [name for name, (end, _) in self._leases.items() if end <= now]:
            self._index.release(self._leases.pop(name)[1])
        self._next_lease_end = min((end for end, _ in self._leases.values()), default=math.inf)


Cache: TypeAlias = kvtier.HostCache | PrivateCache
