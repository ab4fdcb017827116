"""The scheduler's side of vLLM's offloading, on a HostCache that other engines may share."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import kvtier
from kvtier.engines.vllm._identity import Identity
from kvtier.engines.vllm._interface import CacheHitSource, base, checked
from kvtier.engines.vllm._manager import report
from kvtier.engines.vllm._retention import Retention
from kvtier.engines.vllm._shared_request import Group, SharedRequest


@dataclass
class SharedPages(base.LoadStoreSpec):
    """A job's pages, whose ids only the processes of that attachment may use."""

    ids: list[int]
    attachment: str


@checked
class SharedManager(base.OffloadingManager):
    """One page of the cache is one of vLLM's blocks, with the shards of all ranks.

    `arriving` has each of vLLM's requests, by its id, while on_new_request is called for it.
    """

    def __init__(
        self,
        cache: kvtier.HostCache,
        groups: Mapping[int, Group],
        identity: Identity,
        arriving: Mapping[str, Any],
        *,
        events: bool,
    ) -> None:
        self._cache = cache
        self._groups = groups
        self._identity = identity
        self._arriving = arriving
        self._retention = Retention(cache, groups, identity.namespace)
        # Until they have finished.
        self._requests: dict[str, SharedRequest] = {}
        self._looked_up: set[SharedRequest] = set()
        # Those that were live at a reset.
        self._spanning: set[str] = set()

        # What the jobs in flight have, by page key, and what those from before a reset still have.
        self._being_loaded: Counter[bytes] = Counter()
        self._being_stored: set[bytes] = set()
        self._store_jobs: Counter[str] = Counter()
        self._flushed_loads: list[bytes] = []
        self._flushed_stores: list[bytes] = []

        self._events: list[Any] | None = [] if events else None
        self._announced: dict[bytes, bytes] = {}  # vLLM's key for each page key
        self._evictions = cache.stats().evictions

    def on_new_request(self, req_context: Any) -> Any:
        # vLLM also announces a request that it finishes without having seen it.
        if request := self._arriving.get(req_context.req_id):
            namespace = self._identity.namespace_of(request.lora_request)
            state = SharedRequest(self._cache, self._groups, request, namespace)
            self._requests[req_context.req_id] = state
            req_context.set_state(state)
            self._retention.on_new_request(req_context.req_id, req_context.kv_hints)
        # vLLM then offers the chunks that were hits too, and the policy sees whole requests.
        return base.RequestOffloadingContext(policy=base.OffloadPolicy.REQUEST_LEVEL)

    def on_request_finished(self, req_context: Any) -> None:
        self._spanning.discard(req_context.req_id)
        if request := self._requests.pop(req_context.req_id, None):
            request.stop_fetches()
            used = request.used()
            for keys in used.values():
                self._cache.touch(keys)
            if req_context.req_id not in self._store_jobs:
                self._retention.on_request_stored(req_context.req_id, used)

    def lookup(self, key: bytes, req_context: Any) -> Any:
        request = req_context.get_state(SharedRequest)
        allows = req_context.load_tier_filter.allows
        if not allows(base.Medium.CPU, None):
            return base.LookupResult.MISS
        if self._being_stored and request.page_keys([key])[0] in self._being_stored:
            return base.LookupResult.HIT_PENDING
        self._looked_up.add(request)
        found = request.find(key, req_context, may_fetch=allows(base.Medium.STORAGE, None))
        if found is None:
            return base.LookupResult.RETRY
        return base.LookupResult.HIT if found else base.LookupResult.MISS

    def get_load_source(self, key: bytes, req_context: Any) -> Any:
        fetched = req_context.get_state(SharedRequest).came_from_a_store(key)
        return CacheHitSource.DISK if fetched else CacheHitSource.HOST

    def prepare_load(self, keys: Collection[bytes], req_context: Any) -> SharedPages:
        request = req_context.get_state(SharedRequest)
        request.note_use(keys, req_context)
        ids = request.take_holds(keys)
        self._being_loaded.update(request.page_keys(keys))
        return SharedPages(ids, self._cache.attachment)

    def complete_load(self, keys: Collection[bytes], req_context: Any) -> None:
        page_keys = req_context.get_state(SharedRequest).page_keys(keys)
        self._being_loaded -= Counter(page_keys)
        self._cache.release(page_keys)

    def prepare_store(self, keys: Collection[bytes], req_context: Any, *, trigger: Any) -> Any:
        request = req_context.get_state(SharedRequest)
        stored: list[bytes] = []
        ids: list[int] = []
        retry: list[bytes] = []
        for group, offered in request.note_use(keys, req_context).items():
            is_chain = self._groups[group].window is None
            if not is_chain and req_context.req_id in self._spanning:
                # After a reset vLLM offers past windows again, from blocks that others now own.
                continue
            page_keys = request.page_keys(offered)
            if is_chain:
                parent = request.parent_of(offered[0], req_context)
                fresh = self._cache.reserve(page_keys, parent=parent)
            else:
                fresh = self._cache.reserve_each(page_keys)
            stored += (offered[position] for position in fresh.positions)
            ids += fresh.pages
            self._being_stored.update(fresh.keys)
            if fresh.unplaced and self._cache.connected:
                retry += offered[-fresh.unplaced :]
        if stored:
            self._store_jobs[req_context.req_id] += 1
        return base.PrepareStoreOutput(
            keys_to_store=stored,
            store_spec=SharedPages(ids, self._cache.attachment),
            evicted_keys=[],
            keys_to_retry=retry,
        )

    def complete_store(
        self, keys: Collection[bytes], req_context: Any, *, trigger: Any, success: bool = True
    ) -> None:
        request, name = req_context.get_state(SharedRequest), req_context.req_id
        page_keys = request.page_keys(keys)
        self._being_stored.difference_update(page_keys)
        if success:
            # An earlier eviction of these keys must not be taken for a later one.
            self._collect_evictions()
            self._cache.publish(page_keys)
            if self._events is not None:
                self._announced.update(zip(page_keys, keys, strict=True))
            self._announce(keys, removed=False, removal_expected=True, req_context=req_context)
        else:
            self._cache.abandon(page_keys)
            self._announce(keys, removed=True, metadata_only=True)
        self._store_jobs -= Counter([name])
        if name not in self._store_jobs and name not in self._requests:
            self._retention.on_request_stored(name, request.used())

    def on_schedule_end(self, context: Any) -> None:
        while self._looked_up:
            self._looked_up.pop().end_step()

    def reset_cache(self) -> None:
        # vLLM never completes the jobs in flight, whose copies may still be running.
        self._flushed_loads += self._being_loaded.elements()
        self._flushed_stores += self._being_stored
        self._being_loaded.clear()
        self._being_stored.clear()
        for name in self._store_jobs.keys() - self._requests.keys():
            self._retention.on_request_stored(name, {})
        self._store_jobs.clear()
        self._announced.clear()
        self._spanning.update(self._requests)
        if self._identity.reset():
            for request in self._requests.values():
                request.move_to(self._identity.namespace_of(request.adapter))

    def on_reset_flushed(self) -> None:
        self._cache.release(self._flushed_loads)
        self._cache.abandon(self._flushed_stores)
        self._flushed_loads, self._flushed_stores = [], []

    def take_events(self) -> list[Any]:
        self._collect_evictions()
        if not self._events:
            return []
        events, self._events = self._events, []
        return events

    def get_stats(self) -> Any:
        pool = self._cache.stats()
        # Without a server it is 0, and the next one counts anew.
        evictions = max(0, pool.evictions - self._evictions)
        if pool.pages:
            self._evictions = pool.evictions
        return report(pool, evictions)

    def shutdown(self) -> None:
        for request in self._requests.values():
            request.stop_fetches()
        self._cache.close()

    def _collect_evictions(self) -> None:
        if self._events is None:
            return
        feed = self._cache.take_events()
        removed = [event.key for event in feed.events if event.kind == "removed"]
        gone = list(self._announced) if feed.lost else removed
        keys = [self._announced.pop(key) for key in gone if key in self._announced]
        self._announce(keys, removed=True)

    def _announce(self, keys: Collection[bytes], **fields: Any) -> None:
        if keys and self._events is not None:
            self._events.append(
                base.OffloadingEvent(keys=list(keys), medium=base.Medium.CPU, **fields)
            )
