"""Runs inside SGLang's scheduler, as a plugin.

SGLang has no endpoint for a plugin's calls. So a key `probe.METHOD` in /set_internal_state calls a
method of `Probe`, and /server_info then has its result.
"""

from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from harness import Figures
from weights import draw_weights

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"


def register() -> None:
    loader = "sglang.srt.model_loader.loader.initialize_dummy_weights"
    HookRegistry.register(loader, draw_weights, HookType.REPLACE)
    HookRegistry.register(f"{_SCHEDULER}.set_internal_state", _call, HookType.AROUND)
    HookRegistry.register(f"{_SCHEDULER}.get_internal_state", _add_result, HookType.AFTER)


def _call(original: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    from sglang.srt.managers.io_struct import SetInternalStateReqOutput

    key = next(iter(request.server_args), "")
    if not key.startswith("probe."):
        return original(scheduler, request)
    if not hasattr(scheduler, "probe"):
        scheduler.probe = Probe(scheduler)
    scheduler.probe_result = getattr(scheduler.probe, key.removeprefix("probe."))()
    return SetInternalStateReqOutput(updated=True)


def _add_result(reply: Any, scheduler: Any, _: Any) -> None:
    reply.internal_state["probe"] = getattr(scheduler, "probe_result", None)


def _buffers(pool: Any) -> list[Any]:
    """Of a pool that holds its KV itself."""
    return list(pool.kv_buffer if hasattr(pool, "kv_lora_rank") else pool.k_buffer + pool.v_buffer)


class Probe:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._tree = scheduler, scheduler.tree_cache
        self._allocator = scheduler.token_to_kv_pool_allocator
        self._pool = self._allocator.get_kvcache()
        self._full = getattr(self._pool, "full_kv_pool", self._pool)
        self._device = torch.get_device_module(scheduler.device)
        self._loaded: list[int] = []

    def describe_engine(self) -> Figures:
        from sglang.srt.runtime_context import get_context

        flags, page = get_context().resolved_server_args_dict(), self._tree.page_size
        is_gpu, controller = self._scheduler.device == "cuda", self._tree.cache_controller
        host = controller and controller.mem_pool_host
        full_bytes = sum(each.nbytes for each in _buffers(self._full))
        return {
            **{name: metadata.version(name) for name in ("sglang", "torch")},
            "kernels": [each.version for each in metadata.distributions(name="sglang-kernel")],
            "card": torch.cuda.get_device_name() if is_gpu else self._scheduler.device,
            "free_gpu_mib": torch.cuda.mem_get_info()[0] >> 20 if is_gpu else 0,
            "ranks": flags["tp_size"] * flags["pp_size"] * flags["dp_size"],
            "attention": flags["attention_backend"],
            "pool": type(self._pool).__name__,
            "page_tokens": page,
            # SGLang adds a page for padding.
            "page_bytes": full_bytes // (self._full.size // page + 1),
            "device_pages": self._scheduler.max_total_num_tokens // page,
            "write_policy": flags["hicache_write_policy"],
            "hicache_bytes": host.size * host.size_per_token if host else 0,
            "hicache_copies": host and [controller.io_backend, host.layout],
        }

    def is_idle(self) -> bool:
        """No request runs, and no load, backup or write to storage."""
        return bool(self._scheduler.is_fully_idle())

    def forget_device_cache(self) -> bool:
        """Evicts as a lack of room would, and then overwrites. Returns whether it could."""
        from sglang.srt.mem_cache.base_prefix_cache import EvictParams

        if not self.is_idle():
            return False
        self._tree.evict(EvictParams(num_tokens=self._tree.full_evictable_size()))
        if self._tree.full_evictable_size() or self._tree.full_protected_size():
            return False
        buffers = _buffers(self._full)
        if hasattr(self._pool, "swa_kv_pool"):
            buffers += _buffers(self._pool.swa_kv_pool)
        if self._allocator.state is not None:
            state = self._allocator.state.pool.mamba_cache
            buffers += [state.temporal, *state.conv]
        self._device.synchronize()
        with torch.inference_mode():
            for buffer in buffers:
                buffer.zero_()
        self._device.synchronize()
        return True

    def watch_next_load(self) -> None:
        """Of the full layers, in an engine with the linker."""
        group = self._tree.linker.cache_linker.pools["kv"]

        def load(ids: list[int], *args: Any) -> Any:
            del group.load
            self._loaded = list(ids)
            return group.load(ids, *args)

        self._loaded, group.load = [], load

    def pages_of_watched_load(self) -> list[int]:
        return self._loaded
