"""Times an eager cache_ops.reshape_and_cache call on five small shapes.

FlagGems, if it can be imported, is timed in the same run, interleaved. A figure is the median over
batches of the time from a batch's first call to the end of its last kernel, for each call.
"""

import argparse
import functools
import importlib
import statistics
import time
from collections.abc import Callable

import torch

from kvtier import cache_ops

# Tokens, heads, head size, page size, pages.
SHAPES = [
    (21, 4, 64, 8, 512),
    (42, 8, 64, 8, 1024),
    (42, 8, 80, 16, 10000),
    (42, 8, 120, 32, 10000),
    (42, 8, 256, 8, 1024),
]
BATCHES = 9


def find_contenders(device: str) -> dict[str, Callable[..., None]]:
    contenders = {"kvtier": cache_ops.reshape_and_cache}
    if device != "cpu":
        try:
            contenders["FlagGems"] = importlib.import_module("flag_gems").reshape_and_cache
        except ImportError as error:
            print(f"Leaving out FlagGems: {error}")
    return contenders


def measure(
    contenders: dict[str, Callable[..., None]],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: str,
    calls: int,
) -> dict[str, float]:
    """Microseconds a call."""
    tokens, heads, size, page_size, pages = shape
    group = 16 // dtype.itemsize
    _, key, value = torch.randn(tokens, 3, heads, size, dtype=dtype, device=device).unbind(1)
    key_cache = key.new_empty(pages, heads, size // group, page_size, group)
    value_cache = key.new_empty(pages, heads, size, page_size)
    slots = torch.randperm(pages * page_size, device=device)[:tokens]
    scale = torch.ones(1, device=device)
    arguments = (key, value, key_cache, value_cache, slots, "auto", scale, scale)
    synchronize = functools.partial(torch.get_device_module(device).synchronize, device)

    for name, call in contenders.items():
        key_cache.zero_()
        value_cache.zero_()
        call(*arguments)
        page, token = slots // page_size, slots % page_size
        keys, values = key_cache[page, :, :, token].flatten(2), value_cache[page, :, :, token]
        if not (torch.equal(keys, key) and torch.equal(values, value)):
            raise SystemExit(f"{name} wrote wrong bytes for {shape} in {dtype}")

    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(BATCHES):
        for name, call in contenders.items():
            synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call(*arguments)
            synchronize()
            times[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: statistics.median(batches) for name, batches in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--calls", type=int, default=500, help="in a batch")
    parser.add_argument("--max-pages", type=int, default=10000, help="to save memory")
    flags = parser.parse_args()
    torch.manual_seed(0)
    contenders = find_contenders(flags.device)
    hardware = "CPU" if flags.device == "cpu" else torch.cuda.get_device_name(flags.device)
    print(f"Microseconds a call on {hardware}, PyTorch {torch.__version__}")
    for *sizes, pages in SHAPES:
        shape = (*sizes, min(pages, flags.max_pages))
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            times = measure(contenders, shape, dtype, flags.device, flags.calls)
            columns = [f"{name} {microseconds:6.2f}" for name, microseconds in times.items()]
            if "FlagGems" in times:
                columns.append(f"ratio {times['kvtier'] / times['FlagGems']:.2f}")
            print(f"{shape!s:25}{dtype!s:16}", *columns, sep="  ")


if __name__ == "__main__":
    main()
