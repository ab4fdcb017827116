"""The hits that look-ups have promised, and the holds that make them true."""

import threading
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import kvtier
from kvtier.engines.sglang._group import Group

# SGLang loads a hit within the step that looked it up. A new server waits 10 seconds for the memory
# of the one before, which a hit keeps.
_PROMISE_SECONDS = 3.0
_SWEEP_SECONDS = 0.5
# How often a look-up settles for less when a window is evicted under it.
_ATTEMPTS = 3


class Held(NamedTuple):
    """Pages that can be loaded, whatever becomes of their server."""

    group: Group
    keys: list[bytes]
    ids: list[int]
    pin: kvtier.HostPin

    def release(self) -> None:
        self.group.cache.release(self.keys)
        self.pin.close()


class Hit(NamedTuple):
    ends: list[int]
    """Each length in pages that every group can serve, ascending. The last is the one held."""
    last_hash: str
    parts: list[Held]

    def release(self) -> None:
        for part in self.parts:
            part.release()


def ends_in_memory(
    windows: Mapping[Group, int], keys: Mapping[Group, list[bytes]], longest: int
) -> list[int]:
    """The lengths up to `longest` for which each group has so many last pages, or all."""
    ends = list(range(1, longest + 1))
    for group, window in windows.items() if ends else ():
        whole, run = set(), 0
        for end, is_present in enumerate(group.cache.lookup_each(keys[group][:longest]), 1):
            run = run + 1 if is_present else 0
            if run >= min(window, end):
                whole.add(end)
        ends = [end for end in ends if end in whole]
    return ends


def find_longest(full: Group, windows: Mapping[Group, int], hashes: Sequence[str]) -> int:
    """The length that `hold_longest` would hold if the engine's share had no bound."""
    longest = full.cache.lookup(full.keys(hashes))
    keys = {group: group.keys(hashes[:longest]) for group in windows}
    return max(ends_in_memory(windows, keys, longest), default=0)


def hold_longest(full: Group, windows: Mapping[Group, int], hashes: Sequence[str]) -> Hit | None:
    """Holds the longest prefix of `hashes` that all groups have, with so much of each window."""
    keys = full.keys(hashes)
    ids = full.cache.hold(keys)
    window_keys = {group: group.keys(hashes[: len(ids)]) for group in windows}
    ends = ends_in_memory(windows, window_keys, len(ids))
    for end in ends[: -_ATTEMPTS - 1 : -1]:
        parts = _hold_windows(
            {group: own[:end][-windows[group] :] for group, own in window_keys.items()}
        )
        if parts is None:
            continue
        full.cache.release(keys[end : len(ids)])
        if chain := _pin(full, keys[:end], ids[:end]):
            return Hit(ends[: ends.index(end) + 1], hashes[end - 1], [chain, *parts])
        for part in parts:
            part.release()
        return None
    full.cache.release(keys[: len(ids)])
    return None


def _hold_windows(windows: Mapping[Group, list[bytes]]) -> list[Held] | None:
    """All or none."""
    parts: list[Held] = []
    for group, keys in windows.items():
        found = dict(zip(keys, group.cache.hold_each(keys), strict=True))
        held = {key: page for key, page in found.items() if page is not None}
        if len(held) < len(keys):
            group.cache.release(list(held))
        elif part := _pin(group, keys, list(held.values())):
            parts.append(part)
            continue
        for part in parts:
            part.release()
        return None
    return parts


def _pin(group: Group, keys: list[bytes], ids: list[int]) -> Held | None:
    """Takes over the holds, and ends them if their server's memory is not pinned."""
    try:
        return Held(group, keys, ids, group.keep_pinned(ids))
    except kvtier.UnavailableError:
        group.cache.release(keys)
        return None


class Promises:
    """The last hit of each request, until it is taken or expires.

    No call ends a look-up that goes unused, and an idle engine makes none, so a thread does.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._hits: dict[str, tuple[Hit, float]] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._sweep, name="kvtier-promises", daemon=True)
        self._thread.start()

    def put(self, request: str, hit: Hit) -> None:
        self.drop(request)
        with self._lock:
            self._hits[request] = hit, time.monotonic() + _PROMISE_SECONDS

    def take(self, request: str) -> Hit | None:
        """Its holds are the caller's from now on."""
        with self._lock:
            return self._hits.pop(request, (None,))[0]

    def drop(self, request: str) -> None:
        if hit := self.take(request):
            hit.release()

    def drop_all(self) -> bool:
        """Returns whether there were any."""
        return self._drop_due(float("inf"))

    def drop_all_but_last(self) -> bool:
        """The last is of the request that SGLang is admitting. Returns whether there were more."""
        with self._lock:
            earlier = list(self._hits)[:-1]
        for request in earlier:
            self.drop(request)
        return bool(earlier)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self.drop_all()

    def __bool__(self) -> bool:
        return bool(self._hits)

    def _drop_due(self, now: float) -> bool:
        with self._lock:
            due = [request for request, (_, end) in self._hits.items() if end <= now]
            hits = [self._hits.pop(request)[0] for request in due]
        for hit in hits:
            hit.release()
        return bool(hits)

    def _sweep(self) -> None:
        while not self._closing.wait(_SWEEP_SECONDS):
            self._drop_due(time.monotonic())
