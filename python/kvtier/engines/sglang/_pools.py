"""SGLang's device pools as kvtier's: one for each list of indices that SGLang's tree keeps.

Classes are matched exactly, since a subclass may keep further state that a hit would need.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

import kvtier
from kvtier.engines._options import geometry_of_bytes, read_packing
from kvtier.engines.sglang._group import FULL, STATE, WINDOW, GroupLayout

_COMPONENTS = {"FULL": FULL, "SWA": WINDOW, "MAMBA": STATE}


class _Plane(NamedTuple):
    layer: int
    """As the forward pass counts when it waits for one."""
    pages: torch.Tensor
    """[pages, bytes]"""
    dtype: str
    description: object
    is_replicated: bool


@dataclass(frozen=True)
class _Part:
    """A pool that holds its bytes itself, with the model's layer for each of its own."""

    group: str
    pool: Any
    layers: Mapping[int, int]


def lay_out(
    params: Any, components: Iterable[Any], options: Mapping[str, Any]
) -> list[GroupLayout]:
    """The full group comes first. Raises InvalidArgumentError with the name of any other pool."""
    allocator = params.token_to_kv_pool_allocator
    target = allocator.get_kvcache()
    planes: dict[str, list[_Plane]] = {FULL: []}
    for part in _parts(target):
        planes.setdefault(part.group, []).extend(_token_planes(part, params.page_size))
    if allocator.state is not None:
        _check_state(allocator.state)
        layers = _local_layers(allocator.state.layer_map, target.start_layer)
        planes[STATE] = list(_state_planes(_Part(STATE, allocator.state.pool, layers)))
    _check_components(target, components, [name for name in planes if planes[name]])

    for part in _draft_parts(params):
        own = planes.get(part.group)
        if not own:
            raise _refusal(part.pool, f"it follows a {part.group} pool, which the model lacks")
        found = (
            _state_planes(part) if part.group == STATE else _token_planes(part, params.page_size)
        )
        # Nothing waits for a draft's layers, so they come with the first that the model waits for.
        first, pages = min(plane.layer for plane in own), min(len(plane.pages) for plane in own)
        for plane in found:
            if len(plane.pages) < pages:
                raise _refusal(part.pool, "as a draft's, it must have as many pages as the model's")
            own.append(plane._replace(layer=first))
    packs = read_packing(options, planes[FULL][0].dtype)
    # A state is mostly float32.
    return [
        _group(name, own, params, packs=packs and name != STATE)
        for name, own in planes.items()
        if own
    ]


def _refusal(pool: Any, reason: str) -> kvtier.InvalidArgumentError:
    return kvtier.InvalidArgumentError(f"kvtier cannot serve {type(pool).__name__}: {reason}")


def _check_components(pool: Any, components: Iterable[Any], groups: list[str]) -> None:
    kept = sorted(_COMPONENTS.get(each.name, each.name) for each in components)
    if FULL not in groups:
        raise _refusal(pool, "it has no layer of full attention")
    if kept != sorted(groups):
        raise _refusal(pool, f"it has the pools {sorted(groups)}, but SGLang's tree keeps {kept}")


def _check_state(state: Any) -> None:
    if state.ckpt_pool is not None:
        raise _refusal(state.ckpt_pool, "its checkpoints are quantised")
    for side in (state.short_conv_pool, state.ngram_pool):
        if side is not None and side.enabled:
            raise _refusal(side, "it is state beside the Mamba pool")


def _local_layers(indices: Mapping[int, int], start: int) -> dict[int, int]:
    return {index: layer - start for layer, index in indices.items()}


def _parts(pool: Any) -> list[_Part]:
    if type(pool) is SWAKVPool:
        full: dict[int, int] = {}
        window: dict[int, int] = {}
        for layer, (index, is_window) in pool.layers_mapping.items():
            (window if is_window else full)[index] = layer - pool.start_layer
        return [
            _Part(FULL, pool.full_kv_pool, full),
            _Part(FULL if pool.swa_uses_full_indices else WINDOW, pool.swa_kv_pool, window),
        ]
    if type(pool) is memory_pool.HybridLinearKVPool:
        layers = _local_layers(pool.full_attention_layer_id_mapping, pool.start_layer)
        return [_Part(FULL, pool.full_kv_pool, layers)]
    group = WINDOW if getattr(pool, "follows_target_swa_ids", False) else FULL
    return [_Part(group, pool, {index: index for index in range(getattr(pool, "layer_num", 0))})]


def _draft_parts(params: Any) -> Iterator[_Part]:
    for pool in (*params.mtp_draft_device_pools, *params.sidecar_draft_device_pools):
        yield from (part for part in _parts(pool) if part.layers or part.pool is pool)
    for pool in params.mtp_draft_mamba_pools:
        yield _Part(STATE, pool, dict.fromkeys(range(pool.num_mamba_layers), 0))


def _token_buffers(pool: Any) -> tuple[list[tuple[Any, int]], bool]:
    """Lists with a tensor a layer, each with the rows of a page; and whether ranks' are equal."""
    kind, tokens = type(pool), getattr(pool, "page_size", 0)
    if kind is memory_pool.MLATokenToKVPool:
        return [(pool.kv_buffer, tokens)], True
    if kind is memory_pool.DSATokenToKVPool and not pool.index_k_fp4:
        return [(pool.kv_buffer, tokens), (pool.index_k_with_scale_buffer, 1)], True
    if kind is memory_pool.MHATokenToKVPoolMXFP8:
        scale_rows = 1 if pool.mxfp8_sf_interleaved else tokens
        scales = [(pool.k_scale_buffer, scale_rows), (pool.v_scale_buffer, scale_rows)]
        return [(pool.k_buffer, tokens), (pool.v_buffer, tokens), *scales], False
    if kind is not memory_pool.MHATokenToKVPool:
        raise _refusal(pool, "it does not know how this pool holds its KV")
    if pool.k_scale_buffer is not None or pool.native_k_scale_buffer is not None:
        raise _refusal(pool, "its KV is quantised in blocks")
    if pool.kv_cache_layout not in ("nhd", "hnd"):
        raise _refusal(pool, f"its layout is {pool.kv_cache_layout}")
    rows = 1 if pool.kv_cache_layout == "hnd" else tokens
    return [(pool.k_buffer, rows), (pool.v_buffer, rows)], False


def _token_planes(part: _Part, page_size: int) -> Iterator[_Plane]:
    pool = part.pool
    buffers, is_replicated = _token_buffers(pool)
    if pool.page_size != page_size:
        raise _refusal(pool, f"its pages have {pool.page_size} tokens, and the tree's {page_size}")
    if pool.post_capture_active:
        raise _refusal(pool, "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING leaves part of it unmapped")
    for tensors, rows in buffers:
        yield from _planes(part, tensors, rows, str(pool.dtype), is_replicated)


def _state_planes(part: _Part) -> Iterator[_Plane]:
    if type(part.pool) is not memory_pool.MambaPool:
        raise _refusal(part.pool, "it does not know how this pool holds its state")
    for layers in (part.pool.mamba_cache.temporal, *part.pool.mamba_cache.conv):
        if layers.numel() > 0:
            yield from _planes(part, layers.unbind(), 1, str(layers.dtype), False)


def _planes(
    part: _Part, tensors: Any, rows: int, dtype: str, is_replicated: bool
) -> Iterator[_Plane]:
    if len(tensors) != len(part.layers):
        raise _refusal(part.pool, f"it has {len(tensors)} buffers for {len(part.layers)} layers")
    for index, tensor in enumerate(tensors):
        # A layer that reuses another's KV or index has an empty buffer.
        if tensor.numel() == 0:
            continue
        count = len(tensor) // rows
        if not tensor[:rows].is_contiguous():
            raise _refusal(part.pool, "its pages have gaps")
        pages = tensor[: count * rows].view(count, -1).view(torch.uint8)
        description = [type(part.pool).__name__, dtype, rows, list(tensor.shape[1:])]
        # SGLang keeps fp8 as bytes, and so an indexer's keys beside KV of any dtype.
        is_bytes = tensor.dtype == torch.uint8 and dtype != str(torch.bfloat16)
        own = (dtype if is_bytes else str(tensor.dtype)).removeprefix("torch.")
        yield _Plane(part.layers[index], pages, own, description, is_replicated)


def _group(name: str, planes: list[_Plane], params: Any, *, packs: bool) -> GroupLayout:
    planes = sorted(planes, key=lambda plane: plane.layer)
    layers = sorted({plane.layer for plane in planes})
    specs = [
        kvtier.PlaneSpec(
            layer=layers.index(plane.layer),
            page_bytes=plane.pages.shape[1],
            token_rows=False,
            role="key" if plane.dtype == "bfloat16" else "other",
        )
        for plane in planes
    ]
    geometry = geometry_of_bytes(specs, packs=packs)
    description: list[object] = [(plane.layer, plane.description) for plane in planes]
    if packs:
        description.append("packed")
    count = min(len(plane.pages) for plane in planes)
    window = -(-params.swa_retain_window // params.page_size) if name == WINDOW else 1
    return GroupLayout(
        name=name,
        pool=kvtier.DevicePool.borrow(geometry, [plane.pages[:count] for plane in planes]),
        layers=layers,
        page_slots=1 if name == STATE else params.page_size,
        window=None if name == FULL else window,
        is_replicated=all(plane.is_replicated for plane in planes),
        description=description,
    )
