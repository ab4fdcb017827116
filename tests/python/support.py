"""What several test files use."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kvtier
from kvtier import DevicePool, HostPool, TransferEngine
from kvtier._core import Stream

ROOT = Path(__file__).resolve().parents[2]
GEOMETRY = kvtier.KvGeometry.mha(layers=2, kv_heads=2, head_dim=8, dtype="float16", page_size=4)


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
