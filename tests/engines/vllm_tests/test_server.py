"""`vllm serve` with each of the manual's command lines, two worker processes and a real model."""

import json
import os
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

from kvtier.engines.vllm._options import _KNOWN, CONNECTORS_OWN

sys.path.append(str(Path(__file__).parents[2] / "python"))
import manual

MODEL = "distilbert/distilgpt2"
HERE = Path(__file__).parent
CHUNKS = (64 << 20) // (6 * 16 * 768 * 2 * 4)


def with_small_pool(command, serve):
    """The command's flags, with 64 MiB for pages."""
    flags = command.words[3:]
    place = flags.index("--kv-transfer-config") + 1
    config = json.loads(flags[place])
    options = config["kv_connector_extra_config"]
    if "server" in options:
        options["server"] = serve("64MiB").socket
    else:
        options["cpu_bytes_to_use"] = "64MiB"
    flags[place] = json.dumps(config)
    return flags


@contextmanager
def serving(flags, variables, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        *(Path(sys.executable).with_name("vllm"), "serve", MODEL),
        *("--host", "127.0.0.1", "--port", str(port), *flags),
        *("--worker-cls", "real_model_worker.RealModelWorker", "--tensor-parallel-size", "2"),
        *("--max-model-len", "192", "--num-gpu-blocks-override", "13", "--dtype", "float32"),
        *("--block-size", "16", "--enable-prompt-tokens-details", "--shutdown-timeout", "60"),
    ]
    path = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
    log = tmp_path / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            env=os.environ | variables | {"PYTHONPATH": path},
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
@pytest.mark.parametrize("command", manual.engine_commands("vllm"))
def test_replies_are_the_models_and_a_server_outlasts_a_restart(command, cases, serve, tmp_path):
    flags = with_small_pool(command, serve)
    for first_time in ([0, 0], [160, 160]) if '"server"' in command.text else ([0, 0],):
        with serving(flags, command.variables, tmp_path) as url:
            assert cached_tokens(url, 2 * cases) == [*first_time, 160, 160]
            assert metric(url, "vllm:external_prefix_cache_hits_total") >= 2 * 144
            assert metric(url, "vllm:kv_offload_kvtier_chunks") == CHUNKS
            if "KvtierConnector" in command.text:
                ways = [f"vllm:kv_offload_{way}_bytes_total" for way in ("load", "store")]
                moved = sum(metric(url, way) for way in ways)
                assert metric(url, "vllm:kv_offload_total_bytes_total") == moved > 0


def test_the_manual_lists_every_option():
    in_prose = {"access_mode", "self_describing_kv_events", "spec_module_path", "spec_name"}
    known = {*_KNOWN, *CONNECTORS_OWN, "kv_load_failure_policy"}
    assert manual.options_table("vllm.md") == known - in_prose
