"""Brings a waiting request's pages from the stores to the server's memory."""

import time
from collections.abc import Iterator, Sequence

import kvtier
from kvtier.engines.sglang._group import Group
from kvtier.engines.sglang._hits import ends_in_memory

# A request that could have run for so long computes what has not come.
_LONGEST_WAIT_SECONDS = 10.0


class Fetch:
    """First the full pages. Then windows and states from their end backwards, in spans that double,
    until all groups can serve one length: only the stores know where a state was kept.
    """

    def __init__(self, full: Group, others: Sequence[Group], hashes: Sequence[str]) -> None:
        self._fetches: list[kvtier.HostFetch] = []
        self._deadline: float | None = None
        self._rounds = self._start_rounds(full, others, hashes)
        self._has_ended = False
        self.is_done()

    def is_done(self) -> bool:
        """Starts the next round if one is due."""
        while not self._has_ended and all(fetch.done for fetch in self._fetches):
            started = next(self._rounds, None)
            self._has_ended = started is None
            self._fetches += started or []
        return self._has_ended

    def is_late(self) -> bool:
        """The first call starts the clock."""
        now = time.monotonic()
        if self._deadline is None:
            self._deadline = now + _LONGEST_WAIT_SECONDS
        return now >= self._deadline

    def close(self) -> None:
        for fetch in self._fetches:
            fetch.close()

    @staticmethod
    def _start_rounds(
        full: Group, others: Sequence[Group], hashes: Sequence[str]
    ) -> Iterator[list[kvtier.HostFetch]]:
        chain = full.keys(hashes)
        yield [full.cache.start_fetch(chain)]
        if not others:
            return
        end = full.cache.lookup(chain)
        keys = {group: group.keys(hashes[:end]) for group in others}
        windows = {group: group.window or 0 for group in others}
        # The lengths above `searched` have been asked for.
        searched, span = end, 1
        while searched > (longest := max(ends_in_memory(windows, keys, end), default=0)):
            lowest = max(longest + 1, searched - span + 1)
            yield [
                group.cache.start_fetch_each(own[max(0, lowest - windows[group]) : searched])
                for group, own in keys.items()
            ]
            searched, span = lowest - 1, 2 * span
