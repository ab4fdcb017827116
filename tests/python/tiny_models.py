"""Small, randomly initialised Hugging Face models."""

import torch
import transformers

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


GREEDY = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def assert_same_result(output, expected):
    assert torch.equal(output.sequences, expected.sequences)
    logits, reference = torch.cat(output.logits), torch.cat(expected.logits)
    assert (logits - reference).norm() <= 1e-3 * reference.norm()


def assert_generates_alike(cache, model, prompt, **arguments):
    """Returns the tokens that were hits."""
    arguments = {"max_new_tokens": 3, **GREEDY, **arguments}
    expected = model.generate(prompt, **arguments)
    before = hit_tokens(cache)
    assert_same_result(cache.generate(prompt, **arguments), expected)
    return hit_tokens(cache) - before


def hit_tokens(cache):
    stats = cache.stats()
    return stats.device.hit_tokens + stats.host.hit_tokens + stats.storage.hit_tokens
