"""What a full host tier keeps."""

from itertools import cycle, islice

import pytest
from stand_in_engine import prompt
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

HOST_ONLY = {"enable_prefix_caching": False}

# What a small tier has room for depends on which stores have ended, so they end by the next poll.
pytestmark = pytest.mark.usefixtures("link")


@pytest.mark.parametrize("policy", ["learned", "lru"])
def test_a_prompt_is_evicted_from_its_end(link, start, policy):
    engine = start(cpu_blocks_to_use=20, eviction_policy=policy, cache=HOST_ONLY)
    # 15 blocks, stored over three steps. It is still running, so the policy has not ranked them.
    running = engine.add(prompt(1, 250), new_tokens=60)
    engine.step_until(lambda: engine.chunks("cached") == 15)
    engine.step_until(engine.add(prompt(2, 170)).is_finished)  # 10 blocks
    assert not running.is_finished()
    engine.drain()
    assert engine.run(prompt(1, 250)) == 10 * 16


def test_a_use_counts_for_the_part_that_the_gpu_had_too(start):
    engine = start(cpu_blocks_to_use=12, eviction_policy="lru")
    engine.run(prompt(1, 70))
    engine.run(prompt(2, 70))
    assert engine.run(prompt(1, 70)) == 64  # from the GPU
    engine.run(prompt(3, 70))
    engine.run(prompt(4, 70))
    engine.forget_gpu_cache()
    assert engine.run(prompt(1, 70)) == 64
    assert engine.run(prompt(2, 70)) == 0


def test_a_conversation_stays_one_chain_after_a_load(start):
    engine = start(cpu_blocks_to_use=12)
    engine.run(prompt(1, 100))
    engine.forget_gpu_cache()
    engine.run(prompt(1, 20))
    assert engine.run(prompt(1, 200)) == 96  # one block from the GPU and five from the host
    engine.run(prompt(2, 70))
    engine.forget_gpu_cache()
    assert engine.run(prompt(1, 200)) == 8 * 16


def test_a_prompt_longer_than_the_tier_keeps_its_beginning(start):
    engine = start(cpu_blocks_to_use=7, cache=HOST_ONLY)
    engine.run(prompt(1, 300))
    assert engine.run(prompt(1, 300)) == 7 * 16
    engine.check_nothing_leaked()


def test_chunks_that_found_no_room_are_stored_later(link, start):
    engine = start(cpu_blocks_to_use=6, cache=HOST_ONLY)
    link.lag = lambda direction, number: 5
    engine.add(prompt(1, 90))
    engine.add(prompt(2, 90), new_tokens=30)
    engine.drain()
    assert engine.run(prompt(2, 90)) == 80


def test_the_windows_of_earlier_turns_go_before_the_conversation(start):
    engine = start(
        "sliding window", cpu_blocks_to_use=32, cache={"prefix_cache_retention_interval": 0}
    )
    reused = []
    for length in (70, 140, 210, 280, 300):
        engine.forget_gpu_cache()
        reused.append(engine.run(prompt(1, length)))
    assert reused == [0, 64, 128, 208, 272]
    assert engine.metrics["vllm:kv_offload_kvtier_evictions"] > 0


@pytest.mark.parametrize("policy", ["learned", "lru"])
@pytest.mark.parametrize("interval", [0, None], ids=["last window", "every window"])
def test_a_tier_with_room_for_one_window_keeps_the_one_that_a_hit_needs(start, policy, interval):
    engine = start(
        "sliding window",
        cpu_blocks_to_use=18 + 2 * 4,
        eviction_policy=policy,
        cache={"prefix_cache_retention_interval": interval},
    )
    for length, reused in [(150, 0), (300, 144), (300, 288)]:
        assert engine.run(prompt(1, length)) == reused
        engine.forget_gpu_cache()


@pytest.mark.parametrize("policy", ["learned", "lru"])
def test_later_chunks_that_do_not_fit_leave_a_request_its_window(start, policy):
    engine = start("sliding window", cpu_blocks_to_use=20, eviction_policy=policy)
    for length, reused in [(100, 0), (300, 96), (300, 96)]:
        assert engine.run(prompt(1, length)) == reused
        engine.forget_gpu_cache()
    engine.check_nothing_leaked()


@pytest.mark.parametrize(
    ("model", "chunks"), [("gqa", 40), ("sliding window", 120), ("recurrent", 60)]
)
def test_the_default_policy_learns_to_keep_part_of_a_loop(start, model, chunks):
    """LRU keeps nothing of a loop that does not fit."""

    def late_hits(**policy):
        engine = start(model, cpu_blocks_to_use=chunks, **policy)
        hits = []
        for tokens in islice(cycle(prompt(seed, 33) for seed in range(30)), 1200):
            hits.append(engine.run(tokens, new_tokens=1) > 0)
            assert engine.core.reset_prefix_cache()
        return sum(hits[-300:])

    assert late_hits(eviction_policy="lru") == 0
    assert late_hits() > 100


def test_events_tell_a_router_what_the_host_holds(link, start):
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    engine = start(
        cpu_blocks_to_use=12, self_describing_kv_events=True, config={"kv_events_config": events}
    )
    batches = []
    engine.core.scheduler.kv_event_publisher.publish = batches.append
    old = engine.add(prompt(1, 150))
    engine.drain()
    new = engine.add(prompt(2, 100))
    engine.drain()
    link.fault = lambda direction, number: "midway"
    engine.run(prompt(3, 20))

    on_host = set()
    for event in (event for batch in batches for event in batch.events):
        if event.medium == "CPU" and isinstance(event, BlockStored):
            assert len(event.token_ids) == 16
            on_host |= set(event.block_hashes)
        elif event.medium == "CPU" and isinstance(event, BlockRemoved):
            assert on_host >= set(event.block_hashes)
            on_host -= set(event.block_hashes)
    assert on_host == set(map(maybe_convert_block_hash, old.block_hashes[:5] + new.block_hashes))
