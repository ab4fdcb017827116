"""The commands in deploy/, against the real server. test_deploy_tools.py has the validators."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import host_client
from deploy_files import (
    DEPLOY,
    Node,
    compose,
    dashboard_queries,
    kubernetes,
    load,
    pod,
    systemd,
    unit,
)
from host_client import PATIENCE, eventually, topic
from host_support import Peer, Process, http_get, status, stays
from manual import blocks, commands_of

KEYS = topic("prompt", 64)
each_service = pytest.mark.parametrize(
    "service", [compose(), kubernetes(), systemd()], ids=["compose", "kubernetes", "systemd"]
)


@pytest.fixture
def node(machine):
    return Node(machine)


@each_service
def test_the_probe_waits_for_the_server_and_pages_outlive_a_restart(machine, node, service):
    def probe():
        return node.start(service.probe, MAINPID=str(os.getpid()))

    early = probe()
    assert stays(lambda: early.poll() != 0)
    server = node.serve(service)
    assert probe().wait(PATIENCE) == 0
    assert machine.client(node.socket).write(KEYS) == 64
    assert server.end(signal.SIGTERM) == 0

    node.serve(service)
    assert machine.client(node.socket).fetch(KEYS) == 64


@each_service
def test_the_limits_leave_room_for_the_index_and_time_for_the_stores(service):
    def number(text, unit):
        return int(re.fullmatch(rf"(\d+){unit}", text)[1])

    index_share = 600 / (64 << 10)  # the largest entry, for small pages
    size = number(service.flag("--size"), "GiB")
    assert number(service.memory_limit, "(g|G|Gi)") >= size * (1 + index_share) + 1
    assert number(service.stop_time, "s") >= number(service.flag("--stop-timeout"), "s") + 10


def test_the_units_start_fails_once_its_server_has(node):
    server = node.start([*systemd().command, "--eviction=none"])
    assert server.wait(PATIENCE) == 2
    assert node.start(systemd().probe, MAINPID=str(server.pid)).wait(PATIENCE) == 1


def test_the_manual_sets_up_what_the_files_expect():
    """They need root or Docker. test_deploy_tools.py gives the first three to their tools."""
    page, prefix = DEPLOY.parent / "docs/deploy.md", Path(systemd().command[0]).parents[1]
    assert {block.language for block in blocks(page)} == {"sh"}
    assert [command.program for command in commands_of(page)] == [
        "docker compose -f deploy/compose.yaml up",
        f"docker build -f deploy/Dockerfile -t {load('compose.yaml')['x-replica']['image']} .",
        "kubectl apply -f deploy/kubernetes",
        f"python3 -m venv {prefix}",
        f"{prefix}/bin/pip install dist/kvtier-*.whl",
        f"useradd --system --user-group {unit()['User']}",
        "cp deploy/kvtier.service /etc/systemd/system/",
        "systemctl enable --now kvtier",
    ]


def test_the_kubelets_probes_reach_the_servers_health(node):
    (server,) = pod("server")["containers"]
    ports = {port["name"]: port["containerPort"] for port in server["ports"]}
    node.serve(kubernetes())
    for probe in (server["startupProbe"]["httpGet"], server["livenessProbe"]["httpGet"]):
        assert kubernetes().flag("--metrics") == f"0.0.0.0:{ports[probe['port']]}"
        assert node.answers(probe["path"])


def assert_reaches(service, arguments, groups, folder):
    config = json.loads(arguments[arguments.index("--kv-transfer-config") + 1])
    assert config == {
        "kv_connector": "KvtierConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"server": service.flag("--socket")},
    }
    assert service.flag("--group") in map(str, groups)
    assert Path(service.flag("--socket")).parent == Path(folder)


def test_composes_replicas_have_the_servers_socket_and_group():
    services = load("compose.yaml")["services"]
    server = services.pop("server")
    assert len(services) == 2
    assert f"--uid {server['user'].replace(':', ' --gid ')} " in (DEPLOY / "Dockerfile").read_text()
    for replica in services.values():
        volume, folder, _ = replica["volumes"][0].split(":")
        assert f"{volume}:{folder}" in server["volumes"]
        assert_reaches(compose(), replica["command"], replica["group_add"], folder)


def test_an_engines_pod_has_the_servers_socket_and_group():
    server, engine = pod("server"), pod("engine")
    (vllm,) = engine["containers"]
    volume, mount = engine["volumes"][0], vllm["volumeMounts"][0]
    assert (volume in server["volumes"], volume["name"]) == (True, mount["name"])
    assert engine["nodeSelector"] == server["nodeSelector"]
    groups = engine["securityContext"]["supplementalGroups"]
    assert_reaches(kubernetes(), vllm["args"], groups, mount["mountPath"])


def test_containers_need_share_only_the_sockets_folder_and_that_read_only(machine, node):
    contained = ["unshare", "--pid", "--ipc", "--mount-proc", "--kill-child"]
    if subprocess.run([*contained, "true"], capture_output=True).returncode != 0:
        pytest.skip("making namespaces needs root")

    def init_of(container):
        return int(Path(f"/proc/{container.pid}/task/{container.pid}/children").read_text())

    def replica(user, groups):
        mount = 'mount --bind -o ro "$0" "$0" && exec "$@"'
        words = [*contained, "--net", "sh", "-c", mount, Path(node.socket).parent]
        words += [sys.executable, host_client.__file__]
        peer = Peer(machine.enter_context(Process(words, stdin=-1, stdout=-1)))
        peer.become(user, groups)
        peer.connect(node.socket)
        return peer

    machine.folder.chmod(0o755)
    server, group = node.serve(compose(), contained), int(compose().flag("--group"))
    first, second = replica(2000, [group]), replica(2001, [group])
    assert (first.write(KEYS), second.read(KEYS)) == (64, 64)

    first.hold(KEYS)
    assert status(node.socket)["pools"][0]["held_pages"] == 64
    os.kill(init_of(first.process), signal.SIGKILL)
    eventually(lambda: status(node.socket)["pools"][0]["held_pages"] == 0)

    os.kill(init_of(server), signal.SIGTERM)  # Process 1 gets only the signals that it asks for.
    assert server.wait(PATIENCE) == 0
    node.serve(compose(), contained)
    eventually(lambda: second.fetch(KEYS) == 64)


def test_the_dashboard_shows_every_metric_by_labels_that_it_has(node):
    node.serve(compose())
    node.use()
    families = text_string_to_metric_families(http_get(node.port, "/metrics")[1])
    served = {s.name: {"instance", *s.labels} for family in families for s in family.samples}
    shown = set()
    for query in dashboard_queries():
        names = re.findall(r"kvtier_\w+", query["expr"])
        shown.update(names)
        assert set(re.findall(r"{{(\w+)}}", query["legendFormat"])) <= served[names[0]]
        counters = [name for name in names if name.endswith("_total")]
        assert re.findall(r"rate\((\w+)", query["expr"]) == counters
    assert shown == served.keys()
