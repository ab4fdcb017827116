"""What several test files use."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kvtier
from kvtier import DevicePool, Hit, HostPool, ModelIdentity, TransferEngine
from kvtier._core import Stream

ROOT = Path(__file__).resolve().parents[2]
GEOMETRY = kvtier.KvGeometry.mha(layers=2, kv_heads=2, head_dim=8, dtype="float16", page_size=4)
IDENTITY = ModelIdentity(model="model", weights_version="v1")
PROMPT = list(range(100, 113))  # three pages and a token


def same_bits(a, b):
    a, b = (tensor.cpu().contiguous() for tensor in (a, b))
    alike = a.shape == b.shape and a.dtype == b.dtype
    return alike and torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def planes(pool):
    return [plane for layer in range(pool.geometry.layers) for plane in pool.layer(layer)]


def make_rig(device, **host_options):
    device_pool = DevicePool(GEOMETRY, device=device, pages=8)
    for plane in planes(device_pool):
        plane.normal_()
    host_pool = HostPool(device_pool, pages=8, **host_options)
    return device_pool, host_pool, TransferEngine(device_pool, host_pool)


def held_stream(device, milliseconds):
    if device != "cpu":
        torch.cuda.synchronize()
    stream = Stream(device)
    stream._sleep(milliseconds)
    return stream


def refused(naming):
    return pytest.raises(kvtier.InvalidArgumentError, match=naming)


def run_python(*arguments):
    """The standard output of a new interpreter."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def hit(device=0, host=0, storage=0):
    return Hit(device_tokens=device, host_tokens=host, storage_tokens=storage)


class Engine:
    """A model whose K and V for a token are its id."""

    def __init__(self, device, **options):
        self.pool = kvtier.DevicePool(GEOMETRY, device=device, pages=8)
        host_pool = kvtier.HostPool(self.pool, ratio=2)
        self.cache = kvtier.KvCache(self.pool, host_pool, identity=IDENTITY, **options)

    def compute(self, sequence, tokens):
        """Computes the rest of `tokens`, and checks the KV of all."""
        new = tokens[sequence.computed_tokens :]
        with self.cache.prepare([(sequence, len(new))]) as step:
            slots = torch.empty(len(new), dtype=torch.int64)
            table = torch.empty(1, step.max_pages, dtype=torch.int32)
            step.fill_slots(slots)
            step.fill_page_tables(table)
            step.wait()
            for plane in planes(self.pool):
                plane.flatten(0, 1)[slots] = torch.tensor(new).to(plane)[:, None, None]
                assert plane[table[0]].flatten(0, 1)[: len(tokens), 1, 7].tolist() == tokens
            step.commit()

    def serve(self, tokens, scope=None):
        with self.cache.begin(self.cache.start_prefetch(tokens, scope=scope).take()) as sequence:
            self.compute(sequence, tokens)
            sequence.check()
            return sequence.hit
