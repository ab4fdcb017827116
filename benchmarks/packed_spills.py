"""Measures how a real model's KV fits packed pages, on the CPU. It needs transformers.

The model reads the start of a text in bf16. Its K, after RoPE, and its V go through a packed pool
and back, in pages of 16 tokens, and the tiles that spilled are counted in that pool's memory.
Entropies are those of each layer's K or V by itself, averaged; an ideal coder of single values
would need that many bits. For fp16, which is slow on a CPU, the KV is computed in fp32 and rounded.
"""

import argparse
import math
from pathlib import Path

import torch
import transformers

import kvtier

PAGE_TOKENS = 16
# Of src/runtime/packed_format.h. A page has the heads of all its tiles, and then their tails.
TILE_VALUES, HEAD_BYTES, TAIL_BYTES = 512, 784, 256
EXPONENT_BITS = {torch.bfloat16: 8, torch.float16: 5}


def read_kv(name: str, text: str, tokens: int, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """K and V, each as [layers, pages, tokens, heads, head size]."""
    ids = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids[:tokens]
    if len(ids) < tokens:
        raise SystemExit(f"the text has {len(ids)} tokens, and --tokens is {tokens}")
    model = transformers.AutoModel.from_pretrained(name, dtype=dtype)
    # A cache that knows nothing of the model keeps all tokens, whatever a layer's window.
    cache = transformers.DynamicCache()
    with torch.inference_mode():
        model(torch.tensor([ids]), past_key_values=cache, use_cache=True)
    return {
        part: torch.cat([getattr(layer, part) for layer in cache.layers])
        .transpose(1, 2)
        .unflatten(1, (-1, PAGE_TOKENS))
        for part in ("keys", "values")
    }


def find_spills(kv: torch.Tensor) -> torch.Tensor:
    """Takes [layers, pages, ...] in bf16, and gives [layers, pages, tiles] of bool."""
    source = kv.flatten(2).contiguous()
    layers, pages, values = source.shape
    if values % TILE_VALUES:
        raise SystemExit(f"a layer's page has {values} values, no multiple of {TILE_VALUES}")
    specs = [kvtier.PlaneSpec(layer=i, page_bytes=2 * values, role="key") for i in range(layers)]
    geometry = kvtier.KvGeometry.from_planes(specs, dtype="bfloat16", page_size=1)
    planes = source.clone()
    device = kvtier.DevicePool.borrow(geometry, list(planes))
    memory = torch.zeros(pages, kvtier.packed_page_bytes(geometry), dtype=torch.uint8)
    host = kvtier.HostPool.borrow_buffer(device, memory, layout="packed")
    engine = kvtier.TransferEngine(device, host)
    every = torch.arange(pages)
    engine.backup(every, every).wait()
    planes.zero_()
    engine.load(every, every).wait()
    if not torch.equal(planes.view(torch.int16), source.view(torch.int16)):
        raise SystemExit("the KV did not come back as it was")
    tiles = layers * values // TILE_VALUES
    tails = memory[:, tiles * HEAD_BYTES : tiles * (HEAD_BYTES + TAIL_BYTES)]
    return tails.view(pages, layers, -1, TAIL_BYTES).amax(3).transpose(0, 1) != 0


def entropy(symbols: torch.Tensor) -> float:
    """Bits a symbol, as the mean over the first dimension."""
    shares = [torch.bincount(layer.flatten()) / layer.numel() for layer in symbols]
    return sum(-float(torch.xlogy(each, each).sum()) for each in shares) / len(shares) / math.log(2)


def describe_bits(kv: torch.Tensor) -> str:
    width = EXPONENT_BITS[kv.dtype]
    bits = kv.view(torch.int16).int() & 0xFFFF
    exponent = entropy((bits & 0x7FFF) >> (15 - width))
    return (
        f"exponent {exponent:.2f} bits of {width}; at best {(16 - width + exponent) / 16:.3f} of "
        f"the bytes by coding it, {entropy(bits) / 16:.3f} by coding whole values"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("text", type=Path, help="a file in UTF-8")
    parser.add_argument("--tokens", type=int, default=2048, help="(default: 2048)")
    flags = parser.parse_args()
    if flags.tokens <= 0 or flags.tokens % PAGE_TOKENS:
        parser.error(f"--tokens must be a positive multiple of {PAGE_TOKENS}")
    try:
        text = flags.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"{flags.text}: {error}")
    for part, kv in read_kv(flags.model, text, flags.tokens, torch.bfloat16).items():
        for order, pages in (("token-major", kv), ("head-major", kv.transpose(2, 3))):
            spills = find_spills(pages)
            worst = float(spills.flatten(1).float().mean(1).max())
            print(
                f"{part}, {order}: {int(spills.sum())} of {spills.numel()} tiles spill "
                f"({float(spills.float().mean()):.4%}); {worst:.4%} in the worst layer"
            )
        print(f"{part}, bf16: {describe_bits(kv)}")
    for part, kv in read_kv(flags.model, text, flags.tokens, torch.float32).items():
        print(f"{part}, fp16: {describe_bits(kv.half())}")


if __name__ == "__main__":
    main()
