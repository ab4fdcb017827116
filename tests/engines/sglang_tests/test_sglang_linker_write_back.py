"""With --hicache-write-policy write_back, a page goes to the host when the device evicts it."""

import functools
import random

import pytest
from sglang_models import DEVICE_PAGES, MODELS
from sglang_scheduler import cached_pages, clear, held_pages, prompt

from host_client import eventually
from kvtier import _core
from kvtier.engines.sglang import _hits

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
