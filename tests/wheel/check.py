"""Uses the installed package and its command, with nothing else. scripts/test-wheel runs it."""

import json
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import kvtier

COMMAND = Path(sys.executable).with_name("kvtier")
SOCKET = "/tmp/socket"


def report(*words):
    result = subprocess.run([COMMAND, *words, "--json"], stdout=subprocess.PIPE)
    assert result.returncode in (0, 1), words  # The doctor may warn of the machine.
    return json.loads(result.stdout)


findings = report("doctor")
for feature in ("cuda", "liburing", "hiredis", "tls", "metrics"):
    print(f"{feature}: {findings[feature]['found']}")

flags = ["--size=16MiB", "--store=file:///tmp/store?size=16MiB", "--metrics=127.0.0.1:0", "--json"]
server = subprocess.Popen([COMMAND, "serve", "--socket", SOCKET, *flags], stdout=subprocess.PIPE)
port = json.loads(server.stdout.readline())["metrics_port"]

writer, reader = (kvtier.HostCache.connect(SOCKET, page_bytes=4096) for _ in range(2))
keys, content = [bytes(32)], bytes(range(256)) * 16
writer.page(writer.reserve(keys).pages[0])[:] = content
writer.publish(keys)
assert bytes(reader.page(reader.hold(keys)[0])) == content

connection = HTTPConnection("127.0.0.1", port)
connection.request("GET", "/metrics")
assert b"kvtier_server_engines 2" in connection.getresponse().read()
server.terminate()
assert server.wait() == 0
assert report("store", "verify", "file:///tmp/store")["pages"] == 1
subprocess.run([COMMAND, "replay", "--limit=20"], stdout=subprocess.PIPE, check=True)
print("The wheel's module and command work.")
