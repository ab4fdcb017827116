"""Failures, aborts, preemption, resets and sleep cost no correctness and leak nothing."""

import pytest
from stand_in_engine import check_reply, play_random_traffic, prompt

FAULTS = pytest.mark.parametrize("fault", ["at once", "midway"])


@pytest.fixture
def warm(link, start):
    """An engine of two ranks that has prompt 1 on the host only."""
    engine = start(ranks=2, cpu_blocks_to_use=12)
    engine.run(prompt(1, 150))
    engine.forget_gpu_cache()
    return engine


@FAULTS
def test_a_load_that_fails_on_one_rank_is_recomputed(link, warm, fault, caplog):
    link.fault = lambda direction, rank: fault if (direction, rank) == ("load", 1) else None
    assert warm.run(prompt(1, 150)) == 0
    assert "failed: scripted failure" in caplog.text
    warm.check_nothing_leaked()
    link.fault = lambda direction, rank: None
    warm.forget_gpu_cache()
    assert warm.run(prompt(1, 150)) == 144


def test_a_block_that_a_chunk_was_stored_without_is_recomputed(link, start_engine, caplog):
    engine, tokens = start_engine("sliding window", block_size=32), prompt(1, 170)
    link.fault = lambda direction, rank: "at once"
    engine.run(tokens)
    link.fault = lambda direction, rank: None
    # This GPU hit's window begins at token 112, in the middle of a chunk, which it stores.
    assert engine.run(tokens) == 160
    engine.forget_gpu_cache()
    engine.run(tokens[:100])
    engine.forget_gpu_cache()
    assert engine.run(tokens[:130]) == 0
    assert "a block that vLLM did not store" in caplog.text
    engine.forget_gpu_cache()
    assert engine.run(tokens) == 160
    engine.check_nothing_leaked()


@FAULTS
def test_a_store_that_fails_on_one_rank_is_no_hit(link, warm, fault):
    link.fault = lambda direction, rank: fault if rank == 1 else None
    warm.run(prompt(2, 150))
    warm.check_nothing_leaked()
    link.fault = lambda direction, rank: None
    warm.forget_gpu_cache()
    assert warm.run(prompt(2, 150)) == 0
    warm.forget_gpu_cache()
    assert warm.run(prompt(2, 150)) == 144


@pytest.mark.parametrize(("direction", "seed"), [("load", 1), ("backup", 2)])
def test_an_abort_during_a_transfer(link, warm, direction, seed):
    link.lag = lambda direction, rank: 10
    request = warm.add(prompt(seed, 150), new_tokens=50)
    warm.step_until(lambda: link.in_flight(direction))
    assert warm.chunks("held") > 0
    warm.core.abort_requests([request.request_id])
    warm.check_nothing_leaked()
    warm.forget_gpu_cache()
    assert warm.run(prompt(seed, 150)) == 144


def test_chunks_that_are_being_loaded_are_not_evicted(link, warm):
    link.lag = lambda direction, rank: 40 if direction == "load" else 0
    loading, other = warm.add(prompt(1, 150)), warm.add(prompt(2, 190), new_tokens=5)
    warm.step_until(other.is_finished)
    assert link.in_flight("load") == 2
    warm.check_nothing_leaked()
    assert warm.workers[0].computed[loading.request_id] == 7


def test_blocks_are_not_reused_before_their_store_has_read_them(link, start):
    engine = start(gpu_blocks=21)
    link.lag = lambda direction, rank: 100
    engine.add(prompt(1, 300), new_tokens=1)
    engine.run(prompt(2, 300))
    assert engine.run(prompt(1, 300)) == 288


def test_a_preempted_request_resumes_from_the_host(link, start):
    engine = start(gpu_blocks=24, cache={"enable_prefix_caching": False})
    link.lag = lambda direction, rank: 100
    first, second = (engine.add(prompt(seed, 150), new_tokens=80) for seed in (1, 2))
    engine.check_nothing_leaked()
    check_reply(first)
    check_reply(second)
    assert second.num_preemptions > 0
    assert engine.workers[0].computed[second.request_id] < 230 + 80


def test_a_reset_empties_the_host_tier(link, warm):
    link.lag = lambda direction, rank: 10
    running = warm.add(prompt(2, 150), new_tokens=20)
    warm.step_until(lambda: link.in_flight("backup"))
    assert warm.core.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    warm.check_nothing_leaked()
    check_reply(running)
    warm.forget_gpu_cache()
    assert warm.run(prompt(2, 150)) == 144  # stored anew
    assert warm.run(prompt(1, 150)) == 0


def test_a_load_that_outlives_a_reset_reads_its_own_chunks(link, warm):
    link.lag = lambda direction, rank: 10
    loading = warm.add(prompt(1, 150))
    warm.add(prompt(2, 90), new_tokens=20)
    warm.step()
    assert link.in_flight("load") == 2
    warm.core.reset_prefix_cache(reset_connector=True)
    warm.read_metrics()
    assert warm.chunks("held") >= 9
    warm.check_nothing_leaked()
    check_reply(loading)


def test_a_reset_does_not_store_windows_whose_blocks_were_reused(start):
    engine = start("sliding window", gpu_blocks=64, cache={"prefix_cache_retention_interval": 16})
    running = engine.add(prompt(1, 150), new_tokens=60)
    for seed in range(2, 6):
        engine.step_until(engine.add(prompt(seed, 60)).is_finished)
    assert not running.is_finished() and running.num_preemptions == 0
    engine.core.reset_prefix_cache(reset_connector=True)
    engine.drain()
    engine.forget_gpu_cache()
    engine.run(prompt(1, 70))  # checks the bytes of whatever it loads


@pytest.mark.parametrize(("reset", "reused"), [(True, 0), (False, 80)])
def test_sleep(link, warm, reset, reused):
    link.lag = lambda direction, rank: 10
    warm.add(prompt(2, 90), new_tokens=20)
    warm.step_until(lambda: link.in_flight("backup"))
    for worker in warm.workers:
        worker.synchronize_device = link.run_all
    warm.core.sleep(level=1, reset_connector=reset)
    warm.core.wake_up()
    warm.check_nothing_leaked()
    assert warm.run(prompt(2, 90)) == reused


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ranks": 2, "async_scheduling": True, "offload_prompt_only": False},
        {"model": "mla", "layout": "BLHNC", "blocks_per_chunk": 3},
        {"model": "sliding window", "gpu_blocks": 80, "cpu_blocks_to_use": 150},
        {"model": "sliding window", "gpu_blocks": 80, "cpu_blocks_to_use": 150, "block_size": 32},
        {"model": "recurrent", "gpu_blocks": 48, "cpu_blocks_to_use": 90},
        {"model": "recurrent", "gpu_blocks": 48, "cache": {"prefix_match_unit": 4}},
    ],
    ids=lambda options: ",".join(map(str, options.values())),
)
def test_everything_at_once(link, start, options):
    """Conversations in too little memory, with late and failing transfers, aborts and resets."""
    engine = start(**{"gpu_blocks": 32, "cpu_blocks_to_use": 60} | options)
    play_random_traffic(engine, link)
    assert engine.metrics["vllm:kv_offload_load_bytes"] > 0
    assert engine.metrics["vllm:kv_offload_kvtier_evictions"] > 0
