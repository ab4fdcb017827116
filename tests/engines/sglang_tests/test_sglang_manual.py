"""SGLang's server on the CPU, with each of the manual's command lines."""

import pytest
from sglang_server import PROMPT_TOKENS, check_reply, make_model, make_prompts, serve

import manual
from kvtier.engines.sglang._options import _KNOWN


@pytest.mark.parametrize("command", manual.engine_commands("sglang"))
def test_evicted_prefixes_come_back_through_kvtier(command, tmp_path, machine):
    model, prompts = make_model(tmp_path / "model"), make_prompts(3)
    machine.serve(size="16MiB")
    flags = [
        "model" if word == "MODEL" else word.replace("/tmp/kvtier.sock", machine.socket)
        for word in command.words[3:]
    ]
    with serve(tmp_path, flags, **{"KVTIER_SGLANG": "0"} | command.variables) as server:
        replies = [server.complete(prompt) for prompt in prompts * 2]

    is_plugin = "KVTIER_SGLANG" in command.variables
    assert ("kvtier moves the KV" if is_plugin else "kvtier keeps") in server.log()
    assert [reply["cached_tokens"] for reply in replies] == [0] * 3 + [PROMPT_TOKENS - 1] * 3
    assert replies[3]["cached_tokens_details"]["host" if is_plugin else "storage"] > 0
    for prompt, reply in zip(prompts * 2, replies, strict=True):
        check_reply(model, prompt, reply)


def test_the_manual_lists_every_option():
    assert manual.options_table("sglang.md") == set(_KNOWN)
