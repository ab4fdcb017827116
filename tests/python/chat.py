"""A chat with a real model. As a program, it takes the next turn from a store alone."""

import sys

import torch
from transformers import AutoModelForCausalLM

from kvtier.transformers import PrefixCache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
PAGES = 12


def load_model(device):
    torch.set_num_threads(1)  # both processes then add in one order
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)


def open_cache(model, store):
    """Its device pool has room for one chat, and its host pool for two."""
    page_bytes = 16 * 30 * 2 * 3 * 64 * 4
    return PrefixCache(
        model, device_bytes=PAGES * page_bytes, host_bytes=3 * PAGES * page_bytes, store=store
    )


def tensors_of(kv):
    return torch.stack([torch.stack([layer.keys, layer.values]) for layer in kv.layers])


if __name__ == "__main__":
    device, store, file = sys.argv[1:]
    prompt = torch.load(file)
    with open_cache(load_model(device), store) as cache:
        restored = tensors_of(cache.restore(prompt))
        stats = cache.stats()
        output = cache.generate(prompt, **GREEDY)
    torch.save((stats.storage.hit_tokens, restored, output), file)
