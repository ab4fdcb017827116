"""Runs a vLLM worker's offloading jobs. It imports no vLLM, so it can be tested without it."""

import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import kvtier
from kvtier.engines._options import geometry_of_bytes

_LOGGER = logging.getLogger("kvtier")


class BlockPointers(Protocol):
    """A job's device blocks, as vLLM lists them."""

    ptrs: Any
    """A NumPy array of addresses, by cache group, then by the group's tensor, then by block."""
    group_block_counts: Sequence[int]
    block_indices: Sequence[int]
    """The place in its request of each group's first block."""


class Outcome(NamedTuple):
    job: int
    success: bool
    bytes: int
    seconds: float


@dataclass
class _Job:
    id: int
    bytes: int
    transfer: kvtier.Transfer | None
    """None if it could not be started."""


class _Lane:
    """The jobs of one direction of one engine, which end in the order that they began."""

    def __init__(self, engine: kvtier.TransferEngine, *, loads: bool) -> None:
        self.engine = engine
        self.jobs: deque[_Job] = deque()
        self._loads = loads
        self._reported_seconds = 0.0

    def start(self, job: int, blocks: list[int], pages: list[int], block_bytes: int) -> None:
        transfer = None
        try:
            if self._loads:
                transfer = self.engine.load(pages, blocks)
            else:
                transfer = self.engine.backup(blocks, pages)
        except kvtier.Error as error:
            self._log_failure(job, error)
        self.jobs.append(_Job(job, len(blocks) * block_bytes, transfer))

    def refuse(self, job: int, cause: str) -> None:
        self._log_failure(job, cause)
        self.jobs.append(_Job(job, 0, None))

    def take_ended(self) -> Iterator[Outcome]:
        while self.jobs:
            job = self.jobs[0]
            success = job.transfer is not None
            try:
                if job.transfer is not None and not job.transfer.done():
                    return
            except kvtier.Error as error:
                self._log_failure(job.id, error)
                success = False
            self.jobs.popleft()
            seconds = self._take_seconds() if success else 0.0
            yield Outcome(job.id, success, job.bytes if success else 0, seconds)

    def _take_seconds(self) -> float:
        """The device's time that no job has reported yet. vLLM only adds these up."""
        stats = self.engine.stats()
        before = self._reported_seconds
        self._reported_seconds = (stats.load if self._loads else stats.backup).busy_seconds
        return self._reported_seconds - before

    def _log_failure(self, job: int, error: kvtier.Error | str) -> None:
        _LOGGER.error("vLLM's %s job %d failed: %s", "load" if self._loads else "store", job, error)


class BlockCopier:
    """Copies blocks between vLLM's KV tensors and a host pool of chunks.

    `tensors` are bytes [blocks, bytes of a block], with any stride between blocks. `groups` lists
    the tensors of each cache group. A block belongs to one group at a time, so a host page holds a
    block of every tensor, whichever group wrote it. A chunk is `blocks_per_chunk` adjacent pages.

    A job runs behind what PyTorch's current stream holds, and that stream does not wait for it.
    Every job, even one that fails to start, has exactly one outcome, after its last access.

    vLLM stores `null_block` in place of a chunk's blocks that lie before its request's window, and
    may ask for them in a hit that ends elsewhere. Such a load fails.
    """

    def __init__(
        self,
        tensors: Sequence[Any],
        groups: Sequence[Sequence[int]],
        host_pool: Callable[[kvtier.DevicePool], kvtier.HostPool],
        *,
        blocks_per_chunk: int = 1,
        urgent_loads: bool = False,
        null_block: int | None = None,
        packs: bool = False,
        **engine_options: Any,
    ) -> None:
        # One layer, since vLLM waits only for whole jobs.
        planes = [kvtier.PlaneSpec(layer=0, page_bytes=t.shape[1], role="key") for t in tensors]
        geometry = geometry_of_bytes(planes, packs=packs)
        self._block_bytes = geometry.page_bytes
        self._blocks_per_chunk = blocks_per_chunk
        self._null_block = null_block
        self._null_pages: set[int] = set()
        self._groups = [[(tensors[i].data_ptr(), tensors[i].stride(0)) for i in g] for g in groups]

        # The engines keep both pools.
        with (
            kvtier.DevicePool.borrow(geometry, tensors) as device,
            host_pool(device) as host,
        ):
            engine = kvtier.TransferEngine(device, host, **engine_options)
            self._stores = _Lane(engine, loads=False)
            self._loads = self._urgent_loads = _Lane(engine, loads=True)
            self._lanes = [self._stores, self._loads]
            if urgent_loads:
                self._urgent_loads = _Lane(kvtier.TransferEngine(device, host), loads=True)
                self._lanes.append(self._urgent_loads)

    def store(self, job: int, blocks: BlockPointers, chunks: Sequence[int]) -> None:
        numbers, pages = self._pair(blocks, chunks)
        self._null_pages.difference_update(pages)
        if self._null_block in numbers:
            pairs = zip(numbers, pages, strict=True)
            self._null_pages.update(page for number, page in pairs if number == self._null_block)
        self._stores.start(job, numbers, pages, self._block_bytes)

    def load(
        self, job: int, chunks: Sequence[int], blocks: BlockPointers, *, urgent: bool = False
    ) -> None:
        """With `urgent_loads`, an urgent load does not queue behind the others."""
        lane = self._urgent_loads if urgent else self._loads
        numbers, pages = self._pair(blocks, chunks)
        if self._null_pages.isdisjoint(pages):
            lane.start(job, numbers, pages, self._block_bytes)
        else:
            lane.refuse(job, "its window needs a block that vLLM did not store with its chunk")

    def take_ended(self) -> list[Outcome]:
        return [outcome for lane in self._lanes for outcome in lane.take_ended()]

    def wait(self, jobs: Collection[int]) -> None:
        """Blocks until those jobs have ended. `take_ended` still reports them."""
        for transfer in self._transfers_of(jobs):
            with contextlib.suppress(kvtier.Error):
                transfer.synchronize()

    def order_stream_behind(self, jobs: Collection[int]) -> None:
        """As `wait`, but on a GPU only PyTorch's current stream waits."""
        try:
            for transfer in self._transfers_of(jobs):
                transfer.wait()
        except kvtier.Error:
            self.wait(jobs)

    def close(self) -> None:
        """Waits for all jobs, frees the host pool and lets go of the tensors."""
        for lane in self._lanes:
            lane.jobs.clear()
            lane.engine.close()

    def _transfers_of(self, jobs: Collection[int]) -> list[kvtier.Transfer]:
        return [
            job.transfer
            for lane in self._lanes
            for job in lane.jobs
            if job.id in jobs and job.transfer is not None
        ]

    def _pair(self, pointers: BlockPointers, chunks: Sequence[int]) -> tuple[list[int], list[int]]:
        """The job's device blocks, and the host page of each."""
        size = self._blocks_per_chunk
        blocks: list[int] = []
        pages: list[int] = []
        next_pointer = next_chunk = 0
        for tensors, count, first in zip(
            self._groups, pointers.group_block_counts, pointers.block_indices, strict=True
        ):
            if count == 0:
                continue
            # A group may begin and end inside a chunk.
            skip = first % size
            chunk_count = math.ceil((skip + count) / size)
            own_chunks = chunks[next_chunk:][:chunk_count]
            next_chunk += chunk_count
            if not tensors:  # the group's layers are on other pipeline stages
                continue
            base, stride = tensors[0]
            numbers, rests = divmod(pointers.ptrs[next_pointer:][:count] - base, stride)
            if rests.any():
                raise RuntimeError("vLLM gave kvtier an address that is not the start of a block")
            next_pointer += count * len(tensors)
            blocks += numbers.tolist()
            pages += [chunk * size + i for chunk in own_chunks for i in range(size)][skip:][:count]
        if next_pointer != len(pointers.ptrs) or next_chunk != len(chunks):
            raise RuntimeError(
                f"vLLM gave kvtier a job of {len(pointers.ptrs)} addresses and {len(chunks)} "
                f"chunks; its groups need {next_pointer} and {next_chunk}"
            )
        return blocks, pages
