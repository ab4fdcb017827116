import contextlib
import itertools
import json
import os
import tempfile
from unittest import mock

# Before vLLM is imported: no reports to its makers, no address but loopback, and no GPU.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    CUDA_VISIBLE_DEVICES="",
    VLLM_LOGGING_LEVEL="WARNING",
)

import pytest
import torch
from host_server import HostServer
from scripted_link import ScriptedLink
from stand_in_engine import Engine
from vllm.plugins import load_general_plugins

import kvtier

torch.set_num_threads(1)
load_general_plugins()  # as vLLM does when it reads its flags
REAL_TRANSFER_ENGINE = kvtier.TransferEngine


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """vLLM's configuration wants a model. The stand-in has no weights."""
    folder = tmp_path_factory.mktemp("model")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_hidden_layers": 4,
        "vocab_size": 1000,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture
def start_engine(model_folder):
    """Starts engines, and stops them after the test."""
    engines = []

    def start(*arguments, folder=model_folder, **options):
        engines.append(Engine(str(folder), *arguments, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.stop()


@pytest.fixture
def serve():
    """Starts `kvtier serve`s, and kills them after the test."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())  # a socket's path is short
        sockets = (f"{folder}/{number}" for number in itertools.count())

        def serve(size="16MiB", *flags, socket=None):
            return stack.enter_context(HostServer(socket or next(sockets), size, flags))

        yield serve


@pytest.fixture(params=["private", "server"])
def start(request, start_engine, serve):
    """Starts engines once with KvtierSpec's private pools, and once on a server of that size."""

    def on_server(*arguments, cpu_blocks_to_use=256, eviction_policy="learned", **options):
        if options.keys() & {"block_size", "blocks_per_chunk", "stages", "sync_load_budget_bytes"}:
            pytest.skip("only private pools have that option")
        # Its copies must not count as the engine's.
        with mock.patch.object(kvtier, "TransferEngine", REAL_TRANSFER_ENGINE):
            size = cpu_blocks_to_use * start_engine(*arguments, **options).block_bytes()
        server = serve(size, "--eviction", eviction_policy)
        return start_engine(*arguments, server=server.socket, **options)

    return start_engine if request.param == "private" else on_server


@pytest.fixture
def link(monkeypatch):
    """Lets the test delay or fail the transfers of the engines that it starts."""
    link = ScriptedLink(kvtier.TransferEngine)
    monkeypatch.setattr(kvtier, "TransferEngine", link.open)
    return link
