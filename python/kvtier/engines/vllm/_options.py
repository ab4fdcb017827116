"""What kv_connector_extra_config says."""

from collections.abc import Mapping
from typing import Any, Literal

import kvtier
from kvtier.engines._options import read_count

SIZES = ("cpu_bytes_to_use", "cpu_blocks_to_use")
# What KvtierSpec or vLLM's connector acts on.
_KNOWN = (
    *SIZES,
    "access_mode",
    "block_size",
    "blocks_per_chunk",
    "eviction_policy",
    "offload_prompt_only",
    "self_describing_kv_events",
    "spec_module_path",
    "spec_name",
    "sync_load_budget_bytes",
)


def unknown(options: Mapping[str, Any]) -> list[str]:
    """Those that are set, and that KvtierSpec does not act on."""
    return [name for name, value in options.items() if value and name not in _KNOWN]


def count_chunks(config: Any, block_bytes: int) -> int:
    """Of `block_bytes` on all ranks together. Each process works this out alone, and must agree."""
    options = config.extra_config
    names = [name for name in SIZES if name in options]
    if len(names) != 1:
        raise kvtier.InvalidArgumentError(
            "kv_connector_extra_config must set exactly one of cpu_bytes_to_use and "
            "cpu_blocks_to_use"
        )
    size = read_count(options, names[0], is_bytes=names[0] == "cpu_bytes_to_use")
    chunk_size: int = config.cache.blocks_per_chunk
    if names[0] == "cpu_bytes_to_use":
        if config.parallel.pp_size > 1:
            raise kvtier.InvalidArgumentError(
                "cpu_bytes_to_use is set, but the blocks of pipeline stages can differ in size; "
                "set cpu_blocks_to_use instead"
            )
        chunk_size *= block_bytes
    if size < chunk_size:
        raise kvtier.InvalidArgumentError(
            f"{names[0]} is {size}; it must be at least {chunk_size}, for one chunk"
        )
    return size // chunk_size


def choose_eviction(config: Any) -> Literal["learned", "lru"]:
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
