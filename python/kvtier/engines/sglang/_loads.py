"""Loads, from their hits to the forward pass that waits for their layers."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

import kvtier
from kvtier.engines.sglang._group import Group
from kvtier.engines.sglang._hits import Hit

_LOGGER = logging.getLogger("kvtier")


class _Load(NamedTuple):
    hit: Hit
    slots: Mapping[str, torch.Tensor]


class _Batch(NamedTuple):
    hits: list[Hit]
    transfers: dict[Group, kvtier.Transfer]
    is_whole: bool


class Loads:
    """All loads of one forward pass are one transfer for each group.

    It is also SGLang's layer counter, of which SGLang uses `num_layers`, `consumer_index`,
    `set_consumer` and `wait_until`. `ready_stream` gives a stream that is behind all earlier use of
    the device's pages. With `keeps_once` the host learns that it can do without what has arrived.
    """

    def __init__(self, layers: int, ready_stream: Callable[[], Any], *, keeps_once: bool) -> None:
        self.num_layers = layers
        self._ready_stream = ready_stream
        self._keeps_once = keeps_once
        self._queued: dict[str, _Load] = {}
        self._batches: dict[int, _Batch] = {}
        self._last_index = -1
        self._consumer = -1

    @property
    def consumer_index(self) -> int:
        return self._consumer

    def set_consumer(self, index: int) -> None:
        self._consumer = index

    def wait_until(self, threshold: int) -> None:
        """Orders the current stream behind the layers up to `threshold`. A GPU's never blocks."""
        if batch := self._batches.get(self._consumer):
            for group, transfer in batch.transfers.items():
                group.wait_until(transfer, threshold)

    def queue(self, request: str, hit: Hit, slots: Mapping[str, torch.Tensor]) -> None:
        """Takes over the hit's holds."""
        self.cancel(request)
        self._queued[request] = _Load(hit, slots)

    def cancel(self, request: str) -> bool:
        if load := self._queued.pop(request, None):
            load.hit.release()
        return load is not None

    def start(self) -> int:
        """Returns the batch's index, or -1 if nothing is queued."""
        if not self._queued:
            return -1
        loads, self._queued = list(self._queued.values()), {}
        lists = {}
        for parts in zip(*(load.hit.parts for load in loads), strict=True):
            group = parts[0].group
            slots = torch.cat([load.slots[group.name].reshape(-1) for load in loads])
            lists[group] = [page for part in parts for page in part.ids], group.pages_of(slots)
        stream = self._ready_stream()
        transfers = {}
        try:
            for group, (ids, pages) in lists.items():
                transfers[group] = group.load(ids, pages, stream)
        except kvtier.Error as error:
            _LOGGER.error("kvtier cannot start a load: %s", error)
        self._last_index += 1
        # SGLang launches this batch next, but tells so only for a model that generates.
        self._consumer = self._last_index
        self._batches[self._last_index] = _Batch(
            [load.hit for load in loads], transfers, len(transfers) == len(lists)
        )
        return self._last_index

    def finish(self, index: int) -> bool:
        """Blocks until the batch writes no more. Returns whether all of it has arrived."""
        if (batch := self._batches.pop(index, None)) is None:
            return True
        has_landed = batch.is_whole
        for transfer in batch.transfers.values():
            try:
                transfer.synchronize()
            except kvtier.Error as error:
                _LOGGER.error("a load by kvtier has failed: %s", error)
                has_landed = False
        for hit in batch.hits:
            for part in hit.parts if has_landed and self._keeps_once else ():
                part.group.cache.note_on_device(part.keys, len(part.keys))
            hit.release()
        return has_landed

    def reset(self) -> None:
        for request in list(self._queued):
            self.cancel(request)
        for index in list(self._batches):
            self.finish(index)
        self._consumer = -1
