"""Sizes and times given as strings."""

import pytest

import kvtier
from kvtier import DevicePool, HostPool, KvCache, TransferEngine
from support import GEOMETRY, held_stream, make_rig, refused


def test_sizes_may_have_units(tmp_path):
    device_pool = DevicePool(GEOMETRY, device="cpu", bytes="8k")
    host_pool = HostPool(device_pool, bytes="0.5 MB")
    assert device_pool.pages == 8192 // GEOMETRY.page_bytes
    assert host_pool.pages == 500_000 // GEOMETRY.page_bytes
    engine = TransferEngine(device_pool, host_pool, staging_bytes="5MiB")
    cache = KvCache(device_pool, host_pool, staging_bytes="5m")
    assert engine.stats().staging_bytes == cache.stats().transfers.staging_bytes == 5 << 20
    with refused(" is 1536;"):
        kvtier.open_disk_store(tmp_path, bytes="1.5KiB")


def test_times_may_have_units(tmp_path):
    device_pool, host_pool, engine = make_rig("cpu")
    transfer = engine.load([0], [0], stream=held_stream("cpu", 1000))
    with pytest.raises(kvtier.DeadlineExceededError, match=r"after 1\.5ms"):
        transfer.synchronize("1.5 MS")
    transfer.synchronize("1min")

    store = kvtier.open_disk_store(tmp_path, bytes="1M")
    store.put(["key"], [b"page"], timeout="1d")
    assert store.contains(["key"], timeout="inf") == [True]
    options = {"store": store, "identity": kvtier.ModelIdentity(model="m")}
    KvCache(device_pool, host_pool, store_timeout="90 s", **options).drain("1h30m")
    with refused("timeout is 0"):
        KvCache(device_pool, host_pool, store_timeout="0 days", **options)


def test_an_error_names_the_argument_and_its_value():
    device_pool, host_pool, engine = make_rig("cpu")
    with refused("bytes is '8 GX', which is not a size such as"):
        HostPool(device_pool, bytes="8 GX")
    with refused("store_timeout is '30', which is ambiguous"):
        KvCache(device_pool, host_pool, store_timeout="30")
    with refused("timeout is '-1s', which is not a duration such as"):
        engine.load([0], [0]).synchronize("-1s")
    with pytest.raises(TypeError, match=r"staging_bytes is \[\]; it must be an int"):
        TransferEngine(device_pool, host_pool, staging_bytes=[])
