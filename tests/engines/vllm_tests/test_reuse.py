"""Prefixes that have left the GPU come back from the host, with the right bytes."""

import pytest
from stand_in_engine import check_reply, prompt
from stand_in_model import BLOCK_BYTES
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.kv_cache_layout import KVCacheLayout

import kvtier


def check_round_trip(engine, reused=144):
    first, other = prompt(1, 150), prompt(2, 150)
    assert engine.run(first) == 0
    assert engine.run(other) == 0
    engine.forget_gpu_cache()
    assert engine.run(other) == reused
    assert engine.run(first + prompt(3, 40)) == reused
    engine.check_nothing_leaked()


@pytest.mark.parametrize("layout", [layout.name for layout in KVCacheLayout])
@pytest.mark.parametrize("model", ["gqa", "mla"])
def test_every_layout(start, model, layout):
    check_round_trip(start(model, layout=layout))


@pytest.mark.parametrize("layout", ["LBHNC", "BLHNC"])
@pytest.mark.parametrize(
    "model",
    [
        "fp8",
        "narrow values",
        "padded mla",
        "mla with indexer",
        "sliding window",
        "only windows",
        "recurrent",
    ],
)
def test_other_kinds_of_cache(start, model, layout):
    check_round_trip(start(model, layout=layout))


def test_the_hybrid_models_have_several_groups(start):
    assert len(start("sliding window").workers[0].groups) == 3
    assert len(start("recurrent").workers[0].groups) == 2


def test_a_recurrent_state_inside_a_block(start):
    check_round_trip(start("recurrent", cache={"prefix_match_unit": 4}), reused=148)


def test_padding_between_blocks_needs_blocks_outermost(start):
    with pytest.raises(kvtier.FailedPreconditionError, match="only one of this model's layers"):
        start("aligned blocks", layout="LBHNC")
    check_round_trip(start("aligned blocks", layout="BLHNC"))


def test_blocks_split_for_the_kernel(start):
    check_round_trip(start(kernel_block=8))


def test_short_block_hashes(start):
    engine = start()
    engine.core.request_block_hasher = get_request_block_hasher(16, lambda x: sha256(x)[:16])
    check_round_trip(engine)


def test_without_the_gpu_prefix_cache(start):
    check_round_trip(start(cache={"enable_prefix_caching": False}))


def test_asynchronous_scheduling(start):
    check_round_trip(start(async_scheduling=True))


@pytest.mark.parametrize("model", ["gqa", "mla", "sliding window"])
def test_each_tensor_parallel_rank_gets_its_own_bytes(start, model):
    check_round_trip(start(model, ranks=2))


@pytest.mark.parametrize(
    ("model", "stages"), [("gqa", [[0], [1, 2]]), ("sliding window", [[0, 1, 2, 3], [4, 5]])]
)
def test_pipeline_stages_of_different_sizes(start, model, stages):
    check_round_trip(start(model, stages=stages, ranks=2))


@pytest.mark.parametrize("model", ["gqa", "sliding window"])
@pytest.mark.parametrize(
    ("size", "reused"), [({"block_size": 64}, 128), ({"blocks_per_chunk": 3}, 144)]
)
def test_chunks_larger_than_blocks(start, model, size, reused):
    check_round_trip(start(model, **size), reused)


def test_a_load_that_begins_inside_a_chunk(start):
    engine = start(blocks_per_chunk=4)
    engine.run(prompt(1, 200))
    engine.forget_gpu_cache()
    engine.run(prompt(1, 20))  # puts the first block back on the GPU
    assert engine.run(prompt(1, 200)) == 192
    assert engine.metrics["vllm:kv_offload_load_bytes"] == 11 * BLOCK_BYTES


def test_loads_within_a_step_do_not_wait_for_other_loads(link, start):
    engine = start(sync_load_budget_bytes=3 * BLOCK_BYTES)
    engine.run(prompt(1, 200))
    engine.run(prompt(2, 40))
    engine.forget_gpu_cache()
    link.lag = lambda direction, number: 50
    long, short = engine.add(prompt(1, 200)), engine.add(prompt(2, 40))
    engine.step_until(short.is_finished)
    assert link.in_flight("load") == 1
    assert engine.workers[0].computed[short.request_id] == 9
    engine.check_nothing_leaked()
    check_reply(long)


def test_a_salt_keeps_tenants_apart(start):
    engine = start()
    engine.run(prompt(1, 150), cache_salt="a")
    engine.forget_gpu_cache()
    assert engine.run(prompt(1, 150), cache_salt="b") == 0
    assert engine.run(prompt(1, 150), cache_salt="a") == 144


@pytest.mark.parametrize(("prompt_only", "reused"), [(True, 48), (False, 96)])
def test_replies_are_stored_if_asked_for(start, prompt_only, reused):
    engine = start(offload_prompt_only=prompt_only)
    first = engine.add(prompt(1, 50), new_tokens=50)
    engine.drain()
    engine.forget_gpu_cache()
    assert engine.run([*first.all_token_ids, 1]) == reused


def test_a_request_waits_for_a_store_in_flight(link, start):
    engine = start()
    link.lag = lambda direction, number: 20
    engine.step_until(engine.add(prompt(1, 150)).is_finished)
    assert engine.core.reset_prefix_cache()
    assert link.in_flight("backup") > 0
    assert engine.run(prompt(1, 150)) == 144


def test_metrics(start):
    engine = start(cpu_blocks_to_use=12)
    engine.run(prompt(1, 150))
    engine.forget_gpu_cache()
    engine.run(prompt(1, 150))
    assert (engine.chunks("cached"), engine.chunks("free")) == (9, 3)
    engine.run(prompt(2, 100))
    assert engine.metrics["vllm:kv_offload_store_bytes"] == 15 * BLOCK_BYTES
    assert engine.metrics["vllm:kv_offload_load_bytes"] == 9 * BLOCK_BYTES
    assert engine.metrics["vllm:kv_offload_store_time"] > 0
    assert engine.metrics["vllm:kv_offload_kvtier_evictions"] == 3
