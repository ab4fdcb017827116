"""The manager and the workers of an engine whose host pools are its workers' own."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import kvtier
from kvtier.engines._options import host_layout, read_eviction
from kvtier.engines.vllm import _options
from kvtier.engines.vllm._identity import Identity
from kvtier.engines.vllm._interface import base, checked
from kvtier.engines.vllm._manager import ChunkManager
from kvtier.engines.vllm._private_cache import PrivateCache
from kvtier.engines.vllm._reports import Metrics
from kvtier.engines.vllm._worker import Worker, make_copier


@checked
class KvtierSpec(base.OffloadingSpec):
    """vLLM makes one in its scheduler and one in each worker."""

    def __init__(self, config: Any) -> None:
        for name in _options.UNSUPPORTED:
            if config.extra_config.get(name):
                raise kvtier.InvalidArgumentError(f"{name} is set; kvtier does not support it")
        options = {**config.extra_config, **_options.read_those_of_vllm(config.extra_config)}
        super().__init__(dataclasses.replace(config, extra_config=options))
        block_bytes = _options.shard_bytes(config) * config.parallel.world_size
        self._chunks = _options.count_chunks(config, block_bytes)
        self._eviction = read_eviction(self.extra_config)

    @classmethod
    def build_metric_definitions(cls, extra_config: Mapping[str, Any]) -> dict[str, Any]:
        """The metrics that kvtier adds to vLLM's."""
        return Metrics.definitions()

    @classmethod
    def get_extra_config_keys(cls, extra_config: Mapping[str, Any]) -> frozenset[str]:
        """All, since kvtier checks them itself and can give advice."""
        return frozenset(extra_config)

    def get_manager(self) -> Any:
        """The scheduler's half, which indexes and evicts the host pages."""
        for name in _options.unknown(self.extra_config):
            logging.getLogger("kvtier").warning(
                "KvtierSpec ignores %s%s", name, _options.advice_for(name)
            )
        cache = PrivateCache(
            self._chunks,
            page_size=_options.page_size(self.config),
            eviction=self._eviction,
            events=self.config.enable_kv_cache_events,
        )
        logging.getLogger("kvtier").info(
            "kvtier keeps %d %s pages in each worker's private pool",
            self._chunks * self.blocks_per_chunk,
            "packed" if _options.packs(self.config) else "plain",
        )
        return ChunkManager(cache, self.config, Identity(), adapters={})

    def get_worker(self, kv_caches: Any) -> Any:
        """A worker's half, which allocates its host pool and copies the pages."""

        def allocate(device: kvtier.DevicePool) -> kvtier.HostPool:
            pages, parallel = self._chunks * self.blocks_per_chunk, self.config.parallel
            # Only the ranks of one pipeline stage have pools of one size.
            ranks = max(1, parallel.local_world_size // parallel.pp_size)
            return kvtier.HostPool(
                device, pages=pages, layout=host_layout(device.geometry), ranks_on_machine=ranks
            )

        copier = make_copier(self.config, kv_caches, allocate)
        return Worker(copier, lambda chunks: chunks.ids)
