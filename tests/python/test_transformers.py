"""PrefixCache on small, randomly initialised models."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from kvtier import RequestScope
from kvtier.transformers import PrefixCache
from support import refused, same_bits
from tiny_models import (
    PAGE_BYTES,
    SIZES,
    SMALL,
    assert_generates_alike,
    cached_tokens,
    make_model,
    make_prompt,
)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("tokens", [1, 32, 41])
def test_it_generates_what_the_model_alone_does(device, kind, tokens):
    model = make_model(kind, device)
    prompt = make_prompt(tokens, device)
    with PrefixCache(model, **SMALL) as cache:
        for _ in range(2):
            expected = model.generate(prompt, max_new_tokens=20)
            for _ in range(2):
                assert torch.equal(cache.generate(prompt, max_new_tokens=20), expected)
            prompt = torch.cat([expected, make_prompt(5, device)], dim=1)
            assert cached_tokens(cache, prompt) == (expected.shape[1] - 1) // 16 * 16


def test_only_the_tokens_past_the_hit_are_computed(device):
    model = make_model(device=device)
    cache = PrefixCache(model, **SMALL)
    lengths = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: lengths.append(inputs[0].shape[1])
    )
    prompt = make_prompt(41, device)
    with torch.inference_mode():
        cache.generate(prompt, max_new_tokens=1, do_sample=True)
    cache.generate(prompt, max_new_tokens=1, return_dict_in_generate=True)
    cache.generate(prompt, max_new_tokens=1, scope=RequestScope(salt="another tenant"))
    assert lengths == [41, 9, 41]


def test_a_prompt_longer_than_the_device_pool_is_cached_in_part(device):
    model = make_model(device=device)
    cache = PrefixCache(model, device_bytes=2 * PAGE_BYTES, host_bytes=8 * PAGE_BYTES)
    prompt = make_prompt(100, device)
    expected = model.generate(prompt, max_new_tokens=4)
    for _ in range(2):
        assert torch.equal(cache.generate(prompt, max_new_tokens=4), expected)
    assert cached_tokens(cache, prompt) == 32


def test_a_cache_made_in_inference_mode_works_outside_it(device):
    model, prompt = make_model(device=device), make_prompt(40, device)
    with torch.inference_mode():
        cache = PrefixCache(model, **SMALL)
    assert [assert_generates_alike(cache, model, prompt) for _ in range(2)] == [0, 32]


def test_pytorchs_default_device_is_no_obstacle(device):
    model, prompt = make_model(device=device), make_prompt(40, device)
    with PrefixCache(model, **SMALL) as cache:
        cache.generate(prompt, max_new_tokens=1)
        with torch.device("meta" if device == "cpu" else device):
            assert cached_tokens(cache, prompt) == 32


def test_pool_sizes_may_have_units():
    sizes = {name: f"{size / 1024} KiB" for name, size in SMALL.items()}
    stats = PrefixCache(make_model(), **sizes).stats()
    assert (stats.device.pages, stats.host.pages) == (16, 32)
    with refused("host_bytes is 1B; a page takes"):
        PrefixCache(make_model(), host_bytes="1B")


def test_threads_share_pools_that_are_too_small_for_all(device):
    model = make_model(device=device)
    cache = PrefixCache(model, device_bytes=5 * PAGE_BYTES, host_bytes=16 * PAGE_BYTES)
    prompts = [make_prompt(50, device) for _ in range(4)]
    expected = [model.generate(prompt, max_new_tokens=4).tolist() for prompt in prompts]
    with ThreadPoolExecutor(4) as threads:
        outputs = threads.map(lambda prompt: cache.generate(prompt, max_new_tokens=4), prompts * 8)
        assert [output.tolist() for output in outputs] == expected * 8
    assert cache.kv_cache.available_pages == 5


def test_a_match_takes_no_page_that_another_thread_has_counted_on(device):
    model = make_model(device=device)
    cache = PrefixCache(model, device_bytes=4 * PAGE_BYTES, host_bytes=16 * PAGE_BYTES)
    cached, new = make_prompt(50, device), make_prompt(50, device)
    cache.generate(cached, max_new_tokens=1)
    rival = threading.Thread(target=cache.restore, args=(cached,))

    class PausingBeforePrepare:
        def __getattr__(self, name, inner=cache.kv_cache):
            if name == "prepare" and rival.ident is None:
                rival.start()
                rival.join(timeout=0.2)
            return getattr(inner, name)

    cache.kv_cache = PausingBeforePrepare()
    cache.generate(new, max_new_tokens=1)
    rival.join()
    assert cached_tokens(cache, new) == 48


def test_a_store_serves_only_the_weights_that_filled_it(device, tmp_path):
    model = make_model(device=device)
    prompt = make_prompt(40, device)
    options = {**SMALL, "store": f"file://{tmp_path}?size=8MiB"}
    with PrefixCache(model, **options) as cache:
        cache.generate(prompt, max_new_tokens=1)
        kept = cache.restore(prompt)
    with PrefixCache(model, **options) as cache:
        assert same_bits(cache.restore(prompt).layers[1].values, kept.layers[1].values)
        assert cache.stats().storage.hit_tokens == 32
    model.model.layers[0].self_attn.k_proj.weight.data[3, 3] += 1
    with PrefixCache(model, **options) as cache:
        assert cached_tokens(cache, prompt) == 0


def hits_in_turn(tmp_path, *set_ups):
    """The cached tokens of one prompt, for the caches that `set_ups` open on one store."""
    prompt, hits = make_prompt(40), []
    for set_up in set_ups:
        torch.manual_seed(0)
        with set_up(store=f"file://{tmp_path}?size=8MiB", **SMALL) as cache:
            hits.append(cached_tokens(cache, prompt))
            cache.generate(prompt, max_new_tokens=1)
    return hits


def test_one_weights_version_does_not_join_two_configurations(tmp_path):
    def with_theta(theta):
        rope = {"rope_type": "default", "rope_theta": theta}
        return lambda **options: PrefixCache(
            make_model(rope_parameters=rope), weights_version="v1", **options
        )

    assert hits_in_turn(tmp_path, *map(with_theta, (1e4, 1e6, 1e4))) == [0, 0, 32]


def test_a_new_weights_version_does_not_join_two_models(tmp_path):
    def updated(seed):
        def set_up(**options):
            torch.manual_seed(seed)
            cache = PrefixCache(make_model(), **options)
            cache.kv_cache.set_weights_version("v2")
            return cache

        return set_up

    assert hits_in_turn(tmp_path, *map(updated, (1, 2, 1))) == [0, 0, 32]


def test_kv_of_another_precision_is_never_mixed_in(tmp_path):
    model, prompt = make_model("gpt2"), make_prompt(40)
    options = {**SMALL, "store": f"file://{tmp_path}?size=8MiB"}
    with torch.autocast("cpu"), PrefixCache(model, **options) as cache:
        cache.generate(prompt, max_new_tokens=1)
        assert cached_tokens(cache, prompt) == 32
    with PrefixCache(model, **options) as cache:
        assert cached_tokens(cache, prompt) == 0
        with torch.autocast("cpu"), refused("autocast"):
            cache.generate(prompt, max_new_tokens=1)
        model.half()
        with refused("model.*float16"):
            cache.generate(prompt, max_new_tokens=1)


def test_a_model_that_keeps_the_positions_of_images_is_refused():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
    config = transformers.Qwen2VLConfig(
        text_config={**SIZES, "rope_parameters": rope, "bos_token_id": 1},
        vision_config={"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 32},
    )
    with refused("Qwen2VL.*positions"):
        PrefixCache(transformers.Qwen2VLForConditionalGeneration(config).eval(), **SMALL)


@pytest.mark.parametrize(
    ("kind", "changes", "naming"),
    [
        ("bert", {}, "BertLMHeadModel.*later tokens"),
        (
            "llama",
            {"sliding_window": 8},
            "LlamaForCausalLM.*window that its attention mask ignores",
        ),
        ("recurrent_gemma", {"num_hidden_layers": 3}, "RecurrentGemma.*state in its modules"),
        ("openai-gpt", {}, "OpenAIGPTLMHeadModel.*no K and V"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "LlamaForCausalLM.*dynamic RoPE",
        ),
    ],
)
def test_a_model_that_it_cannot_serve_is_refused_by_name(kind, changes, naming):
    with refused(naming):
        PrefixCache(make_model(kind, **changes), **SMALL)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("input_ids", torch.ones(2, 4, dtype=torch.long)),
        ("attention_mask", torch.tensor([[0, 1, 1, 1]])),
        ("position_ids", torch.tensor([[4, 5, 6, 7]])),
        ("num_beams", 2),
        ("use_cache", False),
    ],
)
def test_a_call_that_it_cannot_serve_is_refused_by_name(name, value):
    with PrefixCache(make_model(), **SMALL) as cache, refused(name):
        cache.generate(**{"input_ids": make_prompt(4), name: value})
