"""Tells the linker what SGLang's contract for linkers leaves out.

That is a page's ancestors and its eviction, a request's arrival and end, and new weights. The hooks
do nothing for a tree with another linker or none.
"""

import functools
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.session.streaming_session import is_virtual_node

from kvtier.engines.sglang._backups import Written
from kvtier.engines.sglang._identity import WeightWatch
from kvtier.engines.sglang._interface import check_hook

WEIGHTS = WeightWatch()

_TREE = "sglang.srt.mem_cache.unified_radix_cache.UnifiedRadixCache"
_WRAPPER = "sglang.srt.mem_cache.unified_cache.unified_cache_linker.UnifiedCacheLinkerWrapper"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_UPDATES = (
    *(f"update_weights_from_{source}" for source in ("disk", "distributed", "ipc", "tensor")),
    *(f"{step}_weight_update" for step in ("begin", "end", "plugin")),
)


class Listener(ABC):
    """All ranks get the same calls in the same order."""

    writes_back: bool
    """Whether it gets `on_evicting`, and none of SGLang's offloads."""

    @abstractmethod
    def on_queued(self, attempt: Hashable, hashes: Callable[[], Sequence[str]]) -> None:
        """The hashes start at the device's last page of it. There are none if it lacks none."""

    @abstractmethod
    def on_step(self) -> None: ...

    @abstractmethod
    def may_admit(self, attempt: Hashable) -> bool: ...

    @abstractmethod
    def on_dropped(self, attempt: Hashable, rid: str) -> None: ...

    @abstractmethod
    def on_finished(self, hashes: Sequence[str]) -> None:
        """The hashes start at the request's first page."""

    @abstractmethod
    def on_evicting(self, transfers: "NodeTransfers") -> Written:
        """SGLang frees the node's slots as soon as this returns."""

    @abstractmethod
    def on_releasing_memory(self) -> None:
        """SGLang may unmap the device's pools, which it does before it resets the linker."""

    @abstractmethod
    def on_launched(self, prompts: Callable[[], int], keep_free: Callable[[int], None]) -> None:
        """A batch's forward pass is queued, and its loads have ended.

        `prompts` counts its prompts' tokens. `keep_free` evicts until so many slots are free.
        """


class NodeTransfers(list[Any]):
    """The transfers of an offload, with the way from the root to their node."""

    def __init__(self, transfers: Iterable[Any], tree: Any, node: Any) -> None:
        super().__init__(transfers)
        self._tree = tree
        self._node = node

    def path_hashes(self) -> list[str]:
        return _path_hashes(self._tree, self._node)

    def path_slots(self) -> torch.Tensor:
        """Of the full pool. They stay until the offload has ended, or `on_evicting` returns."""
        return self._tree.path_device_indices(self._node)


@functools.cache
def install() -> None:
    """Raises AttributeError, ImportError or TypeError for an SGLang with other methods."""
    hooks: dict[str, Callable[..., Any]] = {
        f"{_WRAPPER}.prefetch": _queue,
        f"{_WRAPPER}.check_prefetch_events": _step,
        f"{_WRAPPER}.release_request": _drop,
        f"{_WRAPPER}.offload_nodes": _write_through,
        f"{_WRAPPER}._offload_node": _offload,
        f"{_TREE}._evict_device_leaf": _write_back,
        f"{_TREE}.finish_external_linker_loads": _launched,
        f"{_TREE}.check_prefetch_progress": _may_admit,
        f"{_TREE}.checkpoint_into_tree": _checkpoint,
        f"{_UPDATER}.check_weights": _check_weights,
        f"{_UPDATER}.release_memory_occupation": _release_memory,
        **{f"{_UPDATER}.{name}": _update_weights for name in _UPDATES},
    }
    for target, hook in hooks.items():
        check_hook(target, hook)
    # SGLang's registry has been applied by now, and would skip a method that a plugin has hooked.
    for target, hook in hooks.items():
        owner, _, name = target.rpartition(".")
        setattr(pkgutil.resolve_name(owner), name, _around(pkgutil.resolve_name(target), hook))


def _around(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return hooked


def _listener(wrapper: Any) -> Listener | None:
    linker = wrapper and wrapper.cache_linker
    return linker if isinstance(linker, Listener) else None


def _path_hashes(tree: Any, node: Any) -> list[str]:
    return [*tree.get_prefix_hash_values(node), *tree.tree_core.get_hash_values(node)]


def _wanted_hashes(tree: Any, req: Any) -> list[str]:
    """The device's last page comes first, so that the host chains the others to it."""
    tokens = req.origin_input_ids + req.output_ids
    key = RadixKey.from_req(
        req,
        tokens,
        is_bigram=tree.tree_core.is_eagle,
        limit=req._compute_max_prefix_len(len(tokens)),
    ).page_aligned(tree.page_size)
    # Without a request, SGLang asks no linker.
    on_device = tree.match_prefix(MatchPrefixParams(key=key)).device_prefix_len
    if on_device == len(key):
        return []
    hashes = list(get_storage_hash_str(key, page_size=tree.page_size))
    return hashes[max(0, on_device // tree.page_size - 1) :]


def _queue(original: Callable[..., None], wrapper: Any, req: Any) -> None:
    original(wrapper, req)
    if (listener := _listener(wrapper)) and wrapper.cache.probes_external_store():
        listener.on_queued(req.cache_request_handle, lambda: _wanted_hashes(wrapper.cache, req))


def _step(original: Callable[..., None], wrapper: Any) -> None:
    original(wrapper)
    if listener := _listener(wrapper):
        listener.on_step()


def _drop(original: Callable[..., None], wrapper: Any, request: Any) -> None:
    original(wrapper, request)
    if listener := _listener(wrapper):
        listener.on_dropped(request, request.rid)


def _write_through(original: Callable[..., None], wrapper: Any, node_ids: Any) -> None:
    if not ((listener := _listener(wrapper)) and listener.writes_back):
        original(wrapper, node_ids)


def _write_back(original: Callable[..., Any], tree: Any, node_id: Any, tracker: Any) -> Any:
    listener = _listener(tree.linker)
    if (
        listener
        and listener.writes_back
        and (transfers := tree.tree_core.build_external_linker_offload_transfers(node_id))
    ):
        written = listener.on_evicting(NodeTransfers(transfers, tree, node_id))
        if (metrics := tree.linker.metrics) is not None:
            metrics.increment_linker_offload_tokens(written.pages * tree.page_size)
            if not written.is_whole:
                metrics.increment_linker_failures("offload")
    return original(tree, node_id, tracker)


def _launched(original: Callable[..., Any], tree: Any, reqs: Any) -> Any:
    def keep_free(slots: int) -> None:
        if (lacking := slots - tree.token_to_kv_pool_allocator.available_size()) > 0:
            tree.evict(EvictParams(num_tokens=lacking))

    failed = original(tree, reqs)
    if listener := _listener(tree.linker):
        listener.on_launched(lambda: sum(len(req.origin_input_ids) for req in reqs), keep_free)
    return failed


def _offload(original: Callable[..., None], wrapper: Any, node_id: Any, transfers: Any) -> None:
    if _listener(wrapper):
        transfers = NodeTransfers(transfers, wrapper.cache, node_id)
    original(wrapper, node_id, transfers)


def _may_admit(original: Callable[..., bool], tree: Any, request: Any) -> bool:
    listener = _listener(tree.linker)
    return original(tree, request) and (listener is None or listener.may_admit(request))


def _checkpoint(
    original: Callable[..., None], tree: Any, req: Any, *, up_to: int, **kwargs: Any
) -> None:
    original(tree, req, up_to=up_to, **kwargs)
    listener, node = _listener(tree.linker), req.last_node
    if listener and req.finished() and node is not None and not is_virtual_node(node):
        listener.on_finished(_path_hashes(tree, node))


def _update_weights(original: Callable[..., Any], updater: Any, recv_req: Any) -> Any:
    # One that fails may have changed some.
    WEIGHTS.note_change()
    return original(updater, recv_req)


def _check_weights(original: Callable[..., Any], updater: Any, recv_req: Any) -> Any:
    if recv_req.action not in ("checksum", "compare", "raw_checksum", "snapshot"):
        WEIGHTS.note_change()
    return original(updater, recv_req)


def _release_memory(original: Callable[..., Any], updater: Any, recv_req: Any) -> Any:
    WEIGHTS.note_doubt()
    tree = updater.scheduler and updater.scheduler.tree_cache
    if listener := _listener(getattr(tree, "linker", None)):
        listener.on_releasing_memory()
    return original(updater, recv_req)
