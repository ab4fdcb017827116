"""A vLLM worker without a model runner. Subclasses supply the layers and the forward pass."""

from collections import Counter
from unittest import mock

import torch
import vllm
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

IS_0_35 = vllm.__version__.startswith("0.35.")


class Worker(WorkerBase):
    """vLLM allocates its cache, and the GPU model runner's own wrapper drives its connector."""

    kernel_block = connector = output = None

    def forward(self, tokens, tables, begin, end):
        """Writes the KV of tokens `begin` to `end - 1`, and returns the token that follows."""
        raise NotImplementedError

    def get_supported_kv_cache_layouts(self):
        return [layout.name for layout in KVCacheLayout]

    def determine_available_memory(self):
        return 1 << 30

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def initialize_from_config(self, config):
        self.groups = config.kv_cache_groups
        self.requests = {}
        self.computed = Counter()
        self.memory = torch.zeros(config.kv_cache_tensors[0].size, dtype=torch.int8)

        def views(kernel_block):
            layout = self.cache_config.get_resolved_kv_cache_layout()
            sizes = [kernel_block] * len(self.groups)
            return allocate_kv_cache(config, "cpu", layout, sizes, lambda size: self.memory)

        self.caches = views(None)
        self.connector = KVConnectorFactory.create_connector(
            self.vllm_config, KVConnectorRole.WORKER, config
        )
        # vLLM keeps one connector for each process, and the tests run several ranks in one.
        with mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector):
            caches = views(self.kernel_block)
            arguments = [caches] if IS_0_35 else [config, caches, None]
            self.runner_side = ActiveKVConnector(self.vllm_config, *arguments)

    def execute_model(self, step):
        if not IS_0_35:
            self.runner_side.handle_preemptions(step)
        for name in step.finished_req_ids:
            self.requests.pop(name, None)
        if step.total_num_scheduled_tokens == 0:
            return self.runner_side.no_forward(step)
        begins = self._follow(step)
        self.runner_side.pre_forward(step)
        for cache in self.caches.values():
            cache[step.new_block_ids_to_zero or []] = 0
        for block in step.kv_cache_block_copies or ():
            for cache in self.caches.values():
                cache[block.dst_block_id] = cache[block.src_block_id]
        self.output = ModelRunnerOutput(req_ids=list(step.num_scheduled_tokens))
        for name, new_tokens in step.num_scheduled_tokens.items():
            tokens, tables = self.requests[name]
            end = begins[name] + new_tokens
            token = self.forward(tokens, tables, begins[name], end)
            self.computed[name] += new_tokens
            sampled = [token] if end == len(tokens) else []
            tokens += sampled
            self.output.sampled_token_ids.append(sampled)
        self.output.kv_connector_output = self.runner_side.post_forward(step.finished_req_ids)
        if add_transfer_results := self.runner_side.transfer_results_taker():
            add_transfer_results(self.output)
        return None

    def sample_tokens(self, grammar_output):
        return self.output

    def _follow(self, step):
        """Updates the requests' tokens and block tables, and returns where each goes on from."""
        begins = {}
        for new in step.scheduled_new_reqs:
            self.requests[new.req_id] = list(new.prefill_token_ids), list(map(list, new.block_ids))
            begins[new.req_id] = new.num_computed_tokens
        old = step.scheduled_cached_reqs
        for name, added, begin in zip(
            old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=True
        ):
            for table, blocks in zip(self.requests[name][1], added or (), strict=False):
                table += blocks
            begins[name] = begin
        return begins

    def sleep(self, level):
        self.connector.unregister_kv_caches()
        self.memory.fill_(0x5A)

    def wake_up(self, tags):
        self.memory.zero_()
        self.connector.restore_kv_caches()

    def shutdown(self):
        if self.connector:
            self.connector.shutdown()

    def get_kv_connector_handshake_metadata(self):
        pass

    def reset_encoder_cache(self):
        pass
