"""`vllm serve` with the documented flags, two worker processes and a real model."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
HERE = Path(__file__).parent
CHUNKS = (64 << 20) // (6 * 16 * 768 * 2 * 4)


def documented_flag(name, **changes):
    manual = (HERE.parents[2] / "docs/engines.md").read_text()
    flags = re.findall(r"--kv-transfer-config '(.*?)'", manual, re.DOTALL)
    config = json.loads(next(flag for flag in flags if name in flag))
    assert changes.keys() <= config["kv_connector_extra_config"].keys()
    config["kv_connector_extra_config"] |= changes
    return json.dumps(config)


@contextmanager
def serving(flag, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        *(Path(sys.executable).with_name("vllm"), "serve", MODEL),
        *("--host", "127.0.0.1", "--port", str(port), "--kv-transfer-config", flag),
        *("--worker-cls", "real_model_worker.RealModelWorker", "--tensor-parallel-size", "2"),
        *("--max-model-len", "192", "--num-gpu-blocks-override", "13", "--dtype", "float32"),
        *("--block-size", "16", "--enable-prompt-tokens-details", "--shutdown-timeout", "60"),
    ]
    path = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
    log = tmp_path / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            env=os.environ | {"PYTHONPATH": path},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 480
        while not is_up(url):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(1)
        yield url
        process.terminate()
        assert process.wait(120) == 0, log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        print(log.read_text())


def is_up(url):
    with suppress(requests.ConnectionError, requests.Timeout):
        return requests.get(f"{url}/health", timeout=5).ok


def metric(url, name):
    families = text_string_to_metric_families(requests.get(f"{url}/metrics", timeout=60).text)
    return sum(s.value for family in families for s in family.samples if s.name == name)


@pytest.fixture(scope="module")
def cases():
    """Prompts, each with the model's reply."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    # The model goes on repeating a sentence, which it can find only in the reused tokens.
    sentences = [
        "The old lighthouse keeper counted seven green boats beside the northern pier at dawn. ",
        "My neighbour bakes rye bread with caraway every Thursday and sells it near the station. ",
    ]
    cases = []
    for sentence in sentences:
        tokens = tokenizer.encode(sentence * 12)[:161]
        output = model.generate(torch.tensor([tokens]), max_new_tokens=12, do_sample=False)
        cases.append((tokens, tokenizer.decode(output[0, 161:])))
        assert cases[-1][1] in 2 * sentence
    return cases


def cached_tokens(url, cases):
    """The GPU's 12 blocks hold one request, so each overwrites the one before."""
    cached = []
    for tokens, reply in cases:
        body = {"prompt": tokens, "max_tokens": 12, "temperature": 0}
        answer = requests.post(f"{url}/v1/completions", json=body, timeout=300).json()
        assert answer["choices"][0]["text"] == reply
        cached.append(answer["usage"]["prompt_tokens_details"]["cached_tokens"])
    return cached


@pytest.mark.download
def test_replies_from_the_specs_pools_are_those_of_the_model(cases, tmp_path):
    with serving(documented_flag("KvtierSpec", cpu_bytes_to_use=64 << 20), tmp_path) as url:
        assert cached_tokens(url, 2 * cases) == [0, 0, 160, 160]
        assert metric(url, "vllm:external_prefix_cache_hits_total") >= 2 * 144
        assert metric(url, "vllm:kv_offload_kvtier_chunks") == CHUNKS


@pytest.mark.download
def test_replies_from_a_server_are_those_of_the_model_after_a_restart(cases, serve, tmp_path):
    flag = documented_flag("KvtierConnector", server=serve("64MiB").socket)
    for first_time in ([0, 0], [160, 160]):
        with serving(flag, tmp_path) as url:
            assert cached_tokens(url, 2 * cases) == [*first_time, 160, 160]
            ways = (metric(url, f"vllm:kv_offload_{way}_bytes_total") for way in ("load", "store"))
            assert metric(url, "vllm:kv_offload_total_bytes_total") == sum(ways) > 0
            assert metric(url, "vllm:kv_offload_kvtier_chunks") == CHUNKS
