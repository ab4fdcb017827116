"""Prints the time to the first token of a long prompt, without the cache and from each tier.

On a GPU: python examples/time_to_first_token.py --random 1b --tokens 8000
"""

import argparse
import statistics
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import kvtier
from kvtier.transformers import PrefixCache

NEW_TOKENS = 16  # follow the prefix, and differ in each request
RANDOM_MODELS = {
    "1b": {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "tiny": {
        "vocab_size": 1000,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    },
}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random", choices=RANDOM_MODELS, help="a randomly initialised Llama")
    parser.add_argument("--tokens", type=int, default=1024, help="the prefix's length")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--directory", help="where to put the temporary disk store")
    flags = parser.parse_args()
    if flags.tokens < 16 or flags.repeats < 1:
        parser.error("--tokens must be at least 16, and --repeats at least 1")
    return flags


def load_model(flags: argparse.Namespace) -> torch.nn.Module:
    dtype = torch.float32 if flags.device == "cpu" else torch.bfloat16
    if flags.random is None:
        return AutoModelForCausalLM.from_pretrained(flags.model, dtype=dtype).to(flags.device)
    config = LlamaConfig(
        **RANDOM_MODELS[flags.random], tie_word_embeddings=True, max_position_embeddings=1 << 17
    )
    with torch.device(flags.device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def measure(
    model: torch.nn.Module, cache: PrefixCache, tokens: int
) -> dict[str, tuple[int, float]]:
    """The cached tokens and the seconds of each case, on a new prefix."""

    def draw(count: int) -> torch.Tensor:
        return torch.randint(model.config.vocab_size, (1, count), device=model.device)

    prefix = draw(tokens)
    results = {}
    for case, emptied in {
        "no cache": (),
        "miss": (),
        "device": (),
        "host": ("device",),
        "disk": ("device", "host"),
    }.items():
        cache.kv_cache.drain()
        for tier in emptied:
            cache.kv_cache.clear(tier)
        prompt = torch.cat([prefix, draw(NEW_TOKENS)], dim=1)
        mask = torch.ones_like(prompt)
        generate = model.generate if case == "no cache" else cache.generate
        before = cache.stats()
        start = time.perf_counter()
        generate(prompt, attention_mask=mask, max_new_tokens=1, pad_token_id=0)[0, -1].item()
        seconds = time.perf_counter() - start
        tier = {"host": "host", "disk": "storage"}.get(case, "device")
        hits = getattr(cache.stats(), tier).hit_tokens - getattr(before, tier).hit_tokens
        results[case] = hits, seconds
    return results


def main() -> None:
    flags = parse_flags()
    torch.manual_seed(0)
    model = load_model(flags)
    # Each tier has room for twice the prefix.
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    token_bytes = 2 * config.num_hidden_layers * heads * head_dim * model.dtype.itemsize
    size = 2 * (flags.tokens + 8 * NEW_TOKENS) * token_bytes
    with (
        tempfile.TemporaryDirectory(dir=flags.directory) as directory,
        kvtier.open_disk_store(directory, bytes=2 * size + (64 << 20)) as store,
        PrefixCache(
            model, device_bytes=size, host_bytes=size, store=store, weights_version="example"
        ) as cache,
    ):
        _warm_up, *runs = (measure(model, cache, flags.tokens) for _ in range(flags.repeats + 1))

    hardware = "CPU" if flags.device == "cpu" else torch.cuda.get_device_name(flags.device)
    print(
        f"{model.num_parameters() / 1e6:,.0f}M parameters in {model.dtype} on {hardware}; "
        f"a prefix of {flags.tokens} tokens and {NEW_TOKENS} new ones; medians of {flags.repeats}"
    )
    print(f"{'prefix from':12}{'cached tokens':>14}{'first token, ms':>17}{'speed-up':>10}")
    medians = {case: statistics.median(run[case][1] for run in runs) for case in runs[0]}
    for case, seconds in medians.items():
        hits = min(run[case][0] for run in runs)
        print(f"{case:12}{hits:14}{seconds * 1e3:17.1f}{medians['no cache'] / seconds:10.2f}")


if __name__ == "__main__":
    main()
