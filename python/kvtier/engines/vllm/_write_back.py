"""Stores a block when the GPU evicts it, so that the GPU and the host keep each once.

vLLM's offloading has no trigger for that. So this watches the GPU's block pool, and adds jobs of
its own to a step, which the workers order before the step's writes as they do a preemption's.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import count, islice, takewhile
from typing import Any, NamedTuple

import kvtier
from kvtier.engines.vllm._interface import TransferJob, base
from kvtier.engines.vllm._request import RequestKeys
from kvtier.engines.vllm._worker import HostChunks

# At most this part of the GPU is stored ahead of need, and so kept twice.
_BLOCKS_PER_BLOCK_AHEAD = 8


class _Chunk(NamedTuple):
    key: bytes
    """vLLM's, which is also the hash of its block in the GPU's pool."""
    page_key: bytes
    parent: Any
    """The chunk before it, or None."""


@dataclass
class _Job:
    page_keys: list[bytes]
    blocks: list[int]
    workers_left: int
    is_spoilt: bool = False


class WriteBack:
    """For one group of full attention, with one block in a chunk.

    It stores the next `step_blocks` victims ahead of need, so that few steps wait for a copy.
    """

    def __init__(self, cache: kvtier.HostCache, *, workers: int, step_blocks: int) -> None:
        self._cache = cache
        self._workers = workers
        self._step_blocks = step_blocks
        self._pool: Any = None
        self._has_allocated = False
        # What vLLM has offered, until the GPU evicts it or is about to.
        self._chunks: dict[bytes, _Chunk] = {}
        # What this step has evicted, and from which block, last chunks first.
        self._victims: dict[bytes, tuple[_Chunk, int]] = {}
        # vLLM's scheduler counts up from 0, and passes over the end of any job below.
        self._job_ids = count(-1, -1)
        self._jobs: dict[int, _Job] = {}
        self._job_of_block: dict[int, int] = {}
        self._being_stored: set[bytes] = set()
        self._due: set[int] = set()

    def watch(self, pool: Any) -> None:
        """Every block that is to be overwritten comes from `get_new_blocks`."""
        self._pool, allocate, reset = pool, pool.get_new_blocks, pool.reset_prefix_cache

        def get_new_blocks(num_blocks: int) -> Any:
            # The pool forgets a block's hash as it hands the block out.
            first = islice(pool.free_block_queue.iter_blocks_after(None), num_blocks)
            keys = {b.block_id: b.block_hash for b in first if self._is_source(b)}
            blocks = allocate(num_blocks)
            self._has_allocated |= num_blocks > 0
            for block in blocks:
                self._on_reuse(block.block_id, keys.get(block.block_id))
            return blocks

        def reset_prefix_cache() -> Any:
            # No connector hears of it, and the same hashes may come back with another adapter's KV.
            if has_reset := reset():
                self._chunks.clear()
            return has_reset

        pool.get_new_blocks, pool.reset_prefix_cache = get_new_blocks, reset_prefix_cache

    def note_offer(self, keys: Collection[bytes], request: RequestKeys, context: Any) -> None:
        """vLLM offers each of a request's chunks in turn, those that were hits too."""
        request.note_use(keys, context)
        arrived = []
        for key, page_key in zip(keys, request.page_keys(keys), strict=True):
            known = self._chunks.get(key)
            parent = self._chunks.get(request.key_before(key, context) or b"")
            if known is None or known.page_key != page_key or known.parent is not parent:
                self._chunks[key] = _Chunk(key, page_key, parent)
                arrived.append(page_key)
        if arrived:
            self._cache.note_on_device(arrived, len(arrived))

    def is_evicting(self, key: bytes, page_key: bytes) -> bool:
        """Whether the chunk is on its way to the host."""
        return key in self._victims or page_key in self._being_stored

    def has_jobs(self) -> bool:
        return bool(self._jobs)

    def add_jobs(self, step: Any) -> None:
        """To the connector's metadata, once the step has all its blocks."""
        seen: set[bytes] = set()
        for chunk in [*(chunk for chunk, _ in self._victims.values()), *self._take_next_victims()]:
            if chunk.key not in seen:
                path = _path_to(chunk)
                seen.update(each.key for each in path)
                self._store(path, step)
        step.jobs_to_flush = (step.jobs_to_flush or set()) | self._due
        self._victims, self._due = {}, set()
        # vLLM also drops the hashes of blocks that a fault has touched, and tells no connector.
        if len(self._chunks) > 2 * self._pool.num_gpu_blocks:
            self._chunks = {key: own for key, own in self._chunks.items() if self._block_of(key)}

    def end_jobs(self, report: Any) -> None:
        """From the workers' metadata."""
        for number in report.completed_jobs.keys() & self._jobs.keys():
            job = self._jobs[number]
            job.workers_left -= report.completed_jobs[number]
            job.is_spoilt |= number in report.failed_jobs
            if job.workers_left > 0:
                continue
            del self._jobs[number]
            self._due.discard(number)
            self._being_stored.difference_update(job.page_keys)
            for block in job.blocks:
                if self._job_of_block.get(block) == number:
                    del self._job_of_block[block]
            (self._cache.abandon if job.is_spoilt else self._cache.publish)(job.page_keys)

    def reset(self) -> None:
        """A job that has yet to run may read other KV than its keys name."""
        self._chunks.clear()
        self._victims.clear()
        for job in self._jobs.values():
            job.is_spoilt = True

    def _on_reuse(self, block: int, key: bytes | None) -> None:
        if (job := self._job_of_block.pop(block, None)) is not None:
            self._due.add(job)
        if key is not None and (chunk := self._chunks.pop(key, None)):
            self._victims[key] = chunk, block

    def _take_next_victims(self) -> list[_Chunk]:
        if not self._has_allocated:
            return []
        self._has_allocated = False
        ahead = min(self._step_blocks, self._pool.num_gpu_blocks // _BLOCKS_PER_BLOCK_AHEAD)
        first = islice(self._pool.free_block_queue.iter_blocks_after(None), ahead)
        return [chunk for block in first if (chunk := self._chunks.pop(block.block_hash, None))]

    def _store(self, path: list[_Chunk], step: Any) -> None:
        """The ancestors go too, which chains the pages. The step waits only for the victims."""
        page_keys = [chunk.page_key for chunk in path]
        fresh = self._cache.reserve(page_keys)
        kept = sum(1 for _ in takewhile(lambda chunk: chunk.key in self._chunks, path))
        self._cache.note_on_device(page_keys, kept)
        victims, ancestors, lost = [], [], []
        for place, page_key, page in zip(fresh.positions, fresh.keys, fresh.pages, strict=True):
            if victim := self._victims.get(path[place].key):
                victims.append((page_key, victim[1], page))
            elif block := self._block_of(path[place].key):
                ancestors.append((page_key, block, page))
            else:
                lost.append(page_key)
        self._cache.abandon(lost)
        if victims:
            self._due.add(self._add_job(victims, step))
        if ancestors:
            self._add_job(ancestors, step)

    def _add_job(self, copies: list[tuple[bytes, int, int]], step: Any) -> int:
        page_keys, blocks, pages = map(list, zip(*copies, strict=True))
        number = next(self._job_ids)
        self._jobs[number] = _Job(page_keys, blocks, self._workers)
        self._being_stored.update(page_keys)
        # An earlier job can have read one of these blocks only for a page that has been lost.
        self._due.update(self._job_of_block[b] for b in blocks if b in self._job_of_block)
        self._job_of_block.update(dict.fromkeys(blocks, number))
        step.store_jobs[number] = TransferJob(
            req_id="",
            src_spec=base.GPULoadStoreSpec(blocks, group_sizes=[len(blocks)], block_indices=[0]),
            dst_spec=HostChunks(pages, self._cache.attachment),
        )
        return number

    def _is_source(self, block: Any) -> bool:
        """Of the blocks with one hash vLLM reads the first. A preemption can leave others empty."""
        key = block.block_hash
        return key in self._chunks and self._block_of(key) == block.block_id

    def _block_of(self, key: bytes) -> int | None:
        """The block that has the chunk's KV on the GPU. It is never 0, vLLM's null block."""
        found = self._pool.get_cached_block(base.get_offload_block_hash(key), [0])
        if not found or self._pool.is_block_unmaterialized(found[0]):
            return None
        return int(found[0].block_id)


def _path_to(chunk: _Chunk | None) -> list[_Chunk]:
    path = []
    while chunk is not None:
        path.append(chunk)
        chunk = chunk.parent
    return path[::-1]
