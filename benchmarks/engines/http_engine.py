"""What engines have in common that serve on loopback, stream their replies and have a probe."""

import json
import os
import socket
import time
import urllib.error
import urllib.request
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from harness import Failure, Figures, Process, Run
from interfaces import Answer
from load import make_prompt

_START_SECONDS = 420
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
}


class HttpEngine(ABC):
    """An `Engine`. It starts at once, and serves after `wait_until_warm`."""

    _READY_PATH = "/health"

    def __init__(self, run: Run, name: str) -> None:
        run.time_left()
        self.name, self._run, self._id = name, run, uuid.uuid4().hex
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    @abstractmethod
    def forget_device_cache(self) -> None: ...

    @abstractmethod
    def clear(self) -> None:
        """Empties the device's cache and the engine's own host tier."""

    @abstractmethod
    def counters(self) -> Counter[str]: ...

    @abstractmethod
    def probe(self, method: str) -> Any:
        """Calls a method inside the engine: `describe_engine`, `watch_next_load`,
        `pages_of_watched_load`, or one of that engine's own.
        """

    @abstractmethod
    def _generate(
        self, answer: Answer, prompt: list[int], tokens: int, salt: str | None, *, exactly: bool
    ) -> int:
        """Fills in `answer`, and returns how many tokens the engine gave."""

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

    def complete(self, prompt: list[int], tokens: int = 1, *, salt: str | None = None) -> Answer:
        answer = Answer()
        if (given := self._generate(answer, prompt, tokens, salt, exactly=False)) != tokens:
            raise Failure(f"{self.name} was asked for {tokens} tokens, and gave {given}")
        return answer

    def complete_exactly(
        self, prompt: list[int], tokens: int, *, salt: str | None = None, into: Answer | None = None
    ) -> Answer:
        """Another thread may watch `into` grow."""
        answer = into or Answer()
        given = self._generate(answer, prompt, tokens, salt, exactly=True)
        if not tokens == given == len(answer.reply):
            raise Failure(
                f"{self.name} gave {given} of {tokens} tokens, "
                f"{len(answer.reply)} with a log probability"
            )
        return answer

    def post(self, path: str, body: Figures | None = None) -> Any:
        with self._open(path, json.dumps(body or {}).encode()) as response:
            return json.load(response)

    def _start(self, command: Sequence[str], variables: Mapping[str, str], *folders: Path) -> None:
        """The engine can import from this file's folder and from `folders`."""
        path = [*map(str, (Path(__file__).resolve().parent, *folders)), os.getenv("PYTHONPATH")]
        env = os.environ | _ENVIRONMENT | dict(variables)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, path))
        self._process = Process(command, self._run.out / f"{self.name}.log", env)

    def _open(self, path: str, body: bytes | None = None) -> Any:
        request = urllib.request.Request(
            f"http://127.0.0.1:{self._port}{path}", body, {"Content-Type": "application/json"}
        )
        try:
            return self._opener.open(request, timeout=self._run.time_left())
        except urllib.error.HTTPError as error:
            raise Failure(f"{self.name}{path}: {error.code} {error.read(500)!r}") from None

    def _is_up(self) -> bool:
        self._process.check_running()
        try:
            self._open(self._READY_PATH).close()
        except (OSError, Failure):
            return False
        return True

    def _read_metrics(self, *names: str) -> list[Sample]:
        with self._open("/metrics") as response:
            lines = response.read().decode().splitlines()
        # Parsing all the histograms would take longer than a hit does.
        wanted = "\n".join(line for line in lines if line.startswith(names))
        return [
            each for family in text_string_to_metric_families(wanted) for each in family.samples
        ]

    def _stream(self, path: str, body: Figures, answer: Answer) -> Iterator[Figures]:
        """Gives a reply's events, and `answer` the time until the first."""
        encoded, start = json.dumps(body).encode(), time.perf_counter()
        with self._open(path, encoded) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                answer.ttft_ms = answer.ttft_ms or (time.perf_counter() - start) * 1e3
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise Failure(f"{self.name}: {event['error']}")
                yield event
