"""Servers and clients for the tests of the host cache, each in a process of its own."""

import contextlib
import functools
import http.client
import json
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import host_client
from host_client import PAGE, PATIENCE, Client, eventually
from kvtier._command import EXECUTABLE


def stays(condition, seconds=0.3):
    """Whether `condition` is true each time that it is tried, for so long."""
    end = time.monotonic() + seconds
    while condition():
        if time.monotonic() > end:
            return True
        time.sleep(0.005)
    return False


def environment(**variables):
    return {**os.environ, "KVTIER_STORES": "", **variables}


def command(*words, prefix=()):
    """Runs the kvtier command to its end."""
    words = [*prefix, EXECUTABLE, *map(str, words)]
    return subprocess.run(
        words, capture_output=True, text=True, timeout=PATIENCE, env=environment()
    )


def output(*words):
    result = command(*words)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def status(socket):
    return json.loads(output("status", "--socket", socket, "--json"))


def http_get(port, path):
    """The status code and the body."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, PATIENCE)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


class Process(subprocess.Popen):
    """It leads a process group, so that what it forks ends with it."""

    def __init__(self, words, **options):
        super().__init__(list(map(str, words)), start_new_session=True, **options)

    def end(self, how=signal.SIGKILL):
        """Returns the exit status."""
        self.send_signal(how)
        return self.wait(PATIENCE)

    def pause(self):
        self.send_signal(signal.SIGSTOP)
        self.await_pause()

    def await_pause(self):
        eventually(lambda: os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG))

    def resume(self):
        self.send_signal(signal.SIGCONT)

    def __exit__(self, *details):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError):
            super().__exit__(*details)


class Server(Process):
    def __init__(self, folder, flags, prefix, variables):
        logs = Path(tempfile.mkdtemp(dir=folder))
        self._out, self._log = logs / "out", logs / "log"
        with self._out.open("w") as out, self._log.open("w") as log:
            words = [*prefix, EXECUTABLE, "serve", *flags]
            super().__init__(words, stdout=out, stderr=log, env=environment(**variables))

    def printed(self):
        return self._out.read_text()

    def log(self):
        return self._log.read_text()

    def await_ready(self):
        def is_ready():
            assert self.poll() is None, self.log()
            return any(
                "ready" in text and text[-1] == "\n" for text in (self.printed(), self.log())
            )

        eventually(is_ready)


class Peer:
    """A Client in another process, with the same methods."""

    def __init__(self, process):
        self.process = process

    def __getattr__(self, name):
        return functools.partial(self.call, name)

    def start(self, name, /, *arguments, **options):
        pickle.dump((name, arguments, options), self.process.stdin)
        self.process.stdin.flush()

    def result(self):
        answer = select.poll()
        answer.register(self.process.stdout, select.POLLIN)
        assert answer.poll(2000 * PATIENCE), "the client hangs"
        outcome = pickle.load(self.process.stdout)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def call(self, name, /, *arguments, **options):
        self.start(name, *arguments, **options)
        return self.result()


class Machine(contextlib.ExitStack):
    """A folder with a socket's path, and all that a test starts on it. Leaving it ends them."""

    def __init__(self):
        super().__init__()
        # The path of a socket must be short, and other users must be able to reach it.
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.socket = str(self.folder / "socket")

    def disk(self, name="disk", size="8MiB"):
        return f"file://{self.folder / name}?size={size}"

    def serve(self, *flags, pages=64, size=None, ready=True, prefix=(), variables=None):
        flags = ["--socket", self.socket, "--size", size or f"{pages * PAGE}B", *flags]
        server = self.enter_context(Server(self.folder, flags, prefix, variables or {}))
        if ready:
            server.await_ready()
        return server

    def client(self, socket=None, **options):
        """A Client in this process."""
        client = Client()
        client.connect(socket or self.socket, **options)
        self.callback(client.close)
        return client

    def spawn(self, cwd=None):
        """A Peer that has not connected yet."""
        words, pipe = [sys.executable, host_client.__file__], subprocess.PIPE
        return Peer(self.enter_context(Process(words, stdin=pipe, stdout=pipe, cwd=cwd)))

    def peer(self, **options):
        peer = self.spawn()
        peer.connect(self.socket, **options)
        return peer

    def status(self):
        return status(self.socket)

    def pool(self):
        """The status of the only pool."""
        (pool,) = self.status()["pools"]
        return pool

    def clear(self):
        """Empties the memory, once nothing is held or waits for a store."""
        eventually(lambda: self.pool()["held_pages"] == 0)
        assert json.loads(output("clear", "--socket", self.socket, "--json"))["kept_pages"] == 0
