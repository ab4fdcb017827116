"""What the adapter takes from vLLM, and the check that vLLM still offers it."""

import importlib
import inspect
import logging
from typing import Any

import vllm

TESTED_VERSIONS = ("0.35.0",)
_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"

# For each class of vllm.v1.kv_offload.base, the members that the adapter reads.
_MEMBERS = {
    "CanonicalKVCacheRef": "tensor_idx",
    "CanonicalKVCacheTensor": "tensor",
    "CanonicalKVCaches": "tensors group_data_refs",
    "DevicePointers": "ptrs group_block_counts block_indices",
    "LookupResult": "HIT HIT_PENDING MISS RETRY",
    "LoadStoreSpec": "",
    "Medium": "CPU STORAGE",
    "OffloadPolicy": "REQUEST_LEVEL",
    "OffloadingConfig": "cache enable_kv_cache_events groups kv_cache_layout parallel "
    "replicated_layout worker_kv_bytes_per_block",
    "OffloadingCounterMetadata": "",
    "OffloadingEvent": "metadata_only removal_expected req_context",
    "OffloadingGaugeMetadata": "labelnames",
    "OffloadingManager": "",
    "OffloadingSpec": "",
    "OffloadingWorker": "",
    "PrepareStoreOutput": "keys_to_store store_spec evicted_keys keys_to_retry",
    "ReqContext": "get_state set_state get_offload_key_position kv_hints load_tier_filter",
    "RequestOffloadingContext": "policy",
    "TransferResult": "job_id success transfer_size transfer_time",
    "get_offload_group_idx": "",
    "make_offload_key": "",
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


def _parameters(method: Any) -> list[str]:
    return list(inspect.signature(method).parameters)


def checked(cls: Any) -> Any:
    """Refuses a subclass whose public methods are no longer those of vLLM's class."""
    parent = cls.__base__
    if missing := cls.__abstractmethods__:
        raise _unrecognised(f"{parent.__name__} has a new abstract method, {min(missing)}")
    for name in vars(cls):
        if name.startswith("_") and name != "__init__":
            continue
        if name == "__init__" and parent.__init__ is object.__init__:
            continue
        if not hasattr(parent, name):
            raise _unrecognised(f"{parent.__name__} has no {name}")
        theirs = _parameters(getattr(parent, name))
        if theirs != _parameters(getattr(cls, name)):
            raise _unrecognised(f"{parent.__name__}.{name} takes ({', '.join(theirs)})")
    return cls


def _take_base() -> Any:
    for name, members in _MEMBERS.items():
        taken = _take("vllm.v1.kv_offload.base", name)
        for member in members.split():
            if not hasattr(taken, member) and member not in inspect.get_annotations(taken):
                raise _unrecognised(f"{name} has no {member}")
    return importlib.import_module("vllm.v1.kv_offload.base")


base = _take_base()
CacheHitSource = _take("vllm.v1.metrics.cache_hit_source", "CacheHitSource")
ConnectorStats = _take(f"{_CONNECTORS}.offloading.metrics", "OffloadingConnectorStats")
OffloadingConnector = _take(f"{_CONNECTORS}.offloading_connector", "OffloadingConnector")
build_offloading_config = _take(f"{_CONNECTORS}.offloading.config", "build_offloading_config")
parse_cpu_actions = _take("vllm.v1.kv_offload.cpu.hints", "parse_cpu_actions")


def request_of(context: Any) -> Any:
    """vLLM's request, while it is live. A context has it only as the source of its token counts."""
    request = getattr(context, "_request_tokens", None)
    return request if hasattr(request, "block_hashes") else None


def check_requests_are_seen() -> None:
    """Sharing needs each request's adapter."""
    if not hasattr(
        _take(f"{_CONNECTORS}.offloading.scheduler", "_VllmReqContext"), "_request_tokens"
    ):
        raise _unrecognised("a request's context has no _request_tokens")


if vllm.__version__.partition("+")[0] not in TESTED_VERSIONS:
    logging.getLogger("kvtier").warning(
        "kvtier was tested with vLLM %s, and this is %s",
        ", ".join(TESTED_VERSIONS),
        vllm.__version__,
    )
