"""With "backup_policy": "write_back", a block goes to the host when the GPU evicts it."""

import contextlib
import functools
import subprocess
import time

import pytest
from host_server import eventually
from stand_in_engine import Engine, play_random_traffic, prompt
from stand_in_worker import IS_0_35
from test_hints import hint
from vllm.config import KVEventsConfig, LoRAConfig
from vllm.lora.request import LoRARequest

import kvtier
from kvtier._command import EXECUTABLE

# vLLM keeps one of the GPU's blocks for padding. A prompt of 150 tokens takes 10, and fills 9.
GPU_BLOCKS = 21
EVENTS = KVEventsConfig(enable_kv_cache_events=True, publisher="null")


@pytest.fixture
def start(start_engine):
    if IS_0_35:
        pytest.skip("write-back needs vLLM 0.36")
    return functools.partial(start_engine, gpu_blocks=GPU_BLOCKS, backup_policy="write_back")


def flood(engine, seed=100):
    """Takes all of the GPU's blocks."""
    engine.run(prompt(seed, 315))


@pytest.mark.parametrize(("model", "ranks"), [("gqa", 1), ("gqa", 2), ("mla", 2)])
def test_other_engines_and_the_store_get_a_block_once_it_is_evicted(
    start, serve, tmp_path, model, ranks
):
    server = serve("16MiB", "--store", f"file://{tmp_path}?size=64MiB")
    engine, other = (start(model, ranks=ranks, server=server.socket) for _ in range(2))
    engine.run(prompt(1, 150))
    assert engine.chunks("cached") == 0
    flood(engine)
    engine.check_nothing_leaked()
    assert engine.chunks("cached") == 9
    assert other.run(prompt(1, 150)) == 144
    eventually(lambda: server.pool()["stored_pages"] == 9)


@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_a_loop_that_fits_only_both_tiers_together(start, policy):
    engine = start(connector=True, cpu_blocks_to_use=38, backup_policy=policy)
    hits = [engine.run(prompt(turn % 5, 150)) for turn in range(15)]
    assert (hits[5:] == [144] * 10) == (policy == "write_back")


def test_a_loaded_block_makes_room_before_any_that_the_gpu_lacks(start):
    engine = start(connector=True, gpu_blocks=30, cpu_blocks_to_use=18, eviction_policy="lru")
    for seed in (1, 2):
        engine.run(prompt(seed, 150))
    flood(engine)
    engine.forget_gpu_cache()
    hits = [engine.run(prompt(seed, 150)) for seed in (3, 2, 4, 1)]
    assert hits == [0, 144, 0, 144]


@pytest.mark.parametrize("fault", ["at once", "midway"])
def test_a_store_that_fails_on_one_rank_is_no_hit(link, start, fault):
    engine = start(connector=True, ranks=2)
    engine.run(prompt(1, 150))
    link.fault = lambda direction, rank: fault if rank == 1 else None
    flood(engine)
    link.fault = lambda direction, rank: None
    engine.check_nothing_leaked()
    assert engine.run(prompt(1, 150)) == 0


def test_a_late_store_of_ancestors_ends_before_their_blocks_are_reused(link, start):
    engine = start(connector=True)
    link.lag = lambda direction, rank: 50 if direction == "backup" else 0
    engine.run(prompt(1, 150))
    flood(engine)
    assert engine.run(prompt(1, 150)) == 144


def test_a_reset_abandons_the_stores_in_flight(link, start, serve):
    engine = start(server=serve().socket, weights_never_change=True)
    link.lag = lambda direction, rank: 50
    engine.run(prompt(1, 150))
    request = engine.add(prompt(2, 150), new_tokens=8)
    engine.step_until(lambda: link.in_flight("backup"))
    engine.core.abort_requests([request.request_id])
    assert engine.core.reset_prefix_cache(reset_connector=True)
    for worker in engine.workers:
        worker.memory.fill_(0x5A)
    engine.check_nothing_leaked()
    assert engine.run(prompt(1, 150)) == 0


def drop_hashes(engine):
    """As vLLM does after a fault."""
    engine.core.scheduler.kv_cache_manager.evict_blocks(set(range(1, GPU_BLOCKS)))


@pytest.mark.parametrize("forget", [Engine.forget_gpu_cache, drop_hashes])
def test_blocks_that_the_gpu_has_forgotten_are_not_stored(start, forget):
    engine = start(connector=True)
    for seed in range(8):
        engine.run(prompt(seed, 150))
        forget(engine)
    assert engine.chunks("cached") == 0
    assert len(engine.core.scheduler.connector._write_back._chunks) <= 2 * GPU_BLOCKS


@pytest.mark.parametrize(
    ("forget", "transfer"),
    [(Engine.forget_gpu_cache, {"max_offload_tokens": 0}), (drop_hashes, None)],
)
def test_a_changed_adapter_is_not_stored_under_the_keys_of_the_old(
    start, serve, tmp_path, forget, transfer
):
    """vLLM's own hashes have only its name and path."""
    (tmp_path / "adapter_model.safetensors").write_text("one")
    time.sleep(0.02)
    socket = serve().socket
    engine, other = (start(server=socket, config={"lora_config": LoRAConfig()}) for _ in range(2))
    old, new = (LoRARequest("sql", 1, str(tmp_path), load_inplace=each) for each in (False, True))
    engine.run(prompt(1, 150), lora_request=old)
    forget(engine)
    engine.load_weights("two")
    engine.run(prompt(1, 150), lora_request=new, transfer=transfer)
    flood(engine)
    assert other.run(prompt(1, 150), lora_request=old) == 0


def test_of_two_blocks_with_one_hash_it_stores_the_one_that_vllm_would_use(start):
    """The other is unwritten if its request was preempted, by priority, in the step that had it."""
    engine = start(connector=True)
    engine.run(prompt(1, 160))
    again = engine.add(prompt(1, 160))
    engine.step()
    (blocks,) = engine.core.scheduler.kv_cache_manager.get_block_ids(again.request_id)
    engine.drain()
    for cache in engine.workers[0].caches.values():
        cache[blocks[9]] = 0
    engine.run(prompt(1, 165))
    flood(engine)
    assert engine.run(prompt(1, 165)) == 160


def test_a_block_that_was_loaded_behind_a_gpu_hit_goes_back_with_its_ancestors(start, serve):
    server = serve()
    engine, other = (start(server=server.socket) for _ in range(2))
    engine.run(prompt(1, 150))
    flood(engine)
    engine.run(prompt(1, 40))
    assert engine.run(prompt(1, 150)) == 144
    subprocess.run([EXECUTABLE, "clear", "--socket", server.socket], check=True)
    engine.run(prompt(2, 170))
    assert other.run(prompt(1, 150)) == 144


@pytest.mark.parametrize("role", ["kv_producer", "kv_consumer"])
def test_it_is_refused_beside_a_connector_whose_loads_do_not_wait(start, tmp_path, role):
    """vLLM takes a consumer's loads for such, as NIXL's are, unless it says otherwise."""
    options = {"shared_storage_path": str(tmp_path)}
    beside = {"kv_connector": "ExampleConnector", "kv_connector_extra_config": options}
    refusal = pytest.raises(kvtier.InvalidArgumentError, match="another connector loads into")
    with refusal if role == "kv_consumer" else contextlib.nullcontext():
        start(connector=True, beside=beside | {"kv_role": role})


def test_a_retained_prompt_is_stored_at_once(start):
    engine = start(connector=True, cpu_blocks_to_use=40)
    engine.run(prompt(1, 70), kv_hints=hint("retain"))
    assert engine.chunks("held") == 4


@pytest.mark.parametrize(
    "options",
    [{}, {"async_scheduling": True}, {"ranks": 2, "offload_prompt_only": False}],
    ids=str,
)
def test_random_traffic_reuses_only_right_bytes(link, start, options):
    engine = start(connector=True, gpu_blocks=32, cpu_blocks_to_use=60, **options)
    served = play_random_traffic(engine, link)
    assert sum(request.num_preemptions for request in served) > 0
    assert engine.metrics["vllm:kv_offload_load_bytes"] > 0
    assert engine.metrics["vllm:kv_offload_kvtier_evictions"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backup_policy": "exclusive"}, "backup_policy is 'exclusive'; it must be"),
        ({"model": "sliding window"}, "other layers than those of one group of full attention"),
        ({"blocks_per_chunk": 2}, 'cannot be "write_back": block_size or'),
        ({"cache": {"enable_prefix_caching": False}}, "without prefix caching"),
        ({"config": {"kv_events_config": EVENTS}}, "KV events"),
        *([({}, "before 0.36, vLLM may zero")] if IS_0_35 else []),
        *([] if IS_0_35 else [({"access_mode": "read"}, "access_mode nothing is stored")]),
    ],
)
def test_what_it_cannot_serve_is_refused(start_engine, options, message):
    with pytest.raises(kvtier.InvalidArgumentError, match=message):
        start_engine(connector=True, **{"backup_policy": "write_back"} | options)
