"""What a run has whatever its engine: a deadline, folders, child processes and lines of results."""

import argparse
import contextlib
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

Figures = dict[str, Any]


class Failure(Exception):
    """There is no honest result. The message says why."""


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Failure) else repr(error)


class Run:
    """`out` gets the results and logs. `scratch` is removed at the end."""

    def __init__(self, out: Path, scratch: Path, seconds: float = math.inf) -> None:
        self.out, self.scratch = out, scratch
        self.failed = False
        self._start = time.monotonic()
        self._deadline = self._start + seconds
        self._writing = threading.Lock()

    def stop(self) -> None:
        self._deadline = self._start

    def time_left(self, at_most: float = 120) -> float:
        """Every wait asks first, so that a run ends by itself, with its results written."""
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise Failure("the run was stopped, or its deadline has passed")
        return min(left, at_most)

    def wait_until(self, condition: Callable[[], object], what: str, seconds: float = 120) -> None:
        end = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > end:
                raise Failure(f"waited {seconds:g} s for {what}")
            time.sleep(self.time_left(0.1))

    def report(self, line: Figures) -> None:
        """A line with an error fails the run."""
        self.failed |= "error" in line
        print(self.record("results.jsonl", line) + "\n", end="", flush=True)

    def record(self, file: str, line: Figures) -> str:
        text = json.dumps(line | {"at_s": round(time.monotonic() - self._start)})
        with self._writing, (self.out / file).open("a") as stream:
            print(text, file=stream)
        return text


class Process:
    """A command in a process group of its own, whose output is added to `log`."""

    def __init__(self, command: Sequence[str], log: Path, env: Mapping[str, str]) -> None:
        self._log = log
        with log.open("a") as stream:
            print("$", *command, file=stream, flush=True)
            self._process = subprocess.Popen(
                command, env=env, stdout=stream, stderr=subprocess.STDOUT, start_new_session=True
            )

    def check_running(self) -> None:
        if (status := self._process.poll()) is not None:
            errors = re.findall(r"(?:\w+Error|error|kvtier): .{1,300}", self._log.read_text())
            last = [*dict.fromkeys(errors)][-3:]
            raise Failure(f"a process ended with status {status}; {self._log} has {last}")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def positive(text: str) -> int:
    if int(text) <= 0:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, help="a folder for the results and logs")
    add("--scratch", type=Path, help="where the disk tiers go (default: the temporary folder)")
    add("--deadline", type=positive, metavar="SECONDS", help="what has not ended by then fails")


@contextlib.contextmanager
def open_run(args: argparse.Namespace) -> Iterator[Run]:
    """SIGINT and SIGTERM act as the deadline does."""
    if (args.out / "results.jsonl").exists():
        sys.exit(f"{args.out} has the results of another run")
    if args.scratch and not args.scratch.is_dir():
        sys.exit(f"--scratch is {args.scratch}, which is no folder")
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="kvtier-", dir=args.scratch) as scratch:
        run = Run(args.out.resolve(), Path(scratch).resolve(), args.deadline or math.inf)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: run.stop())
        yield run
