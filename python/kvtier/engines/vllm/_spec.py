"""The class that vLLM loads: it reads the options, and makes the manager and the workers."""

from collections.abc import Mapping
from typing import Any, Literal

import kvtier
from kvtier._core import _read_bytes
from kvtier.engines.vllm._copier import BlockCopier
from kvtier.engines.vllm._interface import base, checked
from kvtier.engines.vllm._manager import CHUNKS_METRIC, EVICTIONS_METRIC, ChunkManager

# Options of vLLM's own CPU tier that would otherwise be ignored in silence.
_UNSUPPORTED = ("async_init", "cache_policy_module_path", "canonical_layout", "store_threshold")


@checked
class KvtierSpec(base.OffloadingSpec):
    """vLLM makes one in its scheduler and one in each worker."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        for name in _UNSUPPORTED:
            if self.extra_config.get(name):
                raise kvtier.InvalidArgumentError(f"{name} is set; kvtier does not support it")
        self._chunks = _count_chunks(config, self.blocks_per_chunk)
        self._eviction = _choose_eviction(config)

    @classmethod
    def build_metric_definitions(cls, extra_config: Mapping[str, Any]) -> dict[str, Any]:
        return {
            CHUNKS_METRIC: base.OffloadingGaugeMetadata(
                "Host chunks that are free, cached, or held for a transfer.", labelnames=("state",)
            ),
            EVICTIONS_METRIC: base.OffloadingCounterMetadata("Host chunks evicted to make room."),
        }

    def get_manager(self) -> Any:
        return ChunkManager(
            self._chunks,
            self.config.groups,
            blocks_per_chunk=self.blocks_per_chunk,
            eviction=self._eviction,
            events=self.kv_events_config.enable_kv_cache_events,
        )

    def get_worker(self, kv_caches: Any) -> Any:
        tensors = [entry.tensor for entry in kv_caches.tensors]
        _check_all_layers_are_listed(self.config, tensors)
        copier = BlockCopier(
            tensors,
            [[ref.tensor_idx for ref in refs] for refs in kv_caches.group_data_refs],
            chunks=self._chunks,
            blocks_per_chunk=self.blocks_per_chunk,
            ranks_on_machine=self.config.parallel.local_world_size,
            urgent_loads=int(self.extra_config.get("sync_load_budget_bytes", 0)) > 0,
        )
        return _Worker(copier)


@checked
class _Worker(base.OffloadingWorker):
    """vLLM stops if a job is refused, so a job that cannot start is accepted and then fails."""

    def __init__(self, copier: BlockCopier) -> None:
        self._copier = copier

    def submit_store(self, job_id: int, device_ptrs: Any, dst_spec: Any) -> bool:
        self._copier.store(job_id, device_ptrs, dst_spec.block_ids.tolist())
        return True

    def submit_load(
        self, job_id: int, src_spec: Any, device_ptrs: Any, expedited: bool = False
    ) -> bool:
        self._copier.load(job_id, src_spec.block_ids.tolist(), device_ptrs, urgent=expedited)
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


def _read_count(options: Mapping[str, Any], name: str) -> int:
    """JSON has 8e9 as a float, and vLLM's dotted flags may leave a number as text."""
    value = options[name]
    try:
        if not isinstance(value, bool) and int(value) == float(value):
            return int(value)
    except (OverflowError, TypeError, ValueError):
        pass
    if name == "cpu_bytes_to_use" and isinstance(value, str):
        return _read_bytes(name, value)
    raise kvtier.InvalidArgumentError(f"{name} is {value!r}; it must be a whole number")


def _count_chunks(config: Any, blocks_per_chunk: int) -> int:
    """The scheduler and each worker work this out alone, and must agree."""
    options = config.extra_config
    names = [name for name in ("cpu_bytes_to_use", "cpu_blocks_to_use") if name in options]
    if len(names) != 1:
        raise kvtier.InvalidArgumentError(
            "kv_connector_extra_config must set exactly one of cpu_bytes_to_use and "
            "cpu_blocks_to_use"
        )
    size = _read_count(options, names[0])
    chunk_size = blocks_per_chunk
    if names[0] == "cpu_bytes_to_use":
        if config.parallel.pp_size > 1:
            raise kvtier.InvalidArgumentError(
                "cpu_bytes_to_use is set, but the blocks of pipeline stages can differ in size; "
                "set cpu_blocks_to_use instead"
            )
        chunk_size *= config.worker_kv_bytes_per_block * config.parallel.world_size
    if size < chunk_size:
        raise kvtier.InvalidArgumentError(
            f"{names[0]} is {size}; it must be at least {chunk_size}, for one chunk"
        )
    return size // chunk_size


def _choose_eviction(config: Any) -> Literal["learned", "lru"]:
    # The learnt policy knows a conversation by its first chunks, which a window leaves behind.
    whole = all(group.sliding_window_size_in_chunks is None for group in config.groups)
    match config.extra_config.get("eviction_policy", "learned" if whole else "lru"):
        case "learned":
            return "learned"
        case "lru":
            return "lru"
        case other:
            raise kvtier.InvalidArgumentError(
                f'eviction_policy is {other!r}; it must be "learned" or "lru"'
            )
