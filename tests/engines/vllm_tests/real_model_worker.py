"""Runs a Hugging Face model on vLLM's paged cache. Each rank keeps only its share of the heads."""

import torch
import torch.distributed as dist
from stand_in_worker import Worker
from transformers import AutoModelForCausalLM, DynamicCache
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig


class RealModelWorker(Worker):
    def init_device(self):
        torch.set_num_threads(1)
        self.ranks = self.parallel_config.world_size
        dist.init_process_group(
            "gloo", self.distributed_init_method, rank=self.rank, world_size=self.ranks
        )

    def load_model(self):
        self.model = AutoModelForCausalLM.from_pretrained(self.model_config.model, dtype="float32")

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=self.model_config.get_num_kv_heads(self.parallel_config),
            head_size=self.model_config.get_head_size(),
            dtype=torch.float32,
        )
        layer = KVCacheLayerConfig(FullAttentionManager.config(), spec)
        return {f"layers.{i}.attn": layer for i in range(self.model.config.num_hidden_layers)}

    @torch.no_grad()
    def forward(self, tokens, tables, begin, end):
        positions, size = torch.arange(end), self.cache_config.block_size
        blocks, offsets = torch.tensor(tables[0])[positions // size], positions % size
        past = DynamicCache()
        for i, cache in enumerate(self.caches.values() if begin else ()):
            own = cache[blocks[:begin], :, offsets[:begin]]  # [tokens, heads, K and V]
            shares = [torch.empty_like(own) for _ in range(self.ranks)]
            dist.all_gather(shares, own)
            past.update(*torch.cat(shares, 1).transpose(0, 1)[None].chunk(2, -1), i)
        output = self.model(torch.tensor([tokens[begin:end]]), past_key_values=past)
        for layer, cache in zip(past.layers, self.caches.values(), strict=True):
            rows = torch.cat([layer.keys, layer.values], -1)[0, :, begin:].transpose(0, 1)
            cache[blocks[begin:], :, offsets[begin:]] = rows.chunk(self.ranks, 1)[self.rank]
        return int(output.logits[0, -1].argmax())
