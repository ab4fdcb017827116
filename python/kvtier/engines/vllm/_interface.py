"""What the adapter takes from vLLM, and the check that vLLM still offers it."""

import importlib
import inspect
import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import vllm

TESTED_VERSIONS = ("0.35.0", "0.36.0")
_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"

# For each class of vllm.v1.kv_offload.base, the members that the adapter reads.
_MEMBERS = {
    "CanonicalKVCacheRef": "tensor_idx",
    "CanonicalKVCacheTensor": "tensor",
    "CanonicalKVCaches": "tensors group_data_refs",
    "CompletedTransfer": "keys req_context success trigger",
    "DevicePointers": "ptrs group_block_counts block_indices",
    "GPULoadStoreSpec": "",
    "LookupResult": "HIT HIT_PENDING MISS RETRY",
    "LoadStoreSpec": "",
    "Medium": "CPU STORAGE",
    "OffloadPolicy": "REQUEST_LEVEL",
    "OffloadingConfig": "cache enable_kv_cache_events groups kv_cache_layout parallel "
    "replicated_layout worker_kv_bytes_per_block",
    "OffloadingCounterMetadata": "",
    "OffloadingEvent": "metadata_only removal_expected req_context req_id positions",
    "OffloadingGaugeMetadata": "labelnames",
    "OffloadingManager": "",
    "OffloadingSpec": "",
    "OffloadingWorker": "",
    "PrepareStoreOutput": "keys_to_store store_spec evicted_keys keys_to_retry",
    "ReqContext": "get_offload_key_position kv_hints load_tier_filter session_id",
    "RequestOffloadingContext": "policy",
    "ScheduleEndContext": "live_plan_req_ids",
    "StepEndContext": "transfers",
    "StepResult": "events stats",
    "TransferResult": "job_id success transfer_size transfer_time",
    "get_offload_group_idx": "",
    "make_offload_key": "",
}
# The classes, members, methods and parameters that only one of the two interfaces has.
_ONLY_BEFORE_0_36 = {
    "OffloadingEvent.req_context",
    *("complete_load", "complete_store", "get_load_source", "get_stats", "take_events"),
}
_ONLY_SINCE_0_36 = {
    *("CompletedTransfer", "ScheduleEndContext", "StepEndContext", "StepResult"),
    *("OffloadingEvent.positions", "OffloadingEvent.req_id", "ReqContext.session_id"),
    *("commit_hits", "drain", "get_extra_config_keys", "make_compute_wait", "on_step_end"),
}


def _unrecognised(difference: str) -> ImportError:
    return ImportError(
        f"kvtier does not recognise the offloading interface of vLLM {vllm.__version__}: "
        f"{difference}. It was tested with vLLM {', '.join(TESTED_VERSIONS)}."
    )


def _take(module_name: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module_name), name)
    except (ImportError, AttributeError) as cause:
        raise _unrecognised(f"{module_name}.{name} cannot be imported ({cause})") from cause


_IS_BEFORE_0_36 = not hasattr(_take("vllm.v1.kv_offload.base", "OffloadingManager"), "on_step_end")
_ABSENT = _ONLY_SINCE_0_36 if _IS_BEFORE_0_36 else _ONLY_BEFORE_0_36


def _parameters(method: Any) -> list[str]:
    return list(inspect.signature(method).parameters)


def checked(cls: Any) -> Any:
    """Refuses a subclass whose public methods are no longer those of vLLM's class."""
    parent = cls.__base__
    if missing := cls.__abstractmethods__:
        raise _unrecognised(f"{parent.__name__} has a new abstract method, {min(missing)}")
    for name in vars(cls):
        if name in _ABSENT or (name.startswith("_") and name != "__init__"):
            continue
        if name == "__init__" and parent.__init__ is object.__init__:
            continue
        if not hasattr(parent, name):
            raise _unrecognised(f"{parent.__name__} has no {name}")
        theirs = _parameters(getattr(parent, name))
        if theirs != [each for each in _parameters(getattr(cls, name)) if each not in _ABSENT]:
            raise _unrecognised(f"{parent.__name__}.{name} takes ({', '.join(theirs)})")
    return cls


def _take_base() -> Any:
    for name, members in _MEMBERS.items():
        if name in _ABSENT:
            continue
        taken = _take("vllm.v1.kv_offload.base", name)
        for member in members.split():
            if f"{name}.{member}" in _ABSENT:
                continue
            if not hasattr(taken, member) and member not in inspect.get_annotations(taken):
                raise _unrecognised(f"{name} has no {member}")
    return importlib.import_module("vllm.v1.kv_offload.base")


base = _take_base()
CacheHitSource = _take("vllm.v1.metrics.cache_hit_source", "CacheHitSource")
ConnectorStats = _take(f"{_CONNECTORS}.offloading.metrics", "OffloadingConnectorStats")
OffloadingConnector = _take(f"{_CONNECTORS}.offloading_connector", "OffloadingConnector")
TransferJob = _take(f"{_CONNECTORS}.offloading.common", "TransferJob")
build_offloading_config = _take(f"{_CONNECTORS}.offloading.config", "build_offloading_config")
outermost_connector = _take("vllm.distributed.kv_transfer", "get_kv_transfer_group")
_parse_cpu_actions = _take("vllm.v1.kv_offload.cpu.hints", "parse_cpu_actions")


class Hints(NamedTuple):
    releases: list[str]
    retains: dict[str, float]
    """The seconds for each lease."""
    invalidates: bool


def read_hints(context: Any) -> Hints:
    """A lease that is invalidated is among the releases."""
    if _IS_BEFORE_0_36:
        releases, retains = _parse_cpu_actions(context.kv_hints)
        return Hints(releases, retains, invalidates=False)
    actions = _parse_cpu_actions(context.kv_hints, context.session_id)
    invalidates = bool(actions.invalidations or actions.invalidate_request)
    return Hints(actions.releases + actions.invalidations, actions.retains, invalidates)


def obstacle_to_write_back() -> str | None:
    """Why this vLLM cannot store a block that its GPU evicts, if it cannot."""
    if _IS_BEFORE_0_36:
        return "before 0.36, vLLM may zero or copy into a block before the stores that read it"
    for module, name, members in (
        ("block_pool", "BlockPool", "get_cached_block get_new_blocks is_block_unmaterialized"),
        ("block_pool", "BlockPool", "reset_prefix_cache"),
        ("kv_cache_utils", "FreeKVCacheBlockQueue", "iter_blocks_after"),
    ):
        for member in members.split():
            if not hasattr(_take(f"vllm.v1.core.{module}", name), member):
                return f"the {name} of vLLM {vllm.__version__} has no {member}"
    return None


def block_hashes_of(context: Any) -> Sequence[bytes]:
    """The list that grows with a live request. It is no public part of a context."""
    if _IS_BEFORE_0_36:
        return getattr(getattr(context, "_request_tokens", None), "block_hashes", ())
    return getattr(getattr(context, "_key_index", None), "hashes", ())


def origin_of(keys: Iterable[bytes], context: Any) -> dict[str, Any]:
    """The fields by which vLLM finds the tokens of an event's keys."""
    if _IS_BEFORE_0_36:
        return {"req_context": context}
    return {
        "req_id": context.req_id,
        "positions": list(map(context.get_offload_key_position, keys)),
    }


if vllm.__version__.partition("+")[0] not in TESTED_VERSIONS:
    logging.getLogger("kvtier").warning(
        "kvtier was tested with vLLM %s, and this is %s",
        ", ".join(TESTED_VERSIONS),
        vllm.__version__,
    )
