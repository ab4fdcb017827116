"""The scheduler's side of vLLM's offloading: which chunk is in which host slot."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2s
from typing import Any, Literal

import kvtier
from kvtier.engines.vllm._interface import CacheHitSource, ConnectorStats, base, checked

CHUNKS_METRIC = "vllm:kv_offload_kvtier_chunks"
EVICTIONS_METRIC = "vllm:kv_offload_kvtier_evictions"


class HostChunks(base.BlockIDsLoadStoreSpec):
    """A job's chunks in the workers' host pools."""


@dataclass
class _Request:
    earlier_resets: int
    keys: defaultdict[int, dict[int, bytes]] = field(default_factory=lambda: defaultdict(dict))
    """The keys that the request has loaded or offered, by group and then by their last token."""


def _page_keys(keys: Iterable[bytes]) -> list[bytes]:
    """vLLM's keys are a block hash of any length and a group, and the index's are 32 bytes."""
    return [blake2s(key).digest() for key in keys]


def report(pool: kvtier.PageIndexStats, evictions: int) -> Any:
    """vLLM's statistics, with the evictions since the last."""
    held = pool.pages - pool.free_pages - pool.evictable_pages
    stats = ConnectorStats()
    stats.set_gauge(CHUNKS_METRIC, pool.free_pages, labelvalues=("free",))
    stats.set_gauge(CHUNKS_METRIC, pool.evictable_pages, labelvalues=("cached",))
    stats.set_gauge(CHUNKS_METRIC, held, labelvalues=("held",))
    stats.increase_counter(EVICTIONS_METRIC, evictions)
    return stats


@checked
class ChunkManager(base.OffloadingManager):
    """A PageIndex with one page for each chunk.

    The chunks of a full-attention group form a chain, which is evicted from its end. A window or a
    recurrent state is of use without what precedes it, so those age on their own.
    """

    def __init__(
        self,
        chunks: int,
        groups: Sequence[Any],
        *,
        blocks_per_chunk: int,
        eviction: Literal["learned", "lru"],
        events: bool,
    ) -> None:
        tokens = {group.group_id: group.tokens_per_block * blocks_per_chunk for group in groups}
        self._chain_steps = {
            group.group_id: tokens[group.group_id]
            for group in groups
            if group.sliding_window_size_in_chunks is None
        }
        page_size = min(*tokens.values(), 1 << 16)
        self._new_index = partial(kvtier.PageIndex, chunks, page_size=page_size, eviction=eviction)
        self._events: list[Any] | None = [] if events else None
        self._index = self._new_index()
        self._published: dict[bytes, bytes] = {}  # vLLM's key for each of the index's
        self._being_stored: set[bytes] = set()
        self._unreported_evictions = 0
        self._resets = 0
        self._has_warned_of_hints = False
        self._stale_jobs_running = False

    def on_new_request(self, req_context: Any) -> Any:
        if req_context.kv_hints is not None and not self._has_warned_of_hints:
            self._has_warned_of_hints = True
            logging.getLogger("kvtier").warning(
                "a request has KV hints, which need KvtierConnector with a server or a store"
            )
        req_context.set_state(_Request(earlier_resets=self._resets))
        # vLLM then offers the chunks that were hits too, and the policy sees whole requests.
        return base.RequestOffloadingContext(policy=base.OffloadPolicy.REQUEST_LEVEL)

    def on_request_finished(self, req_context: Any) -> None:
        for used in req_context.get_state(_Request).keys.values():
            self._index.touch(_page_keys(used[end] for end in sorted(used)))

    def lookup(self, key: bytes, req_context: Any) -> Any:
        if key in self._being_stored:
            return base.LookupResult.HIT_PENDING
        found = self._index.lookup(_page_keys([key]))
        return base.LookupResult.HIT if found else base.LookupResult.MISS

    def get_load_source(self, key: bytes, req_context: Any) -> Any:
        return CacheHitSource.HOST

    def prepare_load(self, keys: Collection[bytes], req_context: Any) -> HostChunks:
        page_keys = _page_keys(keys)
        if (found := self._index.lookup(page_keys)) < len(keys):
            raise RuntimeError(f"vLLM asked kvtier to load chunk {found}, which was not a hit")
        self._note_use(keys, req_context)
        return HostChunks(self._index.hold(page_keys))

    def complete_load(self, keys: Collection[bytes], req_context: Any) -> None:
        self._index.release(_page_keys(keys))

    def prepare_store(self, keys: Collection[bytes], req_context: Any, *, trigger: Any) -> Any:
        stored: list[bytes] = []
        chunks: list[int] = []
        evicted: list[bytes] = []
        retry: list[bytes] = []
        spans_reset = req_context.get_state(_Request).earlier_resets < self._resets
        for group, offered in self._note_use(keys, req_context).items():
            if spans_reset and group not in self._chain_steps:
                # After a reset vLLM offers past windows again, from blocks that others now own.
                continue
            if self._stale_jobs_running:
                retry += offered
                continue
            wanted, parent = self._place_in_tree(group, offered, req_context)
            fresh = self._index.reserve(_page_keys(wanted), parent=parent)
            stored += (wanted[position] for position in fresh.positions)
            chunks += fresh.pages
            evicted += (self._published.pop(page_key) for page_key in fresh.evicted)
            if fresh.unplaced:
                retry += offered[offered.index(wanted[-fresh.unplaced]) :]
        self._being_stored.update(stored)
        self._unreported_evictions += len(evicted)
        self._announce(evicted, removed=True)
        return base.PrepareStoreOutput(
            keys_to_store=stored,
            store_spec=HostChunks(chunks),
            evicted_keys=evicted,
            keys_to_retry=retry,
        )

    def complete_store(
        self, keys: Collection[bytes], req_context: Any, *, trigger: Any, success: bool = True
    ) -> None:
        page_keys = _page_keys(keys)
        self._being_stored.difference_update(keys)
        if success:
            self._index.publish(page_keys)
            self._published.update(zip(page_keys, keys, strict=True))
            self._announce(keys, removed=False, removal_expected=True, req_context=req_context)
        else:
            self._index.abandon(page_keys)
            self._announce(keys, removed=True, metadata_only=True)

    def reset_cache(self) -> None:
        # vLLM never completes the jobs in flight, so their holds go with the old index. One of
        # them may still be loading for a live request, so no chunk is written until they end.
        self._index = self._new_index()
        self._published.clear()
        self._being_stored.clear()
        self._resets += 1
        self._stale_jobs_running = True

    def on_reset_flushed(self) -> None:
        self._stale_jobs_running = False

    def take_events(self) -> list[Any]:
        if not self._events:
            return []
        events, self._events = self._events, []
        return events

    def get_stats(self) -> Any:
        evictions, self._unreported_evictions = self._unreported_evictions, 0
        return report(self._index.stats(), evictions)

    def _note_use(self, keys: Iterable[bytes], req_context: Any) -> dict[int, list[bytes]]:
        """Returns `keys` by group. vLLM lists them group after group, each in token order."""
        used = req_context.get_state(_Request).keys
        by_group = defaultdict(list)
        for key in keys:
            group = base.get_offload_group_idx(key)
            used[group][req_context.get_offload_key_position(key)] = key
            by_group[group].append(key)
        return by_group

    def _place_in_tree(
        self, group: int, offered: list[bytes], req_context: Any
    ) -> tuple[list[bytes], bytes | None]:
        """The keys to reserve as one chain, and the page that it hangs from."""
        step = self._chain_steps.get(group)
        if step is None:
            miss = base.LookupResult.MISS
            return [key for key in offered if self.lookup(key, req_context) is miss], None
        end_before = (req_context.get_offload_key_position(offered[0]) - 1) // step * step
        parent = req_context.get_state(_Request).keys[group].get(end_before)
        return offered, _page_keys([parent])[0] if parent else None

    def _announce(self, keys: Collection[bytes], **fields: Any) -> None:
        if keys and self._events is not None:
            self._events.append(
                base.OffloadingEvent(keys=list(keys), medium=base.Medium.CPU, **fields)
            )
