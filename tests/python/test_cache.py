"""Keys, PageIndex, the stores, KvCache and its statistics."""

import hashlib
import logging
import socket

import pytest
import torch
from prometheus_client import CollectorRegistry, generate_latest

import kvtier
from kvtier import Media, RequestScope
from kvtier.metrics import Collector
from support import GEOMETRY, IDENTITY, PROMPT, Engine, hit, planes, refused


def test_a_prompt_is_found_in_each_tier(device, tmp_path):
    url = f"file://{tmp_path}?size=8MiB"
    engine = Engine(device, store=url)
    assert engine.serve(PROMPT) == hit()
    assert engine.serve(PROMPT) == hit(device=12)
    engine.cache.drain()
    engine.cache.clear("device")
    for plane in planes(engine.pool):
        plane.zero_()
    assert engine.cache.lookup(torch.tensor(PROMPT)) == hit(host=12)
    assert engine.serve(PROMPT) == hit(host=12)
    engine.cache.close()
    assert Engine(device, store=url).serve(PROMPT) == hit(storage=12)


def test_scopes_and_weights_versions_keep_pages_apart(device):
    engine = Engine(device)
    engine.serve(PROMPT)
    for scope, tokens in (
        (RequestScope(salt="tenant"), 0),
        (RequestScope(adapter=b"\xff\x00"), 0),
        (RequestScope(media=[Media(digest=b"image", position=9, tokens=2)]), 8),
    ):
        assert engine.cache.lookup(PROMPT, scope=scope).tokens == tokens
    engine.cache.set_weights_version("v2")
    assert engine.cache.lookup(PROMPT).tokens == 0


def test_a_step_that_an_exception_ends_caches_nothing(device):
    cache = Engine(device).cache
    with (
        pytest.raises(ZeroDivisionError),
        cache.begin(cache.match(PROMPT)) as sequence,
        cache.prepare([(sequence, 13)]),
    ):
        assert cache.available_pages == 4
        raise ZeroDivisionError
    assert (cache.available_pages, cache.lookup(PROMPT).tokens) == (8, 0)


def test_a_prefix_holds_its_pages_until_it_is_closed(device):
    engine = Engine(device)
    engine.serve(PROMPT)
    cache = engine.cache
    with cache.pin(PROMPT[:12]) as pinned:
        assert (pinned.cached_tokens, cache.available_pages) == (12, 5)
        with pytest.raises(kvtier.ResourceExhaustedError):
            engine.serve(list(range(24)))
        pinned.truncate(7)
        assert (pinned.hit, cache.available_pages) == (hit(device=4), 7)
    assert cache.available_pages == 8


def test_sequences_fork_roll_back_and_resume(device):
    engine = Engine(device)
    first = engine.cache.begin(engine.cache.match(PROMPT))
    engine.compute(first, PROMPT)
    second = first.fork()
    second.truncate(10)
    second.append([7])
    engine.compute(second, [*PROMPT[:10], 7])
    first.suspend()
    first.append([8])
    engine.compute(first, [*PROMPT, 8])
    assert (first.known_tokens, second.known_tokens) == (14, 11)

    with engine.cache.prepare([(first, 1), (second, 1)]) as step:
        offsets, pages, lengths = (torch.empty(n, dtype=torch.int32) for n in (3, 7, 3))
        step.fill_page_tables_csr(offsets, pages)
        step.fill_lengths(lengths)
        assert (step.rows, step.tokens, step.total_pages) == (2, 2, 7)
        assert (offsets.tolist(), lengths.tolist()) == ([0, 4, 7], [15, 12, 0])
        assert pages.tolist() == first.pages + second.pages
        with refused("lengths.*int32"):
            step.fill_lengths(lengths.long())


def test_events_carry_the_hashers_keys(device):
    engine = Engine(device, max_events=100)
    engine.serve(PROMPT)
    keys = kvtier.PageHasher(IDENTITY, GEOMETRY).keys(PROMPT)
    feed = engine.cache.take_events()
    stored = [
        (event.kind, event.key, event.parent) for event in feed.events if event.tier == "host"
    ]
    assert stored == list(zip(["stored"] * 3, keys, [None, *keys[:2]], strict=True))


@pytest.mark.parametrize(
    ("naming", "call"),
    [
        (r"tokens\[1\]", lambda cache: cache.match([1, "a"])),
        (r"tokens\[0\].*32 bits", lambda cache: cache.match([1 << 31])),
        ("tokens.*one dimension", lambda cache: cache.match(torch.ones(1, 2, dtype=torch.long))),
        ("scope", lambda cache: cache.match([1], scope={"salt": "a"})),
        ("salt", lambda cache: cache.match([1], scope=RequestScope(salt=5))),
        (r"batch\[0\]", lambda cache: cache.prepare([(cache.match([1]), 1)])),
        ("tier", lambda cache: cache.clear("disk")),
    ],
)
def test_a_bad_argument_is_named(naming, call):
    with refused(naming):
        call(Engine("cpu").cache)


def test_prometheus_reads_the_statistics_of_live_caches(device):
    registry = CollectorRegistry(auto_describe=True)
    engines = [Engine(device), Engine(device)]
    collector = Collector(engines[0].cache, labels={"rank": "0"})
    registry.register(collector)
    with refused("labels"):
        collector.add(engines[1].cache, labels={"rank": "0"})
    collector.add(engines[1].cache, labels={"rank": "1"})
    for _ in range(3):
        engines[0].serve(PROMPT)
    engines[0].cache.drain()

    def read(name, rank="0", **labels):
        return registry.get_sample_value(f"kvtier_{name}", {"rank": rank, **labels})

    assert (read("requests_total"), read("requests_total", rank="1")) == (3, 0)
    assert read("hit_tokens_total", tier="device") == 24
    assert read("cached_pages", tier="host") == 3
    assert read("transfer_bytes_total", direction="backup") == 3 * GEOMETRY.page_bytes
    assert read("latency_seconds_bucket", operation="backup", le="+Inf") == 1
    assert generate_latest(registry).count(b"# TYPE kvtier_requests_total counter") == 1
    engines[0].cache.close()
    assert read("requests_total") is None


@pytest.mark.parametrize("backup", ["write_back", "exclusive"])
def test_a_flush_saves_what_only_the_device_has(device, tmp_path, backup):
    store = kvtier.open_store(f"file://{tmp_path}?size=8MiB")
    engine = Engine(device, store=store, backup=backup)
    engine.serve(PROMPT)
    engine.cache.drain()
    assert engine.cache.stats().backup_waits == 0
    assert engine.cache.stats().storage.stored_pages == 0
    engine.cache.flush(timeout="1m")
    assert Engine(device, store=store).serve(PROMPT) == hit(storage=12)


def test_a_prefetch_is_awaited_without_being_taken_and_goes_on_when_expedited(device, tmp_path):
    engine = Engine(device, store=f"file://{tmp_path}?size=8MiB", max_prefetch_pages=3)
    prompts = [PROMPT, [*PROMPT[1:], 1], [*PROMPT[2:], 1, 2]]
    for prompt in prompts:
        engine.serve(prompt)
    engine.cache.drain()
    engine.cache.clear("device")
    engine.cache.clear("host")
    first, second, third = map(engine.cache.start_prefetch, prompts)
    first.wait()
    with pytest.raises(kvtier.DeadlineExceededError):
        second.wait(0.05)
    second.expedite()
    second.wait()
    assert third.take().hit == hit(storage=12)
    assert first.take(0).hit == second.take(0).hit == hit(storage=12)


def test_a_failing_level_shows_in_the_statistics_and_a_gauge(device, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        urls = [f"file://{tmp_path}?size=8MiB", f"redis://:secret@{address}"]
        engine = Engine(device, store=kvtier.stack_stores(list(map(kvtier.open_store, urls))))
        engine.serve(PROMPT)
        engine.cache.drain()
    disk, server = engine.cache.stats().storage.levels
    assert (disk.failing, disk.errors, server.failing) == (False, 0, True)
    assert address in server.name and "secret" not in server.name + server.last_error
    registry = CollectorRegistry()
    registry.register(Collector(engine.cache))
    for place, level in enumerate((disk, server)):
        labels = {"level": str(place), "store": level.name}
        assert registry.get_sample_value("kvtier_store_failing", labels) == place


def test_the_index_files_an_engines_own_hashes():
    keys = [hashlib.sha256(bytes([i])).digest() for i in range(4)]
    index = kvtier.PageIndex(3, page_size=256, eviction="lru")
    fresh = index.reserve(keys)
    assert (fresh.keys, fresh.positions, fresh.unplaced) == (keys[:3], [0, 1, 2], 1)
    assert index.lookup(keys) == 0
    index.publish(keys[:2])
    index.abandon(keys[2:3])
    index.touch(keys)
    assert index.hold(keys) == fresh.pages[:2]
    assert index.evict(2) == []
    index.release(keys[:2])
    assert index.evict(1) == keys[1:2]
    assert index.stats() == kvtier.PageIndexStats(
        pages=3, free_pages=2, evictable_pages=1, evictions=1
    )
    with refused(r"keys\[1\].*32 bytes"):
        index.lookup([keys[0], b"short"])


def test_digests_of_any_length_become_chained_keys():
    hasher = kvtier.PageHasher(IDENTITY, GEOMETRY)
    first, second = (hasher.keys_from_digests([digest, b"same"]) for digest in (b"a", b"bc"))
    assert len({*first, *second}) == 4
    assert hasher.keys_from_digests([b"a"]) == first[:1]


def test_a_store_takes_buffers_and_tensors(tmp_path):
    tensor = torch.randn(100).bfloat16()
    with kvtier.open_disk_store(tmp_path / "far", bytes=8 << 20) as store:
        store.put([b"a", "b"], [b"page", tensor])
        with pytest.raises(kvtier.FailedPreconditionError):
            kvtier.open_disk_store(tmp_path / "far", bytes=8 << 20)
    with kvtier.stack_stores(
        f"file://{tmp_path}/{name}?size=8MiB" for name in ("near", "far")
    ) as store:
        pages = [bytearray(4), torch.empty_like(tensor), bytearray(4)]
        assert store.get(["a", "b", "c"], pages) == [True, True, False]
        assert pages[0] == b"page"
        assert torch.equal(pages[1], tensor)
        store.erase(["a"])
        assert store.contains(["a", "b"]) == [False, True]
        with refused(r"pages\[0\] is read-only"):
            store.get(["b"], [b"page"])


def test_the_librarys_warnings_go_to_logging(tmp_path, caplog, capfd):
    page = b"a page to be damaged" * 100
    with kvtier.open_store(f"file://{tmp_path}?size=8MiB") as store:
        store.put(["key"], [page])
    for segment in tmp_path.glob("segment-*"):
        segment.write_bytes(segment.read_bytes().replace(b"damaged", b"DAMAGED"))
    with kvtier.open_store(f"file://{tmp_path}?size=8MiB") as store:
        assert store.get(["key"], [bytearray(len(page))]) == [False]
    assert ("kvtier", logging.WARNING) in [(log.name, log.levelno) for log in caplog.records]
    assert capfd.readouterr().err == ""
