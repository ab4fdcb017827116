"""vLLM's OffloadingConnector on kvtier. It sees the whole model, and so can share pages."""

import copy
from typing import Any

import kvtier
from kvtier.engines._options import read_flag, read_sharing
from kvtier.engines.vllm import _options, _shared_spec
from kvtier.engines.vllm._interface import (
    OffloadingConnector,
    build_offloading_config,
    checked,
    obstacle_to_write_back,
    outermost_connector,
)
from kvtier.engines.vllm._request import groups_of
from kvtier.engines.vllm._write_back import WriteBack

_PRIVATE = {"spec_name": "KvtierSpec", "spec_module_path": "kvtier.engines.vllm"}
_SHARED = {"spec_name": "SharedSpec", "spec_module_path": _shared_spec.__name__}
# vLLM's blocks are scattered, so they go through the ring, whose kernels cannot start while a GEMM
# fills the card. In an 8B model's step of 8,192 tokens one takes 2.7 ms, which each half of this
# ring outlasts. It must also fit within the 512 MiB that vLLM leaves on a card that it fills.
_DEFAULTS = {"staging_bytes": 320 << 20}


@checked
class KvtierConnector(OffloadingConnector):
    """Its pages are in a server if it has one, a store or write-back, or all ranks' are equal."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        options = _DEFAULTS | vllm_config.kv_transfer_config.kv_connector_extra_config
        # vLLM's scheduler reads this once it has its connector. Its own default is to fail, which
        # cannot be told from an operator's choice.
        vllm_config.kv_transfer_config.kv_load_failure_policy = _take_failure_policy(options)
        _check_names(options)
        options |= _options.read_those_of_vllm(options)
        self._adapters: dict[str, Any] = {}
        if _uses_a_server(_with_options(vllm_config, options), kv_cache_config):
            engine = _shared_spec.Engine(vllm_config, kv_cache_config, self._adapters)
            options = options | _SHARED | {_shared_spec.ENGINE: engine}
        else:
            names = options.keys() - _options.CONNECTORS_OWN
            options = {name: options[name] for name in names} | _PRIVATE
        super().__init__(_with_options(vllm_config, options), role, kv_cache_config)
        self._writes_back = _options.writes_back(options)
        scheduler = self.connector_scheduler
        self._write_back: WriteBack | None = scheduler and scheduler.manager.write_back

    def register_kv_caches(self, kv_caches: Any) -> None:
        """Only now can a worker see the connectors that a MultiConnector has put beside this."""
        if self._writes_back and outermost_connector().has_unordered_loads:
            raise kvtier.InvalidArgumentError(
                'backup_policy cannot be "write_back": another connector loads into blocks without '
                "waiting for the GPU's stream, and so could overwrite one before it is stored"
            )
        super().register_kv_caches(kv_caches)

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        """Write-back watches the pool for evictions."""
        super().bind_gpu_block_pool(gpu_block_pool)
        if self._write_back:
            self._write_back.watch(gpu_block_pool)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        """Write-back adds its stores to the step."""
        step = super().build_connector_meta(scheduler_output)
        if self._write_back:
            self._write_back.add_jobs(step)
        return step

    def update_connector_output(self, connector_output: Any) -> None:
        """Write-back publishes what the workers have stored."""
        if self._write_back and connector_output.kv_connector_worker_meta:
            self._write_back.end_jobs(connector_output.kv_connector_worker_meta)
        super().update_connector_output(connector_output)

    def has_pending_push_work(self) -> bool:
        """Write-back's stores keep the engine stepping too."""
        is_writing = self._write_back is not None and self._write_back.has_jobs()
        return is_writing or super().has_pending_push_work()

    def on_new_request(self, request: Any) -> None:
        """vLLM tells a manager nothing of a request's adapter."""
        self._adapters[request.request_id] = request.lora_request
        try:
            super().on_new_request(request)
        finally:
            self._adapters.clear()

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Any:
        """vLLM's offloading metrics, and kvtier's own."""
        metrics = super().build_prom_metrics(
            _with_options(vllm_config, _PRIVATE), metric_types, labelnames, per_engine_labelvalues
        )
        # vLLM exports its older transfer metrics for every tier, and fills them only for its own.
        metrics._observe_deprecated_metrics = True
        return metrics


def _take_failure_policy(options: dict[str, Any]) -> Any:
    policy = options.pop("kv_load_failure_policy", "recompute")
    if policy not in ("recompute", "fail"):
        raise kvtier.InvalidArgumentError(
            f'kv_load_failure_policy is {policy!r}; it must be "recompute" or "fail"'
        )
    return policy


def _check_names(options: dict[str, Any]) -> None:
    unknown = [name for name in _options.unknown(options) if name not in _options.CONNECTORS_OWN]
    if refused := unknown + [name for name in _PRIVATE if name in options]:
        advice = _options.advice_for(refused[0])
        raise kvtier.InvalidArgumentError(
            f"{refused[0]} is set; KvtierConnector has no such option{advice}"
        )


def _uses_a_server(config: Any, kv_cache_config: Any) -> bool:
    offloading = build_offloading_config(config, kv_cache_config)
    options = offloading.extra_config
    obstacle = _obstacle(config, offloading)
    shares = read_sharing(options)
    if shares and obstacle:
        raise kvtier.InvalidArgumentError(f"this engine can use no server or store: {obstacle}")
    read_flag(options, "weights_never_change")
    if _options.writes_back(options):
        if obstacle := obstacle or _obstacle_to_write_back(config, offloading, kv_cache_config):
            raise kvtier.InvalidArgumentError(f'backup_policy cannot be "write_back": {obstacle}')
        return True
    return shares or bool(offloading.replicated_layout and not obstacle)


def _obstacle(config: Any, offloading: Any) -> str | None:
    """Why the engine cannot have its pages in a server, if it cannot."""
    parallel = config.parallel_config
    executor = parallel.distributed_executor_backend
    if offloading.parallel.pp_size > 1:
        return "the blocks of pipeline stages can differ in size"
    if parallel.nnodes_within_dp > 1 or executor == "ray":
        return "its workers may be on several machines"
    if executor == "external_launcher":
        return "each of its ranks has a scheduler of its own"
    if offloading.cache.blocks_per_chunk > 1:
        return "block_size or blocks_per_chunk makes a chunk of several blocks"
    if int(offloading.extra_config.get("sync_load_budget_bytes", 0)) > 0:
        return "with sync_load_budget_bytes, vLLM would stop when the server does"
    return None


def _obstacle_to_write_back(config: Any, offloading: Any, kv_cache_config: Any) -> str | None:
    windows = [group.window for group in groups_of(offloading).values()]
    if windows != [0] or len(kv_cache_config.kv_cache_groups) > 1:
        return "the model has other layers than those of one group of full attention"
    if not config.cache_config.enable_prefix_caching:
        return "without prefix caching the GPU keeps no block"
    if offloading.enable_kv_cache_events:
        return "vLLM's KV events need the request of each block that is stored"
    return obstacle_to_write_back()


def _with_options(config: Any, options: dict[str, Any]) -> Any:
    config = copy.copy(config)
    config.kv_transfer_config = copy.copy(config.kv_transfer_config)
    config.kv_transfer_config.kv_connector_extra_config = options
    return config
