"""Requests to the KvCache: the hit as a cache object, and a generation's KV as new pages."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

from kvtier._core import KvCache, Prefix, Sequence
from kvtier._records import RequestScope
from kvtier.transformers._generation import Generation
from kvtier.transformers._groups import Groups
from kvtier.transformers._layout import Layout


class Pages:
    """Thread-safe. What the pools have no room for is left out, and is never an error."""

    def __init__(self, layout: Layout, groups: Groups) -> None:
        self._layout = layout
        self._groups = groups
        # Held while matching, and from counting the available pages to taking them.
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def request(
        self, cache: KvCache, prompt: torch.Tensor, scope: RequestScope | None, least_hit: int
    ) -> Iterator[tuple[Sequence, Any]]:
        """A sequence, and a cache object with a copy of its hit, or None."""
        with contextlib.ExitStack() as stack:
            fetch = stack.enter_context(cache.start_prefetch(prompt, scope=scope))
            while not fetch.done():
                time.sleep(1e-4)  # `take` also matches, so it needs the lock
            with self._lock, fetch.take() as prefix:
                self._fit(cache, prefix)
                if prefix.cached_tokens < least_hit:
                    prefix.truncate(0)
                sequence = stack.enter_context(cache.begin(prefix))
                restored = self._load(cache, sequence, prompt)
            yield sequence, restored

    def stops(self, sequence: Sequence) -> list[int]:
        """Where within the prompt a state is worth keeping, or the last place that fits."""
        if not self._layout.states:
            return []
        page_size, start = self._groups.page_size, sequence.computed_tokens
        pools = (self._groups.pools[group][0] for group in self._groups.of_kind("full"))
        last = min([(sequence.known_tokens - 1) // page_size, *(pool.pages for pool in pools)])
        wanted = {start + sequence.next_step_tokens, last * page_size}
        return sorted(stop for stop in wanted if start < stop <= last * page_size)

    def save(self, cache: KvCache, sequence: Sequence, generation: Generation, tokens: int) -> None:
        """Caches the whole pages within `tokens`, as far as the device pools have room."""
        page_size = self._groups.page_size
        ends = list(generation.snapshots) if self._layout.states else [tokens - tokens % page_size]
        with self._lock:
            for end in ends:
                while (start := sequence.computed_tokens) < end:
                    count = self._fitting_tokens(cache, sequence, end)
                    if count <= 0:
                        return
                    states = generation.snapshots.get(start + count, {})
                    with cache.prepare([(sequence, count)]) as step:
                        self._groups.write(step, start, generation.rows, states)
                        step.commit()

    def _fit(self, cache: KvCache, prefix: Prefix) -> None:
        for group in self._groups.of_kind("full"):
            room = cache.available_pages_in(group) * self._groups.page_size
            prefix.truncate(min(prefix.cached_tokens, prefix.hit.device_tokens + room))
        # A process with larger pools may have stored a window that these cannot hold.
        for group in self._groups.of_kind("window"):
            room = self._groups.pools[group][0].pages * self._groups.page_size
            if room < self._groups.geometry.groups[group].window - 1:
                prefix.truncate(min(prefix.cached_tokens, room))

    def _load(self, cache: KvCache, sequence: Sequence, prompt: torch.Tensor) -> Any:
        if sequence.cached_tokens == 0:
            return None
        if not _fits(cache, sequence, 0):
            sequence.truncate(0)
            sequence.append(prompt)
            return None
        with cache.prepare([(sequence, 0)]) as step:
            tensors = self._groups.read(step, sequence)
            step.commit()
        return self._layout.build(sequence.cached_tokens, tensors)

    def _fitting_tokens(self, cache: KvCache, sequence: Sequence, end: int) -> int:
        """The longest step towards `end` that fits. A window frees pages for the next."""
        page_size, start = self._groups.page_size, sequence.computed_tokens
        if _fits(cache, sequence, end - start):
            return end - start
        paged = self._groups.of_kind("full") + self._groups.of_kind("window")
        room = min(map(cache.available_pages_in, paged), default=0)
        stop = min((-(-start // page_size) + room) * page_size, end)
        if self._layout.states:
            # A state that is committed at a page's end is cached, and this one is not known.
            stop -= 1
        usable = stop > start and not (self._layout.states and page_size == 1)
        return stop - start if usable and _fits(cache, sequence, stop - start) else 0


def _fits(cache: KvCache, sequence: Sequence, tokens: int) -> bool:
    needed = cache.pages_needed([(sequence, tokens)])
    return all(pages <= cache.available_pages_in(group) for group, pages in enumerate(needed))
