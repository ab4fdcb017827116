"""SGLang's tree, requests and allocation, driven as its scheduler drives them.

In place of a model, a forward pass checks every byte that it reuses and writes the rest. A page's
bytes follow from the tokens up to its end, the weights, the buffer and, if sharded, the rank.
"""

import functools
import hashlib
import itertools
from array import array
from types import SimpleNamespace

import torch
from sglang.srt import runtime_context
from sglang.srt.arg_groups.lora_hook import check_lora_server_args
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache import registry
from sglang.srt.mem_cache.base_prefix_cache import (
    CacheRequestOutcome,
    EvictParams,
    InitLoadBackParams,
)
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import release_kv_cache
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang_models import DEVICE_PAGES, LAYERS
from transformers import GPT2Config

from host_client import eventually
from host_support import output

NAMES = (f"request {number}" for number in itertools.count())


def save_config(folder, **fields):
    GPT2Config(architectures=["GPT2LMHeadModel"], n_positions=4096, **fields).save_pretrained(
        folder
    )
    return str(folder)


def prompt(topic, tokens):
    return [topic, *range(1, tokens)]


def held_pages(machine):
    return sum(pool["held_pages"] for pool in machine.status()["pools"])


def cached_pages(machine):
    return sum(pool["pages"] - pool["free_pages"] for pool in machine.status()["pools"])


def clear(machine):
    """Empties the server's memory, once its stores have every page."""
    eventually(lambda: not any(store["queued_pages"] for store in machine.status()["stores"]))
    eventually(lambda: held_pages(machine) == 0)
    output("clear", "--socket", machine.socket)
    assert cached_pages(machine) == 0


def in_context(method):
    @functools.wraps(method)
    def wrapped(self, *arguments, **options):
        with runtime_context.use_context(self.context):
            return method(self, *arguments, **options)

    return wrapped


class Scheduler:
    def __init__(
        self, make_model, path, options, *, weights=0, group=None, linker=(), tree=(), **arguments
    ):
        config = {"linker": "KvtierLinker", "linker_module_path": "kvtier.engines.sglang"}
        server_args = ServerArgs(
            model_path=path,
            device="cpu",
            attention_backend="torch_native",
            disable_overlap_schedule=True,
            enable_unified_cache_external_linker=True,
            unified_cache_external_linker_backend="dynamic",
            unified_cache_external_linker_config={
                **config,
                **dict(linker),
                "linker_extra_config": options,
            },
            **arguments,
        )
        server_args.resolve_once()
        check_lora_server_args(server_args)
        ranks = runtime_context.SpawnRanks(world_rank=0)
        self.context = runtime_context.create_context(server_args, role="scheduler", ranks=ranks)
        self.weights, self.rank = weights, group.rank() if group else 0
        self._start(make_model, server_args, group, dict(tree))

    @in_context
    def _start(self, make_model, server_args, group, tree):
        self.model = model = make_model()
        self.page_size = model.page_size
        self.context.override("test", page_size=model.page_size)
        is_tracked = getattr(model.requests, "enable_mamba_extra_buffer", False)
        runtime_context.get_exec().mamba._set("enable_mamba_extra_buffer", is_tracked)
        kv_storage_of(model.requests, model.allocator).bind_window_retention(model.window, None)
        params = CacheInitParams(
            disable=False,
            req_to_token_pool=model.requests,
            token_to_kv_pool_allocator=model.allocator,
            page_size=model.page_size,
            sliding_window_size=model.window,
            tp_cache_group=group,
            attn_tp_cache_group=group,
            enable_mamba_extra_buffer=is_tracked,
            **model.drafts,
            **tree,
        )
        worker = SimpleNamespace(
            model_runner=SimpleNamespace(forward_stream=None),
            register_hicache_layer_transfer_counter=lambda _: None,
        )
        self.config = runtime_context.process_model_config()
        self.tree = registry.create_unified_radix_cache(
            registry.TreeCacheBuildContext(
                server_args=server_args,
                params=params,
                is_hybrid_swa=model.window is not None,
                is_hybrid_ssm=model.requests.state is not None,
                enable_hierarchical_cache=False,
                disable_radix_cache=False,
                tp_worker=worker,
                model_config=self.config,
                tp_size=1,
                tp_rank=0,
                tp_group=None,
            )
        )
        self._scramble()

    @property
    def linker(self):
        return self.tree.linker.cache_linker

    @in_context
    def close(self):
        self.tree.release_host_resources()

    @in_context
    def update_linker(self, attach):
        return self.tree.linker_attachment.update(attach)

    @in_context
    def queue(self, tokens, **fields):
        sampling = SamplingParams(max_new_tokens=1, temperature=0)
        sampling.normalize(None)
        request = Req(next(NAMES), "", array("q", tokens), sampling, **fields)
        self.tree.linker.prefetch(request)
        return request

    @in_context
    def may_admit(self, request):
        return self.tree.check_prefetch_progress(request.cache_request_handle)

    @in_context
    def look_up(self, request):
        """The tokens that the linker promises."""
        request.init_next_round_input(self.tree)
        return request.host_hit_length

    @in_context
    def admit(self, request):
        """The tokens that it has begun to load."""
        request.lock = self.tree.lock(request.last_node)
        loaded = 0
        if request.needs_host_load_back():
            loaded, request.last_node = self.tree.init_load_back(
                InitLoadBackParams(
                    best_match_node=request.best_match_node,
                    host_hit_length=request.host_hit_length,
                    req=request,
                )
            )
        request.host_loaded_length = loaded
        request.prefix_len += loaded
        request.extend_end = len(request.origin_input_ids)
        return loaded

    @in_context
    def abort(self, request):
        self.tree.finish(request.cache_request_handle, CacheRequestOutcome.ABORT)

    @in_context
    def forward(self, *requests, generates=True):
        """Runs admitted requests as one batch, and finishes them."""
        model = self.model
        batch = ScheduleBatch.init_new(
            list(requests),
            model.requests,
            model.allocator,
            self.tree,
            self.config,
            SpeculativeAlgorithm.NONE,
        )
        consumer = self.tree.ready_to_load_host_cache()
        if generates:
            self.tree.linker.layer_done_counter.set_consumer(consumer)
        batch.prepare_for_extend()
        if batch.mamba_cow_src_indices is not None:
            model.requests.mamba_pool.copy_from(
                batch.mamba_cow_src_indices, batch.mamba_cow_dst_indices
            )
        for layer in (*range(LAYERS), None):
            for number, buffer in enumerate(model.buffers):
                if buffer.layer == layer:
                    self._wait_for(buffer)
                    for row, request in enumerate(requests):
                        is_tracked = (
                            batch.mamba_track_mask is not None and batch.mamba_track_mask[row]
                        )
                        track = int(batch.mamba_track_indices[row]) if is_tracked else None
                        self._compute(request, number, buffer, track)
        assert self.tree.finish_external_linker_loads(list(requests)) == []
        for request in requests:
            request.output_ids.append(0)
            request.finished_reason = FINISH_LENGTH(1)
            release_kv_cache(request, self.tree, checkpoint=True)

    @in_context
    def poll(self):
        """As in each of the scheduler's steps."""
        self.tree.check_hicache_events()

    def settle(self):
        def has_settled():
            self.poll()
            return not self.tree.linker.pending_offloads

        eventually(has_settled)

    def promise(self, tokens, **fields):
        """A request that has been looked up."""
        request = self.queue(tokens, **fields)
        eventually(lambda: self.may_admit(request))
        self.look_up(request)
        return request

    def run(self, tokens, **fields):
        """Returns the tokens that came through the linker."""
        request = self.promise(tokens, **fields)
        loaded = self.admit(request)
        self.forward(request)
        self.settle()
        return loaded

    @in_context
    def evict(self, tokens):
        self.tree.evict(EvictParams(num_tokens=tokens))

    @in_context
    def empty_device(self):
        """Fails if SGLang has lost a slot, or still has a page locked."""
        self.settle()
        size = DEVICE_PAGES * self.page_size
        self.evict(size)
        self.linker._backups.end_writes()
        assert self.model.allocator.available_size() == size
        self._scramble()

    def run_afresh(self, tokens, **fields):
        self.empty_device()
        return self.run(tokens, **fields)

    @in_context
    def flush(self):
        self.tree.reset()
        self.model.requests.clear()
        self.model.allocator.clear()
        self._scramble()

    def _scramble(self):
        for buffer in self.model.buffers:
            buffer.pages.random_(256)

    def _wait_for(self, buffer):
        """Through the getters that attention and state layers use."""
        if buffer.kind == "state":
            self.model.pool.layer_router.read(buffer.layer, "state")
        elif buffer.layer is not None:
            self.model.pool.get_key_buffer(buffer.layer)

    def _compute(self, request, number, buffer, track):
        """`track` is the slot for the state at the last boundary, if SGLang keeps that apart."""
        tokens, size, reused = request.origin_input_ids, self.page_size, request.prefix_len

        def content(end):
            shard = None if buffer.is_replicated else self.rank
            name = repr((self.weights, request.extra_key, shard, number, list(tokens[:end])))
            data = hashlib.shake_128(name.encode()).digest(buffer.pages.shape[1])
            return torch.frombuffer(bytearray(data), dtype=torch.uint8)

        if buffer.kind == "state":
            state = buffer.pages[int(request.kv.mamba_pool_idx)]
            if reused:
                assert torch.equal(state, content(reused)), f"a wrong state in buffer {number}"
            state.copy_(content(len(tokens)))
            if track is not None:
                buffer.pages[track] = content(request.kv.mamba_last_track_seqlen)
            return
        slots = self.model.requests.req_to_token[request.kv.req_pool_idx, : len(tokens)].long()
        first = 0
        if buffer.kind == "window":
            slots = self.model.allocator.full_to_swa_index_mapping[slots]
            first = max(0, reused - self.model.window)
        for start in range(first, len(tokens) - size + 1, size):
            page, expected = buffer.pages[slots[start] // size], content(start + size)
            if start < reused:
                assert torch.equal(page, expected), f"wrong bytes at {start} in buffer {number}"
            else:
                page.copy_(expected)
