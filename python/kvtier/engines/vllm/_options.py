"""What kv_connector_extra_config says."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import kvtier
from kvtier._core import _read_bytes

SIZES = ("cpu_bytes_to_use", "cpu_blocks_to_use")
SHARING = ("server", "store", "model_version", "weights_never_change")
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


def read_flag(options: Mapping[str, Any], name: str) -> bool:
    """vLLM's dotted flags may leave it as text."""
    value = options.get(name, False)
    if str(value).lower() not in ("true", "false"):
        raise kvtier.InvalidArgumentError(f"{name} is {value!r}; it must be true or false")
    return str(value).lower() == "true"


def read_text(options: Mapping[str, Any], name: str) -> str | None:
    value = options.get(name)
    if value is None or (isinstance(value, str) and value):
        return value
    raise kvtier.InvalidArgumentError(f"{name} is {value!r}; it must be text that is not empty")


def read_stores(options: Mapping[str, Any]) -> list[str]:
    """The error repeats no value, which may hold a password."""
    value = options.get("store")
    urls = [] if value is None else [value] if isinstance(value, str) else value
    if isinstance(urls, list) and all(isinstance(url, str) and url for url in urls):
        return urls
    raise kvtier.InvalidArgumentError("store must be a URL, or a list of URLs")


def _read_count(options: Mapping[str, Any], name: str) -> int:
    """JSON has 8e9 as a float, and vLLM's dotted flags may leave a number as text."""
    value = options[name]
    is_bytes = name == "cpu_bytes_to_use"
    try:
        if not isinstance(value, bool) and (is_bytes or int(value) == float(value)):
            return value if isinstance(value, int) else math.floor(float(value))
    except (OverflowError, TypeError, ValueError):
        pass
    if is_bytes and isinstance(value, str):
        return _read_bytes(name, value)
    raise kvtier.InvalidArgumentError(f"{name} is {value!r}; it must be a whole number")


def count_chunks(config: Any, block_bytes: int) -> int:
    """Of `block_bytes` on all ranks together. Each process works this out alone, and must agree."""
    options = config.extra_config
    names = [name for name in SIZES if name in options]
    if len(names) != 1:
        raise kvtier.InvalidArgumentError(
            "kv_connector_extra_config must set exactly one of cpu_bytes_to_use and "
            "cpu_blocks_to_use"
        )
    size = _read_count(options, names[0])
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
