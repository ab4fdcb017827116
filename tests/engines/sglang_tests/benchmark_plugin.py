"""Lets SGLang run the models of benchmarks/engines on the CPU, and quickly."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from kvtier.engines import sglang_plugin

EXTEND = (
    "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"
    "._run_sdpa_forward_extend"
)


def attend_from_last_tokens(
    backend, query, output, keys, values, slots, rows, lengths, _, new, encoded, **options
):
    """Only a request's last token attends. That takes linear time, and still reads all its KV."""
    last = new.cumsum(0) - 1
    attended = output[last]
    backend._run_sdpa_forward_decode(
        query[last], attended, keys, values, slots, rows, lengths, **options | {"causal": False}
    )
    output.zero_()
    output[last] = attended


def register():
    # conftest.py asks for kvtier's plugin, which the benchmark must keep from its baseline.
    assert os.environ["KVTIER_SGLANG"] == "0"
    # Only here does it stand in for HiCache's own copies, which need a GPU.
    with mock.patch.dict(os.environ, KVTIER_SGLANG="1"):
        sglang_plugin.register()
    # SGLang imports this kernel for its rotary embedding, and on the CPU never calls it.
    sys.modules["vllm._custom_ops"] = SimpleNamespace(rotary_embedding=None)
    HookRegistry.register(EXTEND, attend_from_last_tokens, HookType.REPLACE)
