"""Finds host pages for the chunks that vLLM offers, without evicting the request's own hit."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import kvtier
from kvtier.engines.vllm._private_cache import Cache
from kvtier.engines.vllm._request import RequestKeys


class Placement:
    """One offer. Chains come first, since a window is of no use without the chunks before it."""

    def __init__(self, cache: Cache, request: RequestKeys) -> None:
        self._cache = cache
        self._request = request
        self.pages: dict[bytes, int] = {}
        """By page key."""
        self.retry: list[bytes] = []
        """In each group, the keys from the first that found no room on."""

    def place(self, keys: Iterable[bytes], context: Any) -> None:
        groups = self._request.groups
        earlier = self._resumption()
        offered = self._request.note_use(keys, context)
        latest = self._resumption()
        windows = {number: own for number, own in offered.items() if groups[number].window}
        with self._holding(earlier + latest):
            for number, chain in offered.items():
                if number not in windows:
                    self._place_chain(chain, context)
        if self.retry:
            self.retry += (key for own in windows.values() for key in own)
        elif windows:
            with self._holding(latest):
                self._place_windows(windows)

    def _resumption(self) -> list[bytes]:
        """What keeps a hit at the request's latest chunk: each chain's end, and each window."""
        groups = self._request.groups
        if len(groups) == 1 and not any(group.window for group in groups.values()):
            return []
        return [key for n, g in groups.items() for key in self._request.used(n, g.window or 1)]

    @contextlib.contextmanager
    def _holding(self, page_keys: list[bytes]) -> Iterator[None]:
        pages = self._cache.hold_each(page_keys) if page_keys else []
        held = [key for key, page in zip(page_keys, pages, strict=True) if page is not None]
        yield
        if held:
            self._cache.release(held)

    def _place_chain(self, keys: list[bytes], context: Any) -> None:
        parent = self._request.parent_of(keys[0], context)
        self.retry += self._take(
            self._cache.reserve(self._request.page_keys(keys), parent=parent), keys
        )

    def _place_windows(self, offered: dict[int, list[bytes]]) -> None:
        """The last window of each group comes first, and only those are worth another try."""
        sizes = {number: self._request.groups[number].window for number in offered}
        last = [key for number, own in offered.items() for key in own[-sizes[number] :]]
        keys = last + [key for number, own in offered.items() for key in own[: -sizes[number]]]
        unplaced = self._take(self._cache.reserve_each(self._request.page_keys(keys)), keys)
        self.retry += last[len(keys) - len(unplaced) :]

    def _take(self, fresh: kvtier.Reservation, keys: list[bytes]) -> list[bytes]:
        """Returns those of `keys` that found no room."""
        self.pages.update(zip(fresh.keys, fresh.pages, strict=True))
        return keys[len(keys) - fresh.unplaced :]
