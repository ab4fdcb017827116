"""With KVTIER_SGLANG=1, hooks HiCache's host pools so that they copy through kvtier.

SGLang runs every installed plugin, so nothing here imports it or PyTorch until that is set.
"""

import inspect
import logging
import os
import pkgutil
from collections.abc import Callable
from importlib import metadata
from typing import Any

import kvtier

TESTED_VERSIONS = ("1.0.1",)

_SWITCH = "KVTIER_SGLANG"
_POOLS = "sglang.srt.mem_cache.pool_host"
_MHA = f"{_POOLS}.mha.MHATokenToKVPoolHost"
_MLA = f"{_POOLS}.mla.MLATokenToKVPoolHost"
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
    if (version := metadata.version("sglang")) not in TESTED_VERSIONS:
        tested = ", ".join(TESTED_VERSIONS)
        _LOGGER.warning("kvtier was tested with SGLang %s, and this is %s", tested, version)


def _register_hooks() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    hooks: dict[str, Callable[..., None]] = {
        f"{_POOLS}.HostKVCache.destroy": _destroy,
        f"{_POOLS}.PoolEntry.__init__": _enter_pool,
    }
    for pool_class in (_MHA, _MLA):
        hooks[f"{pool_class}.__init__"] = _construct
        hooks[f"{pool_class}.backup_from_device_all_layer"] = _backup
        hooks[f"{pool_class}.load_to_device_per_layer"] = _load

    for target, hook in hooks.items():
        found, expected = _parameters(pkgutil.resolve_name(target))[1:], _parameters(hook)[2:]
        if not target.endswith(".__init__") and found != expected:
            raise TypeError(f"{target} takes {found}, not {expected}")
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)


def _parameters(function: Callable[..., object]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _unrecognised(cause: Exception) -> str:
    return (
        f"kvtier does not recognise the interface of SGLang {metadata.version('sglang')}: {cause}. "
        f"It was tested with {', '.join(TESTED_VERSIONS)}. Unset {_SWITCH} to serve without it."
    )


def _construct(original: Callable[..., None], pool: Any, *args: Any, **kwargs: Any) -> None:
    from kvtier.engines.sglang._copier import SlotCopier

    original(pool, *args, **kwargs)
    try:
        copier = SlotCopier(*_buffers(pool), pool.layout, pool.page_size)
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
