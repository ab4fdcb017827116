"""What stops the start, and how the error names it."""

import pytest
import torch
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper
from sglang_models import Model, mha, mha_pool, plain, recurrent, window_pool, windowed

import kvtier
from kvtier.engines.sglang import _tree_hooks

SIZE = {"cpu_blocks_to_use": 8}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, "exactly one of server, cpu_bytes_to_use and cpu_blocks_to_use"),
        ({**SIZE, "cpu_bytes_to_use": "1MiB"}, "exactly one of"),
        ({"cpu_bytes_to_use": 4095}, "cpu_bytes_to_use is 4095; it must be at least 4096"),
        ({"cpu_bytes_to_use": "much"}, "cpu_bytes_to_use"),
        ({"cpu_blocks_to_use": 1.5}, "cpu_blocks_to_use is 1.5; it must be a whole number"),
        ({**SIZE, "stores": "file:///a"}, "stores is set; KvtierLinker has only the options"),
        ({**SIZE, "store": 1}, "store must be a URL"),
        ({**SIZE, "eviction_policy": "arc"}, "eviction_policy is 'arc'"),
        ({**SIZE, "model_version": "1"}, "model_version is set, but neither server nor store"),
        ({"server": "/a", **SIZE}, "both server and cpu_blocks_to_use"),
        ({"server": "/a", "store": "file:///a"}, "both server and store"),
        ({**SIZE, "backup_policy": "write_back"}, "give the flag --hicache-write-policy"),
        ({"server": ""}, "server is ''"),
        ({"server": "kvtier:///a"}, "server is a URL; it must be the path of a socket"),
        ({**SIZE, "prefetch_policy": "timeout"}, 'prefetch_policy is in .* beside "linker"'),
        ({"server": "/a", "weights_never_change": "yes"}, "must be true or false"),
        ({**SIZE, "stores": False}, "stores is set; KvtierLinker has only the options"),
        ({**SIZE, "stores": None}, "stores is set; KvtierLinker has only the options"),
        ({**SIZE, "server": False}, "server is False"),
        ({**SIZE, "store": ""}, "store must be a URL"),
        ({**SIZE, "eviction_policy": ""}, "eviction_policy is ''"),
        ({**SIZE, "weights_never_change": False}, "weights_never_change is set, but neither"),
        ({**SIZE, "cpu_bytes_to_use": 0}, "exactly one of"),
        ({"cpu_blocks_to_use": 0}, "cpu_blocks_to_use is 0"),
        ({"server": "/a", "cpu_bytes_to_use": 0}, "both server and cpu_bytes_to_use"),
        ({"server": "/a", "model_version": 0}, "model_version is 0"),
    ],
)
def test_bad_options(start, options, error):
    with pytest.raises(kvtier.InvalidArgumentError, match=error):
        start(options=options)


def test_a_server_that_is_not_there(machine, start):
    with pytest.raises(kvtier.UnavailableError, match=machine.socket):
        start()


@pytest.mark.parametrize(("page_size", "warns"), [(1, True), (16, False)])
def test_small_pages_are_reported(start, caplog, page_size, warns):
    start(lambda: mha(page_size), options=SIZE)
    assert ("kvtier is slow with --page-size" in caplog.text) == warns


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"linker": {"load_mode": "prefetch"}}, "cannot be used with the load mode 'prefetch'"),
        ({"linker": {"prefetch_async_lookup": True}}, "cannot be used with prefetch_async_lookup"),
        ({"linker": {"prefetch_async_lookup": False}}, "cannot be used with prefetch_async_lookup"),
        ({"load_format": "flash_rl"}, "the load format is flash_rl; name them"),
        ({"weight_cache_mode": "client"}, "they come from a weight cache; name them"),
        ({"hicache_write_policy": "write_through_selective"}, "has write_through and write_back"),
        ({"hicache_write_policy": "write_back", "model": windowed}, "write_back .* a swa pool"),
        ({"hicache_write_policy": "write_back", "model": recurrent}, "write_back .* a mamba pool"),
        ({"tree": {"pp_size": 2}}, "cannot be used with pipeline parallelism"),
        ({"tree": {"attn_cp_size": 2}}, "cannot be used with context parallelism"),
    ],
)
def test_modes_that_are_not_served(machine, start, arguments, error):
    with pytest.raises(kvtier.Error, match=error):
        start(**arguments)


def test_sglang_itself_refuses_its_mla_dedup_for_this_linker(start):
    with pytest.raises(ValueError, match="--enable-linker-mla-dedup requires the Mooncake linker"):
        start(enable_linker_mla_dedup=True)


class PoolWithMoreState(memory_pool.MHATokenToKVPool):
    pass


def with_draft(draft):
    return Model(4, mha_pool(4), [], drafts={"sidecar_draft_device_pools": (draft,)})


POOLS = {
    "PoolWithMoreState: it does not know": lambda: mha(kind=PoolWithMoreState),
    "MHATokenToKVPoolFP4": lambda: Model(
        4, mha_pool(4, kind=memory_pool.MHATokenToKVPoolFP4, dtype=torch.float4_e2m1fn_x2), []
    ),
    "PoolWithMoreState": lambda: with_draft(mha_pool(4, kind=PoolWithMoreState)),
    "MHATokenToKVPool: its pages have 8 tokens": lambda: plain(
        mha_pool(4), mtp_draft_device_pools=(mha_pool(8),)
    ),
    "MHATokenToKVPool: as a draft's": lambda: with_draft(mha_pool(4, size=16)),
    "MHATokenToKVPool: it follows a swa pool": lambda: with_draft(window_pool(4, [0], [1])),
    "SWAKVPool: it has no layer of full attention": lambda: windowed([], [0, 1]),
    "SWAKVPool: .* but SGLang's tree keeps": lambda: Model(4, window_pool(4, [0], [1]), []),
    "ShortConvPool": lambda: recurrent(short_conv_layer_ids=[0], short_conv_state_shape=(4, 4)),
}


@pytest.mark.parametrize("naming", POOLS)
def test_a_pool_that_is_not_served_is_named(start, naming):
    with pytest.raises(kvtier.InvalidArgumentError, match=f"kvtier cannot serve {naming}"):
        start(POOLS[naming], SIZE)


def test_a_changed_interface(start, monkeypatch):
    monkeypatch.setattr(_tree_hooks, "install", _tree_hooks.install.__wrapped__)
    monkeypatch.setattr(UnifiedCacheLinkerWrapper, "_offload_node", lambda self, node: None)
    with pytest.raises(kvtier.FailedPreconditionError, match=r"not recognise .*_offload_node"):
        start(options=SIZE)
