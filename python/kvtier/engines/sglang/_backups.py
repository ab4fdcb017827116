"""Backups of the tree's nodes, from their reservations until SGLang has heard of their end."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import kvtier
from kvtier.engines._options import MOST_KEYS_IN_A_CALL
from kvtier.engines.sglang._group import Group

_LOGGER = logging.getLogger("kvtier")


class Pages(NamedTuple):
    """What a node offers of one group, in token order."""

    group: Group
    hashes: Sequence[str]
    slots: Callable[[int], torch.Tensor]
    """Gives the slots of so many of the last pages."""


class _Copy(NamedTuple):
    group: Group
    reserved: list[bytes]
    transfer: kvtier.Transfer


class _Share(NamedTuple):
    """A node's reserved pages of one group."""

    group: Group
    reserved: list[bytes]
    ids: list[int]
    slots: list[torch.Tensor]


class _Plan(NamedTuple):
    shares: list[_Share]
    deferred: list[Pages]
    """Windows that found no room beside earlier backups, whose own they may then replace."""
    is_whole: bool


class _Backup(NamedTuple):
    copies: list[_Copy]
    deferred: list[Pages]
    is_whole: bool


class Written(NamedTuple):
    pages: int
    """That the cache lacked, and were copied or meant to be."""
    is_whole: bool


class Backups:
    """They end in the order in which they began.

    `ready_stream` gives a stream that is behind the writes of the device's pages. `make_room` lets
    go of holds that can be done without, and returns whether there were any.
    """

    def __init__(self, ready_stream: Callable[[], Any], make_room: Callable[[], bool]) -> None:
        self._ready_stream = ready_stream
        self._make_room = make_room
        self._planned: list[_Plan] = []
        self._running: deque[_Backup] = deque()
        self._results: deque[bool] = deque()
        # Those of `write`, of which SGLang does not hear.
        self._evictions: deque[_Backup] = deque()

    def queue(self, node: Sequence[Pages]) -> None:
        """Reserves the pages that the cache lacks and nobody is writing. It always gives a result.

        The next `count_ended` copies them. A step's nodes then share one transfer, which matters
        when many requests end together: the GPU idles until the scheduler has dealt with them.
        """
        self._planned.append(self._plan(node, may_defer=bool(self._running or self._planned)))

    def write(self, node: Sequence[Pages]) -> Written:
        """The same for pages that SGLang frees, with no result.

        The current stream may overwrite them once it returns, and so may what waits for that.
        """
        (backup,) = self._copy([self._plan(node, may_defer=False)])
        if backup.copies:
            self._evictions.append(backup)
        try:
            for copy in backup.copies:
                copy.group.wait(copy.transfer)
        except kvtier.Error:
            self.end_writes()
        return Written(sum(len(copy.reserved) for copy in backup.copies), backup.is_whole)

    def poll_writes(self) -> None:
        """Publishes those that have ended."""
        while self._evictions and all(_has_ended(copy) for copy in self._evictions[0].copies):
            _end(self._evictions.popleft())

    def end_writes(self) -> bool:
        """Blocks for all, and publishes them. Returns whether there were any."""
        were_any = bool(self._evictions)
        while self._evictions:
            _end(self._evictions.popleft())
        return were_any

    def end_writes_of(self, group: Group, hashes: Sequence[str]) -> None:
        """Blocks only if one of these pages is still on its way."""
        self.poll_writes()
        wanted = set(group.keys(hashes)) if self._evictions else set()
        copies = (copy for backup in self._evictions for copy in backup.copies)
        if any(not wanted.isdisjoint(copy.reserved) for copy in copies):
            self.end_writes()

    def count_ended(self) -> int:
        """Publishes what has ended, and counts the results that have not been taken."""
        self._copy_planned()
        while self._running and all(_has_ended(copy) for copy in self._running[0].copies):
            backup = self._running.popleft()
            is_whole = _end(backup)
            if backup.deferred:
                (rest,) = self._copy([self._plan(backup.deferred, may_defer=False)])
                self._running.appendleft(rest._replace(is_whole=is_whole and rest.is_whole))
            else:
                self._results.append(is_whole)
        return len(self._results)

    def take_result(self) -> bool:
        """Whether the cache got all of the oldest node. If not, SGLang offers it again."""
        return self._results.popleft()

    def reset(self) -> None:
        self._copy_planned()
        while self._running:
            _end(self._running.popleft())
        self._results.clear()
        self.end_writes()

    def _plan(self, node: Sequence[Pages], *, may_defer: bool) -> _Plan:
        shares, deferred, is_whole = [], [], True
        for pages in node:
            places, unplaced = self._reserve(pages)
            if unplaced > 0 and may_defer and pages.group.window is not None:
                deferred.append(pages)
            elif unplaced > 0:
                is_whole = False
            if places:
                keys, ids = map(list, zip(*places.values(), strict=True))
                shares.append(_Share(pages.group, keys, ids, _slots_at(pages, list(places))))
        return _Plan(shares, deferred, is_whole)

    def _copy_planned(self) -> None:
        plans, self._planned = self._planned, []
        self._running += self._copy(plans)

    def _copy(self, plans: Sequence[_Plan]) -> list[_Backup]:
        """One transfer for each group."""
        shares: dict[Group, list[_Share]] = {}
        for share in (share for plan in plans for share in plan.shares):
            shares.setdefault(share.group, []).append(share)
        device_pages = {
            group: group.pages_of(torch.cat([run for share in own for run in share.slots]))
            for group, own in shares.items()
        }
        stream = self._ready_stream() if shares else None
        transfers = {}
        for group, own in shares.items():
            ids = [page for share in own for page in share.ids]
            try:
                transfers[group] = group.backup(device_pages[group], ids, stream)
            except kvtier.Error as error:
                if not isinstance(error, kvtier.UnavailableError):
                    _LOGGER.error("kvtier cannot start a backup: %s", error)
                for share in own:
                    group.cache.abandon(share.reserved)
        backups = []
        for own, deferred, is_whole in plans:
            copies = [
                _Copy(share.group, share.reserved, transfers[share.group])
                for share in own
                if share.group in transfers
            ]
            backups.append(_Backup(copies, deferred, is_whole and len(copies) == len(own)))
        return backups

    def _reserve(self, pages: Pages) -> tuple[dict[int, tuple[bytes, int]], int]:
        """The key and host page for each position to be written, ascending, and the unplaced."""
        group, keys = pages.group, pages.group.keys(pages.hashes)
        places: dict[int, tuple[bytes, int]] = {}
        remedies = iter((self.end_writes, self._make_room))
        while True:
            if group.window is None:
                fresh = group.cache.reserve(keys[:MOST_KEYS_IN_A_CALL])
                positions = fresh.positions
            else:
                # The last pages are those that a hit needs.
                fresh = group.cache.reserve_each(keys[::-1][:MOST_KEYS_IN_A_CALL])
                positions = [len(keys) - 1 - position for position in fresh.positions]
            places.update(zip(positions, zip(fresh.keys, fresh.pages, strict=True), strict=True))
            if fresh.unplaced == 0 or not any(make_room() for make_room in remedies):
                return dict(sorted(places.items())), fresh.unplaced


def _end(backup: _Backup) -> bool:
    """Blocks for its copies, and publishes them. Returns whether the cache got all."""
    is_whole = backup.is_whole
    for group, reserved, transfer in backup.copies:
        try:
            transfer.synchronize()
        except kvtier.Error as error:
            _LOGGER.error("a backup by kvtier has failed: %s", error)
            group.cache.abandon(reserved)
            is_whole = False
        else:
            group.cache.publish(reserved)
            is_whole &= group.cache.connected
    return is_whole


def _slots_at(pages: Pages, positions: list[int]) -> list[torch.Tensor]:
    """Cut out run by run, since an upload of `positions` would wait for the device."""
    first = positions[0]
    count = len(pages.hashes) - first
    rows = pages.slots(count).view(count, -1)
    runs, begin = [], first
    for position, following in zip(positions, [*positions[1:], -1], strict=True):
        if following != position + 1:
            runs.append(rows[begin - first : position + 1 - first])
            begin = following
    return runs


def _has_ended(copy: _Copy) -> bool:
    try:
        return copy.transfer.done()
    except kvtier.Error:
        return True
