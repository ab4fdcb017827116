"""A program written against release 0.1, on the CPU device. cpp/main.cc describes the environment.

Each argument that has a name is given by it somewhere, and by position where that was allowed.
"""

import dataclasses
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import pickle
import shutil
import unittest
from pathlib import Path

import prometheus_client
import torch
import transformers

import kvtier
import kvtier.cache_ops
import kvtier.engines.sglang_plugin
import kvtier.metrics
import kvtier.transformers
from kvtier import (
    CacheEvent,
    CacheEvents,
    CacheStats,
    DeadlineExceededError,
    DevicePool,
    Error,
    FailedPreconditionError,
    Hit,
    HostPool,
    InvalidArgumentError,
    KvCache,
    KvGeometry,
    LaneStats,
    LatencyHistogram,
    Media,
    ModelIdentity,
    OutOfRangeError,
    PageHasher,
    PageIndex,
    PageIndexStats,
    PageStore,
    PlaneSpec,
    Pool,
    Prefetch,
    Prefix,
    RequestScope,
    Reservation,
    ResourceExhaustedError,
    Sequence,
    Step,
    StorageStats,
    TierStats,
    Transfer,
    TransferEngine,
    TransferStats,
    UnavailableError,
    cache_ops,
    devices,
    open_disk_store,
    open_store,
    stack_stores,
)

DATA = Path(__file__).resolve().parent / "data"
SCRATCH = Path(os.environ["SCRATCH"]).resolve()
MIB = 1 << 20
# That of most requests in cpp/stored.cc: four planes of 128 bytes a page.
GEOMETRY = KvGeometry.mha(layers=2, kv_heads=2, head_dim=8, page_size=4)
IDENTITY = ModelIdentity(model="model")
PROMPT = list(range(1000, 1013))

raises = unittest.TestCase().assertRaises


def hit(device=0, host=0, storage=0):
    return Hit(device_tokens=device, host_tokens=host, storage_tokens=storage)


def planes(pool):
    return [plane for layer in range(pool.geometry.layers) for plane in pool.layer(layer)]


def new_cache(geometry=GEOMETRY, pages=4, **options):
    gpu = DevicePool(geometry, device="cpu", pages=pages)
    return KvCache(gpu, HostPool(gpu, pages=32), **{"identity": IDENTITY, **options}), gpu


def serve(cache, gpu, prompt, prefix=None):
    """As Serve in cpp/main.cc, with the same bytes. Returns the hit."""
    with cache.begin(cache.match(prompt) if prefix is None else prefix) as sequence:
        with cache.prepare([(sequence, len(prompt) - sequence.cached_tokens)]) as step:
            table = torch.empty(1, step.max_pages, dtype=torch.int32)
            step.fill_page_tables(table)
            step.wait()
            for index, page in enumerate(table[0].tolist()):
                position = index * gpu.geometry.page_size
                for number, plane in enumerate(planes(gpu)):
                    actual = plane[page].view(-1).view(torch.uint8)
                    expected = (torch.arange(len(actual)) + prompt[position] + 31 * number) % 251
                    if position < sequence.cached_tokens:
                        assert actual.tolist() == expected.tolist()
                    else:
                        actual.copy_(expected)
            step.commit()
        return sequence.hit


def package():
    assert tuple(map(int, kvtier.__version__.split(".")[:2])) >= (0, 1)
    assert devices()[0] == "cpu"
    imported = {name for name, value in globals().items() if vars(kvtier).get(name, ...) is value}
    assert {name for name in imported if not name.startswith("_")} <= set(kvtier.__all__)
    for kind, base, code in (
        (InvalidArgumentError, ValueError, "INVALID_ARGUMENT"),
        (OutOfRangeError, IndexError, "OUT_OF_RANGE"),
        (ResourceExhaustedError, Exception, "RESOURCE_EXHAUSTED"),
        (FailedPreconditionError, Exception, "FAILED_PRECONDITION"),
        (DeadlineExceededError, TimeoutError, "DEADLINE_EXCEEDED"),
        (UnavailableError, Exception, "UNAVAILABLE"),
    ):
        assert issubclass(kind, Error) and issubclass(kind, base) and kind("why").code == code

    scope = RequestScope(adapter="a", salt=b"s", media=(Media(digest="d", position=1, tokens=2),))
    assert pickle.loads(pickle.dumps(scope)) == scope and scope in {scope}
    assert (scope.adapter, scope.salt) == ("a", b"s")
    assert dataclasses.asdict(scope.media[0]).items() >= {"digest": "d", "tokens": 2}.items()
    assert dataclasses.replace(IDENTITY, ranks=2) == ModelIdentity(
        model="model", weights_version="", rank=0, ranks=2, first_layer=0
    )


def geometries():
    assert (GEOMETRY.layers, GEOMETRY.page_size, GEOMETRY.page_bytes) == (2, 4, 512)
    assert GEOMETRY.planes[3] == PlaneSpec(layer=1, page_bytes=128, token_rows=True, role="value")
    for name in ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"):
        dtype = getattr(torch, name)
        geometry = KvGeometry.mha(layers=1, kv_heads=1, head_dim=16, dtype=dtype)
        assert geometry == KvGeometry.mha(layers=1, kv_heads=1, head_dim=16, dtype=name)
        assert geometry.dtype == name and geometry.page_bytes == 512 * dtype.itemsize
    for layout, shapes in (
        ("token_major", [(1, 4, 2, 16), (1, 4, 2, 8)]),
        ("head_major", [(1, 2, 4, 16), (1, 2, 4, 8)]),
        ("blocked", [(1, 2, 2, 4, 8), (1, 2, 8, 4)]),
    ):
        geometry = KvGeometry.mha(
            layers=1, kv_heads=2, head_dim=16, value_head_dim=8, page_size=4, layout=layout
        )
        pool = DevicePool(geometry, device="cpu", pages=1)
        assert [plane.shape for plane in pool.layer(layer=0)] == shapes

    assert KvGeometry.mla(layers=1).page_bytes == 16 * 576 * 2
    mla = KvGeometry.mla(layers=1, latent_dim=8, rope_dim=4, dtype="float32", page_size=2)
    latent = PlaneSpec(layer=0, page_bytes=96, token_rows=True, role="latent")
    assert KvGeometry.from_planes(planes=[latent], dtype="float32", page_size=2).planes == [latent]
    assert KvGeometry.from_planes([latent], dtype="float32", page_size=2).planes == mla.planes
    side = mla.with_side_planes(planes=[PlaneSpec(layer=0, page_bytes=8)]).planes[1]
    assert (side.layer, side.page_bytes, side.token_rows, side.role) == (0, 8, False, "other")
    with raises(InvalidArgumentError):
        KvGeometry.mha(layers=0, kv_heads=1, head_dim=8)


def pools():
    cpu = torch.device("cpu")
    with DevicePool(geometry=GEOMETRY, device=cpu, bytes=2100, padding_page=True) as gpu:
        assert isinstance(gpu, Pool) and (gpu.device, gpu.geometry) == ("cpu", GEOMETRY)
        assert (gpu.pages, gpu.free_pages, gpu.bytes) == (4, 3, 2048)
        assert sorted(gpu.allocate(count=3, stream=None)) == [1, 2, 3]
        with raises(ResourceExhaustedError):
            gpu.allocate(1)
        gpu.free(pages=[1], last_use=None)
        gpu.free(torch.tensor([2]))
        assert gpu.free_pages == 2
        assert HostPool(device_pool=gpu, ratio=1.5).pages == 6
        host = HostPool(gpu, bytes=1100, ranks_on_machine=2)
        assert (host.pages, host.layout) == (2, "page_major")
        host.close()
    with raises(FailedPreconditionError):
        gpu.allocate(1)


def transfers():
    tensors = [torch.randn(4, 4, 2, 8).bfloat16() for _ in range(4)]
    gpu = DevicePool.borrow(GEOMETRY, tensors)
    assert DevicePool.borrow(geometry=GEOMETRY, tensors=tensors, padding_page=True).free_pages == 3

    for layout, path in (
        ("page_major", "auto"),
        ("layer_first", "direct"),
        ("page_first", "staged"),
        ("page_first_direct", "mapped"),
    ):
        assert HostPool(gpu, pages=3, layout=layout).layout == layout
        buffer = torch.zeros(3 * 512, dtype=torch.uint8)
        host = HostPool.borrow_buffer(gpu, buffer, layout=layout)
        with TransferEngine(
            device_pool=gpu, host_pool=host, staging_bytes=MIB, path=path, max_kernel_blocks=2
        ) as engine:
            for tensor in tensors:
                tensor.normal_()
            saved = engine.backup(device=[0], host=[2], stream=None, unit="pages")
            assert isinstance(saved, Transfer)
            gpu.free(gpu.allocate(1), last_use=saved)
            saved.wait(stream=None)
            loaded = engine.load(host=[2], device=torch.tensor([3]), stream=None, layers=None)
            loaded.wait_layer(layer=0, stream=None)
            assert torch.equal(tensors[0][3], tensors[0][0])
            loaded.synchronize(timeout=60)
            assert loaded.done() and buffer.any()
            assert all(torch.equal(tensor[3], tensor[0]) for tensor in tensors)
    assert HostPool.borrow_buffer(device_pool=gpu, buffer=buffer, layout="page_major").pages == 3

    rows = [torch.zeros(8, 2, 8, dtype=torch.bfloat16) for _ in range(4)]
    assert HostPool.borrow(device_pool=gpu, tensors=rows).layout is None
    engine = TransferEngine(gpu, HostPool.borrow(gpu, rows))
    engine.backup(range(1, 3), [7, 0], unit="slots").wait(None)
    assert torch.equal(rows[2][7], tensors[2][0, 1])
    loaded = engine.load([7], [5], unit="slots", layers=range(1, 2))
    loaded.wait_layer(1)
    loaded.synchronize(60)
    assert [torch.equal(each[1, 1], each[0, 1]) for each in tensors] == [False, False, True, True]

    stats = engine.stats()
    assert isinstance(stats, TransferStats) and stats.device_bytes >= stats.staging_bytes >= 0
    lane = stats.backup
    assert isinstance(lane, LaneStats) and (lane.transfers, lane.failed_transfers) == (1, 0)
    assert lane.bytes == lane.direct_bytes + lane.staged_bytes + lane.mapped_bytes == 256
    assert lane.busy_seconds >= 0 and lane.mean_run_pages >= 0 and stats.load.bytes == 64
    assert scrape(kvtier.metrics.Collector(engine))("transfer_bytes_total", direction="load") == 64
    engine.close()


def kernels():
    key, value = torch.randn(2, 3, 2, 16)
    slots = torch.tensor([5, -1, 2])
    blocked = torch.zeros(4, 2, 4, 4, 4), torch.zeros(4, 2, 16, 4)
    cache_ops.reshape_and_cache(key, value, *blocked, slots, "auto", None, None)
    assert torch.equal(blocked[0][1, :, :, 1].flatten(1), key[0])
    assert torch.equal(blocked[1][0, :, :, 2], value[2])
    flash = torch.zeros(4, 4, 2, 16), torch.zeros(4, 4, 2, 16)
    cache_ops.reshape_and_cache_flash(key, value, *flash, slots, "auto", 1.0, 1.0)
    assert torch.equal(flash[0][1, 1], key[0]) and torch.equal(flash[1][0, 2], value[2])
    latents = torch.zeros(2, 4, 32)
    cache_ops.concat_and_cache_mla(key[:, 0], value[:, 0], latents, slots, "auto", None)
    assert torch.equal(latents[1, 1], torch.cat([key[0, 0], value[0, 0]]))

    threes = torch.full((3, 2, 16), 3.0)
    for name, code in (("fp8", 0x3C), ("fp8_e4m3", 0x3C), ("fp8_e5m2", 0x3E)):  # each is 1.5
        for write, shapes in (
            (cache_ops.reshape_and_cache, [(2, 2, 1, 4, 16), (2, 2, 16, 4)]),
            (cache_ops.reshape_and_cache_flash, [(2, 4, 2, 16)] * 2),
        ):
            caches = [torch.zeros(shape, dtype=torch.uint8) for shape in shapes]
            write(
                key=threes,
                value=2 * threes,
                key_cache=caches[0],
                value_cache=caches[1],
                slot_mapping=slots,
                kv_cache_dtype=name,
                k_scale=2.0,
                v_scale=torch.tensor([4.0, 4.0]),
            )
            assert all((cache == code).sum() == 64 for cache in caches)
        latents = torch.zeros(2, 4, 32, dtype=torch.uint8)
        cache_ops.concat_and_cache_mla(
            kv_c=threes[:, 0],
            k_pe=threes[:, 1],
            kv_cache=latents,
            slot_mapping=slots,
            kv_cache_dtype=name,
            scale=torch.tensor(2.0),
        )
        assert (latents == code).sum() == 64

    keys, values = torch.randn(2, 6, 4, 2, 8)
    cache_ops.copy_blocks([keys], [values], [0], [1])
    cache_ops.copy_blocks(key_caches=[keys], value_caches=[values], src=[1], dst=[2])
    cache_ops.copy_blocks([keys], [values], torch.tensor([[2, 3]]))
    cache_ops.copy_blocks([keys], [values], block_mapping=torch.tensor([[3, 4]]))
    cache_ops.copy_blocks([keys], [], [4], [5])
    assert (keys == keys[0]).all() and (values[:5] == values[0]).all()
    with raises(OutOfRangeError):
        cache_ops.reshape_and_cache_flash(key, value, *flash, torch.tensor([16, 0, 1]))
    cache_ops.check_indices("cpu")
    cache_ops.check_indices(device="cpu")


def indexes():
    keys = [bytes([number]) * 32 for number in range(6)]
    for index in (PageIndex(4), PageIndex(pages=4, page_size=256, eviction="lru")):
        first = index.reserve(keys[:2])
        assert isinstance(first, Reservation) and (first.keys, first.evicted) == (keys[:2], [])
        index.publish(first.keys)
        index.touch(first.keys)
        assert index.lookup(keys) == 2 and index.hold(keys) == first.pages
        rest = index.reserve(keys)
        assert (rest.positions, rest.unplaced) == ([2, 3], 2)
        index.abandon(rest.keys[1:])
        index.abandon(keys=rest.keys[:1])
        index.publish(keys=index.reserve(keys=[keys[2]], parent=keys[1]).keys)
        index.touch(keys=keys)
        assert index.lookup(keys=keys) == len(index.hold(keys=keys)) == 3
        index.release(keys[:3])
        index.release(keys=keys[:2])
        assert index.evict(1) + index.evict(count=1) == [keys[2], keys[1]]
        stats = index.stats()
        assert isinstance(stats, PageIndexStats)
        assert (stats.pages, stats.free_pages, stats.evictable_pages) == (4, 3, 1)
        assert stats.evictions == 2


def scrape(collector):
    registry = prometheus_client.CollectorRegistry()
    registry.register(collector)
    return lambda name, **labels: registry.get_sample_value(f"kvtier_{name}", labels)


def metrics(cache):
    """The cache is the one that `tiers` has used."""
    collector = kvtier.metrics.Collector(source=cache, labels={"rank": "0"})
    others = new_cache()[0], new_cache()[0]
    collector.add(others[0])
    collector.add(source=others[1], labels={"rank": "1"})
    value = scrape(collector)
    assert [value("requests_total", rank=rank) for rank in "01"] == [4, 0]
    assert value("hit_tokens_total", rank="0", tier="host") == 12
    assert value("latency_seconds_bucket", rank="0", operation="load", le="+Inf") == 1
    storage = """queued_pages prefetch_pages stored_pages_total dropped_stores_total
        failed_stores_total fetched_pages_total failed_fetches_total"""
    for name in storage.split():
        assert value(f"storage_{name}") == 0, name
    assert value("input_tokens_total") == value("dropped_backups_total") == 0
    for label, choices, names in (
        ("tier", "device host storage", "hit_tokens_total"),
        ("tier", "device host", "pages free_pages evictable_pages cached_pages evictions_total"),
        ("operation", "backup load store fetch", "latency_seconds_count latency_seconds_sum"),
        ("direction", "backup load", "transfers_total failed_transfers_total transfer_bytes_total"),
        ("direction", "backup load", "transfer_busy_seconds_total transfer_mean_run_pages"),
    ):
        for name in names.split():
            assert all(value(name, **{label: each}) is not None for each in choices.split()), name


def tiers():
    cache, gpu = new_cache(
        backup="write_through",
        eviction="learned",
        max_events=100,
        staging_bytes=MIB,
        path="auto",
        max_kernel_blocks=1,
        store=None,
    )
    assert cache.available_pages == 4
    assert [serve(cache, gpu, PROMPT) for _ in range(2)] == [hit(), hit(device=12)]
    serve(cache, gpu, range(16))
    assert cache.lookup(torch.tensor(PROMPT)).tokens == 12
    assert cache.lookup(tokens=PROMPT, scope=RequestScope(salt="other")) == hit()
    assert serve(cache, gpu, PROMPT) == hit(host=12)
    cache.drain(timeout=60)

    stats = cache.stats()
    assert isinstance(stats, CacheStats) and isinstance(stats.device, TierStats)
    assert (stats.requests, stats.input_tokens, stats.dropped_backups) == (4, 55, 0)
    device = stats.device
    assert (device.pages, device.free_pages, device.evictable_pages) == (4, 1, 3)
    assert (device.cached_pages, device.hit_tokens, device.evictions) == (3, 12, 7)
    assert stats.host.cached_pages == 7 and stats.transfers.load.bytes == 3 * 512
    assert isinstance(stats.load_latency, LatencyHistogram) and sum(stats.load_latency.counts) == 1
    assert stats.backup_latency.sum_seconds > 0
    metrics(cache)

    keys = PageHasher(IDENTITY, GEOMETRY).keys(PROMPT)
    feed = cache.take_events()
    assert isinstance(feed, CacheEvents) and isinstance(feed.events[0], CacheEvent)
    seen = {(event.kind, event.tier, event.key, event.parent) for event in feed.events}
    assert {("stored", "host", keys[0], None), ("removed", "device", keys[1], keys[0])} <= seen
    assert feed.lost == 0

    with cache.pin(tokens=PROMPT[:4], scope=None) as pinned:
        assert isinstance(pinned, Prefix) and pinned.hit == hit(device=4)
        cache.clear("device")
        assert cache.lookup(PROMPT) == hit(device=4, host=8)
        cache.clear(tier="host")
        assert cache.pin(PROMPT).cached_tokens == 4
    cache.set_weights_version("v2")
    assert serve(cache, gpu, PROMPT) == hit()
    prefix = cache.match(tokens=PROMPT, scope=None)
    prefix.truncate(11)
    prefix.truncate(tokens=7)
    assert serve(cache, gpu, PROMPT, prefix) == hit(device=4)
    cache.set_weights_version(version=b"v3")
    assert cache.lookup(PROMPT) == hit()
    cache.close()
    with raises(FailedPreconditionError):
        cache.match(PROMPT)

    for backup, uses in (("write_back", 1), ("selective", 2)):
        cache, gpu = new_cache(backup=backup, eviction="lru")
        for prompt in [PROMPT] * uses + [range(16)]:
            serve(cache, gpu, prompt)
        assert serve(cache, gpu, PROMPT) == hit(host=12)


def steps():
    gpu = DevicePool(GEOMETRY, device="cpu", pages=8)
    cache = KvCache(device_pool=gpu, host_pool=HostPool(gpu, ratio=2))
    one, two = cache.begin(cache.match(range(6))), cache.begin(prefix=cache.match([7, 8]))
    assert isinstance(one, Sequence) and (one.computed_tokens, one.known_tokens) == (0, 6)
    with raises(ResourceExhaustedError):
        cache.prepare([(one, 100)])
    cache.prepare([(one, 6)]).close()

    step = cache.prepare(batch=[(one, 6), (two, 2)], stream=None)
    assert isinstance(step, Step)
    assert (step.rows, step.tokens, step.max_pages, step.total_pages) == (2, 8, 2, 3)
    tables = torch.empty(2, 3, dtype=torch.int32)
    offsets, pages, lengths = torch.empty(3, 3, dtype=torch.int32)
    slots, narrow_slots = torch.empty(9, dtype=torch.int64), torch.empty(9, dtype=torch.int32)
    step.fill_page_tables(tables=tables, padding=-7)
    step.fill_page_tables_csr(offsets, pages)
    step.fill_page_tables_csr(offsets=offsets, pages=pages)
    step.fill_lengths(lengths)
    step.fill_lengths(lengths=lengths)
    step.fill_slots(slots)
    step.fill_slots(slots=narrow_slots)
    step.wait_layer(0)
    step.wait_layer(layer=1, stream=None)
    step.wait(stream=None)
    (a, b, c), values = pages.tolist(), gpu.layer(1)[1]
    values[b] = 3
    step.commit(stream=None)
    assert tables.tolist() == [[a, b, -7], [c, -7, -7]] and (one.pages, two.pages) == ([a, b], [c])
    assert offsets.tolist() == [0, 2, 3] and lengths.tolist() == [6, 2, 0]
    expected = [*range(4 * a, 4 * a + 4), 4 * b, 4 * b + 1, 4 * c, 4 * c + 1, -1]
    assert slots.tolist() == narrow_slots.tolist() == expected
    two.close()

    fork = one.fork()
    fork.append([6])
    fork.append(tokens=torch.tensor([7, 8]))
    one.suspend()
    assert one.pages == []
    with cache.prepare([(one, 0), (fork, 3)]) as step:
        step.wait(None)
        step.commit(None)
    assert one.pages[1] != fork.pages[1] and cache.lookup(range(9)).tokens == 8
    assert all((values[each.pages[1], :2] == 3).all() for each in (one, fork))
    fork.truncate(8)
    fork.truncate(tokens=7)
    assert (fork.computed_tokens, fork.known_tokens) == (7, 7)
    one.check()


def use_store(store):
    assert isinstance(store, PageStore)
    store.put(["one"], [b"1111"])
    store.put(keys=[b"two"], pages=[torch.tensor([2], dtype=torch.int32)], timeout=60)
    assert store.contains(["one", "three"]) == [True, False]
    one, two = bytearray(4), torch.zeros(1, dtype=torch.int32)
    assert store.get([b"one"], [one]) == store.get(keys=["two"], pages=[two], timeout=60) == [True]
    assert (one, two.item()) == (b"1111", 2)
    store.erase(["one"])
    store.erase(keys=["two"], timeout=None)
    assert store.contains(keys=["one", "two"], timeout=60) == [False, False]

    writer, gpu = new_cache(
        store=store, max_queued_pages=64, max_prefetch_pages=8, store_timeout=60, fetch_threads=1
    )
    with writer:
        serve(writer, gpu, PROMPT)
        writer.drain(60)
        wrote = writer.stats().storage
    assert isinstance(wrote, StorageStats) and (wrote.stored_pages, wrote.queued_pages) == (3, 0)
    assert wrote.dropped_stores == wrote.failed_stores == 0 < sum(wrote.store_latency.counts)

    reader, gpu = new_cache(store=store)
    with reader, reader.start_prefetch(tokens=PROMPT, scope=None) as prefetch:
        reader.drain()
        assert isinstance(prefetch, Prefetch) and prefetch.done()
        assert serve(reader, gpu, PROMPT, prefetch.take(timeout=60)) == hit(storage=12)
        read = reader.stats().storage
    assert (read.hit_tokens, read.fetched_pages, read.failed_fetches) == (12, 3, 0)
    assert read.prefetch_pages == 0 < sum(read.fetch_latency.counts)
    store.close()


def valkey_url():
    """None without a server, or in a build without hiredis."""
    if not (server := os.environ.get("OPEN_SERVER")):
        return None
    try:
        open_store(f"redis://{server}").close()
    except Error as error:
        if error.code == "UNIMPLEMENTED":
            return None
        raise
    return f"redis://{server}"


def stores():
    folder = SCRATCH.as_uri()
    use_store(open_disk_store(SCRATCH / "a", bytes=MIB))
    use_store(
        open_disk_store(directory=str(SCRATCH / "b"), bytes=MIB, direct_io=False, io_uring=False)
    )
    use_store(open_store(url=f"{folder}/c?size=1MiB"))
    use_store(stack_stores([open_store(f"{folder}/d?size=1MiB"), f"{folder}/e?size=2MB"]))
    with stack_stores(stores=[f"{folder}/d?size=1MiB", f"{folder}/e?size=2MB"]) as stack:
        assert stack.contains(PageHasher(IDENTITY, GEOMETRY).keys(PROMPT)) == [True] * 3
    if url := valkey_url():
        use_store(open_store(f"{url}/1?prefix=python:&expiry=12h"))


def what_was_stored():
    """Some of the requests of cpp/stored.cc, as Python spells them."""
    binary = b"\0\xff\n"
    media = [("image", 1, 2), ("sound", 3, 4), ("film", 8, 90)]
    media = [Media(digest=digest, position=at, tokens=tokens) for digest, at, tokens in media]
    mla = KvGeometry.mla(layers=2, latent_dim=24, rope_dim=8, page_size=4)
    side = [PlaneSpec(layer=1, page_bytes=20, token_rows=True)]
    requests = {
        "mha": (GEOMETRY, {}, None),
        "mla-rank": (mla, {"model": "other", "rank": 3, "ranks": 8}, None),
        "mla-side-plane": (mla.with_side_planes(side), {}, None),
        "rank": (GEOMETRY, {"rank": 1, "ranks": 2}, None),
        "stage": (GEOMETRY, {"first_layer": 40}, None),
        "version": (GEOMETRY, {"weights_version": "v2"}, None),
        "adapter": (GEOMETRY, {}, RequestScope(adapter="adapter")),
        "salt": (GEOMETRY, {}, RequestScope(salt="salt")),
        "media": (GEOMETRY, {}, RequestScope(media=media)),
        "binary": (
            GEOMETRY,
            {"model": binary, "weights_version": binary},
            RequestScope(
                adapter=binary, salt=binary, media=[Media(digest=binary, position=0, tokens=1)]
            ),
        ),
    }
    lines = (DATA / "keys.txt").read_text().splitlines()
    shutil.copytree(DATA / "disk", SCRATCH / "stored")
    urls = [f"{SCRATCH.as_uri()}/stored?size=1MiB", valkey_url()]
    for name, (geometry, fields, scope) in requests.items():
        identity = dataclasses.replace(IDENTITY, **fields)
        hasher = PageHasher(identity=identity, geometry=geometry)
        key = hasher.keys(tokens=PROMPT, scope=scope)[-1]
        digests = hasher.keys_from_digests(digests=["a", b"\xfe" * 40], scope=scope)
        assert f"{name} {key.hex()} {digests[-1].hex()}" in lines, name
        assert hasher.keys_from_digests([b"a"], scope=scope) == digests[:1]
        for url in filter(None, urls):
            cache, gpu = new_cache(geometry, identity=identity, store=url, staging_bytes=MIB)
            with cache, cache.start_prefetch(PROMPT, scope=scope) as prefetch:
                assert serve(cache, gpu, PROMPT, prefetch.take(60)) == hit(storage=12), (name, url)


def released_identity(model, weights_version):
    """What PrefixCache filed pages under. It depends on transformers, so no store can be kept."""
    config = model.config.to_dict()
    for incidental in ("_name_or_path", "transformers_version"):
        config.pop(incidental, None)
    digest = hashlib.sha256()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().numpy().tobytes())
    return ModelIdentity(
        model=f"{type(model).__name__} in torch.float32 on cpu, with autocast off "
        f"{json.dumps(config, sort_keys=True, default=str)} "
        f"{model.name_or_path if weights_version else digest.hexdigest()}",
        weights_version=weights_version or "",
    )


def hugging_face():
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.5,
        eos_token_id=None,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    geometry = KvGeometry.mha(layers=2, kv_heads=2, head_dim=8, dtype="float32", page_size=8)
    prompt = torch.arange(1, 21)[None]
    mask = torch.ones_like(prompt)
    expected = model.generate(prompt, max_new_tokens=3)
    scope = RequestScope(salt="tenant")

    for version in (None, "v1"):
        url = f"{SCRATCH.as_uri()}/model-{version}?size=1MiB"
        options = {"device_bytes": MIB, "host_bytes": MIB, "page_size": 8}
        with kvtier.transformers.PrefixCache(
            model, store=url, weights_version=version, **options
        ) as cache:
            assert torch.equal(cache.generate(prompt, mask, max_new_tokens=3), expected)
            assert cache.restore(prompt).get_seq_length() == 16
            assert cache.restore(input_ids=prompt, scope=scope).get_seq_length() == 0
            assert cache.kv_cache.lookup(prompt[0]) == hit(device=16)

        with open_store(url) as store:
            keys = PageHasher(released_identity(model, version), geometry).keys(prompt[0])
            assert store.contains(keys) == [True, True]
            cache = kvtier.transformers.PrefixCache(
                model=model, store=store, weights_version=version, **options
            )
            output = cache.generate(
                input_ids=prompt, attention_mask=mask, scope=None, max_new_tokens=3
            )
            assert torch.equal(output, expected) and cache.stats().storage.hit_tokens == 16
            assert scrape(kvtier.metrics.Collector(cache))("requests_total") == 1
            cache.close()


def engines():
    """The names by which the engines load the adapters. Neither engine need be installed."""
    name = "kvtier.engines.vllm"
    if importlib.util.find_spec("vllm"):
        assert isinstance(importlib.import_module(name).KvtierSpec, type)
    else:
        assert "KvtierSpec" in importlib.util.find_spec(name).loader.get_source(name)

    plugin = kvtier.engines.sglang_plugin
    (point,) = importlib.metadata.entry_points(group="sglang.srt.plugins", name="kvtier")
    assert plugin.TESTED_VERSIONS
    for register in (plugin.register, point.load()):
        os.environ["KVTIER_SGLANG"] = "0"
        assert register() is None
        if not importlib.util.find_spec("sglang"):
            os.environ["KVTIER_SGLANG"] = "1"
            with raises((ImportError, SystemExit)):
                register()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    package()
    geometries()
    pools()
    transfers()
    kernels()
    indexes()
    tiers()
    steps()
    stores()
    what_was_stored()
    hugging_face()
    engines()
