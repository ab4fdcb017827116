"""A worker's side of vLLM's offloading, on any host pool."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import kvtier
from kvtier.engines.vllm import _options
from kvtier.engines.vllm._copier import BlockCopier
from kvtier.engines.vllm._interface import base, checked


@dataclass
class HostChunks(base.LoadStoreSpec):
    """A job's pages, whose ids only the processes of that attachment may use."""

    ids: list[int]
    attachment: str


def make_copier(
    config: Any, kv_caches: Any, host_pool: Callable[[kvtier.DevicePool], kvtier.HostPool]
) -> BlockCopier:
    tensors = [entry.tensor for entry in kv_caches.tensors]
    _check_all_layers_are_listed(config, tensors)
    return BlockCopier(
        tensors,
        [[ref.tensor_idx for ref in refs] for refs in kv_caches.group_data_refs],
        host_pool,
        blocks_per_chunk=config.cache.blocks_per_chunk,
        urgent_loads=int(config.extra_config.get("sync_load_budget_bytes", 0)) > 0,
        null_block=0,
        packs=_options.packs(config),
        **_options.engine_options(config.extra_config),
    )


@checked
class Worker(base.OffloadingWorker):
    """vLLM stops if a job is refused, so a job that cannot start is accepted and then fails."""

    def __init__(self, copier: BlockCopier, chunks_of: Callable[[Any], list[int]]) -> None:
        self._copier = copier
        self._chunks_of = chunks_of

    def submit_store(self, job_id: int, device_ptrs: Any, dst_spec: Any) -> bool:
        self._copier.store(job_id, device_ptrs, self._chunks_of(dst_spec))
        return True

    def submit_load(
        self, job_id: int, src_spec: Any, device_ptrs: Any, expedited: bool = False
    ) -> bool:
        self._copier.load(job_id, self._chunks_of(src_spec), device_ptrs, urgent=expedited)
        return True

    def get_finished(self) -> list[Any]:
        return [
            base.TransferResult(
                job_id=job, success=success, transfer_size=size, transfer_time=seconds
            )
            for job, success, size, seconds in self._copier.take_ended()
        ]

    def wait(self, job_ids: set[int]) -> None:
        self._copier.wait(job_ids)

    def make_compute_wait(self, job_ids: set[int]) -> None:
        self._copier.order_stream_behind(job_ids)

    def shutdown(self) -> None:
        self._copier.close()


def _check_all_layers_are_listed(config: Any, tensors: list[Any]) -> None:
    """vLLM takes a layer with padding between its blocks for all layers packed into each block."""
    if (
        (config.kv_cache_layout or "").startswith("L")
        and any(len(group.layer_names) > 1 for group in config.groups)
        and len(tensors) == 1
        and tensors[0].shape[1] < config.worker_kv_bytes_per_block
    ):
        raise kvtier.FailedPreconditionError(
            f"in the layout {config.kv_cache_layout}, vLLM would offload only one of this model's "
            "layers; set VLLM_KV_CACHE_LAYOUT=BLHNC"
        )
