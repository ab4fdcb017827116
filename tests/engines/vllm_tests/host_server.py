"""A `kvtier serve` in a process of its own."""

import json
import os
import subprocess
import time

from kvtier._command import EXECUTABLE


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class HostServer(subprocess.Popen):
    def __init__(self, socket, size, flags):
        self.socket = socket
        size = f"{size}B" if isinstance(size, int) else size
        super().__init__(
            [EXECUTABLE, "serve", "--socket", socket, "--size", size, *flags],
            env=os.environ | {"KVTIER_STORES": ""},
        )
        eventually(lambda: self.poll() is not None or self._ask().returncode == 0)
        assert self.poll() is None

    def _ask(self):
        words = [EXECUTABLE, "status", "--socket", self.socket, "--json"]
        return subprocess.run(words, capture_output=True, text=True, timeout=30)

    def pool(self):
        (pool,) = json.loads(self._ask().stdout)["pools"]
        return pool

    def __exit__(self, *details):
        self.kill()
        super().__exit__(*details)
