"""One SGLang server on loopback, with sglang_probe.py as a plugin."""

import json
import secrets
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness import Failure, Run
from http_engine import HttpEngine
from interfaces import PAGE_TOKENS, Answer
from kvtier_server import KvtierServer

_HITS = "sglang:cached_tokens_total"
_FAILURES = "sglang:linker_failures_total"
_TOKENS = {
    "sglang:load_back_tokens_total": "load_bytes",
    "sglang:linker_load_tokens_total": "load_bytes",
    "sglang:hicache_backup_tokens_total": "store_bytes",
    "sglang:linker_offload_tokens_total": "store_bytes",
}
_FLAGS = (
    "--host=127.0.0.1",
    "--log-level-http=warning",
    "--load-format=dummy",
    "--skip-tokenizer-init",
    "--skip-server-warmup",
    "--enable-metrics",
    "--max-running-requests=16",
    f"--page-size={PAGE_TOKENS}",
    # --max-total-tokens sets the cache's size. This share only bounds it, and other engines' memory
    # counts against it.
    "--mem-fraction-static=0.99",
)
_ADMIN_KEY = secrets.token_hex(16)
_ENVIRONMENT = {
    "SGLANG_ADMIN_API_KEY": _ADMIN_KEY,
    "SGLANG_HOST_IP": "127.0.0.1",
    "KVTIER_SGLANG": "0",  # HiCache keeps its own copies
}


def _linker_flags(server: KvtierServer) -> list[str]:
    config = {
        "linker": "KvtierLinker",
        "linker_module_path": "kvtier.engines.sglang",
        "linker_extra_config": server.engine_options,
    }
    return [
        "--enable-unified-cache-external-linker",
        "--unified-cache-external-linker-backend=dynamic",
        f"--unified-cache-external-linker-config={json.dumps(config)}",
    ]


def _declare_probe(folder: Path) -> Path:
    """SGLang finds its plugins among the entry points on Python's path."""
    info = folder / "sglang_probe-0.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Name: sglang_probe\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\nprobe = sglang_probe:register\n")
    return folder


class SglangEngine(HttpEngine):
    """With a `server`, it has the linker."""

    _READY_PATH = "/ready"

    def __init__(
        self, run: Run, name: str, model: str, flags: Sequence[str], server: KvtierServer | None
    ) -> None:
        super().__init__(run, name)
        self._opener.addheaders.append(("Authorization", f"Bearer {_ADMIN_KEY}"))
        self._server = server
        self._token_bytes = 0
        self._linked = self._fetched = self._from_disk = 0
        command = [sys.executable, "-m", "sglang.launch_server", f"--port={self._port}", *_FLAGS]
        command += [f"--model-path={run.scratch / 'models' / model}"]
        command += [*(_linker_flags(server) if server else ()), *flags]
        self._start(command, _ENVIRONMENT, _declare_probe(run.scratch / "plugins" / name))

    def wait_until_warm(self, tokens: int) -> None:
        super().wait_until_warm(tokens)
        found = self.probe("describe_engine")
        if (found["ranks"], found["page_tokens"]) != (1, PAGE_TOKENS):
            raise Failure(f"an engine must have one rank, and pages of {PAGE_TOKENS} tokens")
        self._token_bytes = found["page_bytes"] // PAGE_TOKENS

    def forget_device_cache(self) -> None:
        # /flush_cache would empty HiCache's host pool too.
        self._run.wait_until(lambda: self.probe("forget_device_cache"), "SGLang to evict its cache")

    def clear(self) -> None:
        self._open("/flush_cache?timeout=60").close()

    def counters(self) -> Counter[str]:
        self._run.wait_until(lambda: self.probe("is_idle"), "SGLang's transfers to end")
        totals: Counter[str] = Counter()
        for sample in self._read_metrics(_HITS, _FAILURES, *_TOKENS):
            count = int(sample.value)
            if sample.name == _HITS:
                totals[sample.labels["cache_source"]] += count
            elif sample.name == _FAILURES:
                totals["failed_stores"] += count if sample.labels["stage"] == "offload" else 0
            elif sample.labels.get("pool", "kv") == "kv":
                totals[_TOKENS[sample.name]] += count * self._token_bytes
        storage = totals.pop("storage", 0)
        totals["disk"] = self._share_of_disk(self._server, storage) if self._server else storage
        totals["host"] += storage - totals["disk"]
        return +totals

    def probe(self, method: str) -> Any:
        """Calls a method of sglang_probe.Probe."""
        if self.post("/set_internal_state", {"server_args": {f"probe.{method}": 1}}) != [True]:
            raise Failure(f"{self.name} has not loaded the plugin `probe`, or has several replicas")
        with self._open("/server_info") as response:
            return json.load(response)["internal_states"][0]["probe"]

    def _share_of_disk(self, server: KvtierServer, linked: int) -> int:
        """SGLang calls all hits of a linker `storage`. Of those since the last reading, as many are
        from disk as the server has fetched in that time.
        """
        fetched = server.fetched_pages()
        self._from_disk += min(linked - self._linked, (fetched - self._fetched) * PAGE_TOKENS)
        self._linked, self._fetched = linked, fetched
        return self._from_disk

    def _generate(
        self, answer: Answer, prompt: list[int], tokens: int, salt: str | None, *, exactly: bool
    ) -> int:
        greedy = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": greedy, "cache_salt": salt}
        generated = 0
        for event in self._stream(
            "/generate", body | {"stream": True, "return_logprob": exactly}, answer
        ):
            # Each event has the whole reply so far.
            so_far = event["meta_info"]
            if (end := so_far["finish_reason"]) and end["type"] != "length":
                raise Failure(f"{self.name}: {end}")
            generated, answer.cached = so_far["completion_tokens"], so_far["cached_tokens"]
            for logprob, token, _ in so_far.get("output_token_logprobs", [])[len(answer.tokens) :]:
                # JSON has null for what is not finite.
                answer.logprobs.append(float("nan") if logprob is None else logprob)
                answer.tokens.append(token)
        return generated
