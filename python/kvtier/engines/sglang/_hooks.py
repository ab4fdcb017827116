"""With KVTIER_SGLANG=1, hooks HiCache's host pools so that they copy through kvtier.

SGLang runs every installed plugin, so nothing here imports it or PyTorch until that is set.
"""

import contextlib
import logging
import os
from collections.abc import Callable
from typing import Any

import kvtier
from kvtier.engines.sglang import _interface

_SWITCH = "KVTIER_SGLANG"
_POOLS = "sglang.srt.mem_cache.pool_host"
_MHA = f"{_POOLS}.mha.MHATokenToKVPoolHost"
_MLA = f"{_POOLS}.mla.MLATokenToKVPoolHost"
_CONTROLLER = "sglang.srt.managers.cache_controller.HiCacheController"
_HYBRID_CONTROLLER = (
    "sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller.HybridCacheController"
)
_TRANSFER_ENGINE = "sglang.srt.mem_cache.l2_transfer.L2TransferEngine"
# The attribute of a host pool that holds its SlotCopier, or None if it keeps SGLang's copies.
_COPIER = "_kvtier_copier"
_LOGGER = logging.getLogger("kvtier")


def register() -> None:
    """Hooks the host pools if the operator has asked for it."""
    switch = os.environ.get(_SWITCH, "")
    if switch in ("", "0"):
        return
    # SGLang logs an Exception from a plugin or a hook's target, and serves without the plugin.
    if switch != "1":
        raise SystemExit(f"kvtier: {_SWITCH} is {switch!r}; it must be 0 or 1")
    try:
        _register_hooks()
    except (AttributeError, ImportError, TypeError) as cause:
        raise SystemExit(_unrecognised(cause)) from cause
    _interface.warn_if_untested()


def _register_hooks() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    hooks: dict[str, Callable[..., object]] = {
        f"{_POOLS}.HostKVCache.destroy": _destroy,
        f"{_POOLS}.PoolEntry.__init__": _enter_pool,
        f"{_CONTROLLER}.move_indices": _move_indices,
        f"{_HYBRID_CONTROLLER}._move_pool_indices": _move_pool_indices,
        f"{_TRANSFER_ENGINE}.submit_host_to_device": _submit_load,
    }
    for pool_class in (_MHA, _MLA):
        hooks[f"{pool_class}.__init__"] = _construct
        hooks[f"{pool_class}.backup_from_device_all_layer"] = _backup
        hooks[f"{pool_class}.load_to_device_per_layer"] = _load

    for target, hook in hooks.items():
        _interface.check_hook(target, hook)
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)


def _unrecognised(cause: Exception) -> str:
    return f"{_interface.unrecognised(cause)} Unset {_SWITCH} to serve without it."


def _construct(original: Callable[..., None], pool: Any, *args: Any, **kwargs: Any) -> None:
    from kvtier.engines.sglang._copier import SlotCopier

    original(pool, *args, **kwargs)
    try:
        copier = SlotCopier(
            *_buffers(pool), pool.layout, pool.page_size, pool.layer_num - pool.target_layer_num
        )
    except kvtier.InvalidArgumentError as reason:
        _decline(pool, str(reason))
        return
    except (AttributeError, ImportError) as cause:
        raise kvtier.FailedPreconditionError(_unrecognised(cause)) from cause
    setattr(pool, _COPIER, copier)
    name = type(pool).__name__
    _LOGGER.info("kvtier moves the KV of %s (%s, %d layers)", name, pool.layout, pool.layer_num)


def _buffers(pool: Any) -> tuple[list[Any], list[Any]]:
    """The device and host buffers of a pool whose copies are plain moves of rows."""
    from sglang.srt.environ import envs

    kind = f"{type(pool).__module__}.{type(pool).__qualname__}"
    if kind not in (_MHA, _MLA):
        reason = "a subclass may hold its KV differently"
    elif pool.kv_buffer is None:
        reason = "it has no host buffer on this rank"
    elif pool.dcp_size != 1:
        reason = "its slots are sharded by decode context parallelism"
    elif _serves_hisparse():
        reason = "HiSparse is on"
    elif envs.SGLANG_ENABLE_POST_CAPTURE_KV_SIZING.get():
        reason = "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING leaves part of each KV tensor unmapped"
    elif kind == _MHA:
        return [pool.device_k_buffers, pool.device_v_buffers], [pool.k_buffer, pool.v_buffer]
    elif pool._layer_shard_enabled or any(
        mapping != {layer: layer for layer in range(pool.layer_num)}
        for mapping in (pool._buffer_index_by_layer, pool._host_layer_by_controller)
    ):
        reason = "its layers are sharded"
    else:
        return [pool.device_kv_buffers], [pool.kv_buffer]
    raise kvtier.InvalidArgumentError(reason)


def _serves_hisparse() -> bool:
    from sglang.srt.runtime_context import get_memory

    try:
        return bool(get_memory().enable_hisparse)
    except ValueError:  # a pool outside a server, where no arguments have been published
        return False


def _decline(pool: Any, reason: str) -> None:
    setattr(pool, _COPIER, None)
    _LOGGER.warning("kvtier leaves %s to SGLang's own copies: %s", type(pool).__name__, reason)


def _enter_pool(original: Callable[..., None], entry: Any, *args: Any, **kwargs: Any) -> None:
    """Names the pools of other classes, which share no constructor, as HiCache takes them on."""
    original(entry, *args, **kwargs)
    if not hasattr(entry.host_pool, _COPIER):
        _decline(entry.host_pool, "it is not a plain MHA or MLA pool")


def _move_indices(
    original: Callable[..., Any], controller: Any, host_indices: Any, device_indices: Any
) -> Any:
    """Leaves both lists where they are. DMA needs the host's on the host, and that one only."""
    if getattr(controller.mem_pool_host, _COPIER, None) and controller.io_backend == "kernel":
        return host_indices, device_indices
    return original(controller, host_indices, device_indices)


def _move_pool_indices(
    original: Callable[..., Any],
    controller: Any,
    host_pool: Any,
    host_indices: Any,
    device_indices: Any,
    *,
    write_back_jit: bool,
) -> Any:
    """The same for one pool of several, whose others may keep SGLang's kernels."""
    if getattr(host_pool, _COPIER, None) and controller.io_backend == "kernel":
        return host_indices, device_indices
    return original(
        controller, host_pool, host_indices, device_indices, write_back_jit=write_back_jit
    )


def _submit_load(
    original: Callable[..., Any],
    engine: Any,
    transfers: list[Any],
    *,
    transfer_layer_id_max: int,
    start_event: Any = None,
    on_layer_done: Any = None,
) -> Any:
    """SGLang is about to ask for every layer of these slots, one by one."""
    # A draft's layers do not share the slots of a pool that translates them.
    translated = {id(each.host_pool) for each in transfers if each.device_translate is not None}
    pools = {id(each.host_pool): each.host_pool for each in transfers}
    with contextlib.ExitStack() as stack:
        for name, pool in pools.items():
            if (copier := getattr(pool, _COPIER, None)) and name not in translated:
                stack.enter_context(copier.loading_all_layers())
        return original(
            engine,
            transfers,
            transfer_layer_id_max=transfer_layer_id_max,
            start_event=start_event,
            on_layer_done=on_layer_done,
        )


def _backup(
    original: Callable[..., None],
    pool: Any,
    device_pool: Any,
    host_indices: Any,
    device_indices: Any,
    io_backend: str,
) -> None:
    if (copier := getattr(pool, _COPIER, None)) is None:
        original(pool, device_pool, host_indices, device_indices, io_backend)
    else:
        copier.backup(host_indices, device_indices)


def _load(
    original: Callable[..., None],
    pool: Any,
    device_pool: Any,
    host_indices: Any,
    device_indices: Any,
    layer_id: int,
    io_backend: str,
    *,
    is_draft: bool = False,
) -> None:
    if (copier := getattr(pool, _COPIER, None)) is None:
        original(
            pool, device_pool, host_indices, device_indices, layer_id, io_backend, is_draft=is_draft
        )
    # Layers count from 0 in each pipeline stage, and a draft model's follow the target's. SGLang
    # asks a pool for layers that only other pools have.
    elif is_draft or 0 <= layer_id < pool.target_layer_num:
        copier.load(host_indices, device_indices, layer_id)


def _destroy(original: Callable[..., None], pool: Any) -> None:
    # SGLang is about to unregister the host buffer.
    if (copier := getattr(pool, _COPIER, None)) is not None:
        copier.close()
    original(pool)
