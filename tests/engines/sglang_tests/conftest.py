"""Loads the plugin as an SGLang process does. These tests run on the CPU."""

import os
import sys
import time
from pathlib import Path

os.environ.update(
    KVTIER_SGLANG="1",
    CUDA_VISIBLE_DEVICES="",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    SGLANG_HOST_IP="127.0.0.1",
)

import pytest
import torch
from sglang.srt.plugins import load_plugins

load_plugins()

sys.path.append(str(Path(__file__).parents[2] / "python"))
pytest.register_assert_rewrite("host_support", "sglang_models", "sglang_scheduler", "sglang_server")
from host_support import Machine  # noqa: E402


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def machine():
    with Machine() as machine:
        yield machine


@pytest.fixture
def start(machine, tmp_path, monkeypatch):
    """Starts a Scheduler, by default on the machine's server, as if in a process of its own."""
    from sglang_models import mha
    from sglang_scheduler import Scheduler, save_config

    from kvtier.engines.sglang import _identity, _tree_hooks

    path = save_config(tmp_path / "model")

    def start(model=mha, options=None, path=path, **arguments):
        monkeypatch.setattr(_identity, "_started_ns", time.time_ns)
        monkeypatch.setattr(_tree_hooks, "WEIGHTS", _identity.WeightWatch())
        options = {"server": machine.socket} if options is None else options
        scheduler = Scheduler(model, path, options, **arguments)
        machine.callback(scheduler.close)
        return scheduler

    return start
