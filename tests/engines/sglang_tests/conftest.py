"""Loads the plugin as an SGLang process does. These tests run on the CPU."""

import os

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


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
