"""vLLM's own EngineCore, scheduler, cache allocation and connector, around the stand-in model."""

import copy
import pickle
import random
import time
from collections import Counter
from concurrent.futures import Future
from itertools import count

from stand_in_model import BLOCK, MODELS, forward, next_token
from stand_in_worker import Worker
from vllm import SamplingParams
from vllm.config import (
    CacheConfig,
    KVTransferConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.request import Request

SPEC = {"spec_name": "KvtierSpec", "spec_module_path": "kvtier.engines.vllm"}


class CheckingWorker(Worker):
    # Whatever else decides the KV.
    weights = ""

    def __init__(self, config, rank, layers, layout, kernel_block):
        config = copy.copy(config)
        config.parallel_config = copy.copy(config.parallel_config)
        super().__init__(config, rank, rank, "")
        self.layers, self.layout, self.kernel_block = layers, layout, kernel_block

    def get_kv_cache_layer_configs(self):
        return self.layers

    def get_supported_kv_cache_layouts(self):
        return [self.layout]

    def initialize_from_config(self, configs):
        super().initialize_from_config(configs[self.rank])

    def forward(self, tokens, tables, begin, end):
        forward(self.caches, self.groups, self.rank, tokens, tables, begin, end, self.weights)
        return next_token(tokens)


def _sent(message):
    return pickle.loads(pickle.dumps(message))


class LocalExecutor(Executor):
    """Runs all ranks in this process. What they get and return is pickled, as between processes."""

    supports_pp = True

    def __init__(self, config, workers):
        self.workers = workers
        super().__init__(config)

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        return [_sent(getattr(w, method)(*_sent(args), **kwargs or {})) for w in self.workers]

    def execute_model(self, scheduler_output, non_block=False):
        return self._gather("execute_model", scheduler_output, non_block)

    def sample_tokens(self, grammar_output, non_block=False):
        return self._gather("sample_tokens", grammar_output, non_block)

    def _gather(self, method, argument, non_block):
        outputs = self.collective_rpc(method, args=(argument,))
        future = Future()
        future.set_result(outputs[0] and self.kv_output_aggregator.aggregate(outputs))
        return future if non_block else future.result()

    def _init_executor(self):
        pass

    def check_health(self):
        pass

    @classmethod
    def supports_async_scheduling(cls):
        return True


class Engine:
    """`stages` lists each pipeline stage's layers. `options` go to kv_connector_extra_config.

    It has KvtierConnector if `connector` is set, or a server or a store is. With `beside`, a
    MultiConnector has both.
    """

    def __init__(
        self,
        folder,
        model="gqa",
        *,
        layout="LBHNC",
        kernel_block=None,
        ranks=1,
        stages=None,
        gpu_blocks=64,
        async_scheduling=False,
        cache=None,
        config=None,
        model_config=None,
        parallel=None,
        connector=False,
        beside=None,
        **options,
    ):
        stages = stages or [range(len(MODELS[model]))]
        if not options.keys() & {"cpu_bytes_to_use", "server"}:
            options.setdefault("cpu_blocks_to_use", 256)
        options = {name: value for name, value in options.items() if value is not None}
        if connector or options.keys() & {"server", "store"}:
            transfer = {"kv_connector": "KvtierConnector"}
        else:
            transfer = {
                "kv_connector": "OffloadingConnector",
                "kv_load_failure_policy": "recompute",
            }
            options = SPEC | options
        if beside:
            own = transfer | {"kv_role": "kv_both", "kv_connector_extra_config": options}
            transfer, options = {"kv_connector": "MultiConnector"}, {"connectors": [own, beside]}
        self.config = VllmConfig(
            model_config=ModelConfig(
                folder, skip_tokenizer_init=True, **{"max_model_len": 320} | (model_config or {})
            ),
            cache_config=CacheConfig(
                block_size=BLOCK, num_gpu_blocks_override=gpu_blocks, **cache or {}
            ),
            parallel_config=ParallelConfig(
                tensor_parallel_size=ranks,
                pipeline_parallel_size=len(stages),
                **{"distributed_executor_backend": LocalExecutor} | (parallel or {}),
            ),
            scheduler_config=SchedulerConfig(
                max_model_len=320,
                is_encoder_decoder=False,
                max_num_batched_tokens=96,
                max_num_seqs=8,
                async_scheduling=async_scheduling,
            ),
            kv_transfer_config=KVTransferConfig(
                kv_role="kv_both", kv_connector_extra_config=options, **transfer
            ),
            **config or {},
        )
        self.workers = []
        for stage in stages:
            layers = {f"layers.{i}.attn": MODELS[model][i] for i in stage}
            for _ in range(ranks):
                worker = CheckingWorker(
                    self.config, len(self.workers), layers, layout, kernel_block
                )
                self.workers.append(worker)
        self.core = EngineCore(
            self.config, lambda config: LocalExecutor(config, self.workers), collect_stats=True
        )
        self.metrics = Counter()
        self._names = map(str, count())

    def add(self, prompt, new_tokens=2, transfer=None, **more):
        name = next(self._names)
        sampling = SamplingParams(
            max_tokens=new_tokens, ignore_eos=True, extra_args={"kv_transfer_params": transfer}
        )
        request = Request(
            name, prompt, sampling, None, block_hasher=self.core.request_block_hasher, **more
        )
        self.core.add_request(request)
        return request

    def step(self):
        outputs, executed = self.core.step_fn()
        self.core.post_step(executed)
        for output in (outputs or {}).values():
            if output.scheduler_stats and output.scheduler_stats.kv_connector_stats:
                self._record(output.scheduler_stats.kv_connector_stats)

    def step_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "the engine is stuck"
            self.step()

    def drain(self):
        self.step_until(lambda: not (self.core.scheduler.has_requests() or self.core.batch_queue))

    def run(self, prompt, new_tokens=2, **more):
        """Serves one request alone, and returns how many of its tokens were not computed."""
        request = self.add(prompt, new_tokens, **more)
        self.drain()
        check_reply(request)
        return request.num_tokens - 1 - self.workers[0].computed[request.request_id]

    def block_bytes(self):
        """On all ranks."""
        blocks = self.config.cache_config.num_gpu_blocks
        return sum(worker.memory.numel() // blocks for worker in self.workers)

    def load_weights(self, weights):
        for worker in self.workers:
            worker.weights = weights

    def stop(self):
        if self.core:
            self.core.shutdown()
        self.core = None

    def forget_gpu_cache(self):
        assert self.core.reset_prefix_cache()
        for worker in self.workers:
            worker.memory.fill_(0x5A)

    def chunks(self, state):
        return self.metrics["vllm:kv_offload_kvtier_chunks", state]

    def read_metrics(self):
        self._record(self.core.scheduler.connector.get_kv_connector_stats().data)

    def check_nothing_leaked(self):
        self.drain()
        self.read_metrics()
        assert self.chunks("held") == 0
        assert self.chunks("free") + self.chunks("cached") > 0  # the gauges were reported
        assert self.core.scheduler.kv_cache_manager.usage == 0

    def _record(self, stats):
        for name, series in stats["data"].items():
            for labels, value in series.items():
                if stats["types"][name] == "gauge":
                    self.metrics[(name, *labels)] = value
                elif stats["types"][name] == "counter":
                    self.metrics[name] += value


def check_reply(request):
    tokens = list(request.prompt_token_ids)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
    assert list(request.all_token_ids) == tokens


def prompt(seed, length):
    return random.Random(seed).choices(range(1000), k=length)


def play_random_traffic(engine, link):
    """Checks every reply, and that nothing leaks. Returns the requests that finished."""
    chance = random.Random(0)
    link.lag = lambda direction, rank: chance.choice([0, 0, 1, 3, 10])
    link.fault = lambda direction, rank: chance.choice([None] * 30 + ["at once", "midway"])
    served, live = [], []
    while len(served) < 150:
        if len(live) < 5:
            tokens = prompt(chance.randrange(8), chance.randrange(20, 260))
            live.append(engine.add(tokens + prompt(chance.random(), 10), chance.randrange(1, 40)))
        if chance.random() < 0.02:
            engine.core.abort_requests([live.pop(chance.randrange(len(live))).request_id])
        if chance.random() < 0.003:
            engine.core.reset_prefix_cache(reset_connector=True)
        engine.step()
        served += (request for request in live if request.is_finished())
        live = [request for request in live if not request.is_finished()]
    engine.check_nothing_leaked()
    for request in served + live:
        check_reply(request)
    return served
