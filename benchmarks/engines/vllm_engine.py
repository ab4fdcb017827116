"""One `vllm serve` on loopback, with its development endpoints and vllm_probe.py."""

import argparse
import json
import os
import socket
import sys
import time
import urllib.error
import urllib.request
import uuid
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from harness import Failure, Figures, Process, Run
from interfaces import Answer
from load import make_prompt

_START_SECONDS = 420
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
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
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


class VllmEngine:
    """An `Engine`. It starts at once, and serves after `wait_until_warm`."""

    def __init__(
        self, run: Run, name: str, model: str, flags: Sequence[str], transfer: Figures | None
    ) -> None:
        run.time_left()
        self.name, self._run, self._id = name, run, uuid.uuid4().hex
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
        command += [str(run.scratch / "models" / model), f"--port={port}", *_FLAGS, *flags]
        if transfer:
            both = {"kv_role": "kv_both", "engine_id": self._id}
            command += ["--kv-transfer-config", json.dumps(transfer | both)]
        path = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
        own = {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            # Engines that compile at the same time must not share a cache. A restart finds its own.
            "VLLM_CACHE_ROOT": str(run.scratch / "caches" / name),
        }
        self._process = Process(command, run.out / f"{name}.log", os.environ | _ENVIRONMENT | own)

    def wait_until_warm(self, tokens: int) -> None:
        """A first miss, hit and load of so many tokens compile what later ones need."""
        self._run.wait_until(self._is_up, f"{self.name} to start", _START_SECONDS)
        prompt = make_prompt(self._id, tokens)
        for _ in range(2):
            self.complete(prompt, 4)
            self.complete_exactly(prompt, 4)
            self.forget_device_cache()
        self._run.record("engines.jsonl", {"engine": self.name, **self.probe("describe_engine")})

    def kill(self) -> None:
        self._process.kill()
        # vLLM's tier with a disk removes its memory only when it shuts down.
        for file in Path("/dev/shm").glob(f"vllm_offload_{self._id}*"):
            file.unlink(missing_ok=True)

    def complete(self, prompt: list[int], tokens: int = 1, *, salt: str | None = None) -> Answer:
        return self._stream(Answer(), prompt, tokens, {"cache_salt": salt})

    def complete_exactly(
        self, prompt: list[int], tokens: int, *, salt: str | None = None, into: Answer | None = None
    ) -> Answer:
        """Another thread may watch `into` grow."""
        options = {"cache_salt": salt, "logprobs": 0, "return_token_ids": True}
        options["return_tokens_as_token_ids"] = True
        answer = self._stream(into or Answer(), prompt, tokens, options)
        if len(answer.reply) != tokens:
            raise Failure(f"{len(answer.reply)} of {tokens} tokens have a log probability")
        return answer

    def forget_device_cache(self, *, host: bool = False) -> None:
        def has_reset() -> object:
            self.counters()
            return self.post(f"/reset_prefix_cache?reset_external={host}")["success"]

        self._run.wait_until(has_reset, "vLLM to reset its prefix cache")
        self.probe("wipe_cache")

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

    def post(self, path: str, body: Figures | None = None) -> Any:
        with self._open(path, json.dumps(body or {}).encode()) as response:
            return json.load(response)

    def _open(self, path: str, body: bytes | None = None) -> Any:
        request = urllib.request.Request(
            self._url + path, body, {"Content-Type": "application/json"}
        )
        try:
            return self._opener.open(request, timeout=self._run.time_left())
        except urllib.error.HTTPError as error:
            raise Failure(f"{self.name}{path}: {error.code} {error.read(500)!r}") from None

    def _is_up(self) -> bool:
        self._process.check_running()
        try:
            self._open("/health").close()
        except OSError:
            return False
        return True

    def _read_counters(self) -> Counter[str]:
        with self._open("/metrics") as response:
            lines = response.read().decode().splitlines()
        # Parsing all the histograms would take longer than a hit does.
        wanted = "\n".join(line for line in lines if line.startswith((_HITS, *_COUNTERS)))
        totals: Counter[str] = Counter()
        for family in text_string_to_metric_families(wanted):
            for sample in family.samples:
                name = sample.labels["source"] if sample.name == _HITS else _COUNTERS[sample.name]
                totals[name] += int(sample.value)
        return totals

    def _stream(self, answer: Answer, prompt: list[int], tokens: int, options: Figures) -> Answer:
        greedy = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps(greedy | streamed | options).encode()
        generated, start = 0, time.perf_counter()
        with self._open("/v1/completions", body) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                answer.ttft_ms = answer.ttft_ms or (time.perf_counter() - start) * 1e3
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise Failure(f"{self.name}: {event['error']}")
                for choice in event["choices"]:
                    if choice.get("logprobs"):
                        answer.logprobs += choice["logprobs"]["token_logprobs"]
                        answer.tokens += choice["token_ids"]
                if usage := event.get("usage"):
                    generated = usage["completion_tokens"]
                    answer.cached = usage["prompt_tokens_details"]["cached_tokens"]
        if generated != tokens:
            raise Failure(f"{self.name} was asked for {tokens} tokens, and gave {generated}")
        return answer
