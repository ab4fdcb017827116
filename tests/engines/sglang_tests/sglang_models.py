"""SGLang's device pools and allocators for each kind of model, and where each layer's bytes lie."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

DEVICE_PAGES, STATE_SLOTS, LAYERS = 48, 12, 4
PLAIN = {"device": "cpu", "enable_memory_saver": False}
HEADS = {"head_num": 2, "head_dim": 32}
LATENT = {"kv_lora_rank": 32, "qk_rope_head_dim": 8}


class Buffer(NamedTuple):
    layer: int | None
    """None for a draft's, which is read after the model's last."""
    kind: str
    """Whose indices it takes: "full", "window" or "state"."""
    pages: torch.Tensor
    is_replicated: bool = False


@dataclass
class Model:
    page_size: int
    pool: Any
    buffers: list[Buffer]
    window: int | None = None
    requests: Any = None
    drafts: dict = field(default_factory=dict)

    def __post_init__(self):
        self.requests = self.requests or memory_pool.ReqToTokenPool(8, 4096, **PLAIN)
        size, dtype = DEVICE_PAGES * self.page_size, torch.bfloat16
        if self.window:
            self.allocator = SWATokenToKVPoolAllocator(
                size, size, self.page_size, dtype, "cpu", self.pool, False
            )
        elif self.page_size == 1:
            self.allocator = TokenToKVPoolAllocator(size, dtype, "cpu", self.pool, False)
        else:
            self.allocator = PagedTokenToKVPoolAllocator(
                size, self.page_size, dtype, "cpu", self.pool, False
            )
        if self.requests.state is not None:
            self.requests.state.bind_routes(self.pool.layer_router)
            self.allocator.state = self.requests.state


def sized(page_size, dtype=torch.bfloat16):
    return {"size": DEVICE_PAGES * page_size, "page_size": page_size, "dtype": dtype, **PLAIN}


def buffers_of(pool, layers, kind="full"):
    """Every list of a tensor for each layer that the pool is known to have."""
    is_latent = hasattr(pool, "kv_lora_rank")
    names = ["kv_buffer", "index_k_with_scale_buffer"]
    if not is_latent:
        names = ["k_buffer", "v_buffer", "k_scale_buffer", "v_scale_buffer"]
    found = []
    for name in names:
        for layer, tensor in zip(layers, getattr(pool, name, None) or (), strict=False):
            if tensor.numel():
                rows = tensor[: DEVICE_PAGES + 1] if name.startswith("index") else tensor
                pages = rows.view(torch.uint8).view(DEVICE_PAGES + 1, -1)
                found.append(Buffer(layer, kind, pages, is_latent))
    return found


def mha_pool(page_size, layers=LAYERS, kind=memory_pool.MHATokenToKVPool, **options):
    return kind(
        layer_num=layers, enable_alt_stream=False, **{**sized(page_size), **HEADS, **options}
    )


def mla_pool(page_size, layers=LAYERS):
    return memory_pool.MLATokenToKVPool(layer_num=layers, **sized(page_size), **LATENT)


def dsa_pool(layers=LAYERS, **options):
    return memory_pool.DSATokenToKVPool(
        layer_num=layers, index_head_dim=128, kv_cache_dim=40, **sized(64), **LATENT, **options
    )


def window_pool(page_size, full, window):
    return SWAKVPool(
        size_swa=DEVICE_PAGES * page_size,
        full_attention_layer_ids=full,
        swa_attention_layer_ids=window,
        **sized(page_size),
        **HEADS,
    )


def plain(pool, **drafts):
    buffers = buffers_of(pool, range(LAYERS))
    for pools in drafts.values():
        for draft in pools:
            buffers += buffers_of(draft, [None] * draft.layer_num)
    return Model(pool.page_size, pool, buffers, drafts=drafts)


def mha(page_size=4, **options):
    return plain(mha_pool(page_size, **options))


def mla():
    return plain(mla_pool(4))


def windowed(full=(1, 3), window=(0, 2), has_draft=False, requests=None, page_size=4):
    pool = window_pool(page_size, list(full), list(window))
    buffers = buffers_of(pool.full_kv_pool, full) + buffers_of(pool.swa_kv_pool, window, "window")
    drafts = {}
    if has_draft:
        draft = window_pool(page_size, [0], [1])
        drafts["mtp_draft_device_pools"] = (draft,)
        buffers += buffers_of(draft.full_kv_pool, [None])
        buffers += buffers_of(draft.swa_kv_pool, [None], "window")
    if requests:
        buffers += state_buffers(requests)
    return Model(page_size, pool, buffers, 3 * page_size, requests, drafts)


def stateful_requests(layers, is_tracked=False, **options):
    shape = Mamba2StateShape.create(
        tp_world_size=1,
        intermediate_size=32,
        n_groups=1,
        num_heads=2,
        head_dim=16,
        state_size=8,
        conv_kernel=4,
    )
    return memory_pool.HybridReqToTokenPool(
        size=8,
        mamba_size=STATE_SLOTS,
        mamba_spec_state_size=8,
        row_width=4096,
        cache_params=Mamba2CacheParams(shape=shape, layers=layers),
        mamba_layer_ids=layers,
        enable_mamba_extra_buffer=is_tracked,
        enable_overlap_schedule=False,
        **PLAIN,
        **options,
    )


def state_buffers(requests):
    cache = requests.mamba_pool.mamba_cache
    return [
        Buffer(layer, "state", tensor[index].flatten(1).view(torch.uint8))
        for tensor in (cache.temporal, *cache.conv)
        for layer, index in requests.state.layer_map.items()
    ]


def recurrent(use_mla=False, page_size=1, **options):
    requests = stateful_requests([0, 1, 3], is_tracked=page_size > 1, **options)
    pool = memory_pool.HybridLinearKVPool(
        full_attention_layer_ids=[2],
        mamba_pool=requests.mamba_pool,
        use_mla=use_mla,
        **sized(page_size),
        **HEADS,
        **LATENT,
    )
    buffers = buffers_of(pool.full_kv_pool, [2]) + state_buffers(requests)
    return Model(page_size, pool, buffers, requests=requests)


MODELS = {
    "mha": mha,
    "mha_pages_of_one": lambda: mha(1),
    "mha_fp8": lambda: mha(dtype=torch.float8_e4m3fn),
    "mha_head_major": lambda: mha(kv_cache_layout="hnd"),
    "mha_narrow_values": lambda: mha(v_head_dim=16),
    "mxfp8": lambda: mha(kind=memory_pool.MHATokenToKVPoolMXFP8, dtype=torch.float8_e4m3fn),
    "mha_packed_drafts": lambda: plain(
        mha_pool(4), mtp_draft_device_pools=(mha_pool(4, 1), mha_pool(4, 1))
    ),
    "mla": mla,
    "mla_sidecar_draft": lambda: plain(mla_pool(4), sidecar_draft_device_pools=(mha_pool(4, 2),)),
    "sparse": lambda: plain(
        dsa_pool(skip_topk_layers=[False, True, False, True]),
        mtp_draft_device_pools=(dsa_pool(1),),
    ),
    "window": windowed,
    "window_draft": lambda: windowed(full=[3], window=[0, 1, 2], has_draft=True),
    "recurrent": recurrent,
    "recurrent_paged": lambda: recurrent(page_size=64),
    "recurrent_mla": lambda: recurrent(use_mla=True),
    "recurrent_window": lambda: windowed([2], [0], requests=stateful_requests([1, 3]), page_size=1),
}
