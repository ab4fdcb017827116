"""What the files in deploy/ run and grant, scaled down to a test's machine."""

import configparser
import dataclasses
import json
import os
import re
import shlex
import socket

import yaml

from host_client import eventually, topic
from host_support import EXECUTABLE, Process, environment, http_get
from support import ROOT

DEPLOY = ROOT / "deploy"


def load(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def pod(name):
    return load(f"kubernetes/{name}.yaml")["spec"]["template"]["spec"]


def unit():
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string((DEPLOY / "kvtier.service").read_text().replace("\\\n", " "))
    return parser["Service"]


def dashboard_queries():
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    return [target for panel in panels for target in panel["targets"]]


@dataclasses.dataclass
class Service:
    command: list[str]
    probe: list[str]  # a command that succeeds once it serves
    stop_time: str
    memory_limit: str

    def flag(self, name):
        return dict(word.split("=", 1) for word in self.command[2:])[name]


def compose():
    server = load("compose.yaml")["services"]["server"]
    command, probe = server["entrypoint"] + server["command"], server["healthcheck"]["test"][1:]
    return Service(command, probe, server["stop_grace_period"], server["mem_limit"])


def kubernetes():
    (server,), (waiter,) = pod("server")["containers"], pod("engine")["initContainers"]
    stop_time = f"{pod('server')['terminationGracePeriodSeconds']}s"
    limit = server["resources"]["limits"]["memory"]
    return Service(server["command"] + server["args"], waiter["command"], stop_time, limit)


def systemd():
    command, probe = (shlex.split(unit()[key]) for key in ("ExecStart", "ExecStartPost"))
    return Service(command, probe, unit()["TimeoutStopSec"], unit()["MemoryMax"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Node:
    """Runs the files' commands in a Machine's folder, on loopback, with MiB for GiB."""

    def __init__(self, machine):
        self.machine, self.port = machine, free_port()
        self.socket = self.scaled("/run/kvtier/kvtier.sock")
        for name in ("run", "cache"):
            (machine.folder / name).mkdir()

    def scaled(self, word):
        for pattern, small in {
            "/opt/kvtier/bin/": "",
            "/run/kvtier": f"{self.machine.folder}/run",
            "/var/cache/kvtier": f"{self.machine.folder}/cache",
            r"[GT]iB$": "MiB",
            "^--group=kvtier$": f"--group={os.getegid()}",
            "^--metrics=.*": f"--metrics=127.0.0.1:{self.port}",
        }.items():
            word = re.sub(pattern, small, word)
        return word

    def start(self, words, prefix=(), **variables):
        if os.geteuid() != 0:
            words = [re.sub(r"^--group=\d+$", "--group=kvtier", word) for word in words]
        path = f"{EXECUTABLE.parent}:{os.environ['PATH']}"
        words = [*prefix, *map(self.scaled, words)]
        return self.machine.enter_context(Process(words, env=environment(PATH=path, **variables)))

    def answers(self, path="/health"):
        try:
            return http_get(self.port, path)[0] == 200
        except ConnectionError:
            return False

    def serve(self, service, prefix=()):
        server = self.start(service.command, prefix)
        eventually(lambda: server.poll() is not None or self.answers(), pause=0.02)
        assert server.poll() is None
        return server

    def use(self):
        """Serves requests, so that every metric exists and moves."""
        client, keys = self.machine.client(self.socket), topic("prompt", 8)
        client.write(keys)
        eventually(lambda: client.play(keys) and "estimated" in http_get(self.port, "/metrics")[1])
        return client
