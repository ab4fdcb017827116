"""With --hicache-write-policy write_back, a page goes to the host when the device evicts it."""

import functools
import itertools
import random
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang_models import DEVICE_PAGES, MODELS
from sglang_scheduler import cached_pages, clear, held_pages, prompt

from host_client import eventually
from kvtier import _core
from kvtier.engines.sglang import _hits
from kvtier.engines.sglang._streams import CopyStream

WITH_ONE_POOL = [name for name in MODELS if not name.startswith(("window", "recurrent"))]


@pytest.fixture
def start(start):
    return functools.partial(start, hicache_write_policy="write_back")


@pytest.mark.parametrize("model", WITH_ONE_POOL)
def test_other_engines_and_the_store_get_a_page_once_it_is_evicted(machine, start, model):
    machine.serve("--store", machine.disk(size="64MiB"), size="16MiB")
    engine, other = start(MODELS[model]), start(MODELS[model])
    tokens = 8 * engine.page_size
    engine.run(prompt(1, tokens))
    assert cached_pages(machine) == 0
    engine.empty_device()
    assert (cached_pages(machine), held_pages(machine)) == (8, 0)
    assert other.run(prompt(1, tokens + 1)) == tokens
    clear(machine)
    assert engine.run(prompt(1, tokens + 1)) == tokens


@pytest.mark.parametrize(("policy", "hit"), [("write_through", 0), ("write_back", 64)])
def test_the_host_adds_to_a_device_of_its_own_size(machine, start, policy, hit):
    machine.serve(pages=DEVICE_PAGES)
    engine = start(hicache_write_policy=policy)
    for topic in range(5):
        engine.run(prompt(topic, 64))
    assert engine.run(prompt(0, 65)) == hit


def test_slots_are_not_reused_until_their_copy_has_ended(machine, start):
    machine.serve(pages=128)
    engine, stream = start(), _core.Stream("cpu")
    engine.run(prompt(1, 160))
    engine.linker._backups._ready_stream = lambda: stream._sleep(300) or stream
    engine.run(prompt(2, 160))
    assert engine.run(prompt(1, 161)) == 160


def test_an_eviction_only_orders_the_streams_and_a_look_up_waits_for_its_own_pages(machine, start):
    machine.serve(pages=128)
    engine, copies, schedule = start(), _core.Stream("cpu"), _core.Stream("cpu")
    engine.run(prompt(1, 32))
    engine.linker._backups._ready_stream = lambda: copies._sleep(1500) or copies
    engine.linker.pools["kv"].wait = lambda transfer: transfer.wait(schedule)
    engine.evict(32)
    assert engine.promise(prompt(2, 33)).host_hit_length == 0
    engine.poll()
    assert engine.linker.pools["kv"].cache.stats().evictable_pages == 0
    assert engine.run(prompt(1, 33)) == 32


def evict_with_a_slow_copy(engine):
    """As on a GPU, where only a stream waits for it. Returns whether it has been published."""
    copies, schedule = _core.Stream("cpu"), _core.Stream("cpu")
    engine.linker._backups._ready_stream = lambda: copies._sleep(300) or copies
    engine.linker.pools["kv"].wait = lambda transfer: transfer.wait(schedule)
    engine.evict(32)
    return lambda: engine.linker.pools["kv"].cache.stats().evictable_pages == 8


def test_a_server_that_turns_to_decode_frees_slots_only_after_their_copy(machine, start):
    """A prefill server writes into them, behind none of its streams."""
    machine.serve(pages=128)
    engine = start()
    engine.run(prompt(1, 32))
    engine.context.override("role_switch.flip", disaggregation_mode="decode")
    assert evict_with_a_slow_copy(engine)()


def test_the_device_memory_is_released_only_after_the_copies_that_read_it(machine, start):
    """SGLang's own method unmaps it right after it has asked whether the engine is idle."""
    machine.serve(pages=128)
    engine = start()
    engine.run(prompt(1, 32))
    is_published = evict_with_a_slow_copy(engine)

    def is_fully_idle(ignore_waiting):
        raise InterruptedError(f"published: {is_published()}")

    scheduler = SimpleNamespace(tree_cache=engine.tree, pause_state=SimpleNamespace(paused=False))
    updater = SimpleNamespace(scheduler=scheduler, is_fully_idle=is_fully_idle)
    with pytest.raises(InterruptedError, match="published: True"):
        SchedulerWeightUpdaterManager.release_memory_occupation(updater, None)


def test_a_loaded_page_makes_room_before_any_that_the_device_lacks(machine, start):
    machine.serve(pages=32)
    engine = start()
    for topic in (1, 2, 3, 4):
        engine.run_afresh(prompt(topic, 33))
    engine.empty_device()
    engine.run(prompt(5, 33))
    assert engine.run(prompt(4, 33)) == 32
    engine.evict(32)
    engine.poll()
    cache = engine.linker.pools["kv"].cache
    assert cache.stats().evictions == 8
    hits = [engine.promise(prompt(topic, 33)).host_hit_length for topic in (1, 2)]
    assert hits == [32, 32]
    engine.linker._promises.drop_all()
    assert [engine.promise(prompt(topic, 33)).host_hit_length for topic in (3, 5)] == [32, 32]


def test_a_prefill_evicts_for_the_next(machine, start):
    machine.serve(pages=128)
    engine = start()
    for topic in range(16):
        engine.run(prompt(topic, 32))
        assert engine.model.allocator.available_size() >= 32
    assert engine.run(prompt(0, 33)) == 32


class Ready(NamedTuple):
    indices_ready: int
    forward_done: int

    def wait(self, stream):
        stream.append(self)


def test_only_the_backups_beside_a_launch_do_not_wait_for_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: [])
    clock = itertools.count()
    stream = CopyStream("cuda:0", lambda: Ready(*[next(clock)] * 2))
    stream.note_launch_is_next()
    with stream.beside_launch():
        stream.ready()
    assert stream.ready() == [(1, 0), (2, 2)]


def test_making_room_for_a_hit_costs_other_promises_but_not_that_hit(machine, start, monkeypatch):
    monkeypatch.setattr(_hits, "_PROMISE_SECONDS", 600)
    machine.serve(pages=40)
    engine = start()
    engine.run(prompt(1, 120))
    engine.run(prompt(2, 40))
    engine.run_afresh(prompt(3, 120))
    assert engine.promise(prompt(2, 41)).host_hit_length == 40
    assert engine.run(prompt(1, 121)) == 120
    assert held_pages(machine) == 0
    assert engine.promise(prompt(3, 121)).host_hit_length == 40


def test_the_policy_hears_of_evicted_pages(machine, start):
    """A page that no use has named outlasts one that has been used, however old it is."""
    machine.serve(pages=24)
    engine = start()
    for topic in (1, 2, 2, 3, 4):
        engine.run_afresh(prompt(topic, 33))
    engine.empty_device()
    hits = [engine.promise(prompt(topic, 33)).host_hit_length for topic in (1, 2, 3, 4)]
    assert hits == [0, 32, 32, 32]


def test_a_flush_writes_nothing(machine, start):
    machine.serve(pages=64)
    engine = start()
    engine.run(prompt(1, 32))
    engine.flush()
    assert cached_pages(machine) == 0


def test_eviction_goes_on_without_a_server_and_uses_the_next(machine, start):
    server = machine.serve(pages=64)
    engine = start()
    engine.run(prompt(1, 32))
    server.end()
    assert engine.run_afresh(prompt(1, 33)) == 0
    machine.serve(pages=64)
    eventually(lambda: engine.linker.pools["kv"].cache.connected)
    engine.update_linker(attach=False)
    engine.update_linker(attach=True)
    assert engine.run_afresh(prompt(1, 33)) == 32


@pytest.mark.parametrize(("core", "host_pages"), [("rust", 12), ("rust", 96), ("python", 96)])
def test_branching_prompts_reuse_only_right_bytes(machine, start, monkeypatch, core, host_pages):
    monkeypatch.setenv("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", core)
    machine.serve(pages=host_pages)
    engines, chance, prompts, loaded = [start(), start()], random.Random(0), [[1]], 0
    assert ("Rust" in type(engines[0].tree.tree_core).__name__) == (core == "rust")
    for _ in range(100):
        earlier = chance.choice(prompts[-8:])
        kept = chance.choice([len(earlier), chance.randint(1, len(earlier))])
        prompts.append([*earlier[:kept], *chance.choices(range(99), k=chance.randint(1, 40))][:120])
        loaded += chance.choice(engines).run(prompts[-1])
        assert held_pages(machine) == 0
    assert loaded > 0
    for engine in engines:
        engine.empty_device()
