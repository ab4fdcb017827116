"""What vLLM passes on about the host tier: events for a router, and metrics."""

import math
import time
from collections.abc import Collection
from typing import Any

from kvtier.engines.vllm._interface import ConnectorStats, base, origin_of
from kvtier.engines.vllm._private_cache import Cache

_CHUNKS = "vllm:kv_offload_kvtier_chunks"
_EVICTIONS = "vllm:kv_offload_kvtier_evictions"
# vLLM asks in every step, and each answer from a server is a round trip.
_SECONDS_BETWEEN_SAMPLES = 0.25


class EventFeed:
    """Of the chunks that this engine has stored, whoever evicts them."""

    def __init__(self, cache: Cache, *, enabled: bool) -> None:
        self._cache = cache
        self._enabled = enabled
        self._events: list[Any] = []
        self._announced: dict[bytes, bytes] = {}  # vLLM's key for each page key

    def will_publish(self, keys: Collection[bytes], page_keys: list[bytes], context: Any) -> None:
        if self._enabled:
            # An earlier eviction of these keys must not be taken for a later one.
            self._collect_evictions()
            self._announced.update(zip(page_keys, keys, strict=True))
            self._add(keys, removed=False, removal_expected=True, **origin_of(keys, context))

    def failed(self, keys: Collection[bytes]) -> None:
        self._add(keys, removed=True, metadata_only=True)

    def reset(self) -> None:
        """vLLM itself tells the router that all is gone."""
        self._announced.clear()

    def take(self) -> list[Any]:
        if self._enabled:
            self._collect_evictions()
        events, self._events = self._events, []
        return events

    def _collect_evictions(self) -> None:
        feed = self._cache.take_events()
        removed = [event.key for event in feed.events if event.kind == "removed"]
        gone = list(self._announced) if feed.lost else removed
        self._add([self._announced.pop(k) for k in gone if k in self._announced], removed=True)

    def _add(self, keys: Collection[bytes], **fields: Any) -> None:
        if keys and self._enabled:
            self._events.append(
                base.OffloadingEvent(keys=list(keys), medium=base.Medium.CPU, **fields)
            )


class Metrics:
    """Of the whole pool, which other engines may share."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._evictions = cache.stats().evictions
        self._next_sample = -math.inf

    @staticmethod
    def definitions() -> dict[str, Any]:
        return {
            _CHUNKS: base.OffloadingGaugeMetadata(
                "Host chunks that are free, cached, or held for a transfer or a lease.",
                labelnames=("state",),
            ),
            _EVICTIONS: base.OffloadingCounterMetadata("Host chunks evicted to make room."),
        }

    def take(self, *, is_idle: bool) -> Any:
        """None if it is too soon. An idle engine may not ask again, so it always gets them."""
        now = time.monotonic()
        if now < self._next_sample and not is_idle:
            return None
        self._next_sample = now + _SECONDS_BETWEEN_SAMPLES
        pool, stats = self._cache.stats(), ConnectorStats()
        held = pool.pages - pool.free_pages - pool.evictable_pages
        stats.set_gauge(_CHUNKS, pool.free_pages, labelvalues=("free",))
        stats.set_gauge(_CHUNKS, pool.evictable_pages, labelvalues=("cached",))
        stats.set_gauge(_CHUNKS, held, labelvalues=("held",))
        # Without a server all are 0, and the next server counts anew.
        stats.increase_counter(_EVICTIONS, max(0, pool.evictions - self._evictions))
        if pool.pages:
            self._evictions = pool.evictions
        return stats
