"""A `kvtier serve` of a run's own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import kvtier
from harness import Failure, Figures, Process, Run

_COMMAND = (sys.executable, "-m", "kvtier")


class KvtierServer:
    """`engine_options` are for the adapter of each engine on it."""

    def __init__(
        self, run: Run, name: str, size: int, stores: Sequence[str] = (), *, packed: bool = False
    ) -> None:
        self._run = run
        # A socket's path is short, which the run's scratch folder need not be.
        self._folder = tempfile.TemporaryDirectory(prefix="kvtier-")
        self.socket = str(Path(self._folder.name, "socket"))
        self.engine_options: Figures = {
            "server": self.socket,
            # The engines' development endpoints could change the weights, so kvtier wants this.
            "weights_never_change": True,
            "packed_pages": packed,
        }
        command = [*_COMMAND, "serve", "--socket", self.socket, "--size", f"{size}B"]
        command += [word for store in stores for word in ("--store", store)]
        env = {name: value for name, value in os.environ.items() if name != "KVTIER_STORES"}
        self._process = Process(command, run.out / f"{name}.server.log", env)

    def wait_until_ready(self) -> None:
        def is_ready() -> bool:
            self._process.check_running()
            return self._ask("status").returncode == 0

        self._run.wait_until(is_ready, "kvtier serve")

    def pool(self) -> Figures:
        pool: Figures = self._must("status")["pools"][0]
        return pool

    def fetched_pages(self) -> int:
        """From the stores, so far."""
        return sum(pool["fetched_pages"] for pool in self._must("status")["pools"])

    def wait_for_stores(self) -> None:
        def has_written() -> bool:
            status = self._must("status")
            queued = any(store["queued_pages"] for store in status["stores"])
            return not queued and not any(pool["held_pages"] for pool in status["pools"])

        self._run.wait_until(has_written, "the server's stores")

    def clear(self) -> None:
        """Empties the memory. The stores keep their pages."""
        self.wait_for_stores()
        self._must("clear")

    def spoil(self, page: int) -> None:
        """Overwrites a page with zeros, which are a number in every dtype."""
        with kvtier.HostCache.connect(self.socket, page_bytes=self.pool()["page_bytes"]) as cache:
            cache.page(page)[:] = bytes(cache.page_bytes)

    def close(self) -> None:
        self._process.kill()
        self._folder.cleanup()

    def _ask(self, verb: str) -> subprocess.CompletedProcess[str]:
        command = [*_COMMAND, verb, "--socket", self.socket, "--json"]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=self._run.time_left()
        )

    def _must(self, verb: str) -> Figures:
        done = self._ask(verb)
        if done.returncode != 0:
            raise Failure(f"kvtier {verb} failed: {done.stderr.strip()}")
        answer: Figures = json.loads(done.stdout)
        return answer
