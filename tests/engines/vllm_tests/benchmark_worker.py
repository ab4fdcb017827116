"""Stands in for the GPU under benchmarks/engines: a cheap model, and CUDA's calls on the CPU."""

import ctypes
import time
import zlib
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import numpy as np
import stand_in_model
import torch
from stand_in_worker import Worker
from vllm import _custom_ops, platforms
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, MambaSpec
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.outputs import LogprobsLists
from vllm.v1.worker.gpu.kv_connector import KVConnector

import kvtier


class Event:
    def __init__(self, enable_timing=False):
        self.time = None

    def record(self, stream):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return (end.time - self.time) * 1e3

    def query(self):
        return True

    def synchronize(self):
        pass


class Stream:
    cuda_stream = 0

    def __init__(self, priority=0):
        pass

    def wait_event(self, other):
        pass

    wait_stream = wait_event


def copy_blocks(sources, targets, sizes, **_):
    for copy in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(*copy)


def stand_in_for_cuda():
    """vLLM's own tier then runs as it is, but for its kernel."""
    torch.Event = Event
    mock.patch.multiple(
        torch.cuda,
        Event=Event,
        Stream=Stream,
        current_stream=Stream,
        stream=nullcontext,
        synchronize=lambda: None,
        get_device_name=lambda: "stand-in",
        mem_get_info=lambda: (0, 0),
    ).start()
    mock.patch.multiple(
        platforms.current_platform,
        Stream=Stream,
        current_stream=Stream,
        stream=nullcontext,
        create=True,
    ).start()
    torch.accelerator.current_stream = Stream
    _custom_ops.swap_blocks_batch = copy_blocks
    if find_spec("vllm.v1.kv_offload.cpu.gpu_worker"):  # vLLM 0.35
        mock.patch("vllm.v1.kv_offload.cpu.gpu_worker.HAS_TRITON", False).start()
    else:
        from vllm.v1.kv_offload.cpu.platforms import cuda, factory

        cuda.HAS_TRITON = False
        factory.UnsupportedRuntime.create_copy_engine = cuda.CudaRuntime().create_copy_engine
        platforms.current_platform.is_confidential_compute = lambda: False
    CPUOffloadingSpec.get_worker = lambda spec, caches: spec.create_worker(caches)
    kvtier.Transfer.wait = lambda transfer, stream=None: transfer.synchronize()


class BenchmarkWorker(Worker):
    """Its reply is a checksum of one word in each token's KV, which follows from the prefix."""

    def init_device(self):
        torch.set_num_threads(1)
        stand_in_for_cuda()

    def load_model(self):
        pass

    def get_supported_tasks(self):
        return ("generate",)

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes

    def get_kv_cache_layer_configs(self):
        model = self.model_config.hf_text_config
        kinds = getattr(model, "layer_types", None) or ["full_attention"] * model.num_hidden_layers
        return {f"layers.{i}.attn": self._layer(model, kind) for i, kind in enumerate(kinds)}

    def _layer(self, model, kind):
        if self.model_config.use_mla:
            return stand_in_model.latent(model.kv_lora_rank + model.qk_rope_head_dim)
        attention = stand_in_model.attention(
            model.sliding_window if kind == "sliding_attention" else None,
            num_kv_heads=model.num_key_value_heads,
            head_size=model.head_dim,
            dtype=torch.uint8 if self.cache_config.cache_dtype == "fp8" else torch.bfloat16,
        )
        if kind in ("full_attention", "sliding_attention"):
            return attention
        state = MambaSpec(
            block_size=stand_in_model.BLOCK,
            shapes=((100,),),
            dtypes=(torch.float32,),
            page_size_padded=attention.spec.page_size_bytes,
        )
        return KVCacheLayerConfig(MambaManager.config(enable_prefix_caching=True), state)

    def initialize_from_config(self, config):
        config = config[0] if isinstance(config, list) else config
        if self.vllm_config.kv_transfer_config:
            super().initialize_from_config(config)
            kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        else:
            with (
                mock.patch("stand_in_worker.KVConnectorFactory"),
                mock.patch("stand_in_worker.ActiveKVConnector"),
            ):
                super().initialize_from_config(config)
            self.runner_side = KVConnector()
        self.words = {
            name: cache.view(torch.uint8).numpy()[:, 0, :, :4].view(np.uint32)[..., 0]
            for name, cache in self.caches.items()
        }
        self.model_runner = SimpleNamespace(kv_caches=[self.memory], kv_cache_config=config)

    def forward(self, tokens, tables, begin, end):
        own = np.cumsum(tokens[:end], dtype=np.uint32)
        checksum = int(own[-1])
        for group, table in zip(self.groups, map(np.array, tables), strict=True):
            for name, spec in group.kv_cache_specs.items():
                words = self.words[name]
                if isinstance(spec, MambaSpec):
                    read, written = np.arange(max(begin - 1, 0), begin), np.array([end - 1])
                else:
                    window = getattr(group.manager_config.params, "sliding_window", end)
                    read, written = np.arange(max(end - window, 0), begin), np.arange(begin, end)

                def place(positions, table=table, words=words):
                    return table[positions // stand_in_model.BLOCK], positions % words.shape[1]

                checksum = zlib.crc32(np.sum(words[place(read)] ^ own[read]), checksum)
                words[place(written)] = own[written]
        self.checksums.append(checksum)
        return checksum % 1000

    def _follow(self, step):
        """The scheduler counts drafts as computed until it hears that they were rejected."""
        begins = super()._follow(step)
        return {name: min(begin, len(self.requests[name][0]) - 1) for name, begin in begins.items()}

    def execute_model(self, step):
        step = replace(step, num_scheduled_tokens=dict(step.num_scheduled_tokens))
        self.checksums = []
        for name, drafts in step.scheduled_spec_decode_tokens.items():  # all are rejected
            step.num_scheduled_tokens[name] -= len(drafts)
        if idle := super().execute_model(step):
            return idle
        checksums = np.array(self.checksums)[:, None]
        ranks = np.ones(len(checksums), int)
        self.output.logprobs = LogprobsLists(checksums % 1000, checksums / -(2**32), ranks)
        return None
