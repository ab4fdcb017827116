"""A forward pass whose KV follows from the tokens, and which checks every byte that it reuses."""

import zlib

import numpy as np
import torch
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheLayerConfig,
    MambaSpec,
    MLAAttentionSpec,
)

BLOCK = 16
WINDOW = 40
BLOCK_BYTES = 3 * BLOCK * 2 * 16 * 2  # of "gqa": layers, tokens, heads, K and V, bfloat16


def attention(window=None, **changes):
    shape = {"num_kv_heads": 2, "head_size": 8, "dtype": torch.bfloat16} | changes
    manager = FullAttentionManager.config()
    if window:
        manager = SlidingWindowManager.config(sliding_window=window)
    return KVCacheLayerConfig(manager, AttentionSpec(block_size=BLOCK, **shape))


def latent(head_size=72, dtype=torch.bfloat16, **more):
    spec = MLAAttentionSpec(
        block_size=BLOCK, num_kv_heads=1, head_size=head_size, dtype=dtype, **more
    )
    return KVCacheLayerConfig(FullAttentionManager.config(), spec)


def recurrent():
    spec = MambaSpec(
        block_size=BLOCK,
        shapes=((3, 16), (100,)),
        dtypes=(torch.bfloat16, torch.float32),
        page_size_padded=attention().spec.page_size_bytes,
    )
    return KVCacheLayerConfig(MambaManager.config(enable_prefix_caching=True), spec)


MODELS = {
    "gqa": [attention()] * 3,
    "wide": [attention(head_size=32)] * 3,
    "fp8": [attention(dtype=torch.uint8)] * 3,
    "narrow values": [attention(head_size_v=4)] * 2,
    "mla": [latent()] * 3,
    "equal on all ranks": [latent(max_tp_shards=1)] * 3,
    "padded mla": [latent(head_size=82, dtype=torch.uint8, alignment=576)] * 2,
    "aligned blocks": [latent(block_stride_alignment=1024)] * 3,
    "mla with indexer": [latent(), latent(head_size=33, dtype=torch.uint8)] * 2,
    "sliding window": [attention(), attention(WINDOW), attention(WINDOW)] * 2,
    "only windows": [attention(WINDOW)] * 2,
    "recurrent": [attention(), recurrent()] * 2,
}


def prefix_digests(tokens):
    digests, digest = [], 0
    for token in tokens:
        digest = zlib.crc32(int(token).to_bytes(4, "little"), digest)
        digests.append(digest)
    return np.array(digests, dtype=np.uint64)


def next_token(tokens):
    return zlib.crc32(np.array(tokens, dtype="<u4")) % 1000


def _contents(digests, owner, shape):
    """Bytes [tokens, *shape] that depend on each token's prefix and on `owner`."""
    places = np.arange(1, 1 + np.prod(shape), dtype=np.uint64) + np.uint64(zlib.crc32(owner) << 20)
    mixed = (digests[:, None] + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) ^ places
    mixed *= np.uint64(0xD6E8FEB86659FD93)
    return (mixed >> np.uint64(56)).astype(np.uint8).reshape(len(digests), *shape)


def forward(caches, groups, rank, tokens, tables, begin, end, weights=""):
    """Checks the KV that tokens `begin` to `end - 1` attend to, and writes their own."""
    digests = prefix_digests(tokens[:end])
    for group, table in zip(groups, map(np.array, tables), strict=True):
        for name, spec in group.kv_cache_specs.items():
            cache = caches[name].view(torch.uint8).numpy()  # [blocks, heads, tokens, bytes]
            if isinstance(spec, MambaSpec):
                read, written = np.arange(max(begin - 1, 0), begin), np.array([end - 1])
            else:
                window = getattr(group.manager_config.params, "sliding_window", end)
                read, written = np.arange(max(begin + 1 - window, 0), begin), np.arange(begin, end)

            def place(positions, table=table, cache=cache):
                return table[positions // BLOCK], slice(None), positions % cache.shape[2]

            shard = 0 if getattr(spec, "max_tp_shards", None) == 1 else rank
            owner, shape = f"{name} {shard} {weights}".encode(), (cache.shape[1], cache.shape[3])
            wrong = (cache[place(read)] != _contents(digests[read], owner, shape)).any(axis=(1, 2))
            assert not wrong.any(), f"wrong KV in {name} of rank {rank} for tokens {read[wrong]}"
            cache[place(written)] = _contents(digests[written], owner, shape)
