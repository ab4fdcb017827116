"""SGLang's server on the CPU, restoring evicted prefixes from its host pool through kvtier.

The model is a small GPT-2 with random weights: on this path SGLang has no rotary embedding.
"""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
import requests
import torch
from transformers import GPT2Config, GPT2LMHeadModel

PROMPT_TOKENS, POOL_TOKENS, NEW_TOKENS = 161, 384, 4
# SGLang pins its host pool with CUDA whatever the device. A second plugin turns that off.
UNPINNED = """
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

def register():
    target = "sglang.srt.mem_cache.pool_host.common._cuda_host_register"
    HookRegistry.register(target, lambda *_: None, HookType.REPLACE)
"""


def install_unpinned(folder):
    (folder / "unpinned.py").write_text(UNPINNED)
    info = folder / "unpinned-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: unpinned\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\nunpinned = unpinned:register\n")


@contextmanager
def serve(folder, flags):
    """Gives a function that completes a prompt."""
    install_unpinned(folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = f"""-m sglang.launch_server --model-path model --dtype float32 --skip-tokenizer-init
        --host 127.0.0.1 --port {port} --device cpu --attention-backend torch_native
        --disable-overlap-schedule --skip-server-warmup --max-total-tokens {POOL_TOKENS}
        --enable-hierarchical-cache --hicache-ratio 4 {flags}"""
    path = os.pathsep.join([str(folder), *map(os.path.abspath, sys.path)])
    with open(folder / "log", "w") as log:
        server = subprocess.Popen(
            [sys.executable, *command.split()],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": path},
            stdout=log,
            stderr=log,
        )
    client = requests.Session()
    client.trust_env = False  # no proxy

    def complete(prompt):
        sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        reply = client.post(f"http://127.0.0.1:{port}/generate", json=body, timeout=300)
        reply.raise_for_status()
        return reply.json()["meta_info"]

    try:
        deadline = time.monotonic() + 600
        while "ready to roll" not in (folder / "log").read_text():
            assert server.poll() is None and time.monotonic() < deadline, (
                "the server has not started"
            )
            time.sleep(0.5)
        yield complete
    finally:
        if server.poll() is None:
            for child in psutil.Process(server.pid).children(recursive=True):
                child.kill()
            server.kill()
        server.wait()
        print((folder / "log").read_text())


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--hicache-mem-layout layer_first --page-size 16 --hicache-write-policy write_back",
        "--hicache-mem-layout page_first_direct --hicache-io-backend direct --page-size 16",
    ],
    ids=["page_first", "layer_first", "page_first_direct"],
)
def test_restored_prefixes_give_the_models_own_output(tmp_path, flags):
    config = GPT2Config(vocab_size=512, n_embd=64, n_layer=3, n_head=4, initializer_range=0.2)
    model = GPT2LMHeadModel(config).eval()
    model.save_pretrained(tmp_path / "model")
    # The device pool holds two of these, so each is evicted before it comes again.
    prompts = torch.randint(512, (5, PROMPT_TOKENS))
    prompts[:, 0] = torch.arange(len(prompts))

    with serve(tmp_path, flags) as complete:
        replies = [complete(prompt) for prompt in prompts.tolist() * 2]

    assert "kvtier moves the KV of MHATokenToKVPoolHost" in (tmp_path / "log").read_text()
    for reply in replies[len(prompts) :]:
        assert reply["cached_tokens_details"]["host"] == PROMPT_TOKENS - 1
    for prompt, reply in zip(prompts.tolist() * 2, replies, strict=True):
        logprobs, tokens, _ = map(list, zip(*reply["output_token_logprobs"], strict=True))
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -NEW_TOKENS:]
        expected = logits.log_softmax(-1).max(-1)
        assert tokens == expected.indices.tolist()
        assert logprobs == pytest.approx(expected.values.tolist(), abs=1e-4)
