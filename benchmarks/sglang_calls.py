"""Times the loads and backups of SGLang's HiCache, with kvtier's plugin and with SGLang's kernels.

Each side has SGLang's own pools and cache controller in a process of its own, and they take turns.
A round backs up new random bytes, wipes the device, loads them layer by layer into other pages and
compares them. Device pages are shuffled, and host slots come in shuffled runs. It prints medians as
lines of JSON, with SGLang's as the baseline. On the CPU SGLang has no copies, and so no baseline.
"""

import argparse
import contextlib
import itertools
import json
import math
import multiprocessing
import os
import statistics
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

# Layers, and the arguments of SGLang's device pool.
SHAPES = {
    "8b": (32, {"head_num": 8, "head_dim": 128}),
    "70b": (80, {"head_num": 1, "head_dim": 128}),
    "mla": (61, {"kv_lora_rank": 512, "qk_rope_head_dim": 64}),
}
IO_BACKENDS = {"page_first": "kernel", "layer_first": "kernel", "page_first_direct": "direct"}
UNITS = {"caller": "ms", "rate": "GB/s"}
RUN_TOKENS = 1024
WARM_UPS = 2


class Rig:
    """Moves about `size` bytes, between pools of twice that and more."""

    def __init__(self, device: str, shape: str, layout: str, page_size: int, size: int) -> None:
        from sglang.srt.managers.cache_controller import HiCacheController
        from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
        from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
        from sglang.srt.mem_cache.pool_host import mha, mla

        layers, row = SHAPES[shape]
        token_bytes = (
            2 * layers * (sum(row.values()) if shape == "mla" else 2 * math.prod(row.values()))
        )
        self.device, self.page_size = device, page_size
        self.tokens = max(size // token_bytes // page_size, 1) * page_size
        self.bytes = self.tokens * token_bytes
        options = {"size": 2 * self.tokens, "page_size": page_size, "dtype": torch.bfloat16}
        options |= {"layer_num": layers, "device": device, "enable_memory_saver": False, **row}
        if shape == "mla":
            pool = MLATokenToKVPool(**options)
            buffers, kind = pool.kv_buffer, mla.MLATokenToKVPoolHost
        else:
            pool = MHATokenToKVPool(enable_alt_stream=False, **options)
            buffers, kind = [*pool.k_buffer, *pool.v_buffer], mha.MHATokenToKVPoolHost
        self.buffers = [rows.view(torch.int32) for rows in buffers]
        self.host = kind(
            pool.get_device_pool_infos()[0].buffer_info,
            # SGLang fails on an MLA pool in page_first_direct that has fewer pages than layers.
            host_to_device_ratio=max(1.1, layers * page_size / pool.size),
            host_size=0,
            page_size=page_size,
            layout=layout,
            pin_memory=device != "cpu",
            device_capacity_tokens=pool.size,
            start_layer=pool.start_layer,
            end_layer=pool.end_layer,
            io_backend=IO_BACKENDS[layout],
            **({"target_layer_num": layers} if shape == "mla" else {}),
        )
        allocator = PagedTokenToKVPoolAllocator(
            pool.size, page_size, pool.dtype, device, pool, need_sort=False
        )
        self.controller = HiCacheController(
            allocator, self.host, page_size, None, threading.Event(), io_backend=IO_BACKENDS[layout]
        )

    def run_round(self) -> dict[str, float]:
        from sglang.srt.managers.cache_controller import CacheOperation

        controller = self.controller
        run = min(max(RUN_TOKENS // self.page_size, 1) * self.page_size, self.tokens)
        host = self._slots(self.host.size, run)
        source, target = (
            self._slots(2 * self.tokens, self.page_size).to(self.device) for _ in "st"
        )
        expected = [rows.random_(-(2**31), 2**31)[source] for rows in self.buffers]
        controller.write_queue.append(CacheOperation(host, source, 0))
        figures = self._time("backup", controller.start_writing, controller.ack_write_queue)
        for rows in self.buffers:
            rows.zero_()
        controller.load_queue.append(CacheOperation(host, target, 0))
        figures |= self._time("load", controller.start_loading, controller.ack_load_queue)
        if not all(map(torch.equal, (rows[target] for rows in self.buffers), expected)):
            raise RuntimeError("a load did not bring back what was backed up")
        return figures

    def _slots(self, among: int, run: int) -> torch.Tensor:
        firsts = torch.randperm(among // run) * run
        return (firsts[:, None] + torch.arange(run)).flatten()[: self.tokens]

    def _time(self, name: str, call: Callable[[], object], acks: list[Any]) -> dict[str, float]:
        torch.get_device_module(self.device).synchronize()
        start = time.perf_counter()
        call()
        returned = time.perf_counter()
        acks.pop().finish_event.synchronize()
        rate = self.bytes / (time.perf_counter() - start) / 1e9
        return {f"{name}/caller": (returned - start) * 1e3, f"{name}/rate": rate}


# What a side's process keeps between calls.
_held = contextlib.ExitStack()
_rigs: list[Rig] = []


def _start_side(with_plugin: bool) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry
    from sglang.srt.runtime_context import get_context

    from kvtier.engines import sglang_plugin

    os.environ["KVTIER_SGLANG"] = str(int(with_plugin))
    sglang_plugin.register()
    HookRegistry.apply_hooks()
    _held.enter_context(get_context().override_server_args())


def _open_rig(*arguments: Any) -> bool:
    """Returns whether SGLang has its JIT kernels, or uses those of sglang-kernel."""
    while _rigs:
        _rigs.pop().host.destroy()
    torch.manual_seed(0)
    _rigs.append(rig := Rig(*arguments))
    if os.environ["KVTIER_SGLANG"] == "1" and not getattr(rig.host, "_kvtier_copier", None):
        raise RuntimeError("the plugin has not taken the pool on")
    return bool(rig.host.can_use_jit)


def _run_round() -> dict[str, float]:
    return _rigs[0].run_round()


def measure(sides: list[ProcessPoolExecutor], name: str, rig: tuple[Any, ...], rounds: int) -> None:
    *_, has_jit = [opened.result() for opened in [side.submit(_open_rig, *rig) for side in sides]]
    samples = [
        [side.submit(_run_round).result() for side in sides] for _ in range(WARM_UPS + rounds)
    ][WARM_UPS:]
    for figure in samples[0][0]:
        value, *others = (
            statistics.median(each[figure] for each in side) for side in zip(*samples, strict=True)
        )
        line = {
            "case": f"{name}/{figure}",
            "value": round(value, 3),
            "baseline": round(others[0], 3) if others else None,
            "unit": UNITS[figure.split("/")[1]],
            "ratio": round(value / others[0], 3) if others else None,
            "sglang_jit": has_jit,
        }
        print(json.dumps(line), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="(default: all)")
    add("--layouts", nargs="+", choices=IO_BACKENDS, default=["page_first"], help="of the host")
    add("--page-sizes", nargs="+", type=int, default=[1, 64], help="(default: 1 64)")
    add("--mib", type=int, default=1024, help="in a transfer (default: 1024)")
    add("--rounds", type=int, default=7)
    flags = parser.parse_args()
    if min(flags.mib, flags.rounds, *flags.page_sizes) <= 0:
        parser.error("--mib, --rounds and --page-sizes must be positive")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    status = 0
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        sides = [
            stack.enter_context(ProcessPoolExecutor(1, spawn, _start_side, (with_plugin,)))
            for with_plugin in ([True] if device == "cpu" else [True, False])
        ]
        for layout, shape, page in itertools.product(flags.layouts, flags.shapes, flags.page_sizes):
            rig = (device, shape, layout, page, flags.mib << 20)
            name = f"sglang_calls/{layout}/{shape}/p{page}"
            try:
                measure(sides, name, rig, flags.rounds)
            except Exception as error:
                traceback.print_exc()
                print(json.dumps({"case": name, "error": repr(error)}), flush=True)
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
