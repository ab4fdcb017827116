"""Engines find each other's pages, in a server and in its stores, and survive losing them."""

import json
import signal
import socket
import subprocess
import time

import pytest
from host_server import eventually
from stand_in_engine import check_reply, prompt
from stand_in_model import BLOCK_BYTES
from stand_in_worker import IS_0_35
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved

KINDS = pytest.mark.parametrize("model", ["gqa", "sliding window", "only windows", "recurrent"])


@KINDS
@pytest.mark.parametrize("ranks", [1, 2])
def test_replicas_and_restarts_share_their_prefixes(start_engine, serve, model, ranks):
    options = {"server": serve().socket, "ranks": ranks}
    first, second = start_engine(model, **options), start_engine(model, **options)
    assert first.run(prompt(1, 150)) == 0
    assert second.run(prompt(1, 200)) == 144
    first.stop()
    second.stop()
    third = start_engine(model, **options)
    assert third.run(prompt(1, 250)) == 192
    third.check_nothing_leaked()


@pytest.mark.skipif(IS_0_35, reason="vLLM 0.35 does not say which hits it has put off")
def test_a_hit_stays_while_vllm_puts_its_load_off(start_engine, serve):
    server = serve(20 * BLOCK_BYTES, "--eviction", "lru")
    engine = start_engine(server=server.socket, async_scheduling=True)
    other = start_engine(server=server.socket)
    other.run(prompt(1, 150))
    scheduler = engine.core.scheduler
    scheduler.defer_block_free = scheduler.defer_async_loads = True  # as with HiSparse
    engine.add(prompt(2, 8), new_tokens=7)
    engine.step()
    request = engine.add(prompt(1, 150))
    drain, scheduler._drain_deferred_loads = scheduler._drain_deferred_loads, lambda: None
    engine.step_until(lambda: scheduler.deferred_loads)
    for seed in (3, 4, 5):
        other.run(prompt(seed, 150))
    scheduler._drain_deferred_loads = drain
    engine.check_nothing_leaked()
    check_reply(request)
    assert engine.workers[0].computed[request.request_id] == 150 - 144 + 1


def test_replicas_that_compute_one_prompt_together_store_it_once(link, start_engine, serve):
    server = serve()
    engines = [start_engine(server=server.socket) for _ in range(2)]
    link.lag = lambda direction, number: 5
    requests = [engine.add(prompt(1, 250), new_tokens=20) for engine in engines]
    while not all(request.is_finished() for request in requests):
        for engine in engines:
            engine.step()
    for engine in engines:
        engine.drain()
    assert sum(e.metrics["vllm:kv_offload_store_bytes"] for e in engines) == 15 * BLOCK_BYTES
    assert start_engine(server=server.socket).run(prompt(1, 250)) == 240


def test_a_hit_that_cannot_be_scheduled_is_held_for_one_step_only(start_engine, serve):
    server = serve(24 * BLOCK_BYTES, "--eviction", "lru")
    waiting, other = (start_engine(server=server.socket, gpu_blocks=22) for _ in range(2))
    other.run(prompt(1, 200))
    running = waiting.add(prompt(2, 180), new_tokens=100)
    waiting.step_until(lambda: running.num_output_tokens > 5)
    blocked = waiting.add(prompt(1, 200))
    for _ in range(3):
        waiting.step()
    assert server.pool()["held_pages"] == 0
    other.run(prompt(3, 300))
    waiting.check_nothing_leaked()
    check_reply(blocked)
    assert waiting.workers[0].computed[blocked.request_id] > 100


def test_a_hit_stays_while_another_engine_fills_the_pool(link, start_engine, serve):
    server = serve(20 * BLOCK_BYTES)
    loader, other = start_engine(server=server.socket), start_engine(server=server.socket)
    other.run(prompt(1, 150))
    link.lag = lambda direction, number: 10 if direction == "load" else 0
    request = loader.add(prompt(1, 150))
    loader.step()
    for seed in (2, 3):
        other.run(prompt(seed, 300))
    loader.check_nothing_leaked()
    assert loader.workers[0].computed[request.request_id] == 7


@pytest.fixture
def latent_folder(tmp_path):
    config = {
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_hidden_layers": 3,
        "vocab_size": 1000,
        "kv_lora_rank": 64,
        "qk_rope_head_dim": 8,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize("given_a_server", [True, False])
def test_pages_that_are_equal_on_all_ranks_are_kept_once(
    start_engine, serve, latent_folder, given_a_server
):
    size = 9 * 3 * 16 * 72 * 2  # of one rank
    engine = start_engine(
        "equal on all ranks",
        folder=latent_folder,
        ranks=2,
        parallel={"distributed_executor_backend": "mp"},
        connector=True,
        **{"server": serve(size).socket} if given_a_server else {"cpu_bytes_to_use": size},
    )
    engine.run(prompt(1, 150))
    engine.forget_gpu_cache()
    assert engine.run(prompt(1, 150)) == 144
    assert engine.metrics["vllm:kv_offload_store_bytes"] == size
    assert engine.metrics["vllm:kv_offload_load_bytes"] == 2 * size


@KINDS
def test_a_store_outlives_the_server(start_engine, serve, tmp_path, model):
    flags = "--store", f"file://{tmp_path}/disk?size=64MiB"
    server = serve("16MiB", *flags)
    start_engine(model, server=server.socket).run(prompt(1, 150))
    server.terminate()
    assert server.wait(30) == 0
    server = serve("16MiB", *flags)
    engine = start_engine(model, server=server.socket)
    assert engine.run(prompt(1, 200)) == 144
    assert server.pool()["fetched_pages"] > 0
    engine.check_nothing_leaked()


@KINDS
@pytest.mark.parametrize("as_list", [False, True])
def test_a_store_needs_no_server(start_engine, tmp_path, model, as_list):
    url = f"file://{tmp_path}/disk?size=64MiB"
    options = {"store": [url] if as_list else url, "ranks": 2}
    first = start_engine(model, **options)
    first.run(prompt(1, 150))
    first.stop()
    subprocess.run(["flock", tmp_path / "disk", "true"], check=True)  # until its server has ended
    assert start_engine(model, **options).run(prompt(1, 150)) == 144


def test_a_request_may_forgo_the_stores(start_engine, serve, tmp_path):
    server = serve(10 * BLOCK_BYTES, "--store", f"file://{tmp_path}/disk?size=64MiB")
    engine = start_engine(server=server.socket)
    for seed in (1, 2, 3):
        engine.run(prompt(seed, 170))
        eventually(lambda count=10 * seed: server.pool()["stored_pages"] == count)
    engine.forget_gpu_cache()
    assert engine.run(prompt(1, 170), transfer={"kv_load_tiers": []}) == 0
    eventually(lambda: server.pool()["held_pages"] == 0)
    assert engine.run(prompt(2, 170)) == 160


@pytest.fixture
def valkey(tmp_path):
    """The process and its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("Ready to accept" in line for line in process.stdout)
            yield process, f"valkey://127.0.0.1:{port}"
        finally:
            process.kill()


def test_machines_share_through_valkey(start_engine, serve, valkey):
    here, there = (serve("16MiB", "--store", valkey[1]) for _ in range(2))
    start_engine(server=here.socket).run(prompt(1, 150))
    eventually(lambda: here.pool()["stored_pages"] == 9)
    assert start_engine(server=there.socket).run(prompt(1, 150)) == 144


def test_a_silent_store_holds_up_no_other_request(start_engine, serve, valkey):
    store, url = valkey
    server = serve("16MiB", "--store", url)
    engine = start_engine(server=server.socket)
    running = engine.add(prompt(1, 50), new_tokens=40)
    engine.step_until(lambda: running.num_output_tokens > 0)
    store.send_signal(signal.SIGSTOP)
    waiting = engine.add(prompt(2, 150))
    engine.step()
    assert waiting.num_computed_tokens == 0
    made = running.num_output_tokens
    engine.step()
    assert running.num_output_tokens == made + 1 and waiting.num_computed_tokens == 0
    engine.drain()
    check_reply(waiting)


def await_hits(engine, seed):
    """A client attaches again in the background."""

    def hits():
        engine.forget_gpu_cache()
        return engine.run(prompt(seed, 150)) == 144

    eventually(hits)


@KINDS
@pytest.mark.parametrize("direction", ["load", "backup"])
def test_a_server_that_dies_and_returns_costs_misses(link, start_engine, serve, model, direction):
    server = serve()
    engine = start_engine(model, server=server.socket, ranks=2)
    engine.run(prompt(1, 150))
    engine.forget_gpu_cache()
    link.lag = lambda direction, number: 5
    request = engine.add(prompt(1 if direction == "load" else 2, 150), new_tokens=10)
    engine.step_until(lambda: link.in_flight(direction))
    server.kill()
    server.wait()
    engine.drain()
    check_reply(request)
    engine.forget_gpu_cache()
    assert engine.run(prompt(1, 150)) == 0
    serve(socket=server.socket)
    await_hits(engine, 3)
    engine.check_nothing_leaked()


def test_a_server_that_hangs_costs_misses(start_engine, serve):
    server = serve()
    engine = start_engine(server=server.socket)
    engine.run(prompt(1, 150))
    server.send_signal(signal.SIGSTOP)
    time.sleep(0.1)
    for _ in range(3):
        engine.forget_gpu_cache()
        assert engine.run(prompt(1, 150)) == 0
    server.send_signal(signal.SIGCONT)
    await_hits(engine, 1)
    engine.check_nothing_leaked()


def test_a_router_hears_of_another_engines_evictions(start_engine, serve):
    server = serve(9 * BLOCK_BYTES)
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    engine = start_engine(server=server.socket, config={"kv_events_config": events})
    batches = []
    engine.core.scheduler.kv_event_publisher.publish = batches.append
    engine.run(prompt(1, 150))
    start_engine(server=server.socket).run(prompt(2, 70))
    engine.run(prompt(3, 10))
    removed = [
        block
        for batch in batches
        for event in batch.events
        if isinstance(event, BlockRemoved) and event.medium == "CPU"
        for block in event.block_hashes
    ]
    assert len(removed) == 4
