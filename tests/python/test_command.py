"""The kvtier command that the package carries."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import kvtier

MODULE = [sys.executable, "-m", "kvtier"]


def test_the_executable_lies_in_the_package() -> None:
    executable = Path(kvtier.__path__[0], "bin", "kvtier")
    assert subprocess.check_output([executable, "--version"], text=True).split() == [
        "kvtier",
        kvtier.__version__,
    ]


def test_the_module_passes_on_arguments_streams_and_the_exit_status() -> None:
    line = '{"input_length": 1024, "output_length": 1, "hash_ids": [1, 2]}\n'
    command = [*MODULE, "replay", "--trace", "-", "--sweep", "1 MiB", "--json"]
    assert json.loads(subprocess.check_output(command, input=line * 2, text=True))["requests"] == 2

    refused = subprocess.run([*MODULE, "replay", "--limit", "0"], capture_output=True, text=True)
    assert refused.returncode == 2
    assert refused.stderr.startswith("kvtier: --limit")


def test_a_closed_pipe_ends_it_quietly() -> None:
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        assert subprocess.run([*MODULE, "--help"], stdout=closed).returncode == -signal.SIGPIPE
