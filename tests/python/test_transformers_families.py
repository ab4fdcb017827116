"""PrefixCache on each kind of layer that transformers has, against the model alone."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from kvtier.transformers import PrefixCache
from support import refused
from tiny_models import (
    GREEDY,
    PAGE_BYTES,
    assert_generates_alike,
    assert_same_result,
    hit_tokens,
    make_model,
    make_prompt,
)

FULL, WINDOW, LINEAR = "full_attention", "sliding_attention", "linear_attention"
MIXED = {"layer_types": [WINDOW, FULL], "sliding_window": 24, "head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
MLA = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
DELTA = {
    "layer_types": [LINEAR, FULL],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
SHARED_KV = {
    **MIXED,
    "num_hidden_layers": 4,
    "layer_types": [WINDOW, FULL] * 2,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": 100,
    "hidden_size_per_layer_input": 8,
}
FAMILIES = {
    "qwen3": {"head_dim": 8},
    "mistral": {"sliding_window": 24},
    "gemma2": {**MIXED, "sliding_window": 5},
    "gemma3_text": MIXED,
    "gpt_oss": {**MIXED, **EXPERTS, "num_local_experts": 4},
    "llama4_text": {
        "layer_types": ["chunked_attention", FULL],
        "attention_chunk_size": 28,
        "head_dim": 8,
        "intermediate_size_mlp": 32,
        "num_local_experts": 2,
    },
    "gemma3n_text": {**SHARED_KV, "laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": {**SHARED_KV, "global_head_dim": 16},
    "deepseek_v3": MLA,
    "deepseek_v32": {**MLA, "index_topk": 20, "index_head_dim": 8, "index_n_heads": 32},
    "qwen3_next": {**DELTA, **EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_5_text": DELTA,
    "kimi_linear": {
        **MLA,
        "qk_rope_head_dim": 0,  # which leaves a tensor with no elements in the cache
        "layer_types": [LINEAR, FULL],
        "linear_head_dim": 8,
        "linear_num_heads": 2,
        "num_experts": 8,
        "moe_intermediate_size": 8,
    },
    "nemotron_h": {
        "hybrid_override_pattern": "M-*M",
        "num_hidden_layers": 4,
        "head_dim": 8,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 16,
    },
    "falcon_h1": {**MAMBA2, "mamba_d_ssm": 64},
    "granitemoehybrid": {**MAMBA2, "layer_types": [LINEAR, FULL], "num_local_experts": 2},
    "lfm2": {"layer_types": ["conv", FULL]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
    "mamba": {},
    "mamba2": {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 16},
    "minimax": {"layer_types": [FULL, LINEAR], "num_local_experts": 2, "block_size": 16},
    "rwkv": {},
    "inkling_text": {
        **EXPERTS,
        "layer_types": ["hybrid_sliding", "hybrid"],
        "sliding_window_size": 24,
        "head_dim": 8,
        "swa_head_dim": 16,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 1,
        "n_routed_experts": 4,
    },
}
POOLS = {"device_bytes": "2MiB", "host_bytes": "4MiB"}
ONE_OF_EACH_KIND = ["mistral", "gemma3_text", "qwen3_5_text", "inkling_text"]


def make_family(kind, device="cpu"):
    return make_model(kind, device, **FAMILIES[kind], initializer_range=0.2, pad_token_id=None)


def extend(prompt, tokens):
    return torch.cat([prompt, make_prompt(tokens, prompt.device)], dim=1)


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("kind", FAMILIES)
def test_logits_after_a_hit_from_each_tier_are_the_uncached_models(device, kind, tmp_path):
    model = make_family(kind, device)
    options = {**POOLS, "store": f"file://{tmp_path}?size=32MiB"}
    shared = make_prompt(48, device)
    with PrefixCache(model, **options) as cache:
        assert assert_generates_alike(cache, model, extend(shared, 5)) == 0
        assert assert_generates_alike(cache, model, extend(shared, 1)) == 48
        assert cache.stats().device.hit_tokens == 48
        cache.kv_cache.drain()
        cache.kv_cache.clear("device")
        assert assert_generates_alike(cache, model, extend(shared, 20)) == 48
        assert cache.stats().host.hit_tokens == 48
    with PrefixCache(model, **options) as cache:
        assert assert_generates_alike(cache, model, extend(shared, 7)) == 48
        assert cache.stats().storage.hit_tokens == 48


@pytest.mark.parametrize("kind", [*ONE_OF_EACH_KIND, "mamba"])
@pytest.mark.parametrize("tokens", [1, 32])
def test_a_chat_goes_on_from_the_end_of_its_reply(device, kind, tokens):
    model, prompt = make_family(kind, device), make_prompt(tokens, device)
    with PrefixCache(model, **POOLS) as cache:
        history = cache.generate(prompt, max_new_tokens=54 - tokens)
        assert assert_generates_alike(cache, model, extend(history, 5)) == 48


@pytest.mark.parametrize("kind", ONE_OF_EACH_KIND)
def test_a_system_prompt_is_a_hit_from_the_third_request_on(kind):
    model, system = make_family(kind), make_prompt(70)
    with PrefixCache(model, **POOLS) as cache:
        hits = [assert_generates_alike(cache, model, extend(system, 60)) for _ in range(4)]
    assert hits[2:] == [64, 64]


@pytest.mark.parametrize("kind", ONE_OF_EACH_KIND)
def test_a_prompt_longer_than_the_pools_is_cached_as_far_as_it_fits(kind):
    model, prompt = make_family(kind), make_prompt(700)
    with PrefixCache(model, device_bytes="64KiB", host_bytes="64KiB") as cache:
        assert assert_generates_alike(cache, model, prompt) == 0
        assert assert_generates_alike(cache, model, prompt) > 0


@pytest.mark.parametrize("pages", [4, 8])
def test_a_window_that_the_device_pool_cannot_slide_is_cached_as_far_as_it_fits(pages, tmp_path):
    """With 8 pages, the pools are to the window as the default ones are to Mistral 7B's."""
    model = make_model("mistral", sliding_window=128, initializer_range=0.2)
    prompt, store = make_prompt(200), f"file://{tmp_path}?size=32MiB"
    sizes = {"device_bytes": pages * PAGE_BYTES, "host_bytes": 16 * PAGE_BYTES}
    with PrefixCache(model, store=store, **sizes) as cache:
        hits = [assert_generates_alike(cache, model, extend(prompt, 20)) for _ in range(2)]
        assert hits == [0, 16 * pages]
    with PrefixCache(model, store=store, **POOLS) as cache:
        cache.generate(prompt, max_new_tokens=1)
    with PrefixCache(model, store=store, **sizes) as cache:
        assert_generates_alike(cache, model, prompt)
        assert assert_generates_alike(cache, model, prompt) == (192 if pages == 8 else 64)


@pytest.mark.parametrize("kind", ONE_OF_EACH_KIND)
def test_threads_share_groups_that_are_too_small_for_all(device, kind):
    model = make_family(kind, device)
    prompts = [make_prompt(50, device) for _ in range(4)]
    expected = [model.generate(prompt, max_new_tokens=2, **GREEDY) for prompt in prompts]
    with PrefixCache(model, device_bytes="64KiB", host_bytes="1MiB") as cache:
        with ThreadPoolExecutor(4) as threads:
            outputs = threads.map(
                lambda p: cache.generate(p, max_new_tokens=2, **GREEDY), prompts * 4
            )
            for output, reference in zip(outputs, expected * 4, strict=True):
                assert_same_result(output, reference)
        assert cache.stats().device.hit_tokens + cache.stats().host.hit_tokens > 0


@pytest.mark.parametrize("kind", ONE_OF_EACH_KIND)
@pytest.mark.parametrize("page_size", [1, 7])
def test_random_chats_in_tight_pools_are_the_uncached_models(kind, page_size, tmp_path, seed=0):
    choices = random.Random(seed)
    model, histories, hits = make_family(kind), [make_prompt(30)], 0
    options = {"device_bytes": "48KiB", "host_bytes": "64KiB", "page_size": page_size}
    with PrefixCache(model, store=f"file://{tmp_path}?size=32MiB", **options) as cache:
        for _ in range(8):
            history = choices.choice(histories)
            kept = choices.choice([history.shape[1], choices.randint(1, history.shape[1])])
            prompt = extend(history[:, :kept], choices.choice([0, 1, 9, 120]))
            arguments = {"max_new_tokens": choices.choice([1, 9]), **GREEDY}
            before = hit_tokens(cache)
            output = cache.generate(prompt, **arguments)
            assert_same_result(output, model.generate(prompt, **arguments))
            histories.append(output.sequences)
            hits += hit_tokens(cache) - before
            cache.kv_cache.drain()
            for tier in choices.choice([(), ("device",), ("device", "host")]):
                cache.kv_cache.clear(tier)
    assert hits > 0


@pytest.mark.parametrize("kind", ONE_OF_EACH_KIND)
def test_the_returned_cache_goes_on_as_the_uncached_models(kind):
    model, prompt = make_family(kind), make_prompt(40)
    with PrefixCache(model, **POOLS) as cache:
        cache.generate(prompt, max_new_tokens=1)
        first = cache.generate(prompt, max_new_tokens=3, **GREEDY)
        assert hit_tokens(cache) == 32
    keyword = "cache" if "cache" in first else "past_key_values"
    longer = extend(first.sequences, 5)
    arguments = {"attention_mask": torch.ones_like(longer), "max_new_tokens": 2, **GREEDY}
    output = model.generate(longer, **arguments, **{keyword: first[keyword]})
    assert_same_result(output, model.generate(longer, **arguments))


def test_a_state_in_float32_beside_kv_in_bfloat16_keeps_its_bits(device):
    model = make_family("qwen3_5_text", device).bfloat16()
    prompt = make_prompt(40, device)
    with PrefixCache(model, **POOLS) as cache:
        first = cache.generate(prompt, max_new_tokens=2, **GREEDY)
        cache.kv_cache.drain()
        cache.kv_cache.clear("device")
        second = cache.generate(prompt, max_new_tokens=2, **GREEDY)
        assert cache.stats().host.hit_tokens == 32
    assert torch.equal(torch.cat(first.logits), torch.cat(second.logits))


def test_a_model_that_resumes_token_by_token_passes_over_a_hit_far_from_the_end():
    model, prompt = make_family("mamba"), make_prompt(20)
    with PrefixCache(model, **POOLS) as cache:
        cache.generate(prompt, max_new_tokens=1)
        assert assert_generates_alike(cache, model, extend(prompt, 300)) == 0
        assert assert_generates_alike(cache, model, extend(prompt, 10)) == 16


def test_a_page_holds_whole_rows_of_compressed_attention(device):
    if not hasattr(transformers, "Qwen4TextConfig"):
        pytest.skip("this transformers has no Qwen4")
    indexer = {"indexer_head_dim": 16, "indexer_budget": 16, "indexer_compress_ratio": 4}
    layers = {"layer_types": [LINEAR, "indexed_attention"], "initializer_range": 0.2}
    model = make_model("qwen4_text", device, **DELTA | indexer | layers)
    with refused("page_size is 6.*multiple of 4"):
        PrefixCache(model, page_size=6, **POOLS)
    shared = make_prompt(48, device)
    with PrefixCache(model, **POOLS) as cache:
        hits = [assert_generates_alike(cache, model, extend(shared, 7)) for _ in range(2)]
    assert hits == [0, 48]


def test_a_cache_layer_of_an_unknown_kind_is_refused_by_name(monkeypatch):
    class ForgetfulLayer(transformers.DynamicLayer):
        pass

    monkeypatch.setitem(transformers.cache_utils.DYNAMIC_LAYER_TYPE_MAPPING, FULL, ForgetfulLayer)
    with refused("LlamaForCausalLM.*ForgetfulLayer"):
        PrefixCache(make_model(), **POOLS)


def test_a_model_that_miscounts_positions_after_a_prefix_is_refused():
    model = make_model()
    model.model.rotary_emb.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {"position_ids": torch.arange(args[0].shape[1])[None]}),
        with_kwargs=True,
    )
    with refused("LlamaForCausalLM.*other KV after a cached prefix"):
        PrefixCache(model, **POOLS)
