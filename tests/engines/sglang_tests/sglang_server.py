"""SGLang's server on the CPU, and transformers as the judge of its replies.

The model is a small GPT-2 with random weights: on this path SGLang has no rotary embedding.
"""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import requests
import torch
from transformers import GPT2Config, GPT2LMHeadModel

PROMPT_TOKENS, POOL_TOKENS, NEW_TOKENS = 161, 384, 4
# SGLang updates weights only for an administrator.
ADMIN_KEY = secrets.token_hex(16)
# SGLang pins its host pool with CUDA whatever the device. A second plugin turns that off.
UNPINNED = """
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

def register():
    target = "sglang.srt.mem_cache.pool_host.common._cuda_host_register"
    HookRegistry.register(target, lambda *_: None, HookType.REPLACE)
"""


def install_plugin(folder, name, source):
    (folder / f"{name}.py").write_text(source)
    info = folder / f"{name}-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{name} = {name}:register\n")


def make_model(path):
    config = GPT2Config(vocab_size=512, n_embd=64, n_layer=3, n_head=4, initializer_range=0.2)
    model = GPT2LMHeadModel(config).eval()
    model.save_pretrained(path)
    return model


def make_prompts(count):
    """The device pool holds two. They differ from their first token on."""
    prompts = torch.randint(512, (count, PROMPT_TOKENS))
    prompts[:, 0] = torch.arange(count)
    return prompts.tolist()


def check_reply(model, prompt, reply):
    logprobs, tokens, _ = map(list, zip(*reply["output_token_logprobs"], strict=True))
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(-1).max(-1)
    assert tokens == expected.indices.tolist()
    assert logprobs == pytest.approx(expected.values.tolist(), abs=1e-4)


class Server:
    def __init__(self, port, log):
        self._address, self._log = f"http://127.0.0.1:{port}", log

    def log(self):
        return self._log.read_text()

    def post(self, path, **body):
        with requests.Session() as client:
            client.trust_env = False  # no proxy
            client.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
            reply = client.post(self._address + path, json=body, timeout=300)
        assert reply.ok, reply.text
        return reply

    def generate(self, prompts, new_tokens=NEW_TOKENS):
        """As one batch."""
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
        replies = [each["meta_info"] for each in self.post("/generate", **body).json()]
        assert [each["completion_tokens"] for each in replies] == [new_tokens] * len(prompts)
        return replies

    def complete(self, prompt):
        return self.generate([prompt])[0]


@contextmanager
def serve(parent, flags, **variables):
    """Serves `parent / "model"`, and kills the server at the end."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    install_plugin(folder, "unpinned", UNPINNED)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = f"""-m sglang.launch_server --model-path model --dtype float32 --skip-tokenizer-init
        --host 127.0.0.1 --port {port} --device cpu --attention-backend torch_native
        --disable-overlap-schedule --skip-server-warmup --sleep-on-idle
        --max-total-tokens {POOL_TOKENS} --admin-api-key {ADMIN_KEY}"""
    path = os.pathsep.join([str(folder), *map(os.path.abspath, sys.path)])
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(
            [sys.executable, *command.split(), *flags],
            cwd=parent,
            env={**os.environ, "PYTHONPATH": path, **variables},
            stdout=log,
            stderr=log,
        )
    server = Server(port, folder / "log")
    try:
        deadline = time.monotonic() + 600
        while "ready to roll" not in server.log():
            assert process.poll() is None and time.monotonic() < deadline, (
                "the server has not started"
            )
            time.sleep(0.5)
        yield server
    finally:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()
        process.wait()
        print(server.log())
