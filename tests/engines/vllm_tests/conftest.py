import json
import os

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
from scripted_link import ScriptedLink
from stand_in_engine import Engine

import kvtier

torch.set_num_threads(1)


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
def start(model_folder):
    """Starts engines, and stops them after the test."""
    engines = []

    def start(*arguments, **options):
        engines.append(Engine(model_folder, *arguments, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.core.shutdown()


@pytest.fixture
def link(monkeypatch):
    """Lets the test delay or fail the transfers of the engines that it starts."""
    link = ScriptedLink(kvtier.TransferEngine)
    monkeypatch.setattr(kvtier, "TransferEngine", link.open)
    return link
