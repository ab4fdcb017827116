"""What kv_connector_extra_config says."""

import difflib
from collections.abc import Mapping
from typing import Any

import kvtier
from kvtier.engines._options import SHARING, read_count, read_flag, read_packing

SIZES = ("cpu_bytes_to_use", "cpu_blocks_to_use")
CONNECTORS_OWN = (*SHARING, "backup_policy")
# What KvtierSpec or vLLM's connector acts on.
_KNOWN = (
    *SIZES,
    "access_mode",
    "block_size",
    "blocks_per_chunk",
    "eviction_policy",
    "offload_prompt_only",
    "packed_pages",
    "self_describing_kv_events",
    "spec_module_path",
    "spec_name",
    "staging_bytes",
    "sync_load_budget_bytes",
)
# Of vLLM's own CPU tier. They stop the start unless they are off.
UNSUPPORTED = ("async_init", "cache_policy_module_path", "canonical_layout", "store_threshold")


def unknown(options: Mapping[str, Any]) -> list[str]:
    """Those that KvtierSpec does not act on, unless they ask for what it does anyway."""

    def changes_nothing(name: str, value: Any) -> bool:
        is_off = name in (*UNSUPPORTED, "secondary_tiers") and not value
        return is_off or (name, value) == ("store_trigger", "on_compute")

    return [n for n, value in options.items() if n not in _KNOWN and not changes_nothing(n, value)]


def read_those_of_vllm(options: Mapping[str, Any]) -> dict[str, int]:
    """vLLM itself knows no units, and takes the text "false" for true."""
    flags = options.keys() & {"offload_prompt_only", "self_describing_kv_events"}
    sizes = options.keys() & {"sync_load_budget_bytes"}
    return {name: read_flag(options, name) for name in flags} | {
        name: read_count(options, name, is_bytes=True) for name in sizes
    }


def advice_for(name: str) -> str:
    """What to add to the message about an unknown option."""
    if name == "secondary_tiers":
        return '; give KvtierConnector a "store" for disk or Valkey'
    if name in CONNECTORS_OWN:
        return "; KvtierConnector has that option"
    near = difflib.get_close_matches(name, (*_KNOWN, *CONNECTORS_OWN), n=1, cutoff=0.8)
    return f"; did you mean {near[0]}?" if near and near[0] != name else ""


def writes_back(options: Mapping[str, Any]) -> bool:
    policy = options.get("backup_policy", "write_through")
    if policy not in ("write_through", "write_back"):
        raise kvtier.InvalidArgumentError(
            f'backup_policy is {policy!r}; it must be "write_through" or "write_back"'
        )
    return bool(policy == "write_back")


def engine_options(options: Mapping[str, Any]) -> dict[str, int]:
    """Those of a worker's TransferEngine."""
    if "staging_bytes" not in options:
        return {}
    return {"staging_bytes": read_count(options, "staging_bytes", is_bytes=True)}


def packs(config: Any) -> bool:
    return read_packing(config.extra_config, config.model.dtype)


def shard_bytes(config: Any) -> int:
    """What one rank's block may take on the host.

    The scheduler sees no tensor, so this has room for the most that packing can add.
    """
    plain: int = config.worker_kv_bytes_per_block
    return -(-plain * 102 // 1600) * 16 if packs(config) else plain


def page_size(config: Any) -> int:
    """In tokens, as the eviction policy's scale."""
    tokens: int = min(group.tokens_per_block for group in config.groups)
    return min(tokens * int(config.cache.blocks_per_chunk), 1 << 16)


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
