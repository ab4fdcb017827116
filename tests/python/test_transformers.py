"""PrefixCache on small, randomly initialised models."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from kvtier import RequestScope
from kvtier.transformers import PrefixCache
from support import refused, same_bits

SIZES = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.5,  # so that what is generated depends on the whole prompt
    "eos_token_id": None,
}
PAGE_BYTES = 16 * 2 * 2 * 2 * 8 * 4
SMALL = {"device_bytes": 16 * PAGE_BYTES, "host_bytes": 32 * PAGE_BYTES}


def make_model(kind="llama", device="cpu", **changes):
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **changes})
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def make_prompt(tokens, device="cpu"):
    return torch.randint(1, 100, (1, tokens), device=device)


def cached_tokens(cache, prompt, **options):
    return cache.restore(prompt, **options).get_seq_length()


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


def test_threads_share_pools_that_are_too_small_for_all(device):
    model = make_model(device=device)
    cache = PrefixCache(model, device_bytes=5 * PAGE_BYTES, host_bytes=16 * PAGE_BYTES)
    prompts = [make_prompt(50, device) for _ in range(4)]
    expected = [model.generate(prompt, max_new_tokens=4).tolist() for prompt in prompts]
    with ThreadPoolExecutor(4) as threads:
        outputs = threads.map(lambda prompt: cache.generate(prompt, max_new_tokens=4), prompts * 8)
        assert [output.tolist() for output in outputs] == expected * 8
    assert cache.cache.available_pages == 5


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


@pytest.mark.parametrize(
    ("kind", "changes", "naming"),
    [
        ("mistral", {"sliding_window": 8}, "MistralForCausalLM.*sliding-window"),
        ("mamba", {}, "MambaForCausalLM.*recurrent"),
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
