"""One `vllm serve` on loopback, with its development endpoints and vllm_probe.py."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness import Failure, Figures, Run
from http_engine import HttpEngine
from interfaces import Answer
from load import make_prompt

_HITS = "vllm:prompt_tokens_cached_by_source_total"
_COUNTERS = {
    "vllm:kv_offload_load_bytes_total": "load_bytes",
    "vllm:kv_offload_store_bytes_total": "store_bytes",
    "vllm:kv_offload_allocation_failure_total": "allocation_failures",
    "vllm:kv_offload_tiering_active_cascade_jobs": "disk_writes_in_flight",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:spec_decode_num_draft_tokens_total": "draft_tokens",
}
_FLAGS = (
    "--host=127.0.0.1",
    "--disable-uvicorn-access-log",
    "--load-format=dummy",
    "--skip-tokenizer-init",
    "--max-num-seqs=16",
    "--enable-prompt-tokens-details",
    "--worker-extension-cls=vllm_probe.Probe",
    # With the cache's size given, this share is only compared with what is free at the start.
    "--gpu-memory-utilization=0.02",
)
_ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
# The range of vLLM's default, in fewer sizes, which start sooner.
_COMPILED = {"prefill_cudagraph_capture_token_sizes": [1, 2, 4, 8, 16, 32, 64, 128, 256, 384, 512]}
_UNCOMPILED = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--no-compile", action="store_true", help="starts sooner; only decoding has CUDA graphs")
    add("vllm_flags", nargs="*", help="after --, flags for every vllm serve")


def engine_flags(args: argparse.Namespace) -> tuple[str, ...]:
    compilation = _UNCOMPILED if args.no_compile else _COMPILED
    return "--compilation-config", json.dumps(compilation), *args.vllm_flags


class VllmEngine(HttpEngine):
    def __init__(
        self, run: Run, name: str, model: str, flags: Sequence[str], transfer: Figures | None
    ) -> None:
        super().__init__(run, name)
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
        command += [str(run.scratch / "models" / model), f"--port={self._port}", *_FLAGS, *flags]
        if transfer:
            both = {"kv_role": "kv_both", "engine_id": self._id}
            command += ["--kv-transfer-config", json.dumps(transfer | both)]
        # Engines that compile at the same time must not share a cache. A restart finds its own.
        self._start(command, _ENVIRONMENT | {"VLLM_CACHE_ROOT": str(run.scratch / "caches" / name)})

    def kill(self) -> None:
        super().kill()
        # vLLM's tier with a disk removes its memory only when it shuts down.
        for file in Path("/dev/shm").glob(f"vllm_offload_{self._id}*"):
            file.unlink(missing_ok=True)

    def forget_device_cache(self, *, host: bool = False) -> None:
        def has_reset() -> object:
            self.counters()
            return self.post(f"/reset_prefix_cache?reset_external={host}")["success"]

        self._run.wait_until(has_reset, "vLLM to reset its prefix cache")
        self.probe("wipe_cache")

    def clear(self) -> None:
        self.forget_device_cache(host=True)
        self.counters()  # a step ends the reset

    def counters(self) -> Counter[str]:
        readings: list[Counter[str]] = []

        def are_steady() -> bool:
            # vLLM starts a store, and counts its end, in a later step than the request's last.
            self.complete(make_prompt("too short for a page", 0))
            readings.append(self._read_counters())
            return readings[-2:-1] == readings[-1:] and not readings[-1]["disk_writes_in_flight"]

        self._run.wait_until(are_steady, "vLLM's transfers to end")
        return +readings[-1]

    def probe(self, method: str, *args: str) -> Any:
        """Calls a method of vllm_probe.Probe."""
        first, *others = self.post("/collective_rpc", {"method": method, "args": args})["results"]
        if others:
            raise Failure("an engine must have one rank")
        return first

    def _read_counters(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for sample in self._read_metrics(_HITS, *_COUNTERS):
            name = sample.labels["source"] if sample.name == _HITS else _COUNTERS[sample.name]
            totals[name] += int(sample.value)
        return totals

    def _generate(
        self, answer: Answer, prompt: list[int], tokens: int, salt: str | None, *, exactly: bool
    ) -> int:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}, "cache_salt": salt}
        if exactly:
            body |= {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
        generated = 0
        for event in self._stream("/v1/completions", body, answer):
            for choice in event["choices"]:
                if choice.get("logprobs"):
                    answer.logprobs += choice["logprobs"]["token_logprobs"]
                    answer.tokens += choice["token_ids"]
            if usage := event.get("usage"):
                generated = usage["completion_tokens"]
                answer.cached = usage["prompt_tokens_details"]["cached_tokens"]
        return generated
