"""vLLM's retain and release hints."""

import time
from itertools import count

import pytest
from stand_in_engine import prompt
from stand_in_model import BLOCK_BYTES
from stand_in_worker import IS_0_35
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

_MESSAGES = map(str, count())


def hint(action, **payload):
    actions = [KvHintAction("0", f"cpu.{action}", "1.0", {"lease_id": "chat", **payload})]
    return KvHintsEnvelope("0.1", next(_MESSAGES), actions)


def reused_after_a_flood(engine, first_seed):
    for seed in range(first_seed, first_seed + 8):
        engine.run(prompt(seed, 150))
    engine.forget_gpu_cache()
    return engine.run(prompt(1, 70))


@pytest.mark.parametrize(("model", "chunks"), [("gqa", 20), ("sliding window", 48)])
def test_a_retained_prompt_stays_until_it_is_released(start, model, chunks):
    engine = start(model, cpu_blocks_to_use=chunks, eviction_policy="lru")
    engine.run(prompt(1, 70), kv_hints=hint("retain"))
    assert reused_after_a_flood(engine, 10) == 64
    engine.run(prompt(2, 10), kv_hints=hint("release"))
    assert reused_after_a_flood(engine, 20) == 0
    engine.check_nothing_leaked()


@pytest.mark.skipif(IS_0_35, reason="vLLM 0.35 has neither")
def test_a_session_names_a_lease_and_an_invalidation_only_ends_it(start, caplog):
    engine = start(cpu_blocks_to_use=20, eviction_policy="lru")
    engine.run(prompt(1, 70), kv_hints=hint("retain", lease_id=None), session_id="chat")
    assert reused_after_a_flood(engine, 10) == 64
    engine.run(prompt(2, 10), kv_hints=hint("invalidate"))
    assert "drops no pages for the hint cpu.invalidate" in caplog.text
    assert reused_after_a_flood(engine, 20) == 0


def test_a_lease_ends_in_time_and_is_never_shortened(start):
    engine = start(cpu_blocks_to_use=20, eviction_policy="lru")
    engine.run(prompt(1, 70), kv_hints=hint("retain", ttl_s=0.05))
    time.sleep(0.1)
    assert reused_after_a_flood(engine, 10) == 0
    for seconds in (600, 0.05):
        engine.run(prompt(1, 70), kv_hints=hint("retain", ttl_s=seconds))
    time.sleep(0.1)
    assert reused_after_a_flood(engine, 20) == 64


def test_leases_get_a_quarter_of_the_tier(start):
    engine = start(cpu_blocks_to_use=12, eviction_policy="lru")
    engine.run(prompt(1, 70), kv_hints=hint("retain"))
    assert reused_after_a_flood(engine, 10) == 48


def test_a_reset_ends_the_engines_leases(start):
    engine = start(cpu_blocks_to_use=20)
    engine.run(prompt(1, 70), kv_hints=hint("retain"))
    assert engine.core.reset_prefix_cache(reset_connector=True)
    engine.check_nothing_leaked()


def test_any_replica_can_release_a_lease(start_engine, serve):
    server = serve(20 * BLOCK_BYTES)
    first, second = start_engine(server=server.socket), start_engine(server=server.socket)
    first.run(prompt(1, 70), kv_hints=hint("retain"))
    assert server.pool()["leased_pages"] == 4
    second.run(prompt(2, 10), kv_hints=hint("release"))
    assert server.pool()["leased_pages"] == 0


def test_replicas_agree_on_when_a_lease_ends(start_engine, serve):
    server = serve(20 * BLOCK_BYTES)
    first, second = start_engine(server=server.socket), start_engine(server=server.socket)
    first.run(prompt(1, 70), kv_hints=hint("retain", ttl_s=600))
    second.run(prompt(1, 70), kv_hints=hint("retain", ttl_s=0.05))
    time.sleep(0.1)
    assert reused_after_a_flood(first, 10) == 64

    second.run(prompt(2, 10), kv_hints=hint("release"))
    first.run(prompt(1, 70), kv_hints=hint("retain", ttl_s=0.05))
    time.sleep(0.1)
    assert reused_after_a_flood(first, 20) == 0
